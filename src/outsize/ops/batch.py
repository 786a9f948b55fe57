"""The tokens of one step: several sequences' segments, end to end, without padding."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from outsize._native import PAGE_TOKENS
from outsize.memory.adapters import Adapter


class State(NamedTuple):
    """A sequence's recurrent state in one step. Tokens from `firm` on wait beside it, so the next
    step may start at any of them. There may be STATE_LAG of those."""

    source: list[int]  # The pages that it is read from,
    target: list[int]  # and written to.
    taken: int  # How many tokens it has taken in,
    firm: int  # and is to have.

    def entries(self) -> list[int]:
        """Kernels find these just before the sequence's pages, and count from their end."""
        pairs = zip(reversed(self.target), reversed(self.source), strict=True)
        return [*chain.from_iterable(pairs), self.firm, self.taken]


@dataclass(frozen=True)
class Segment:
    token_ids: Sequence[int]
    start: int  # The position of the first token. Earlier ones are in the cache.
    pages: Sequence[int]  # The sequence's KV pages, from position 0.
    adapter: Adapter | None = None
    far: bool = False  # Whether its pages are in RAM, beside a GPU's.
    state: State | None = None


class Batch:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.token_ids: list[int] = []
        self.adapters: list[Adapter | None] = []
        self.bounds = [0]
        # Plain arrays, since NumPy would take a good part of a small model's step.
        self._arrays = positions, starts, table = array("i"), array("i"), array("i")
        for segment in segments:
            count = len(segment.token_ids)
            assert segment.start + count <= len(segment.pages) * PAGE_TOKENS
            self.token_ids += segment.token_ids
            self.adapters += [segment.adapter] * count
            self.bounds.append(len(self.token_ids))
            positions.extend(range(segment.start, segment.start + count))
            if segment.state:
                table.extend(segment.state.entries())
            starts.extend([len(table)] * count)
            table.extend(segment.pages)
        self.addresses = positions.buffer_info()[0], starts.buffer_info()[0], table.buffer_info()[0]

    @cached_property
    def positions(self) -> np.ndarray:
        return np.asarray(self._arrays[0])

    @cached_property
    def table_starts(self) -> np.ndarray:
        """For each token, where its sequence's pages begin in `page_table`."""
        return np.asarray(self._arrays[1])

    @cached_property
    def page_table(self) -> np.ndarray:
        return np.asarray(self._arrays[2])

    @cached_property
    def turns(self) -> list[slice]:
        """The rows that may be attended together. In training, the branches of a prompt take
        turns on the same pages."""
        pairs = zip(self.bounds[1:], pairwise(self.segments), strict=False)
        cuts = (row for row, (a, b) in pairs if a.pages is b.pages and a.start == b.start)
        return [slice(*pair) for pair in pairwise([0, *cuts, len(self)])]

    @property
    def by_tier(self) -> tuple["Batch", "Batch"]:
        """Its segments that are not `far`, and those that are, which come last."""
        return self._divided if self.segments[-1].far else (self, _EMPTY)

    @cached_property
    def _divided(self) -> tuple["Batch", "Batch"]:
        cut = next(place for place, segment in enumerate(self.segments) if segment.far)
        assert all(segment.far for segment in self.segments[cut:])
        return Batch(self.segments[:cut]), Batch(self.segments[cut:])

    def __len__(self) -> int:
        return len(self.token_ids)


_EMPTY = Batch([])
ONE_TOKEN = Batch([Segment([0], 0, [0])])  # For passes that only measure.
