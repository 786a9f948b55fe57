"""Tiers, budgets, leases and transfers."""
