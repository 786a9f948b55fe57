"""The kernels of sparse attention on the native ones."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from outsize import _native
from outsize.formats.layouts import Format
from outsize.kernels.addresses import address_of, addresses_of, sequences_of
from outsize.kernels.interface import Kernels
from outsize.kernels.sparse_types import PoolShape, Ranking, Selection, SparseQueries
from outsize.kernels.types import Pages, Places, Segments, States
from outsize.memory.kv import EntryCache


class CpuSparseKernels(Kernels):
    """A part of `CpuKernels`."""

    _cpu: _native.Cpu

    def keep_latest(self, x: Tensor, reach: int, states: States) -> None:
        self._cpu.keep_latest(x.data_ptr(), x.shape[1], reach, sequences_of(states))

    def pool(self, x: Tensor, shape: PoolShape, bias: int, states: States, out: Tensor) -> None:
        self._cpu.pool(shape, x.data_ptr(), bias, sequences_of(states), out.data_ptr())

    def pool_gradient(
        self, buffers: Sequence[Tensor], shape: PoolShape, bias: int, runs: Segments, sums: int
    ) -> None:
        self._cpu.pool_gradient(shape, addresses_of(buffers), bias, runs.bounds, runs.starts, sums)

    def rope_pairs(
        self, x: Tensor, table: Tensor, head_dim: int, first: int, direction: int, out: Tensor
    ) -> None:
        shape = len(x), x.shape[1] // head_dim, head_dim, first, table.shape[1] // 2
        self._cpu.rope_pairs(x.data_ptr(), table.data_ptr(), *shape, direction, out.data_ptr())

    def write_entries(self, rows: Tensor, pages: Pages, places: Places) -> None:
        self._cpu.write_entries(rows.data_ptr(), _pages(pages, places))

    def choose_entries(self, ranking: Ranking, pages: Pages, places: Places) -> None:
        q, _, chosen, scores, top_k = ranking
        self._cpu.choose_entries(
            q.shape[1] // pages.cache.head_dim, top_k, chosen.shape[1] > top_k,
            [address_of(x) for x in ranking[:4]], scores.shape[1], _pages(pages, places),
        )  # fmt: skip

    def attend_to_entries(
        self, queries: SparseQueries, selection: Selection, pages: Pages, places: Places
    ) -> None:
        self._cpu.attend_to_entries(_queries(queries), _selection(selection), _pages(pages, places))

    def attend_to_window(
        self, queries: SparseQueries, rows: Tensor, reach: int, states: States
    ) -> None:
        own = rows.data_ptr(), rows.shape[1], reach
        self._cpu.attend_to_window(_queries(queries), *own, sequences_of(states))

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
        self._cpu.sparse_attention_gradient(
            _shape(cache, format), _queries(queries), _selection(selection), cache.window or 0,
            addresses_of(buffers[:4]), runs.bounds, runs.starts, sums,
        )  # fmt: skip


def _shape(cache: EntryCache, format: Format) -> Any:
    dims = cache.head_dim, cache.value_dim
    return cache.kv_heads, *dims, cache.own_values, cache.ratio, format.code


def _pages(pages: Pages, places: Places) -> Any:
    assert isinstance(pages.cache, EntryCache)
    assert places.page_table is not None
    tables = addresses_of([places.positions, places.table_starts, places.page_table])
    shape, tokens = _shape(pages.cache, pages.format), places.bounds[-1]
    return shape, tokens, [*tables, pages.address], pages.stride, pages.start, pages.until


def _queries(queries: SparseQueries) -> Any:
    q, out, softmax = addresses_of(queries[:3])
    return queries.heads, queries.scale, q, queries.sinks, out, softmax, *queries[5:7]


def _selection(selection: Selection) -> tuple[int, int, int]:
    chosen, span = selection
    return (0, 0, 1) if chosen is None else (chosen.data_ptr(), chosen.shape[1], span)
