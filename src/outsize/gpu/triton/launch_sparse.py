"""Starts the kernels of sparse attention, its pooling and its indexers."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from outsize._native import PAGE_TOKENS
from outsize.formats.layouts import F16, F32, Format
from outsize.gpu.triton import (
    attention_gradients,
    entries,
    indexer,
    pooling,
    sparse_attention,
    sparse_gradients,
)
from outsize.gpu.triton.kv_pages import KEYS
from outsize.gpu.triton.launch_recurrence import RecurrentTritonKernels
from outsize.kernels.sparse_types import (
    BLOCK_ENTRIES,
    PoolShape,
    Ranking,
    Selection,
    SparseQueries,
    ring_slots,
)
from outsize.kernels.types import Pages, Places, Segments, States
from outsize.memory.kv import EntryCache
from outsize.system.sizes import ceil_div

assert KEYS.value == BLOCK_ENTRIES
_COLUMNS, _HEADS = pooling.COLUMNS.value, entries.HEADS.value
_SCORERS = 1024  # So many programs fill any GPU.


class SparseTritonKernels(RecurrentTritonKernels):
    """Only a cache's format is compiled in, so one small check proves every shape's code."""

    def keep_latest(self, x: Tensor, reach: int, states: States) -> None:
        grid = len(states.segments.starts), ring_slots(reach), ceil_div(x.shape[1], _COLUMNS)
        where = self._where(states.segments, states)
        self.launch(pooling.keep_latest, grid, x, x.shape[1], reach, *where)

    def pool(self, x: Tensor, shape: PoolShape, bias: int, states: States, out: Tensor) -> None:
        runs = states.segments
        self.launch(
            pooling.pool, (len(x), ceil_div(shape.width, _COLUMNS)), x, bias, out, shape.columns,
            *shape[:3], self._table_for(runs, _run_numbers), *self._where(runs, states),
        )  # fmt: skip

    def pool_gradient(
        self, buffers: Sequence[Tensor], shape: PoolShape, bias: int, runs: Segments, sums: int
    ) -> None:
        tables = [self._table_for(runs, f) for f in (_run_numbers, Segments.records, _heirs)]
        grid = len(buffers[0]), ceil_div(shape.width, _COLUMNS), shape.parts
        self.launch(pooling.pool_gradient, grid, *buffers, bias, shape.columns, *shape[:3], *tables)
        if sums:
            gates = shape.parts * shape.width
            self.launch(
                pooling.pool_bias_gradient, (shape.ratio, ceil_div(gates, _COLUMNS)), buffers[2],
                sums, gates, shape.ratio, tables[1], len(runs.starts),
            )  # fmt: skip

    def rope_pairs(
        self, x: Tensor, table: Tensor, head_dim: int, first: int, direction: int, out: Tensor
    ) -> None:
        self.launch(
            pooling.rope_pairs, (len(x), ceil_div(x.shape[1], _COLUMNS)), x, table, out,
            x.shape[1], head_dim, first, table.shape[1] // 2, float(direction),
        )  # fmt: skip

    def write_entries(self, rows: Tensor, pages: Pages, places: Places) -> None:
        cache = _cache(pages)
        self.launch(
            entries.write_entries, (len(rows), cache.kv_heads), rows, *_paged(pages, places),
            cache.head_dim, cache.row_floats - cache.head_dim, format=pages.format.code,
        )  # fmt: skip

    def choose_entries(self, ranking: Ranking, pages: Pages, places: Places) -> None:
        (q, weights, chosen, scores, top_k), cache = ranking, _cache(pages)
        assert places.page_table is not None
        # A recorded step must serve any context that its table has room for.
        end = min(pages.until, pages.start + len(places.page_table) * PAGE_TOKENS) // cache.ratio
        start, step = pages.start // cache.ratio, scores.shape[1] - top_k
        for low in range(start, max(start + 1, end), step):
            high = min(end, low + step)
            splits = min(ceil_div(high - low, BLOCK_ENTRIES), ceil_div(_SCORERS, len(q)))
            self.launch(
                indexer.score_entries, (len(q), splits), q, weights, scores, scores.stride(0),
                q.shape[1] // cache.head_dim, cache.head_dim, top_k, low, high,
                *_paged(pages, places)[:-2], format=pages.format.code,
                kind=self._kind_for_scores(pages.format), num_stages=1,
            )  # fmt: skip
            self.launch(
                indexer.keep_best, [len(q)], chosen, chosen.shape[1], scores, scores.stride(0),
                top_k, low, high, int(low == pages.start == 0), places.positions, cache.ratio,
                num_stages=1,
            )  # fmt: skip

    def attend_to_entries(
        self, queries: SparseQueries, selection: Selection, pages: Pages, places: Places
    ) -> None:
        cache, pending = _cache(pages), queries.pending
        group, grid = queries.heads // cache.kv_heads, (len(queries.q), cache.kv_heads)
        waiting = (0, 0) if pending is None else (pending, pending.stride(0))
        where = *waiting, *_selection(selection), *_paged(pages, places)
        self.launch(
            sparse_attention.attend_to_entries, (*grid, ceil_div(group, _HEADS)),
            *_queries(queries), group, cache.head_dim, cache.value_dim, int(cache.own_values),
            *where, format=pages.format.code, kind=self._kind_for_scores(pages.format),
            num_stages=1,
        )  # fmt: skip
        if pending is not None:
            self.launch(sparse_attention.keep_pending, grid, *where)

    def attend_to_window(
        self, queries: SparseQueries, rows: Tensor, reach: int, states: States
    ) -> None:
        runs = states.segments
        self.launch(
            sparse_attention.attend_to_window, (len(rows), 1, ceil_div(queries.heads, _HEADS)),
            *_queries(queries), rows, rows.shape[1], reach, self._table_for(runs, _run_numbers),
            *self._where(runs, states), kind=self._kind_for(F16), num_stages=1,
        )  # fmt: skip

    def sparse_attention_gradient(
        self,
        queries: SparseQueries,
        selection: Selection,
        buffers: Sequence[Tensor],
        cache: EntryCache,
        format: Format,
        runs: Segments,
        sums: int,
    ) -> None:
        (rows, gradient, to_q, to_rows, means), heads = buffers, queries.heads
        self.launch(
            attention_gradients.attention_means, (len(rows), heads), queries.out, gradient,
            queries.softmax, 2, queries.sinks, means, cache.value_dim, 0,
        )  # fmt: skip
        if sums:
            self.bias_gradient(means[:, heads:], runs, sums)
        for out in (to_rows, to_q)[: 1 + queries.fresh]:
            self.copy(out.data_ptr(), 0, out.nbytes)
        group, records = heads // cache.kv_heads, self._table_for(runs, Segments.records)
        shared = (
            queries.q, queries.softmax, gradient, means, queries.scale, heads, group, rows,
            cache.head_dim, cache.value_dim, cache.row_floats - cache.head_dim, cache.ratio,
            cache.window or 0, *_selection(selection), records,
        )  # fmt: skip
        constants = {
            "format": format.code,
            "score_kind": self._kind_for(F16) if cache.window else self._kind_for_scores(format),
            "kind": "f32" if format is F32 and not cache.window else self._kind,
            "num_stages": 1,
        }
        self.launch(
            sparse_gradients.sparse_query_gradient,
            (len(rows), cache.kv_heads, ceil_div(group, _HEADS)), *shared,
            self._table_for(runs, _run_numbers), to_q, **constants,
        )  # fmt: skip
        blocks = self._table_for(runs, _entry_blocks, cache.ratio)
        self.launch(
            sparse_gradients.sparse_row_gradient, (len(blocks), cache.kv_heads), *shared,
            self._table_for(runs, _heirs), blocks, to_rows, **constants,
        )  # fmt: skip


def _cache(pages: Pages) -> EntryCache:
    assert isinstance(pages.cache, EntryCache)
    return pages.cache


def _paged(pages: Pages, places: Places) -> list[object]:
    tables, cache = (places.positions, places.table_starts, places.page_table), _cache(pages)
    sizes = pages.stride, cache.row_bytes(pages.format), cache.ratio
    return [*tables, pages.address, *sizes, pages.start, pages.until]


def _queries(queries: SparseQueries) -> list[object]:
    return [*queries[:5], int(queries.fresh), int(queries.finishes), queries.heads]


def _selection(selection: Selection) -> list[object]:
    chosen, span = selection
    return [0, 0, 1] if chosen is None else [chosen, chosen.shape[1], span]


def _run_numbers(runs: Segments) -> list[int]:
    return [number for number, pair in enumerate(pairwise(runs.bounds)) for _ in range(*pair)]


def _heirs(runs: Segments) -> list[int]:
    """For each run, the end of those that see its tokens: itself, and a trunk's branches."""
    trunks = [number for number, start in enumerate([*runs.starts, 0]) if not start]
    return [
        end if number == trunk else number + 1
        for trunk, end in pairwise(trunks)
        for number in range(trunk, end)
    ]


def _entry_blocks(runs: Segments, ratio: int) -> list[tuple[int, int]]:
    """Each run has one at least, which may be empty."""
    return [
        (number, entry)
        for number, (first, end, _, start) in enumerate(runs.records())
        for entry in range(start // ratio, (start + end - first - 1) // ratio + 1, BLOCK_ENTRIES)
    ]
