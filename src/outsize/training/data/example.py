"""What a pass takes whole: one sequence to train on, or a prompt with several completions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from outsize._native import PAGE_TOKENS
from outsize.system.sizes import round_up


class Strand(NamedTuple):
    inputs: np.ndarray
    start: int  # The position of the first. Those before it are the last strand's that has 0.
    rows: np.ndarray  # The inputs that a label follows.
    labels: np.ndarray


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray
    trained: np.ndarray  # Whether each token is a label. Some are, and never the first.

    @cached_property
    def inputs(self) -> int:
        """The tokens that a pass must compute: those before the last label."""
        return int(np.flatnonzero(self.trained)[-1])

    @property
    def labels(self) -> int:
        return int(np.count_nonzero(self.trained))

    @property
    def slots(self) -> int:
        """Its inputs, rounded up to whole KV pages."""
        return round_up(self.inputs, PAGE_TOKENS)

    def strands(self) -> Iterator[Strand]:
        trained = np.flatnonzero(self.trained)
        yield Strand(self.tokens[: self.inputs], 0, trained - 1, self.tokens[trained])


@dataclass(frozen=True)
class PromptGroup:
    prompt: np.ndarray
    completions: Sequence[np.ndarray]

    @property
    def slots(self) -> int:
        return round_up(len(self.prompt) - 1 + sum(map(len, self.completions)), PAGE_TOKENS)

    def strands(self) -> Iterator[Strand]:
        """Each completion begins with the prompt's last token, whose row gives its first label."""
        shared, last = self.prompt[:-1], self.prompt[-1:]
        if len(shared):
            yield Strand(shared, 0, last[:0], last[:0])
        for own in self.completions:
            yield Strand(np.concatenate([last, own[:-1]]), len(shared), np.arange(len(own)), own)
