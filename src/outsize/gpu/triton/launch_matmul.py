"""Starts the kernels that read weights."""

from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor

from outsize._native import GROUP_COLUMNS, MOST_FUSED_WEIGHTS, PANEL_ROWS
from outsize.formats import codebooks
from outsize.formats.layouts import Format
from outsize.gpu.triton import elementwise, matmul
from outsize.gpu.triton.launcher import Launcher, are_aligned, row_blocks
from outsize.gpu.triton.prepared import prepare
from outsize.gpu.triton.tiles import DEPTH as TILE_DEPTH
from outsize.gpu.triton.tuning import Card, MatmulShape, MatmulTile, Tiles, matmul_tile
from outsize.kernels.types import (
    AdapterRows,
    ElementwiseFunction,
    Epilogue,
    ExpertTable,
    Grouping,
    Lookups,
    Matrix,
    Prepared,
    Put,
    many_rows,
    token_class,
)
from outsize.system.sizes import ceil_div, round_up

TILE_ROWS, DEPTH = matmul.TILE_ROWS.value, TILE_DEPTH.value
_Function = tuple[str | None, Sequence[float]]  # An element-wise one's name, and its constants.
_NO_FUNCTION = None, (0.0, 0.0, 0.0)


class MatmulLauncher(Launcher):
    """Matmuls and lookups. `tiles` has the tile of each shape that has been met or tuned."""

    def __init__(self, put: Put, kind: str, card: Card, tiles: Tiles | None = None) -> None:
        super().__init__(put, kind, card)
        self._tiles = {} if tiles is None else tiles
        # Recorded kernels rely on these two. Only weights that stay in place have a table.
        self._table = cache(self._new_table)
        self._codebook = cache(self._new_codebook)
        # With no limit given, ptxas spills a register or two to stay under a round number of them.
        self._registers = {"maxnreg": 255} if card.capability and not card.has_warpgroups else {}

    def prepare(self, x: Tensor, format: Format, out: int) -> None:
        form = self._form(Prepared(format, out))
        self.launch(prepare, row_blocks(x), x, out, x.shape[1], **form, **self._dependent)

    def matmul(
        self,
        x: Tensor,
        prepared: int,
        pairs: Sequence[tuple[Matrix, Tensor]],
        epilogue: Epilogue | None = None,
    ) -> None:
        if epilogue:
            function = epilogue.function.name, epilogue.function.floats
            for pair in pairs:
                self._multiply(x, prepared, [pair], function, epilogue.operand)
            return
        formats = list(dict.fromkeys(matrix.format for matrix, _ in pairs))
        for first in range(0, len(formats), 2):
            own = formats[first : first + 2]
            self._multiply(x, prepared, [p for each in own for p in pairs if p[0].format is each])

    def gated_matmul(
        self,
        x: Tensor,
        prepared: int,
        matrices: Sequence[Matrix],
        function: ElementwiseFunction,
        out: Tensor,
        also: Prepared | None,
    ) -> None:
        pairs = [(matrix, out) for matrix in reversed(matrices)]
        self._multiply(x, prepared, pairs, (function.name, function.floats), None, also)

    def add_low_rank(
        self, x: Tensor, updates: Sequence[AdapterRows], out: Tensor, spare: Tensor | None
    ) -> None:
        assert spare is not None
        for first, tokens, rank, format, down, up, scale in filter(attrgetter("scale"), updates):
            own, low = slice(first, first + tokens), spare.view(-1)[: tokens * rank].view(-1, rank)
            self._multiply(x[own], 0, [(_one_slab(format, rank, x.shape[1], down), low)])
            pair = _one_slab(format, out.shape[1], rank, up), out[own]
            self._multiply(low, 0, [pair], ("add", (float(scale), 0.0, 0.0)), out[own])

    def grouped_mlp(
        self,
        x: Tensor,
        prepared: int,
        grouping: Grouping,
        experts: ExpertTable,
        function: ElementwiseFunction,
        buffers: Sequence[Tensor],
    ) -> None:
        (inner, room, out), (gate, up, down) = buffers, experts.matrices
        columns = [experts.addresses.data_ptr() + 8 * start for start in experts.starts]

        def multiply(
            number: int,
            inputs: tuple[Tensor, int, Tensor | None],
            out: Tensor,
            function: _Function = _NO_FUNCTION,
            other: Tensor | None = None,
            also: Prepared | None = None,
        ) -> None:
            (x, prepared, sources), matrix = inputs, experts.matrices[number]
            gated, tokens = bool(also) and other is None, max(grouping.tile_tokens, 16)
            shape = MatmulShape(
                matrix.format.name,
                min(matrix.rows << gated, many_rows(tokens)),
                matrix.columns,
                tokens,
                bool(prepared),
                gated,
                True,
            )
            tile = self._tile(shape)
            source, stride, width = _input(x, prepared)
            aligned = matrix.rows % 16 == width % 16 == source % 16 == stride % 4 == 0
            self.launch(
                matmul.grouped_matmul,
                (ceil_div(matrix.rows, tile.rows >> gated), len(grouping.tiles)),
                source, stride, width, *self._layout([matrix]),
                other, *function[1], also and also.address, grouping.tiles, sources,
                columns[number], columns[0], 8 * experts.addresses.shape[1], matrix.rows, out,
                **self._constants(matrix.format, prepared, aligned, width, function, also),
                gated=gated, **_tile_constants(tile),
            )  # fmt: skip

        inputs, gating = (x, prepared, grouping.sources), (function.name, function.floats)
        if is_apart := (gate.format, gate.slab_rows) != (up.format, up.slab_rows):
            multiply(0, inputs, inner)
            if gate.format.input_form != up.format.input_form:
                assert not up.format.rotated
                inputs = x, 0, grouping.sources
        also = Prepared(down.format, room.data_ptr())
        multiply(1, inputs, inner, gating, inner if is_apart else None, also)
        multiply(2, (inner, also.address, None), out)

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

    def embed(self, format: Format, slab: int, lookups: Lookups, out: Tensor) -> None:
        self.embed_all(format, [(slab, lookups)], out)

    def embed_all(self, format: Format, slabs: Sequence[tuple[int, Lookups]], out: Tensor) -> None:
        records = np.array([(slab, row, at) for slab, own in slabs for at, row in own], np.int64)
        grid = len(records), ceil_div(columns := out.shape[1], DEPTH)
        arguments = self._put(records), out, panel_bytes(format, columns), columns
        self.launch(matmul.embed, grid, *arguments, self._codebook(format), format=format.code)

    def _multiply(
        self,
        x: Tensor,
        prepared: int,
        pairs: Sequence[tuple[Matrix, Tensor]],
        function: _Function = _NO_FUNCTION,
        other: Tensor | None = None,
        also: Prepared | None = None,
    ) -> None:
        """One launch, for matrices of one format and then perhaps a second. A `function` with no
        `other` operand gets that from the second matrix."""
        first, last = pairs[0][0], pairs[-1][0]
        tokens, gated = x.shape[0], function[0] is not None and other is None
        source, stride, width = _input(x, prepared)
        aligned, targets = width % 16 == source % 16 == stride % 4 == 0, list[object]()
        for matrix, out in pairs:
            _, rows, _, _, _, bias, first_row = matrix
            start, step = out.data_ptr() + 4 * first_row, out.stride(0)
            aligned &= rows % 16 == start % 16 == step % 4 == 0
            targets += self._slabs(matrix), bias and bias + 4 * first_row, rows, start, step
        operand = (0, 0)
        if other is not None:
            operand = other.data_ptr() + 4 * first.first_row, other.stride(0)
            aligned &= are_aligned(other)
        leading = sum(matrix.format is first.format for matrix, _ in pairs)
        is_mixed, total = leading < len(pairs), sum(matrix.rows for matrix, _ in pairs)
        formats = first.format.name + f"+{last.format.name}" * is_mixed
        sizes = min(total, many_rows(tokens)), first.columns, token_class(tokens)
        tile = self._tile(MatmulShape(formats, *sizes, bool(prepared), gated))
        layout = self._layout([matrix for matrix, _ in pairs[:leading]])
        last_layout = self._layout([m for m, _ in pairs[leading:]]) if is_mixed else layout
        counts = [ceil_div(matrix.rows, tile.rows >> gated) for matrix, _ in pairs]
        self.launch(
            matmul.matmul, (ceil_div(tokens, tile.tokens), counts[0] if gated else sum(counts)),
            source, stride, tokens, width, *layout, *last_layout, sum(counts[:leading]), *operand,
            *function[1], also and also.address, *targets,
            *[0] * (5 * (MOST_FUSED_WEIGHTS - len(pairs))),
            **self._constants(first.format, prepared, aligned, width, function, also),
            gated=gated, last_format=last.format.code if is_mixed else None,
            **_tile_constants(tile),
        )  # fmt: skip

    def _layout(self, matrices: Sequence[Matrix]) -> tuple[int, int, Tensor | None]:
        """Their panels in a slab, a panel's bytes, and their codebook. With one format and width,
        all that take several slabs are cut alike."""
        format, slab_rows = matrices[0].format, max(each.slab_rows for each in matrices)
        assert all(each.slab_rows >= min(slab_rows, each.rows) for each in matrices)
        size = panel_bytes(format, matrices[0].columns)
        return ceil_div(slab_rows, PANEL_ROWS), size, self._codebook(format)

    def _tile(self, shape: MatmulShape) -> MatmulTile:
        if shape not in self._tiles:
            self._tiles[shape] = matmul_tile(self._card, self._kind, shape)
        return self._tiles[shape]

    def _constants(
        self,
        format: Format,
        prepared: int,
        aligned: bool,
        width: int,
        function: _Function,
        also: Prepared | None,
    ) -> dict[str, Any]:
        return {
            "format": format.code,
            "kind": self._kind_for(format),
            "prepared": bool(prepared),
            "aligned": aligned,
            "even": width % 256 == 0,
            "function": function[0] and getattr(elementwise, function[0]),
            **self._form(also),
            **self._dependent,
            **self._registers,
        }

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


def panel_bytes(format: Format, columns: int) -> int:
    return format.matrix_bytes(PANEL_ROWS, columns)


def _input(x: Tensor, prepared: int) -> tuple[int, int, int]:
    """Its address, the floats from one row to the next, and its columns."""
    if prepared:
        return prepared, (width := round_up(x.shape[1], GROUP_COLUMNS)), width
    return x.data_ptr(), x.stride(0), x.shape[1]


def _tile_constants(tile: MatmulTile) -> dict[str, int]:
    names = "tile_rows", "tile_tokens", "unroll", "num_warps", "num_stages", "flipped"
    return dict(zip(names, tile, strict=True))


def _one_slab(format: Format, rows: int, columns: int, address: int) -> Matrix:
    return Matrix(format, rows, columns, round_up(rows, PANEL_ROWS), [address])
