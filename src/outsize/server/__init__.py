"""HTTP protocols over the one engine."""
