"""Sampling that needs only a row of logits, so that the row need not cross the bus."""

from typing import NamedTuple

GOLDEN, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class Draw(NamedTuple):
    """A request to sample a row, with the rule and the noise of csrc/sampling.cpp."""

    temperature: float  # 0 takes the likeliest token.
    seed: int
    choice: int
    position: int
    top_k: int = 0  # 0 for no limit.
    top_p: float = 1.0
    min_p: float = 0.0


class Drawn(NamedTuple):
    """A token that a GPU sampled."""

    token: int
    logprob: float
