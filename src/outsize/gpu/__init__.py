"""The GPU as the top tier: its memory, streams and kernels."""
