"""A client's sequence, with the tokens to score and the loss's slope in each."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from outsize._native import PAGE_TOKENS
from outsize.errors import InputError
from outsize.system.sizes import ceil_div, round_up
from outsize.training.data.example import TrainingSegment

LABELS_PER_SLOT = 32  # A pass takes no more, since Python holds objects for each.

Slopes = ArrayLike | Callable[[np.ndarray], ArrayLike]


class Datum:
    """One sequence. `targets[i]` is scored after the token at `rows[i]`, by default at `i`.

    `slopes` are the loss's, in each target's log-probability. If they depend on those, they are a
    function of them, which costs another pass over the head.
    """

    images = embeddings = ()

    def __init__(
        self,
        tokens: ArrayLike,
        targets: ArrayLike,
        slopes: Slopes | None = None,
        rows: ArrayLike | None = None,
    ) -> None:
        self.tokens, self.targets = _integers("tokens", tokens), _integers("targets", targets)
        self.rows = np.arange(len(self.tokens)) if rows is None else _integers("rows", rows)
        if len(self.rows) != len(self.targets):
            raise InputError(
                f"A sequence has {len(self.targets):,} targets for {len(self.rows):,} positions. "
                "Give one for each."
            )
        if self.rows[0] < 0 or self.rows[-1] >= len(self.tokens) or (np.diff(self.rows) < 0).any():
            raise InputError(
                "The positions of a sequence's targets must ascend, within its tokens."
            )
        self._slopes = slopes if slopes is None or callable(slopes) else self._checked(slopes)
        if isinstance(self._slopes, np.ndarray) and not np.isfinite(self._slopes).all():
            raise InputError("A sequence has a weight that is not finite in fp32.")

    @property
    def has_loss(self) -> bool:
        return self._slopes is not None

    @property
    def slots(self) -> int:
        """Its share of a pass, in whole KV pages."""
        for_labels = ceil_div(len(self.targets), LABELS_PER_SLOT)
        return round_up(max(len(self.tokens), for_labels), PAGE_TOKENS)

    def segments(self) -> Iterator[TrainingSegment]:
        yield TrainingSegment(self.tokens[: self.rows[-1] + 1], 0, self.rows, self.targets)

    def slopes(self, logprobs: Callable[[], ArrayLike]) -> np.ndarray:
        assert self._slopes is not None
        if isinstance(self._slopes, np.ndarray):
            return self._slopes
        return self._checked(self._slopes(np.asarray(logprobs(), np.float32)))

    def blank_slopes(self, logprobs: Callable[[], ArrayLike]) -> np.ndarray:
        """For a dry run, which goes over the head as often, and never calls the client's loss."""
        if callable(self._slopes):
            logprobs()
        return np.zeros(len(self.targets), np.float32)

    def _checked(self, slopes: ArrayLike) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = np.asarray(slopes, np.float32)
        if values.shape != self.targets.shape:
            raise InputError(
                f"A sequence has {values.size:,} weights for {len(self.targets):,} targets. "
                "Give one for each."
            )
        return values


def _integers(name: str, given: ArrayLike) -> np.ndarray:
    values = np.asarray(given)
    if values.ndim != 1 or not len(values) or values.dtype.kind not in "iu":
        raise InputError(f"A sequence's {name} must be a list of integers, and not an empty one.")
    return values.astype(np.int64, copy=False)
