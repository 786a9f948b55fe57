"""Finds the cheapest mix of machines that meets a target, with few simulations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

MOST_MIXES = 200_000  # Beyond so many, it counts machines in larger steps.
MOST_TRIALS = 24


class Mix(NamedTuple):
    """How many of each kind."""

    counts: list[int]
    is_cheapest: bool  # Or else it is only the cheapest that was found.


def cheapest_mix(
    most: Sequence[int],
    prices: Sequence[float],
    capacities: Sequence[float],
    meets: Callable[[Sequence[int]], bool],
) -> Mix | None:
    """A mix that fails is taken to rule out all that lie within it. `capacities` are rough rates,
    which only guide the order of the trials."""
    mixes, is_whole = _mixes(most)
    costs, rates = mixes @ np.array(prices), mixes @ np.array(capacities)
    order = np.lexsort((-rates, costs))
    left, best, failed_rate = order[mixes[order].any(1)], None, 0.0
    for _ in range(MOST_TRIALS):
        if not len(left):
            break
        # Bisect among those that nothing cheaper outdoes, and then try the likeliest of the rest.
        frontier = left[rates[left] >= np.maximum.accumulate(rates[left])]
        promising = frontier[rates[frontier] > failed_rate]
        trial = promising[len(promising) // 2] if len(promising) else frontier[-1]
        if meets(mixes[trial].tolist()):
            best, left = trial, left[costs[left] < costs[trial]]
        else:
            failed_rate = max(failed_rate, rates[trial])
            left = left[(mixes[left] > mixes[trial]).any(1)]
    return None if best is None else Mix(mixes[best].tolist(), is_whole and not len(left))


def _mixes(most: Sequence[int]) -> tuple[np.ndarray, bool]:
    """A row for each, and whether those are all that there are."""
    choices = [count + 1 for count in most]
    while np.prod(choices, dtype=float) > MOST_MIXES:
        widest = int(np.argmax(choices))
        choices[widest] = (choices[widest] + 1) // 2
    axes = [
        np.linspace(0, count, n).round().astype(np.int16)
        for count, n in zip(most, choices, strict=True)
    ]
    mixes = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(most))
    return mixes, choices == [count + 1 for count in most]
