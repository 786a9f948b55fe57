"""`make gpu-check`: a GPU against cuBLAS, SDPA, `transformers` and its own bandwidths."""
