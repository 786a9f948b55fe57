"""The log-probabilities of labels, and the gradient of a weighted sum of them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from outsize.ops.eager import EagerOps
from outsize.ops.elementwise import FUNCTIONS
from outsize.training.micro_batch import MicroBatch


def score_labels(
    each: MicroBatch, weights: Sequence[float] | None, ops: EagerOps, logits: Tensor, rows: range
) -> tuple[list[float], Tensor | None]:
    """For the `logits` of those of a pass's trained rows, which it overwrites: each label's
    log-probability, and with `weights` the gradient of the sum of each one's -weight * logprob."""
    firsts = [bisect_left(each.label_rows, row) for row in range(rows.start, rows.stop + 1)]
    own, columns = range(firsts[0], firsts[-1]), logits.shape[1]
    assert all(0 <= each.labels[n] < columns for n in own)
    places = {n: (each.label_rows[n] - rows.start) * columns + each.labels[n] for n in own}
    ops.kernels.log_softmax(logits, logits)
    logprobs = _read(ops, logits, list(places.values()))
    if weights is None:
        return logprobs, None
    # The kernel takes one label for each row. So a row's first gets the weight of them all, and
    # then each of the others takes its own from it.
    totals, changes = [weights[first] for first in firsts[:-1]], defaultdict[int, float](float)
    for row, (first, end) in enumerate(pairwise(firsts)):
        for other in range(first + 1, end):
            totals[row] += weights[other]
            changes[places[first]] += weights[other]
            changes[places[other]] -= weights[other]
    ops.kernels.loss_gradient(logits, [each.labels[first] for first in firsts[:-1]], totals)
    _add(ops, logits, list(changes), list(changes.values()))
    return logprobs, logits


def _read(ops: EagerOps, x: Tensor, places: list[int]) -> list[float]:
    """No tensor may have more rows than `x`, so its elements are read that many at a time."""
    values: list[float] = []
    for first in range(0, len(places), len(x)):
        picked = _pick(ops, x, places[first : first + len(x)])
        values += ops.compute.fetch(picked).numpy().ravel().tolist()
        del picked
    return values


def _add(ops: EagerOps, x: Tensor, places: list[int], terms: list[float]) -> None:
    for first in range(0, len(places), len(x)):
        own = slice(first, first + len(x))
        picked = _pick(ops, x, places[own])
        column = ops.compute.put(np.array(terms[own], np.float32)[:, None])
        ops.kernels.elementwise(FUNCTIONS["add"].with_constants(1), picked, column, picked)
        ops.copy_rows(x, places[own], picked, range(len(picked)))
        del picked


def _pick(ops: EagerOps, x: Tensor, places: list[int]) -> Tensor:
    ops.copy_rows(picked := ops.take(len(places), 1), range(len(places)), x, places)
    return picked
