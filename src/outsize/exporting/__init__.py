"""Writes models and adapters as GGUF files, by running the tables that read those backwards."""
