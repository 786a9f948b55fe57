"""The kernel interface, its reference in PyTorch, and the CPU's implementation."""
