"""Profiles, benchmarks and the load generator."""
