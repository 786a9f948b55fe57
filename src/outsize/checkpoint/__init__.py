"""Hugging Face checkpoints in, packed models out."""
