"""The Python interface, named and shaped as in vLLM."""
