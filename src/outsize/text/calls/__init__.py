"""Tool calls: the form that a template gives them, their grammar, and how they are read."""
