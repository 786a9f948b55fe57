"""How many workers begin a step by sampling, while the others train on groups as they end.

Sampling is mostly a wait for the longest completion, which more workers do not shorten. As lengths
change, so does the best split, and workers move (the idea of DynaResize).
"""

import heapq
from collections.abc import Mapping, Sequence

import numpy as np

LEAST_GAIN = 0.03  # Workers move only for this share of a step,
PATIENCE = 2  # once so many steps running have promised it.


def step_seconds(
    lengths: Sequence[Sequence[int]],
    training: Sequence[float],
    decoding: tuple[float, float],
    samplers: int,
    workers: int,
) -> float:
    """For groups of completions with those `lengths`, which take those seconds of `training`.
    `decoding` is an engine's time for a step, and for each stream in it. A sampler trains too, once
    its groups have ended."""
    free, ended = [0.0] * (workers - samplers), list[tuple[float, float]]()
    for sampler in range(samplers):
        places = range(sampler, len(lengths), samplers)
        own = np.array([length for place in places for length in lengths[place]])
        longest = [max(lengths[place]) for place in places]
        ends = [decoding[0] * n + decoding[1] * np.minimum(own, n).sum() for n in longest]
        ended += zip(ends, (training[place] for place in places), strict=True)
        free.append(max(ends, default=0))
    heapq.heapify(free)
    for end, seconds in sorted(ended):
        heapq.heapreplace(free, max(free[0], end) + seconds)
    return max(free)


class Split:
    """Replays each step under every split, and follows the best with hysteresis."""

    def __init__(self, workers: int) -> None:
        self.samplers = self._workers = workers
        self._decoding: dict[int, float] = {}  # The latest time of an engine's step, by streams.
        self._predicted = np.zeros(workers)  # A moving average, for each number of samplers.
        self._promised = 0

    def observe(
        self,
        lengths: Sequence[Sequence[int]],
        training: Sequence[float],
        steps: Mapping[int, float],
    ) -> None:
        """`steps` are the usual times of the engines' steps, by their streams."""
        self._decoding |= steps
        streams, seconds = np.array(list(self._decoding.items()) or [(1, 0)]).T
        slope = max(0, np.polyfit(streams, seconds, 1)[0]) if len(streams) > 1 else 0
        decoding = max(0, np.mean(seconds - slope * streams)), slope
        splits = range(1, self._workers + 1)
        times = np.array(
            [step_seconds(lengths, training, decoding, n, self._workers) for n in splits]
        )
        self._predicted = (self._predicted + times / max(times.min(), 1e-9)) / 2
        best = int(self._predicted.argmin()) + 1
        pays = self._predicted[best - 1] < (1 - LEAST_GAIN) * self._predicted[self.samplers - 1]
        self._promised = self._promised + 1 if pays else 0
        if self._promised == PATIENCE:
            self.samplers, self._promised = best, 0
