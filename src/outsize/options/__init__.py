"""The options of every command, and the checks of their values."""
