"""Keeps a caller with many choices, or costly ones, from slowing everyone else's streams."""

from dataclasses import dataclass


@dataclass(eq=False)
class RequestGroup:
    """The requests of one call, which share a step's time."""

    # What one token takes to sample, check and write. Until that is measured, it is taken as slow.
    sample_seconds: float = 1.0
