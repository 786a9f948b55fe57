"""One sequence to train on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from outsize._native import PAGE_TOKENS
from outsize.sizes import round_up


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray
    trained: np.ndarray  # Whether each token is a label. Some are, and never the first.

    @cached_property
    def inputs(self) -> int:
        """The tokens that a pass must compute: those before the last label."""
        return int(np.flatnonzero(self.trained)[-1])

    @property
    def slots(self) -> int:
        """Those, rounded up to whole KV pages."""
        return round_up(self.inputs, PAGE_TOKENS)
