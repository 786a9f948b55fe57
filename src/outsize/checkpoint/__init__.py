"""Checkpoints and GGUF files: reading them where they lie, packing them, and export."""
