"""Every kernel in plain PyTorch, which defines what it computes."""
