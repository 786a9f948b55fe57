"""Divides each call among programs, and starts them."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from triton import next_power_of_2

from outsize._native import PAGE_TOKENS, PANEL_ROWS, SEGMENT_TOKENS, Gating, Routing
from outsize.formats.layouts import F16, F32, Format
from outsize.gpu.draws import Draw
from outsize.gpu.interface import VALUE_BLOCK, ExpertRows, Matrix, Pages, Places
from outsize.gpu.triton import attention, products, rowwise, sampling, tiles
from outsize.gpu.triton.launch_recurrence import TritonRecurrence
from outsize.gpu.triton.tuning import Card, MatmulTile, attention_tile, matmul_tile
from outsize.system.sizes import ceil_div

# The compiler may not fuse what it likes, or each shape of tile could round in its own way.
OPTIONS = {"enable_fp_fusion": False}
TILE_ROWS, DEPTH, BLOCK = products.TILE_ROWS.value, tiles.DEPTH.value, rowwise.BLOCK.value


class ForwardTritonKernels(TritonRecurrence):
    """`put` copies an array to the device. `kind` is what products round their operands to,
    unless the weights are in f16."""

    def __init__(self, put: Callable[[np.ndarray], Tensor], kind: str, card: Card) -> None:
        super().__init__(put)
        self._kind, self._card = kind, card
        self._stages = 1 if kind == "f32" else 2  # Tiles in fp32 take twice the shared memory.
        # Recorded kernels rely on these two. Only weights that stay in place have a table.
        self._table = cache(self._new_table)
        self._tiles = WeakKeyDictionary[Places, dict[tuple[int, int], Tensor]]()

    def launch(
        self, kernel: Any, grid: Sequence[int], *arguments: object, **constants: Any
    ) -> None:
        if all(grid):
            kernel[tuple(grid)](*addresses(arguments), **constants, **OPTIONS)

    def expand(self, source: int, size: int, out: int, rows: int, columns: int) -> None:
        grid = ceil_div(rows, PANEL_ROWS), ceil_div(columns, 64)
        self.launch(tiles.expand, grid, source, out, columns)

    def prepare(self, x: Tensor, format: Format, out: Tensor) -> None:
        self.launch(
            products.prepare, row_blocks(out), x, out, x.shape[1],
            rotates=format.quantised, kind=self._kind_for(format),
        )  # fmt: skip

    def matmul(
        self, x: Tensor, matrix: Matrix, out: Tensor, scale: float = 0, prepared: bool = False
    ) -> None:
        tile = matmul_tile(self._card, self._kind, len(x))
        tables = None, None, self._slabs(matrix)
        self._multiply(x, prepared, matrix, out, ceil_div(len(x), tile.tokens), tile, tables, scale)

    def grouped_matmul(
        self, x: Tensor, routing: Routing | None, groups: Sequence[ExpertRows], out: Tensor
    ) -> None:
        tokens, like = sum(end - start for _, start, end in groups), groups[0].matrix
        tile = matmul_tile(self._card, self._kind, ceil_div(tokens, len(groups)))
        records = [
            (first, end, matrix.bias, *matrix.slabs)
            for matrix, start, end in groups
            for first in range(start, end, tile.tokens)
        ]
        sources = routing and self._put(np.array(routing.sources, np.int32))
        tables = sources, self._put(np.array(records, np.int64)), None
        self._multiply(x, like.format.quantised, like, out, len(records), tile, tables, 0)

    def per_head(
        self, slab: Matrix, first_row: int, narrow: Tensor, wide: Tensor, transposed: bool
    ) -> None:
        head_rows = narrow.shape[1] // (heads := wide.shape[1] // slab.columns)
        parts = ceil_div(slab.columns, DEPTH) if transposed else ceil_div(head_rows, TILE_ROWS)
        touched = ceil_div(first_row + slab.rows, head_rows) - first_row // head_rows
        self.launch(
            products.per_head, (ceil_div(len(wide), 16), parts, touched),
            narrow, wide, len(wide), slab.slabs[0], panel_bytes(slab.format, slab.columns),
            first_row, slab.rows, heads, head_rows, slab.columns,
            format=slab.format.code, kind=self._kind_for(slab.format), transposed=transposed,
        )  # fmt: skip

    def embed(self, format: Format, lookups: np.ndarray, out: Tensor) -> None:
        grid = len(lookups), ceil_div(columns := out.shape[1], DEPTH)
        arguments = self._put(lookups), out, panel_bytes(format, columns), columns
        self.launch(products.embed, grid, *arguments, format=format.code)

    def rms_norm(self, x: Tensor, gain: int, epsilon: float, out: Tensor) -> None:
        self.launch(rowwise.rms_norm, [len(x)], x, gain, out, epsilon, x.shape[1], **whole_row(x))

    def rope(self, x: Tensor, table: Tensor, out: Tensor) -> None:
        self.launch(rowwise.rope, row_blocks(x), x, table, out, x.shape[1], table.shape[1] // 2)

    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating, out: Tensor) -> None:
        shape = out.shape[1], gating.steepness, gating.limit, gating.cubic, int(gating.bare)
        self.launch(rowwise.swiglu, row_blocks(out), gate, up, out, *shape)

    def add_scaled(self, x: Tensor | None, y: Tensor, factor: float, out: Tensor) -> None:
        arguments = x, y, y.stride(0), out, out.stride(0), out.shape[1], factor
        self.launch(rowwise.add_scaled, row_blocks(out), *arguments)

    def combine(self, grouped: Tensor, routing: Routing, weights: Tensor, out: Tensor) -> None:
        places, shape = (
            self._put(np.array(routing.places, np.int32)),
            (out.shape[1], weights.shape[1]),
        )
        self.launch(rowwise.combine, row_blocks(out), grouped, places, weights, out, *shape)

    def log_softmax(self, x: Tensor, out: Tensor) -> None:
        self.launch(rowwise.log_softmax, [len(x)], x, out, x.shape[1], **whole_row(x))

    def sample(self, logits: Tensor, logprobs: Tensor, draws: Sequence[Draw], out: Tensor) -> None:
        keys = np.concatenate([draw.key for draw in draws]).view(np.int64)
        factors = np.array(
            [draw.temperature and 1 / draw.temperature for draw in draws], np.float32
        )
        tables = self._put(keys), self._put(factors)
        arguments = logits, logprobs, *tables, out, logits.shape[1]
        self.launch(sampling.sample, [len(out)], *arguments, **whole_row(logits))

    def attention(
        self,
        buffers: Sequence[Tensor],
        pages: Pages,
        places: Places,
        scale: float,
        sinks: int,
        spare: Tensor | None = None,
    ) -> None:
        (q, k, v, out, softmax), cache, format = buffers, pages.cache, pages.format
        group, (key_dim, value_dim) = q.shape[1] // k.shape[1], (cache.head_dim, cache.value_dim)
        arrays = places.positions, places.table_starts, places.page_table
        where = *arrays, pages.address, pages.stride, pages.start, pages.until
        self.launch(
            attention.write_kv, (len(q), cache.kv_heads), k, v, *where, key_dim, value_dim,
            format=format.code, groups=next_power_of_2(ceil_div(max(key_dim, value_dim), 32)),
        )  # fmt: skip

        kind, parts = self._kind_for_scores(format), ceil_div(value_dim, VALUE_BLOCK)
        width = max(32, min(VALUE_BLOCK, next_power_of_2(value_dim)))
        dims = max(32, next_power_of_2(key_dim))
        dims = dims if dims <= (64 if kind == "f32" else 256) else attention.DIMS.value
        sequences, heads = len(places.bounds) - 1, cache.kv_heads * group
        programs = max(sequences, len(q) * group // 64) * cache.kv_heads * parts
        tile = attention_tile(self._card, kind, key_dim, programs)
        bounds = self._query_tiles(places, group, tile.queries)
        # A recorded step must serve any context that its table has room for.
        table = places.page_table
        segments = 0 if table is None else ceil_div(len(table) * PAGE_TOKENS, SEGMENT_TOKENS)
        room = len(q) * heads * parts * segments * (width + attention.PARTIAL_TAIL.value)
        splits = min(tile.splits, segments) if spare is not None and room <= len(spare) else 0
        shape = {"value_dim": value_dim, "kind": kind, "width": width}
        self.launch(
            attention.attend, (len(bounds), cache.kv_heads * parts, splits or 1),
            q, out, softmax, sinks, bounds, spare, segments, *where, group, cache.window, scale,
            key_dim=key_dim, format=format.code, tile_queries=tile.queries, dims=dims, **shape,
            split=bool(splits), aligned=are_aligned(q, out),
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if splits:
            self.launch(
                attention.merge, (len(q), heads, parts), out, softmax, sinks, spare, segments,
                places.positions, pages.start, pages.until, cache.window, **shape,
            )  # fmt: skip

    def _kind_for(self, format: Format) -> str:
        return "f16" if format is F16 and self._kind != "f32" else self._kind

    def _kind_for_scores(self, format: Format) -> str:
        return "f32" if format is F32 else self._kind_for(F16)

    def _slabs(self, matrix: Matrix) -> Tensor | int:
        return self._table(tuple(matrix.slabs)) if len(matrix.slabs) > 1 else matrix.slabs[0]

    def _new_table(self, slabs: tuple[int, ...]) -> Tensor:
        table = self._put(np.array(slabs, np.int64))
        table.cpu()  # Waits until it is there, since other streams will read it too.
        return table

    def _multiply(
        self,
        x: Tensor,
        prepared: bool,
        matrix: Matrix,
        out: Tensor,
        count: int,
        tile: MatmulTile,
        tables: tuple[object, object, object],
        scale: float,
    ) -> None:
        """`count` tiles of tokens."""
        format, rows, columns, slab_rows, _, bias = matrix
        self.launch(
            products.matmul, (count, ceil_div(rows, tile.rows)),
            x, x.stride(0), out, out.stride(0), len(out), *tables, ceil_div(slab_rows, PANEL_ROWS),
            panel_bytes(format, columns), rows, x.shape[1], bias, float(scale),
            format=format.code, kind=self._kind_for(format), prepared=prepared,
            aligned=are_aligned(x, out), adds=bool(scale),
            even=x.shape[1] % 256 == 0,
            tile_rows=tile.rows, tile_tokens=tile.tokens, unroll=tile.unroll,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    def _query_tiles(self, places: Places, group: int, size: int) -> Tensor:
        """Every layer of a pass shares them."""
        known = self._tiles.setdefault(places, {})
        if (group, size) not in known:
            bounds = [
                (first, min(first + size, end * group))
                for begin, end in pairwise(places.bounds)
                for first in range(begin * group, end * group, size)
            ]
            known[group, size] = self._put(np.array(bounds, np.int32))
        return known[group, size]


def addresses(arguments: Sequence[object]) -> list[object]:
    """Kernels take those in place of tensors, and 0 for what is absent."""
    return [x.data_ptr() if isinstance(x, Tensor) else 0 if x is None else x for x in arguments]


def are_aligned(*matrices: Tensor) -> bool:
    """Whether every row starts at a multiple of 16 bytes."""
    return all(x.data_ptr() % 16 == x.stride(0) % 4 == 0 for x in matrices)


def panel_bytes(format: Format, columns: int) -> int:
    return format.matrix_bytes(PANEL_ROWS, columns)


def row_blocks(x: Tensor) -> tuple[int, int]:
    return len(x), ceil_div(x.shape[1], BLOCK)


def whole_row(x: Tensor) -> dict[str, int]:
    """The block of a program that reduces a row. It waits for memory once a block, so it takes a
    large one. Only the row's width decides, since the order of summation follows from it."""
    block = min(8 * BLOCK, next_power_of_2(x.shape[1]))
    return {"block": block, "num_warps": max(1, block // 512)}
