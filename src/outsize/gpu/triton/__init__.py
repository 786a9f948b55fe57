"""The kernels. Only this package imports Triton, and only a GPU imports it."""
