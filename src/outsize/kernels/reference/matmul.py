"""The kernels that read a weight's slabs, or add to its gradient's."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from outsize._native import GROUP_COLUMNS, PANEL_ROWS
from outsize.formats.layouts import F32, Format
from outsize.formats.unpack import expand, unpack
from outsize.kernels.reference.base import AddressedKernels
from outsize.kernels.types import AdapterRows, Epilogue, Matrix, Segments
from outsize.system.sizes import round_up


class MatmulKernels(AddressedKernels):
    """Matmuls and lookups, and their gradients."""

    def expand(self, source: int, size: int, out: int, rows: int, columns: int) -> None:
        """From a compressed slab to one in bf16. Only a GPU needs it."""
        plain = expand(self._view(source, size).cpu(), rows, columns)
        self._view(out, len(plain)).copy_(plain)

    def prepare(self, x: Tensor, format: Format, out: int) -> None:
        """Rounds `x` and lays it out as this device's matmuls with weights in `format` read it.
        Quantised weights need that. The reference reads `x` itself."""

    def matmul(
        self,
        x: Tensor,
        prepared: int,
        pairs: Sequence[tuple[Matrix, Tensor]],
        epilogue: Epilogue | None = None,
    ) -> None:
        """Writes x @ matrix.T + bias to each matrix's `span` of the columns of its result.
        `prepared` is the address of what `prepare` made of `x`, or 0."""
        for matrix, out in pairs:
            result = torch.cat([x @ slab.T for slab in self._slabs_of(matrix)], 1)
            if matrix.bias:
                result += self._floats(matrix.bias, matrix.span.stop)[matrix.span]
            if epilogue:
                result = epilogue.function.in_torch(epilogue.operand[:, matrix.span], result)
            out[:, matrix.span] = result

    def add_low_rank(
        self, x: Tensor, updates: Sequence[AdapterRows], out: Tensor, spare: Tensor | None
    ) -> None:
        """Adds scale * x @ down.T @ up.T. A GPU needs `spare` room as wide as any rank."""
        for first, tokens, rank, format, down, up, scale in updates:
            low = x[first : first + tokens] @ self._values(format, down, rank, x.shape[1]).T
            out[first : first + tokens] += (
                scale * low @ self._values(format, up, out.shape[1], rank).T
            )

    def project(self, x: Tensor, factor: int, scale: float, low: Tensor, fresh: bool) -> None:
        """Adds scale * x @ factor.T to `low`, if not `fresh`. This and the next two are for a
        factor of plain floats, with a row for each column of `low`."""
        rows = self._floats(factor, low.shape[1] * x.shape[1]).view(-1, x.shape[1])
        low.copy_(scale * x @ rows.T + (0 if fresh else low))

    def add_expanded(self, low: Tensor, factor: int, out: Tensor) -> None:
        """Adds low @ factor."""
        out += low @ self._floats(factor, low.shape[1] * out.shape[1]).view(-1, out.shape[1])

    def factor_gradient(
        self, low: Tensor, x: Tensor, segments: Segments, sums: int, fresh: bool
    ) -> None:
        """Adds low.T @ x to `sums`, if not `fresh`."""
        total = self._floats(sums, low.shape[1] * x.shape[1])
        total.copy_((low.T @ x).flatten() + (0 if fresh else total))

    def per_head(self, slab: Matrix, narrow: Tensor, wide: Tensor, transposed: bool) -> None:
        """One slab's share of narrow = wide @ matrix.T for each head, or if `transposed`, of
        wide = narrow @ matrix. Slabs come in order."""
        (values,) = self._slabs_of(slab)
        for first, last, head, begins in _heads(slab, narrow, wide):
            matrix = values[first - slab.first_row : last - slab.first_row]
            if transposed:
                head.copy_(narrow[:, first:last] @ matrix + (0 if begins else head))
            else:
                narrow[:, first:last] = head @ matrix.T

    def embed(
        self, format: Format, slab: int, lookups: Sequence[tuple[int, int]], out: Tensor
    ) -> None:
        """Each lookup is a row of `out`, and the row of the slab that it gets."""
        for place, row in lookups:
            panel = slab + format.matrix_bytes(row - row % PANEL_ROWS, out.shape[1])
            out[place] = self._values(format, panel, PANEL_ROWS, out.shape[1])[row % PANEL_ROWS]

    def input_gradient(self, gradient: Tensor, matrix: Matrix, out: Tensor, fresh: bool) -> None:
        """Adds the matrix's `span` of `gradient` times the matrix to `out`, if not `fresh`."""
        parts = gradient[:, matrix.span].split(matrix.slab_rows, 1)
        terms = (part @ slab for part, slab in zip(parts, self._slabs_of(matrix), strict=True))
        out.copy_(sum(terms, torch.zeros_like(out) if fresh else out))

    def weight_gradient(
        self, gradient: Tensor, x: Tensor, segments: Segments, slab: int, fresh: bool
    ) -> None:
        """The same for gradient.T @ x, and a slab in f32. The rows of `gradient` may lie apart."""
        rows, columns = gradient.shape[1], x.shape[1]
        padded = functional.pad(
            gradient.T @ x, (0, -columns % GROUP_COLUMNS, 0, -rows % PANEL_ROWS)
        )
        panels = padded.view(-1, PANEL_ROWS, round_up(columns, GROUP_COLUMNS))
        sums = self._floats(slab, F32.matrix_bytes(rows, columns) // 4)
        sums.copy_(panels.mT.flatten() + (0 if fresh else sums))

    def per_head_gradient(
        self, slab: Matrix, narrow: Tensor, wide: Tensor, segments: Segments, fresh: bool
    ) -> None:
        """The same for each head's narrow.T @ wide."""
        for first, last, head, _ in _heads(slab, narrow, wide):
            panels = slab.slabs[0] + F32.matrix_bytes(first - slab.first_row, slab.columns)
            self.weight_gradient(narrow[:, first:last], head, segments, panels, fresh)

    def embedding_gradient(
        self, gradient: Tensor, places: Sequence[int], rows: Sequence[int], slab: int
    ) -> None:
        """Adds those `places` of `gradient` to those `rows` of a slab in f32."""
        chosen = functional.one_hot(torch.tensor(rows, device=gradient.device)).float()
        self.weight_gradient(chosen, gradient[list(places)], Segments((), ()), slab, False)

    def _values(self, format: Format, slab: int, rows: int, columns: int) -> Tensor:
        return unpack(self._view(slab, format.matrix_bytes(rows, columns)), format, rows, columns)

    def _slabs_of(self, matrix: Matrix) -> Iterator[Tensor]:
        values = lru_cache(1)(self._values)  # A check repeats one slab, to make a large matrix.
        for slab, first in zip(matrix.slabs, range(0, matrix.rows, matrix.slab_rows), strict=True):
            rows = min(matrix.slab_rows, matrix.rows - first)
            yield values(matrix.format, slab, rows, matrix.columns)


def _heads(slab: Matrix, narrow: Tensor, wide: Tensor) -> Iterator[tuple[int, int, Tensor, bool]]:
    """For each head in a slab: its range of rows, its part of `wide`, and whether it begins."""
    heads, start, end = wide.unflatten(1, (-1, slab.columns)), slab.first_row, slab.span.stop
    size = narrow.shape[1] // heads.shape[1]
    for first, last in pairwise([start, *range(start - start % size + size, end, size), end]):
        yield first, last, heads[:, first // size], first % size == 0
