"""One text's rows on their way to an embedding or a score.

Sums are taken row by row in float64, so the bits do not depend on how a text was cut into steps.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from outsize.checkpoint.pooling import Dense, PoolingConfig
from outsize.errors import ModelError

_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "Identity": lambda x: x,
    "Sigmoid": lambda x: 1 / (1 + math.exp(-x)) if x > -700 else 0.0,
    "Tanh": math.tanh,
    "ReLU": lambda x: max(x, 0.0),
}
_DENSE_ROWS = 64  # Of a weight, at a time.


@dataclass(eq=False)
class Pooling:
    """`positions` are those whose rows it is made from: of the logits, or else of the model's
    `head` if it is a score, or of its `collapse`."""

    config: PoolingConfig
    positions: range
    dimensions: int | None = None
    second_text: int | None = None
    bidirectional: bool = False
    result: np.ndarray | None = None  # In float32.

    def __post_init__(self) -> None:
        self.wanted = self.positions
        self._parts: dict[str, np.ndarray] = {}

    @property
    def takes_logits(self) -> bool:
        return bool(self.config.logit_tokens)

    @property
    def is_score(self) -> bool:
        return bool(self.config.activation)

    def add(self, rows: np.ndarray) -> None:
        """Takes in the first of those that are still `wanted`."""
        own, self.wanted = self.wanted[: len(rows)], self.wanted[len(rows) :]
        for mode in dict.fromkeys(self.config.modes):
            known = self._parts.get(mode)
            if mode == "lasttoken":
                known = rows[-1].astype(np.float64)
            elif mode == "cls":
                known = rows[0].astype(np.float64) if known is None else known
            elif mode == "max":
                best = rows.max(0).astype(np.float64)
                known = best if known is None else np.maximum(known, best)
            else:
                weights = np.add(own, 1.0)[:, None] if mode == "weightedmean" else None
                known = _sum_on(known, rows if weights is None else rows * weights)
            self._parts[mode] = known
        if not self.wanted:
            self.result, self._parts = self._finished().astype(np.float32), {}
            if not np.isfinite(self.result).all():
                raise ModelError("The model's output is not finite. Check its weights for NaNs.")

    def _finished(self) -> np.ndarray:
        config, count = self.config, len(self.positions)
        divisors = {"mean": count, "mean_sqrt_len_tokens": math.sqrt(count)}
        divisors["weightedmean"] = sum(self.positions) + count
        x = np.concatenate([self._parts[mode] / divisors.get(mode, 1) for mode in config.modes])
        if config.logit_tokens:
            x = np.subtract.reduce(x[list(config.logit_tokens)], keepdims=True)
        for layer in config.layers:
            x = _dense(x, layer) if layer else unit(x)
        if config.activation:
            return _activated(x, config.activation)
        if self.dimensions:  # As OpenAI's are, one that had a length of 1 keeps it.
            is_unit = bool(config.layers) and not config.layers[-1]
            return unit(x[: self.dimensions]) if is_unit else x[: self.dimensions]
        return x[: config.dimensions]


def unit(x: np.ndarray) -> np.ndarray:
    length = math.sqrt(math.fsum(np.square(x, dtype=np.float64).tolist()))
    return np.asarray(x / max(length, 1e-12))


def _sum_on(known: np.ndarray | None, rows: np.ndarray) -> np.ndarray:
    """NumPy adds a matrix's rows one after another."""
    if known is not None:
        rows = np.vstack([known, rows])
    return np.asarray(np.add.reduce(rows, 0, np.float64))


def _dense(x: np.ndarray, layer: Dense) -> np.ndarray:
    """Not by BLAS, whose order of summation depends on the machine."""
    total = None
    for first in range(0, len(x), _DENSE_ROWS):
        own = slice(first, first + _DENSE_ROWS)
        total = _sum_on(total, x[own, None] * layer.columns[own])
    assert total is not None
    return _activated(total + layer.bias, layer.activation)


def _activated(x: np.ndarray, name: str) -> np.ndarray:
    return np.array(list(map(_ACTIVATIONS[name], x.tolist())))
