"""Scheduling, sampling and prefix reuse."""
