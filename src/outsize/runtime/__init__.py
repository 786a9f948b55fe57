"""Opens a model under a Plan, and runs its blocks."""
