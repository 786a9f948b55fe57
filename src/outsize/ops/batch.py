"""The tokens of one step: several sequences' segments, end to end, without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise

import numpy as np

from outsize._native import PAGE_TOKENS
from outsize.memory.adapters import Adapter


@dataclass(frozen=True)
class Segment:
    token_ids: Sequence[int]
    start: int  # The position of the first token. Earlier ones are in the cache.
    pages: Sequence[int]  # The sequence's KV pages, from position 0.
    adapter: Adapter | None = None
    far: bool = False  # Whether its pages are in RAM, beside a GPU's.


class Batch:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.token_ids = [token for segment in segments for token in segment.token_ids]
        self.adapters = [segment.adapter for segment in segments for _ in segment.token_ids]
        self.bounds = [0, *accumulate(len(segment.token_ids) for segment in segments)]
        positions: list[int] = []
        table_starts: list[int] = []
        table_size = 0
        for segment in segments:
            end = segment.start + len(segment.token_ids)
            assert end <= len(segment.pages) * PAGE_TOKENS
            positions += range(segment.start, end)
            table_starts += [table_size] * len(segment.token_ids)
            table_size += len(segment.pages)
        self.positions = np.array(positions, np.int32)
        self.table_starts = np.array(table_starts, np.int32)
        self.page_table = np.fromiter(chain.from_iterable(s.pages for s in segments), np.int32)
        # Looked up once here, since every layer's attention needs them.
        arrays = (self.positions, self.table_starts, self.page_table)
        self.addresses: tuple[int, ...] = tuple(array.ctypes.data for array in arrays)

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
