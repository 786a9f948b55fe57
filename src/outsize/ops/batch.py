"""The tokens of one step: several sequences' segments, end to end, without padding."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from outsize._native import PAGE_TOKENS
from outsize.memory.adapters import Adapter
from outsize.memory.kv_spill import TokenSpan

PREVIOUS_TOKENS = 7  # How many of those before it a segment brings, for n-grams.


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


class InputEmbeddings(NamedTuple):
    """Ready embeddings, such as an image's, that replace those of the tokens from `start` on."""

    start: int  # A position in the sequence.
    rows: Tensor  # fp32, contiguous, and in RAM unless `on_device`.
    content_hash: bytes  # Of what they were made from. It stands for them in the prefix cache.
    on_device: bool = False
    bidirectional: bool = False  # Whether its tokens see one another. No segment may end in it.

    def overlaps(self, start: int, end: int) -> bool:
        return start < self.start + len(self.rows) and self.start < end


class Grid(NamedTuple):
    """The tokens of an image, row by row, for RoPE with several axes (Wang et al., *Qwen2-VL*,
    2024). They share one time, and the text after them goes on from the end of its longer side."""

    start: int  # A position in the sequence.
    rows: int
    columns: int
    merge: int = 1  # They come in squares of this side, and it is the squares that go row by row.


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of one sequence."""

    token_ids: Sequence[int]
    start: int  # The position of the first token. Earlier ones are in the cache.
    pages: Sequence[int]  # The page table: for every 16 positions, a page of each of `groups`.
    adapter: Adapter | None = None
    on_host: bool = False  # Whether its pages are in RAM, beside a GPU's.
    state: State | None = None
    groups: int = 1
    embeddings: Sequence[InputEmbeddings] = ()  # Those outside the segment are ignored.
    grids: Sequence[Grid] = ()  # All of the sequence's, in order.
    previous: Sequence[int] = ()  # The last PREVIOUS_TOKENS ids before `start`.
    bidirectional: bool = False  # Whether it is a whole sequence, whose tokens all see one another.
    second_text: int | None = None  # The position at which that of a pair begins.

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    def part(self, first: int, end: int) -> "Segment":
        """Its tokens in that range, which counts from its start."""
        previous = [*self.previous, *self.token_ids[max(0, first - PREVIOUS_TOKENS) : first]]
        token_ids, start = self.token_ids[first:end], self.start + first
        return replace(self, token_ids=token_ids, start=start, previous=previous[-PREVIOUS_TOKENS:])

    @property
    def own_embeddings(self) -> list[InputEmbeddings]:
        """The parts of `embeddings` that lie in it."""
        return [
            each._replace(
                start=(first := max(each.start, self.start)),
                rows=each.rows[first - each.start : self.end - each.start],
            )
            for each in self.embeddings
            if each.overlaps(self.start, self.end)
        ]


class Batch:
    """Segments as the flat arrays that kernels read. `addresses` are those of `positions`,
    `table_starts`, each of `page_tables` and any `grid_table`, and are all that changes when a step
    is replayed."""

    def __init__(self, segments: Sequence[Segment], part_of: "Batch | None" = None) -> None:
        self.segments, self.part_of = segments, part_of
        self.token_ids: list[int] = []
        self.adapters: list[Adapter | None] = []
        self.bounds = [0]
        # Plain arrays, since NumPy would take a good part of a small model's step.
        groups = segments[0].groups if segments else 1
        self._arrays = positions, starts, *tables = [array("i") for _ in range(2 + groups)]
        for segment in segments:
            count = len(segment.token_ids)
            assert (segment.start + count) * groups <= len(segment.pages) * PAGE_TOKENS
            self.token_ids += segment.token_ids
            self.adapters += [segment.adapter] * count
            self.bounds.append(len(self.token_ids))
            positions.extend(range(segment.start, segment.start + count))
            state = segment.state.entries() if segment.state else ()
            starts.extend([len(tables[0]) + len(state)] * count)
            for group, table in enumerate(tables):
                table.extend(state)
                table.extend(segment.pages[group::groups])
        self.addresses = [each.buffer_info()[0] for each in self._arrays]
        self.grid_table = 0  # Its address, if any segment has grids.
        if any(segment.grids for segment in segments):
            self._grid_table = _grid_table(segments)
            self.grid_table = self._grid_table.buffer_info()[0]
            self.addresses.append(self.grid_table)

    @property
    def whole(self) -> "Batch":
        """The step's, of which a rank may run only a part."""
        return self.part_of or self

    def part(self, first: int, end: int) -> "Batch":
        """Its rows in that range."""
        placed = zip(self.segments, pairwise(self.bounds), strict=True)
        own = ((each, low) for each, (low, high) in placed if low < end and first < high)
        return Batch([each.part(max(0, first - low), end - low) for each, low in own], self)

    @cached_property
    def positions(self) -> np.ndarray:
        return np.asarray(self._arrays[0])

    @cached_property
    def table_starts(self) -> np.ndarray:
        """For each token, where its sequence's pages begin in each of `page_tables`."""
        return np.asarray(self._arrays[1])

    @cached_property
    def page_tables(self) -> list[np.ndarray]:
        """One for each group of layers, all of one length."""
        return [np.asarray(table) for table in self._arrays[2:]]

    @property
    def spans(self) -> list[TokenSpan]:
        return [TokenSpan(each.start, each.end, each.pages, each.groups) for each in self.segments]

    @property
    def embeddings(self) -> list[tuple[int, Tensor, bool]]:
        """The ready embeddings in this batch, each with its first row and `on_device`."""
        return [
            (row + each.start - segment.start, each.rows, each.on_device)
            for row, segment in zip(self.bounds, self.segments, strict=False)
            if segment.embeddings
            for each in segment.own_embeddings
        ]

    @cached_property
    def last_seen(self) -> np.ndarray | None:
        """The last position that each token sees, unless each one's is its own."""
        found = None
        for row, segment in zip(self.bounds, self.segments, strict=False):
            if segment.bidirectional:
                found = self.positions.copy() if found is None else found
                found[row : row + segment.end] = segment.end - 1
            for each in segment.embeddings:
                if each.bidirectional and each.overlaps(segment.start, segment.end):
                    end, origin = each.start + len(each.rows), row - segment.start
                    assert end <= segment.end
                    found = self.positions.copy() if found is None else found
                    found[max(row, origin + each.start) : origin + end] = end - 1
        return found

    @property
    def in_second_text(self) -> np.ndarray:
        """For each token, 1 or 0."""
        starts = [each.second_text or each.end for each in self.segments]
        return (self.positions >= np.repeat(starts, np.diff(self.bounds))).astype(np.int32)

    @cached_property
    def turns(self) -> list[slice]:
        """The rows that may be attended together. In training, the branches of a prompt take
        turns on the same pages."""
        pairs = zip(self.bounds[1:], pairwise(self.segments), strict=False)
        cuts = (row for row, (a, b) in pairs if a.pages is b.pages and a.start == b.start)
        return [slice(*pair) for pair in pairwise([0, *cuts, len(self)])]

    @property
    def by_tier(self) -> tuple["Batch", "Batch"]:
        """Its segments whose pages are on the device, and those in RAM, which come last."""
        return self._divided if self.segments[-1].on_host else (self, _EMPTY)

    @cached_property
    def _divided(self) -> tuple["Batch", "Batch"]:
        cut = next(place for place, segment in enumerate(self.segments) if segment.on_host)
        assert all(segment.on_host for segment in self.segments[cut:])
        return Batch(self.segments[:cut]), Batch(self.segments[cut:])

    def __len__(self) -> int:
        return len(self.token_ids)


def _grid_table(segments: Sequence[Segment]) -> "array[int]":
    """For each token, where in this its sequence's grids begin. There they follow their count."""
    starts, lists, tokens = array("i"), array("i"), sum(len(each.token_ids) for each in segments)
    for segment in segments:
        starts.extend([tokens + len(lists)] * len(segment.token_ids))
        lists.extend([len(segment.grids), *chain.from_iterable(segment.grids)])
    return starts + lists


_EMPTY = Batch([])
ONE_TOKEN = Batch([Segment([0], 0, [0])])  # For passes that only measure.
