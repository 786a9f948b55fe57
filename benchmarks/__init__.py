"""Measurements against peers and limits. docs/performance.md says how to run each."""
