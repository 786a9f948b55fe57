"""Keeps a caller with many sequences, or costly ones, from slowing everyone else's replies."""

from dataclasses import dataclass

_SCORE_SECONDS = 0.002  # The most that scoring a token takes, with the largest vocabularies.


@dataclass(eq=False)
class RequestGroup:
    """The requests of one call. The scheduler limits the time that a group takes of a step."""

    # What one token takes to sample, check and write. Until that is measured, it counts as slow.
    sample_seconds: float = 1.0
    _measured: bool = False

    def scored_in(self, seconds: float) -> int:
        """How many of a prompt's tokens can be scored in so long, and at least a page."""
        return max(16, int(seconds / min(self.sample_seconds, _SCORE_SECONDS)))

    def observe(self, seconds: float) -> None:
        self.sample_seconds += (0.25 if self._measured else 1) * (seconds - self.sample_seconds)
        self._measured = True
