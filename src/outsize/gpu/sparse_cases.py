"""A small problem for each kernel of sparse attention."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from outsize._native import PAGE_TOKENS
from outsize.formats.layouts import F32, Format
from outsize.gpu.case_inputs import Case, CaseInputs
from outsize.kernels.interface import Kernels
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

_RUNS, _TOKENS = Segments([0, 2, 9, 12, 14], [0, 0, 7, 7]), 14  # The second has two branches.
_STEPS = (slice(0, 9), 0), (slice(9, 11), 8), (slice(11, 14), 10)  # The second takes a token back.
_POOLS = PoolShape(134, 3, 2, gated=True), PoolShape(20, 2)
# Keys and values of their own, for two KV heads; and one row for 18 heads, of three positions.
_CACHES = (EntryCache(2, 20, own_values=True), 2), (EntryCache(1, 72, None, 40, ratio=3), 18)
_POSITIONS, _CUTS = np.array([1, 97, 250], np.int32), (0, 32, 224, 256)


def sparse_cases(kv_formats: Iterable[Format], training: bool) -> list[Case]:
    found = [
        Case("pool", "", _pool),
        Case("keep_latest", "", _pool),
        Case("rope_pairs", "", _rope_pairs),
        Case("attend_to_window", "", _window, rounds=True),
    ]
    for format in kv_formats:
        rounds = format is not F32
        found += [
            Case("write_entries", format.name, partial(_write, format)),
            Case("choose_entries", format.name, partial(_choose, format)),
            Case("attend_to_entries", format.name, partial(_attend, format), rounds),
        ]
        if training:
            problem = partial(_attend_back, format, _CACHES)
            found.append(Case("sparse_attention_gradient", format.name, problem, rounds))
    if training:
        problem = partial(_attend_back, F32, [(EntryCache(1, 20, 3), 2)])
        found.append(Case("sparse_attention_gradient", "window", problem, rounds=True))
        found.append(Case("pool_gradient", "", _pool_gradient))
    return found


def _passes(given: CaseInputs, floats: int) -> Iterator[tuple[int, slice, States]]:
    """One with no state, and then a sequence's steps, of which the second moves the state. Each
    has the number of its result."""
    tokens = [(at + n, first) for first, end, _, at in _RUNS.records() for n in range(end - first)]
    positions, starts = np.array(tokens, np.int32).T.copy()
    yield 0, slice(None), States(_RUNS, Places.of(positions, starts, None, given.table))
    count = ceil_div(7 + floats, 300)
    pages = given.normal(2 * count, 300).data_ptr()
    for step, (rows, start) in enumerate(_STEPS):
        own = [2 * page + side for page in range(count) for side in (step > 0, step > 1)]
        table = np.array([*own, start, start], np.int32)
        positions = np.arange(start, start + rows.stop - rows.start, dtype=np.int32)
        places = Places.of(positions, 0 * positions + len(table), table, given.table)
        yield 1, rows, States(Segments([0, len(positions)], [start]), places, pages, 300, 7)


def _pool(kernels: Kernels, given: CaseInputs) -> list[Tensor]:
    outs = []
    for shape in _POOLS:
        x, bias = given.normal(_TOKENS, shape.columns), _bias(shape, given)
        outs.append(out := given.normal(2, _TOKENS, shape.width))
        for result, rows, states in _passes(given, ring_slots(shape.reach) * shape.columns):
            kernels.pool(x[rows], shape, bias, states, out[result, rows])
            if states.pages:
                kernels.keep_latest(x[rows], shape.reach, states)
    return outs


def _pool_gradient(kernels: Kernels, given: CaseInputs) -> list[Tensor]:
    outs = []
    for shape in _POOLS:
        buffers = [given.normal(_TOKENS, n) for n in (shape.columns, shape.width, shape.columns)]
        outs += [buffers[2], sums := given.normal(shape.reach, shape.width)]
        bias = _bias(shape, given)
        kernels.pool_gradient(buffers, shape, bias, _RUNS, sums.data_ptr() * shape.gated)
    return outs


def _bias(shape: PoolShape, given: CaseInputs) -> int:
    return given.normal(shape.reach, shape.width).data_ptr() * shape.gated


def _rope_pairs(kernels: Kernels, given: CaseInputs) -> Tensor:
    x, out = given.normal(2, 3 * 47), given.normal(2, 3 * 47)
    kernels.rope_pairs(x, given.normal(2, 12), 47, 33, -1, out)
    return out


def _window(kernels: Kernels, given: CaseInputs) -> Tensor:
    q, rows, sinks = given.normal(_TOKENS, 40), given.normal(_TOKENS, 20), given.normal(2)
    out, softmax = given.normal(2, _TOKENS, 40), given.normal(_TOKENS, 4)
    for result, own, states in _passes(given, ring_slots(5) * 20):
        queries = SparseQueries(q, out[result], softmax, 0.3, sinks.data_ptr())
        kernels.attend_to_window(queries.of(own), rows[own], 5, states)
        if states.pages:
            kernels.keep_latest(rows[own], 5, states)
    return out


def _filled(
    cache: EntryCache, format: Format, rows: np.ndarray, given: CaseInputs
) -> Iterator[tuple[slice, Pages, Places]]:
    """Runs of a sequence's pages, which hold those rows, and the _POSITIONS that see each."""
    count, stride = _CUTS[-1] // PAGE_TOKENS, cache.page_bytes(format)
    table, held = (
        given.random.permutation(count).astype(np.int32),
        np.zeros(count * stride, np.uint8),
    )
    positions = np.arange(len(rows), dtype=np.int32)
    pages = Pages(cache, format, held.ctypes.data, stride, 0, len(rows))
    places = Places.of(positions, 0 * positions, table, torch.from_numpy)
    Kernels().write_entries(torch.from_numpy(rows), pages, places)
    address = given.put(held).data_ptr()
    for start, until in pairwise(_CUTS):
        own = slice(int(np.searchsorted(_POSITIONS, start)), None)
        places = Places.of(_POSITIONS[own], 0 * _POSITIONS[own], table, given.table)
        yield own, Pages(cache, format, address, stride, start, until), places


def _write(format: Format, kernels: Kernels, given: CaseInputs) -> list[Tensor]:
    """Whole numbers with a 127 in every group are held exactly, so the bytes must be the same."""
    outs, positions = [], np.array([2, 14, 16, 17, 35], np.int32)
    for cache, _ in _CACHES:
        rows = given.random.integers(-99, 99, (5, cache.kv_heads * cache.row_floats))
        rows[:, ::4] = 127
        outs.append(held := given.put(np.zeros(3 * cache.page_bytes(format), np.uint8)))
        pages = Pages(cache, format, held.data_ptr(), len(held) // 3, 0, 32)
        places = Places.of(positions, 0 * positions, np.array([2, 0, 1], np.int32), given.table)
        kernels.write_entries(_floats(rows, given), pages, places)
    return outs


def _choose(format: Format, kernels: Kernels, given: CaseInputs) -> list[Tensor]:
    """With small whole numbers, scores are exact in any order, and many are tied."""
    outs = []
    for ratio, heads, top_k, dim in (1, 18, 40, 70), (3, 2, 9, 20):
        keys = given.random.integers(-1, 2, (_CUTS[-1], dim)).astype(np.float32)
        q = given.random.integers(-1, 2, (len(_POSITIONS), heads, dim))
        keys[:, ::32], q[..., ::32] = 127, 0
        weights = given.random.integers(-1, 3, (len(q), heads))
        ranking = Ranking(
            _floats(q.reshape(len(q), -1), given),
            _floats(weights, given) if ratio == 1 else None,
            chosen := given.normal(len(q), top_k + (ratio > 1)),
            given.normal(len(q), top_k + 150),
            top_k,
        )
        for own, pages, places in _filled(EntryCache(1, dim, ratio=ratio), format, keys, given):
            kernels.choose_entries(ranking.of(own), pages, places)
        outs.append(chosen)
    return outs


def _attend(format: Format, kernels: Kernels, given: CaseInputs) -> list[Tensor]:
    outs, tokens = [], len(_POSITIONS)
    for cache, group in _CACHES:
        heads, width = cache.kv_heads * group, cache.kv_heads * cache.row_floats
        widths = heads * cache.head_dim, heads * cache.value_dim, 2 * heads
        q, out, softmax = (given.normal(tokens, n) for n in widths)
        room = given.normal(tokens, BLOCK_ENTRIES * cache.kv_heads * cache.row_bytes(format) // 4)
        sinks = given.normal(heads).data_ptr() * (cache.ratio > 1)
        queries = SparseQueries(q, out, softmax, 0.3, sinks, pending=room)
        selection = _selection(cache, _POSITIONS, 25, given)
        rows = given.random.standard_normal((_CUTS[-1], width), np.float32)
        for own, pages, places in _filled(cache, format, rows, given):
            part = queries.of(own)._replace(fresh=pages.start == 0)
            kernels.attend_to_entries(part, selection.of(own), pages, places)
        outs.append(out)
    return outs


def _attend_back(
    format: Format, layers: Iterable[tuple[EntryCache, int]], kernels: Kernels, given: CaseInputs
) -> list[Tensor]:
    """The kernel takes any results and sums as they are given."""
    outs, positions = [], [n for rows, start in _RUNS.lineages() for n in range(start, len(rows))]
    for cache, group in layers:
        heads, width = cache.kv_heads * group, cache.kv_heads * cache.row_floats
        (q, to_q), (out, gradient), (rows, to_rows) = (
            given.normal(2, _TOKENS, n)
            for n in (heads * cache.head_dim, heads * cache.value_dim, width)
        )
        softmax = _floats(2 + given.random.random((_TOKENS, 2 * heads)), given)
        sinks, sums = given.normal(2, heads)
        queries = SparseQueries(q, out, softmax, 0.1, sinks.data_ptr(), fresh=not cache.window)
        buffers = [rows, gradient, to_q, to_rows, given.normal(_TOKENS, 2 * heads)]
        selection = _selection(cache, positions, 2, given)
        kernels.sparse_attention_gradient(
            queries, selection, buffers, cache, format, _RUNS, sums.data_ptr()
        )
        outs += [to_q, to_rows, sums]
    return outs


def _selection(
    cache: EntryCache, positions: Iterable[int], count: int, given: CaseInputs
) -> Selection:
    """Groups of three entries, for a cache that has values of its own."""
    if not cache.own_values:
        return Selection()
    choices = (sorted(given.random.permutation(p // 3 + 1)[:count]) for p in positions)
    return Selection(_floats(np.array([(own + [-1] * count)[:count] for own in choices]), given), 3)


def _floats(values: np.ndarray, given: CaseInputs) -> Tensor:
    return given.put(values.astype(np.float32)).view(torch.float32).view(values.shape)
