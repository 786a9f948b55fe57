"""The command line: parse, call, print. Verbs import the library only when they run."""
