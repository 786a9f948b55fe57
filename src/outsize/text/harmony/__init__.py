"""gpt-oss's format, in which a reply is a series of messages, each with a header."""
