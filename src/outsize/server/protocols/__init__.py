"""One file for each protocol: its fields in, and its replies out."""
