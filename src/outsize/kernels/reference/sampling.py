"""Sampling, by sorting the row."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from outsize.kernels.draws import FIRST_FACTOR, GOLDEN, SECOND_FACTOR, Draw
from outsize.kernels.reference.base import AddressedKernels


class SamplingKernels(AddressedKernels):
    """The sampling that a GPU does for itself."""

    def sample(self, logits: Tensor, logprobs: Tensor, draws: Sequence[Draw], out: Tensor) -> None:
        """Each row of `out` gets a token and its log-probability."""
        for scores, own, draw, result in zip(logits, logprobs, draws, out, strict=True):
            token = _race(scores, draw) if draw.temperature else int(scores.argmax())
            result[0], result[1] = token, own[token]


def _race(logits: Tensor, draw: Draw) -> int:
    weights = ((logits - logits.max()) / draw.temperature).exp().cpu().numpy().astype(np.float64)
    tokens = np.argsort(-weights, kind="stable")[: draw.top_k or None]
    tokens = tokens[weights[tokens] >= max(draw.min_p, float(np.finfo(np.float32).tiny))]
    if draw.top_p < 1:
        mass = weights[tokens].cumsum()
        tokens = tokens[: 1 + np.count_nonzero(mass < draw.top_p * mass[-1:])]
    key = np.array([draw.seed], np.uint64)
    for index in [0], [draw.choice], [draw.position], tokens:
        key = _mix(key, np.array(index, np.uint64))
    arrivals = -np.log(((key >> np.uint64(12)) + 0.5) / 2**52) / weights[tokens]
    return int(tokens[arrivals.argmin()]) if len(tokens) else 0


def _mix(state: np.ndarray, index: np.ndarray) -> np.ndarray:
    """SplitMix64 (Steele, Lea and Flood, 2014), `index` steps on from `state`."""
    z = state + (index + np.uint64(1)) * np.uint64(GOLDEN)
    z = (z ^ z >> np.uint64(30)) * np.uint64(FIRST_FACTOR)
    z = (z ^ z >> np.uint64(27)) * np.uint64(SECOND_FACTOR)
    return np.asarray(z ^ z >> np.uint64(31))
