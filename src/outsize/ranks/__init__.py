"""The processes that share one job, and the messages between them."""
