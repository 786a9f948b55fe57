"""Sampling that needs only a row of logits, so that the row need not cross the bus."""

from typing import NamedTuple

import numpy as np

GOLDEN, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class Draw(NamedTuple):
    """A request to sample from the whole vocabulary, with the noise of csrc/sampling.cpp."""

    temperature: float  # 0 takes the likeliest token.
    seed: int
    choice: int
    position: int

    @property
    def key(self) -> np.ndarray:
        key = np.array([self.seed], np.uint64)
        for index in 0, self.choice, self.position:
            key = mix(key, np.array([index], np.uint64))
        return key


class Drawn(NamedTuple):
    """A token that a GPU sampled."""

    token: int
    logprob: float


def mix(state: np.ndarray, index: np.ndarray) -> np.ndarray:
    """SplitMix64 (Steele, Lea and Flood, 2014), `index` steps on from `state`."""
    z = state + (index + np.uint64(1)) * np.uint64(GOLDEN)
    z = (z ^ z >> np.uint64(30)) * np.uint64(FIRST_FACTOR)
    z = (z ^ z >> np.uint64(27)) * np.uint64(SECOND_FACTOR)
    return np.asarray(z ^ z >> np.uint64(31))
