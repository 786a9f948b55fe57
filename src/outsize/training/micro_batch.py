"""Divides a step's examples into passes through the model. The division changes no bit."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from outsize._native import PAGE_TOKENS
from outsize.kernels.types import BLOCK_TOKENS
from outsize.memory.adapters import Adapter
from outsize.ops.batch import PREVIOUS_TOKENS, Batch, InputEmbeddings, Segment
from outsize.planning.training import pass_starts
from outsize.text.image_tokens import PromptImage
from outsize.training.data.example import TrainingSegment


class PassExample(Protocol):
    """What a pass takes whole, such as an `Example` or a `PromptGroup`."""

    @property
    def slots(self) -> int: ...
    @property
    def images(self) -> Sequence[PromptImage]: ...
    @property
    def embeddings(self) -> Sequence[InputEmbeddings]: ...
    def segments(self) -> Iterator[TrainingSegment]: ...


Examples = Sequence[PassExample]
Adapters = Adapter | Sequence[Adapter | None] | None  # One for all the examples, or one for each.
Logprobs = list[list[float]]  # Of an example's labels, for each of its sequences.


class MicroBatch:
    """The examples of one pass, end to end. `rows` are the places whose next token is trained.
    One may have several `labels`, and `label_rows` says which of them each label follows."""

    def __init__(self, examples: Examples, adapters: Adapters) -> None:
        self.examples = examples
        self.rows: list[int] = []
        self.labels: list[int] = []
        self.label_rows: list[int] = []
        self._spans: list[list[range]] = []  # Each example's sequences, among the labels.
        segments, tokens, page = list[Segment](), 0, 0
        for example, adapter in zip(examples, _for_each(examples, adapters), strict=True):
            pages = range(page, page := page + example.slots // PAGE_TOKENS)
            self._spans.append([])
            first = len(segments)  # Any that does not start at 0 is a branch of this one.
            grids = [grid for image in example.images for grid in image.grids]
            for inputs, start, rows, labels in example.segments():
                if len(labels):
                    self._spans[-1].append(range(len(self.labels), len(self.labels) + len(labels)))
                distinct, places = np.unique(rows, return_inverse=True)
                self.label_rows += (places + len(self.rows)).tolist()
                self.rows += (distinct + tokens).tolist()
                self.labels += labels.tolist()
                previous = segments[first].token_ids[-PREVIOUS_TOKENS:] if start else ()
                own: Any = {"embeddings": example.embeddings, "grids": grids, "previous": previous}
                segments.append(Segment(inputs.tolist(), start, pages, adapter, **own))
                tokens += len(inputs)
        self.batch = Batch(segments)

    def split(self, logprobs: list[float]) -> list[Logprobs]:
        """From one for each label, to each example's."""
        return [[logprobs[span.start : span.stop] for span in spans] for spans in self._spans]

    def chunks(self, size: int) -> Iterator[list[int]]:
        """The edges of the blocks of `rows` in each chunk of at most `size`."""
        step, edges = min(size, BLOCK_TOKENS), [0]
        for labels in (span for spans in self._spans for span in spans):
            span = range(self.label_rows[labels[0]], self.label_rows[labels[-1]] + 1)
            for end in (min(start + step, span.stop) for start in span[::step]):
                if end - edges[0] > size:
                    yield edges
                    edges = [edges[-1]]
                edges.append(end)
        yield edges


def divide(examples: Examples, adapters: Adapters, most_slots: int) -> list[MicroBatch]:
    """In order, into as few passes as fit, and as evenly as may be."""
    if not (slots := [example.slots for example in examples]):
        return []
    limits, fewest = range(max(slots), most_slots + 1), len(pass_starts(slots, most_slots))
    least = bisect_left(limits, True, key=lambda limit: len(pass_starts(slots, limit)) == fewest)
    firsts, own = pass_starts(slots, limits[least]), _for_each(examples, adapters)
    return [MicroBatch(examples[a:b], own[a:b]) for a, b in pairwise([*firsts, len(examples)])]


def _for_each(examples: Examples, adapters: Adapters) -> Sequence[Adapter | None]:
    return [adapters] * len(examples) if isinstance(adapters, Adapter | None) else adapters
