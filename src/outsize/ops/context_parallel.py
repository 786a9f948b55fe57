"""Context parallelism: a step's tokens are divided among ranks that each have every weight.

Attention is cut into tiles of queries by keys, one for each rank (Chen et al., *Mesh-Attention*,
2025). A query's running sums pass from one block of keys to the next, in their order, as they do
between the runs of a spilled cache. So the bits are those of one process.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from outsize._native import PAGE_TOKENS
from outsize.kernels.types import Pages
from outsize.ops.batch import Batch
from outsize.ops.eager import EagerOps
from outsize.ops.interface import Ops
from outsize.ops.layers import Heads
from outsize.ops.operation import Operation
from outsize.ops.paged_attention import attention, rotary_attention, visit_pages, with_results
from outsize.ranks.group import Ranks, Transfer

CHUNK_TOKENS = 32  # One column of ranks attends to so many queries while the next has the last.


class Tiling(NamedTuple):
    """A grid of ranks, numbered row by row. A row shares some queries, and a column keeps some keys
    and values: the columns take turns on blocks of positions, which are whole segments.

    With one column, every key goes to every rank, as in ring attention.
    """

    rows: int
    columns: int = 1
    block: int = 1 << 30

    def column_of(self, position: Any) -> Any:
        return position // self.block % self.columns

    def row(self, number: int) -> range:
        return range(number * self.columns, (number + 1) * self.columns)

    def column(self, number: int) -> range:
        return range(number, self.rows * self.columns, self.columns)


class _Move(NamedTuple):
    """Some rows of a step's tensor, the rank that has them, and those that need them."""

    rows: slice
    sender: int
    receivers: Sequence[int]


@dataclass
class ContextParallelOps(Ops):
    """Runs a rank's rows on its `local` operations, and meets the others wherever rows depend on
    earlier ones. `edges_of` says where each rank's rows of a step begin, and then their end. If a
    batch is not `part_of` another, every rank has all of it."""

    local: EagerOps
    ranks: Ranks
    tiling: Tiling
    edges_of: Callable[[int], Sequence[int]]

    def dispatch(self, op: Operation[..., Any], *arguments: Any) -> Any:
        if not (op.uses_pages or op is rotary_attention):
            return self.local.dispatch(op, *arguments)
        batch = next(x for x in arguments if isinstance(x, Batch))
        is_divided = bool(batch.part_of) or self.local.is_dry
        if is_divided or self.tiling.columns > 1:
            if op is rotary_attention:
                return op.decompose(self, *arguments)
            if op is attention:
                return self._attend(*arguments)
        if not is_divided:
            return self.local.dispatch(op, *arguments)
        # Recurrences and sparse attention are not divided, and every rank keeps their caches.
        moves = self._from_holders(batch, 0, lambda _: range(self.ranks.size))
        whole = [self._gather(x, batch, moves) if isinstance(x, Tensor) else x for x in arguments]
        whole = [batch.whole if x is batch else x for x in whole]
        return self._own_part(self.local.dispatch(op, *whole), batch)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Heads, batch: Batch, *biases: Tensor
    ) -> Tensor:
        ops, tiling, whole, started = self.local, self.tiling, batch.whole, time.perf_counter()
        row, holders = self.ranks.rank // tiling.columns, self._holders(batch)
        keys = self._from_holders(batch, tiling.column_of(whole.positions), tiling.column)
        queries = self._from_holders(batch, holders // tiling.columns, tiling.row)
        k, v = (self._gather(x, batch, keys) for x in (k, v))
        q, *gathered = (self._gather(x, batch, queries) for x in (q, *biases))
        unseeing = with_results(ops, k, k, v, layer.cache)
        if ops.is_dry:
            return self._own_part(ops.attention(q, k, v, layer, whole, *gathered), batch)

        buffers = [*with_results(ops, q, k, v, layer.cache), *gathered]
        seen = whole.positions if layer.causal or whole.last_seen is None else whole.last_seen
        tile = self._rows_of(batch, tiling.row(row))
        _Tile(self, layer, whole, tile, seen, buffers, unseeing).run()
        finishers = row * tiling.columns + tiling.column_of(seen)
        receivers = (lambda holder: [holder]) if batch.part_of else lambda _: tiling.row(row)
        self._move(buffers[3], _moves(tile, finishers, holders, receivers))
        if not ops.compute.on_gpu:
            ops.attention_seconds += time.perf_counter() - started
        return self._own_part(buffers[3], batch)

    def _rows_of(self, batch: Batch, ranks: range) -> slice:
        if not batch.part_of:
            return slice(0, len(batch))
        edges = self.edges_of(len(batch.whole))
        return slice(edges[ranks.start], edges[ranks.stop])

    def _own_rows(self, batch: Batch) -> slice:
        return self._rows_of(batch, range(self.ranks.rank, self.ranks.rank + 1))

    def _holders(self, batch: Batch) -> np.ndarray:
        """For each row of the step, the rank that has it."""
        if not batch.part_of:
            return np.full(len(batch), self.ranks.rank)
        return np.repeat(range(self.ranks.size), np.diff(self.edges_of(len(batch.whole))))

    def _from_holders(
        self, batch: Batch, groups: Any, members: Callable[[int], Sequence[int]]
    ) -> list[_Move]:
        """Each row goes to the members of its group."""
        rows = slice(0, len(batch.whole))
        return _moves(rows, self._holders(batch), groups, members) if batch.part_of else []

    def _gather(self, x: Tensor, batch: Batch, moves: Iterable[_Move]) -> Tensor:
        """A tensor for the whole step, of which only this rank's rows and the `moves` are set."""
        out = self.local.take(len(batch.whole), x.shape[1])
        self._copy(out[self._own_rows(batch)], x)
        self._move(out, moves)
        return out

    def _own_part(self, x: Tensor, batch: Batch) -> Tensor:
        """A copy, since a GPU knows a result's prepared form by its address."""
        self._copy(out := self.local.take(len(batch), x.shape[1]), x[self._own_rows(batch)])
        return out

    def _copy(self, out: Tensor, x: Tensor) -> None:
        self.local.copy_columns(out, 0, x, 0, x.shape[1])

    def _move(self, x: Tensor, moves: Iterable[_Move]) -> None:
        """All ranks go through the moves in one order, so none waits in vain."""
        ranks, arrivals = self.ranks, []
        for rows, sender, receivers in moves if x.shape[1] else ():
            if sender == ranks.rank and (peers := [n for n in receivers if n != sender]):
                arrivals.append(ranks.exchange(dict.fromkeys(peers, x[rows]), {}))
            elif sender != ranks.rank and ranks.rank in receivers:
                arrivals.append(ranks.exchange({}, {sender: x[rows]}))
        for arrive in arrivals:
            arrive()


class _Tile(NamedTuple):
    """A rank's part of one attention: the queries in `rows`, and its column's keys.

    `seen` is the last position that each row of the step sees. `buffers` are the kernel's, and so
    are the `unseeing` ones, for calls that only add keys and values to the cache.
    """

    parallel: ContextParallelOps
    layer: Heads
    batch: Batch
    rows: slice
    seen: np.ndarray
    buffers: Sequence[Tensor]
    unseeing: Sequence[Tensor]

    def run(self) -> None:
        ops, ranks, block = self.parallel.local, self.parallel.ranks, self.parallel.tiling.block
        scale, sinks, sent = self.layer.scale, ops.address(self.layer.sinks), list[Transfer]()
        for rows, run, places_of in visit_pages(ops, self.layer, self.batch):
            nothing = ops.compute.put(np.full(rows.stop - rows.start, -1, np.int32))
            every = replace(places_of(rows), last_seen=nothing)
            for pages in self._blocks(run, int(self.seen[rows].max()), every.page_table is None):
                ops.kernels.attention([x[rows] for x in self.unseeing], pages, every, scale, 0)
                for chunk in self._chunks(rows, pages.start):
                    if pages.start and pages.start % block == 0:
                        ranks.wait(self._pass(ranks.receive, chunk, pages.start, -1))
                    own = [x[chunk] for x in self.buffers]
                    ops.kernels.attention(own, pages, places_of(chunk), scale, sinks)
                    if pages.until % block == 0:
                        sent += self._pass(ranks.send, chunk, pages.until, 1)
        ranks.wait(sent)

    def _blocks(self, run: Pages, last: int, end_to_end: bool) -> Iterator[Pages]:
        """The parts of a run that are this column's, as far as position `last`."""
        tiling, rank = self.parallel.tiling, self.parallel.ranks.rank
        for start in range(run.start // tiling.block * tiling.block, last + 1, tiling.block):
            first, until = max(start, run.start), min(start + tiling.block, run.until)
            if first < until and tiling.column_of(start) == rank % tiling.columns:
                skipped = (first - run.start) // PAGE_TOKENS * run.stride * end_to_end
                yield run._replace(address=run.address + skipped, start=first, until=until)

    def _chunks(self, rows: slice, position: int) -> Iterator[slice]:
        """Its queries among the `rows` that see `position`. Every column cuts them alike."""
        first, end = max(rows.start, self.rows.start), min(rows.stop, self.rows.stop)
        cuts = {first, end}
        if self.parallel.tiling.columns > 1:
            cuts |= {*self.batch.bounds, *range(0, end, CHUNK_TOKENS)}
        for low, high in pairwise(sorted(cut for cut in cuts if first <= cut <= end)):
            if (seeing := self._seeing(slice(low, high), position)).start < high:
                yield seeing

    def _seeing(self, rows: slice, position: int) -> slice:
        """Within one sequence, those that see it come last."""
        return slice(rows.stop - int((self.seen[rows] >= position).sum()), rows.stop)

    def _pass(
        self, post: Callable[[Tensor, int, int], Transfer], rows: slice, position: int, way: int
    ) -> list[Transfer]:
        """The running sums of the queries that go on at `position`, to or from a neighbour."""
        tiling, rank = self.parallel.tiling, self.parallel.ranks.rank
        peer = tiling.row(rank // tiling.columns)[(rank + way) % tiling.columns]
        own = self._seeing(rows, position)
        return [post(x[own], peer, position // tiling.block) for x in self.buffers[3:5]]


def _moves(
    rows: slice, senders: np.ndarray, groups: Any, members: Callable[[int], Sequence[int]]
) -> list[_Move]:
    """One for each run of the `rows` that has one sender and one group."""
    senders, groups = np.broadcast_arrays(senders, groups)
    changes = np.flatnonzero(np.diff(senders[rows]) | np.diff(groups[rows])) + rows.start + 1
    return [
        _Move(slice(first, end), int(senders[first]), members(int(groups[first])))
        for first, end in pairwise([rows.start, *changes.tolist(), rows.stop])
    ]
