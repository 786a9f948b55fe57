"""What a pass takes whole: one sequence to train on, or a prompt with several completions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from outsize._native import PAGE_TOKENS
from outsize.ops.batch import InputEmbeddings
from outsize.system.sizes import round_up
from outsize.text.image_tokens import PromptImage


class TrainingSegment(NamedTuple):
    """Tokens at consecutive positions in a pass, with their labels."""

    inputs: np.ndarray
    start: int  # The position of the first. Those before it are the last segment's that has 0.
    rows: np.ndarray  # The inputs that a label follows.
    labels: np.ndarray


@dataclass(frozen=True)
class Example:
    """One sequence to train on, with its loss mask."""

    tokens: np.ndarray
    trained: np.ndarray  # Whether each token is a label. Some are, and never the first.
    images: Sequence[PromptImage] = ()
    embeddings: Sequence[InputEmbeddings] = ()  # Theirs, once they are encoded.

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

    def segments(self) -> Iterator[TrainingSegment]:
        trained = np.flatnonzero(self.trained)
        yield TrainingSegment(self.tokens[: self.inputs], 0, trained - 1, self.tokens[trained])


@dataclass(frozen=True)
class PromptGroup:
    """A prompt and several completions of it, which share its keys and values."""

    prompt: np.ndarray
    completions: Sequence[np.ndarray]
    # For each completion, whether each token is a label. Some are. With no masks, all are.
    trained: Sequence[np.ndarray] = field(default=(), kw_only=True)

    images = embeddings = ()

    @cached_property
    def rows(self) -> list[np.ndarray]:
        """The places of each completion's labels."""
        if self.trained:
            return [np.flatnonzero(mask) for mask in self.trained]
        return [np.arange(len(own)) for own in self.completions]

    @property
    def labels(self) -> int:
        return sum(map(len, self.rows))

    @property
    def inputs(self) -> int:
        """The tokens that a pass must compute: those before each completion's last label."""
        return len(self.prompt) - 1 + sum(int(rows[-1]) + 1 for rows in self.rows)

    @property
    def slots(self) -> int:
        """Its inputs, rounded up to whole KV pages."""
        return round_up(self.inputs, PAGE_TOKENS)

    def segments(self) -> Iterator[TrainingSegment]:
        """The prompt, then each completion from the prompt's last token, which gives a label."""
        shared, last = self.prompt[:-1], self.prompt[-1:]
        if len(shared):
            yield TrainingSegment(shared, 0, last[:0], last[:0])
        for own, rows in zip(self.completions, self.rows, strict=True):
            inputs = np.concatenate([last, own[: rows[-1]]])
            yield TrainingSegment(inputs, len(shared), rows, own[rows])
