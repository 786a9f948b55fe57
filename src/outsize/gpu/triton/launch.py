"""Divides each call among programs, and starts them."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from triton import next_power_of_2

from outsize._native import PANEL_ROWS, Gating, Routing
from outsize.formats.layouts import F16, F32, Format
from outsize.gpu.draws import Draw
from outsize.gpu.interface import VALUE_BLOCK, Group, Matrix, Pages, Places
from outsize.gpu.triton import attention, products, rowwise, sampling, tiles
from outsize.gpu.triton.launch_recurrence import TritonRecurrence
from outsize.sizes import ceil_div

# The compiler may not fuse what it likes, or each shape of tile could round in its own way.
OPTIONS = {"enable_fp_fusion": False}
TILE_ROWS, DEPTH, BLOCK = products.TILE_ROWS.value, tiles.DEPTH.value, rowwise.BLOCK.value


class ForwardTritonKernels(TritonRecurrence):
    """`put` copies an array to the device. `kind` is what products round their operands to,
    unless the weights are in f16."""

    def __init__(self, put: Callable[[np.ndarray], Tensor], kind: str = "bf16") -> None:
        super().__init__(put)
        self._kind = kind
        self._stages = 1 if kind == "f32" else 2  # Tiles in fp32 take twice the shared memory.
        # Recorded kernels rely on these two. Only weights that stay in place have a table.
        self._table = cache(self._new_table)
        self._tiles = WeakKeyDictionary[Places, dict[int, Tensor]]()

    def launch(
        self, kernel: Any, grid: Sequence[int], *arguments: object, **constants: Any
    ) -> None:
        if all(grid):
            kernel[tuple(grid)](*addresses(arguments), **constants, **OPTIONS)

    def expand(self, source: int, size: int, out: int, rows: int, columns: int) -> None:
        grid = ceil_div(rows, PANEL_ROWS), ceil_div(columns, 64)
        self.launch(tiles.expand, grid, source, out, columns)

    def rotate(self, x: Tensor, out: Tensor) -> None:
        self.launch(products.rotate, row_blocks(out), x, out, x.shape[1])

    def matmul(self, x: Tensor, matrix: Matrix, out: Tensor, scale: float = 0) -> None:
        slabs, size = self._slabs(matrix), _tile_tokens(len(x))
        self._multiply(x, matrix, out, ceil_div(len(x), size), size, (None, None, slabs), scale)

    def grouped_matmul(
        self, x: Tensor, routing: Routing | None, groups: Sequence[Group], out: Tensor
    ) -> None:
        size = _tile_tokens(sum(end - start for _, start, end in groups) // len(groups))
        records = [
            (first, end, matrix.bias, *matrix.slabs)
            for matrix, start, end in groups
            for first in range(start, end, size)
        ]
        sources = routing and self._put(np.array(routing.sources, np.int32))
        tables = sources, self._put(np.array(records, np.int64)), None
        self._multiply(x, groups[0].matrix, out, len(records), size, tables, 0)

    def per_head(
        self, slab: Matrix, first_row: int, narrow: Tensor, wide: Tensor, transposed: bool
    ) -> None:
        head_rows = narrow.shape[1] // (heads := wide.shape[1] // slab.columns)
        parts = ceil_div(slab.columns, DEPTH) if transposed else ceil_div(head_rows, TILE_ROWS)
        touched = ceil_div(first_row + slab.rows, head_rows) - first_row // head_rows
        self.launch(
            products.per_head, (ceil_div(len(wide), 16), parts, touched),
            narrow, wide, len(wide), slab.slabs[0], first_row, slab.rows, heads, head_rows,
            slab.columns,
            format=slab.format.code, kind=self._kind_for(slab.format), transposed=transposed,
        )  # fmt: skip

    def embed(self, format: Format, lookups: np.ndarray, out: Tensor) -> None:
        grid = len(lookups), ceil_div(columns := out.shape[1], DEPTH)
        self.launch(products.embed, grid, self._put(lookups), out, columns, format=format.code)

    def rms_norm(self, x: Tensor, gain: int, epsilon: float, out: Tensor) -> None:
        block = min(BLOCK, next_power_of_2(width := x.shape[1]))
        self.launch(rowwise.rms_norm, [len(x)], x, gain, out, epsilon, width, block=block)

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
        self.launch(rowwise.log_softmax, [len(x)], x, out, x.shape[1])

    def sample(self, logits: Tensor, logprobs: Tensor, draws: Sequence[Draw], out: Tensor) -> None:
        keys = np.concatenate([draw.key for draw in draws]).view(np.int64)
        factors = np.array(
            [draw.temperature and 1 / draw.temperature for draw in draws], np.float32
        )
        tables = self._put(keys), self._put(factors)
        self.launch(sampling.sample, [len(out)], logits, logprobs, *tables, out, logits.shape[1])

    def attention(
        self, buffers: Sequence[Tensor], pages: Pages, places: Places, scale: float, sinks: int
    ) -> None:
        (q, k, v, out, softmax), cache, format = buffers, pages.cache, pages.format
        group, dims = q.shape[1] // k.shape[1], (cache.head_dim, cache.value_dim)
        bounds = self._query_tiles(places, group)
        arrays = places.positions, places.table_starts, places.page_table
        where = *arrays, pages.address, pages.stride, pages.start, pages.until
        self.launch(
            attention.write_kv, (len(q), cache.kv_heads), k, v, *where, *dims,
            format=format.code, groups=next_power_of_2(ceil_div(max(dims), 32)),
        )  # fmt: skip
        self.launch(
            attention.attend, (len(bounds), cache.kv_heads, ceil_div(cache.value_dim, VALUE_BLOCK)),
            q, out, softmax, sinks, bounds, *where, group, *dims, cache.window, scale,
            format=format.code, kind=self._kind_for_scores(format),
            width=max(16, min(VALUE_BLOCK, next_power_of_2(cache.value_dim))), num_stages=1,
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
        matrix: Matrix,
        out: Tensor,
        count: int,
        size: int,
        tables: tuple[object, object, object],
        scale: float,
    ) -> None:
        """`count` tiles of `size` tokens."""
        format, rows, _, slab_rows, slabs, bias = matrix
        slab_rows = min(slab_rows, rows)
        self.launch(
            products.matmul, (count, len(slabs) * ceil_div(slab_rows, TILE_ROWS)),
            x, x.stride(0), out, out.stride(0), len(out), *tables, slab_rows, rows, x.shape[1],
            bias, float(scale),
            format=format.code, kind=self._kind_for(format), tile_tokens=size,
            num_stages=self._stages,
        )  # fmt: skip

    def _query_tiles(self, places: Places, group: int) -> Tensor:
        """Every layer of a pass shares them."""
        known, size = self._tiles.setdefault(places, {}), attention.QUERIES.value
        if group not in known:
            bounds = [
                (first, min(first + size, end * group))
                for begin, end in pairwise(places.bounds)
                for first in range(begin * group, end * group, size)
            ]
            known[group] = self._put(np.array(bounds, np.int32))
        return known[group]


def addresses(arguments: Sequence[object]) -> list[object]:
    """Kernels take those in place of tensors, and 0 for what is absent."""
    return [x.data_ptr() if isinstance(x, Tensor) else 0 if x is None else x for x in arguments]


def _tile_tokens(tokens: int) -> int:
    return 16 if tokens <= 32 else 128


def row_blocks(x: Tensor) -> tuple[int, int]:
    return len(x), ceil_div(x.shape[1], BLOCK)
