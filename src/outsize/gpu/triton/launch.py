"""Divides each call among programs, and starts them."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import pairwise
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from triton import next_power_of_2

from outsize._native import GROUP_COLUMNS, PAGE_TOKENS, PANEL_ROWS, SEGMENT_TOKENS, Routing
from outsize.formats import codebooks
from outsize.formats.layouts import F16, F32, Format
from outsize.gpu.triton import attention, elementwise, gradients, matmul, rowwise, tiles
from outsize.gpu.triton.tuning import Card, MatmulTile, attention_tile, matmul_tile
from outsize.kernels.interface import Kernels
from outsize.kernels.types import (
    VALUE_BLOCK,
    AdapterRows,
    ElementwiseFunction,
    Epilogue,
    ExpertRows,
    Matrix,
    Operand,
    Pages,
    Places,
    Put,
    Segments,
    Vector,
    strided,
)
from outsize.system.sizes import ceil_div, round_up

# The compiler may not fuse what it likes, or each shape of tile could round in its own way.
OPTIONS = {"enable_fp_fusion": False}
TILE_ROWS, DEPTH, BLOCK = matmul.TILE_ROWS.value, tiles.DEPTH.value, rowwise.BLOCK.value


class ForwardTritonKernels(Kernels):
    """A GPU's kernels for inference. Each call is queued on the present stream. `put` copies an
    array to the device. `kind` is what matmuls round their operands to, unless weights are f16."""

    def __init__(self, put: Put, kind: str, card: Card) -> None:
        super().__init__()
        self._put, self._kind, self._card = put, kind, card
        self._stages = 1 if kind == "f32" else 2  # Tiles in fp32 take twice the shared memory.
        # Recorded kernels rely on these three. Only weights that stay in place have a table.
        self._table = cache(self._new_table)
        self._codebook = cache(self._new_codebook)
        self._derived = WeakKeyDictionary[Places | Segments, dict[Hashable, Tensor]]()

    def launch(
        self, kernel: Any, grid: Sequence[int], *arguments: object, **constants: Any
    ) -> None:
        if all(grid):
            kernel[tuple(grid)](*addresses(arguments), **constants, **OPTIONS)

    def expand(self, source: int, size: int, out: int, rows: int, columns: int) -> None:
        grid = ceil_div(rows, PANEL_ROWS), ceil_div(columns, 64)
        self.launch(tiles.expand, grid, source, out, columns)

    def prepare(self, x: Tensor, format: Format, out: int) -> None:
        """Its rows are padded to whole groups."""
        self.launch(
            matmul.prepare, row_blocks(x), x, out, x.shape[1],
            rotates=format.rotated, kind=self._kind_for(format),
        )  # fmt: skip

    def matmul(
        self,
        x: Tensor,
        prepared: int,
        pairs: Sequence[tuple[Matrix, Tensor]],
        epilogue: Epilogue | None = None,
    ) -> None:
        for matrix, out in pairs:
            self._multiply_whole(x, prepared, matrix, own := out[:, matrix.span], 0)
            if epilogue:
                self.elementwise(epilogue.function, epilogue.operand[:, matrix.span], own, own)

    def add_low_rank(
        self, x: Tensor, updates: Sequence[AdapterRows], out: Tensor, spare: Tensor | None
    ) -> None:
        assert spare is not None
        for first, tokens, rank, format, down, up, scale in filter(attrgetter("scale"), updates):
            own, low = slice(first, first + tokens), spare.view(-1)[: tokens * rank].view(-1, rank)
            self._multiply_whole(x[own], 0, _one_slab(format, rank, x.shape[1], down), low, 0)
            self._multiply_whole(low, 0, _one_slab(format, out.shape[1], rank, up), out[own], scale)

    def grouped_matmul(
        self,
        x: Tensor,
        prepared: int,
        routing: Routing | None,
        groups: Sequence[ExpertRows],
        out: Tensor,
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
        self._multiply(x, prepared, like, out, len(records), tile, tables, 0)

    def per_head(self, slab: Matrix, narrow: Tensor, wide: Tensor, transposed: bool) -> None:
        head_rows = narrow.shape[1] // (heads := wide.shape[1] // slab.columns)
        parts = ceil_div(slab.columns, DEPTH) if transposed else ceil_div(head_rows, TILE_ROWS)
        touched = ceil_div(slab.span.stop, head_rows) - slab.first_row // head_rows
        self.launch(
            matmul.per_head, (ceil_div(len(wide), 16), parts, touched),
            narrow, wide, len(wide), slab.slabs[0], panel_bytes(slab.format, slab.columns),
            slab.first_row, slab.rows, heads, head_rows, slab.columns, self._codebook(slab.format),
            format=slab.format.code, kind=self._kind_for(slab.format), transposed=transposed,
        )  # fmt: skip

    def embed(
        self, format: Format, slab: int, lookups: Sequence[tuple[int, int]], out: Tensor
    ) -> None:
        grid = len(lookups), ceil_div(columns := out.shape[1], DEPTH)
        records = np.array([(slab, row, place) for place, row in lookups], np.int64)
        arguments = self._put(records), out, panel_bytes(format, columns), columns
        self.launch(matmul.embed, grid, *arguments, self._codebook(format), format=format.code)

    def copy(self, destination: int, source: int, size: int) -> None:
        self.launch(gradients.copy, [ceil_div(size, 4 * BLOCK)], destination, source, size // 4)

    def copy_rows(
        self, destination: int, to: Sequence[int], source: int, rows: Sequence[int], columns: int
    ) -> None:
        pairs = self._put(np.stack([to, rows], 1, dtype=np.int64))
        grid = len(rows), ceil_div(columns, BLOCK)
        self.launch(gradients.copy_rows, grid, destination, source, pairs, columns)

    def copy_columns(
        self, destination: int, to_stride: int, source: int, stride: int, rows: int, columns: int
    ) -> None:
        matrices = *(source, stride, 1) * 2, destination, to_stride, None, None
        self._apply("scale", (rows, columns), matrices, [1.0, 0.0, 0.0])

    def elementwise(
        self, function: ElementwiseFunction, x: Operand, y: Operand, out: Tensor
    ) -> None:
        matrices = *strided(x), *strided(y), out, out.stride(0), None, None
        self._apply(function.name, out.shape, matrices, function.floats)

    def rms_norm(self, x: Tensor, gain: Vector, epsilon: float, out: Tensor) -> None:
        arguments, runs = (x, gain.address, out, epsilon, gain.size), x.numel() // gain.size
        self.launch(rowwise.rms_norm, [runs], *arguments, **whole_row(gain.size))

    def rope(self, x: Tensor, table: Tensor, direction: int, out: Tensor) -> None:
        shape = x.shape[1], table.shape[1] // 2
        self.launch(rowwise.rope, row_blocks(x), x, table, float(direction), out, *shape)

    def combine(
        self, grouped: Tensor, routing: Routing, weights: Tensor | None, out: Tensor
    ) -> None:
        places, columns = self._put(np.array(routing.places, np.int32)), out.shape[1]
        weights = self._put(np.ones(len(places), np.float32)) if weights is None else weights
        shape = columns, grouped.shape[1] // columns
        self.launch(rowwise.combine, row_blocks(out), grouped, places, weights, out, *shape)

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
        bounds = self._table_for(places, _query_tiles, group, tile.queries)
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
        return self._share(np.array(slabs, np.int64))

    def _new_codebook(self, format: Format) -> Tensor | None:
        return self._share(codebooks.for_gpu(format.name)) if format.has_codebook else None

    def _share(self, values: np.ndarray) -> Tensor:
        table = self._put(values)
        table.cpu()  # Waits until it is there, since other streams will read it too.
        return table

    def _table_for(
        self, owner: Places | Segments, make: Callable[..., Any], *arguments: int
    ) -> Tensor:
        """Every layer of a pass shares it."""
        known = self._derived.setdefault(owner, {})
        if (key := (make, *arguments)) not in known:
            known[key] = self._put(np.array(make(owner, *arguments), np.int32))
        return known[key]

    def _apply(
        self, name: str, shape: Sequence[int], matrices: Sequence[object], floats: Sequence[float]
    ) -> None:
        rows, columns = shape
        self.launch(
            elementwise.apply, (rows, ceil_div(columns, BLOCK)), *matrices, columns,
            *floats,
            function=getattr(elementwise, name), backward=name.endswith("_gradient"),
        )  # fmt: skip

    def _multiply_whole(
        self, x: Tensor, prepared: int, matrix: Matrix, out: Tensor, scale: float
    ) -> None:
        """With a `scale`, adds that many times the result to `out`."""
        tile = matmul_tile(self._card, self._kind, len(x))
        tables = None, None, self._slabs(matrix)
        self._multiply(x, prepared, matrix, out, ceil_div(len(x), tile.tokens), tile, tables, scale)

    def _multiply(
        self,
        x: Tensor,
        prepared: int,
        matrix: Matrix,
        out: Tensor,
        count: int,
        tile: MatmulTile,
        tables: tuple[object, object, object],
        scale: float,
    ) -> None:
        """`count` tiles of tokens."""
        format, rows, columns, slab_rows, _, bias, first_row = matrix
        width = round_up(columns, GROUP_COLUMNS) if prepared else columns
        source, stride = (prepared, width) if prepared else (x.data_ptr(), x.stride(0))
        self.launch(
            matmul.matmul, (count, ceil_div(rows, tile.rows)),
            source, stride, out, out.stride(0), len(out), *tables, ceil_div(slab_rows, PANEL_ROWS),
            panel_bytes(format, columns), rows, width, bias and bias + 4 * first_row, float(scale),
            self._codebook(format),
            format=format.code, kind=self._kind_for(format), prepared=bool(prepared),
            aligned=source % 16 == stride % 4 == 0 and are_aligned(out), adds=bool(scale),
            even=width % 256 == 0,
            tile_rows=tile.rows, tile_tokens=tile.tokens, unroll=tile.unroll,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip


def _query_tiles(places: Places, group: int, size: int) -> list[tuple[int, int]]:
    return [
        (first, min(first + size, end * group))
        for begin, end in pairwise(places.bounds)
        for first in range(begin * group, end * group, size)
    ]


def _one_slab(format: Format, rows: int, columns: int, address: int) -> Matrix:
    return Matrix(format, rows, columns, round_up(rows, PANEL_ROWS), [address])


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


def whole_row(width: int) -> dict[str, int]:
    """The block of a program that reduces a row. It waits for memory once a block, so it takes a
    large one. Only the row's width decides, since the order of summation follows from it."""
    block = min(8 * BLOCK, next_power_of_2(width))
    return {"block": block, "num_warps": max(1, block // 512)}
