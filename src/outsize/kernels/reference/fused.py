"""Several kernels' work in one, which saves a GPU launches. Each has the bits of its parts.

With `also`, a result is written a second time, as `prepare` would.
"""

from collections.abc import Sequence

from torch import Tensor

from outsize.formats.layouts import Format
from outsize.kernels.reference.attention import AttentionKernels
from outsize.kernels.reference.matmul import MatmulKernels
from outsize.kernels.reference.rowwise import RowwiseKernels
from outsize.kernels.types import (
    ElementwiseFunction,
    Epilogue,
    Lookups,
    Matrix,
    Operand,
    Pages,
    Places,
    Prepared,
    Turning,
    Vector,
)


class FusedKernels(MatmulKernels, AttentionKernels, RowwiseKernels):
    """Their definitions by the plain kernels."""

    def embed_all(self, format: Format, slabs: Sequence[tuple[int, Lookups]], out: Tensor) -> None:
        for slab, lookups in slabs:
            self.embed(format, slab, lookups, out)

    def rms_norm_for_matmul(
        self, x: Tensor, gain: Vector, epsilon: float, out: Tensor, also: Prepared
    ) -> None:
        self.rms_norm(x, gain, epsilon, out)
        self.prepare(out, *also)

    def elementwise_for_matmul(
        self, function: ElementwiseFunction, x: Operand, y: Operand, out: Tensor, also: Prepared
    ) -> None:
        self.elementwise(function, x, y, out)
        self.prepare(out, *also)

    def gated_matmul(
        self,
        x: Tensor,
        prepared: int,
        matrices: Sequence[Matrix],
        function: ElementwiseFunction,
        out: Tensor,
        also: Prepared | None,
    ) -> None:
        """function(gate(x), up(x)), for two whole matrices that differ only in their values."""
        (gate, up), gates = matrices, out.new_empty(out.shape)
        self.matmul(x, prepared, [(gate, gates)])
        self.matmul(x, prepared, [(up, out)], Epilogue(function, gates))
        if also:
            self.prepare(out, *also)

    def rotary_attention(
        self,
        buffers: Sequence[Tensor],
        pages: Pages,
        places: Places,
        scale: float,
        sinks: int,
        spare: Tensor | None,
        turning: Turning,
        also: Prepared | None,
    ) -> None:
        """`attention`, on queries and keys after their `turning`."""
        table, gains, epsilon, queries = turning
        turned = queries, buffers[1].new_empty(buffers[1].shape)
        for number, (x, out) in enumerate(zip(buffers, turned, strict=False)):
            if gains:
                self.rms_norm(x, gains[number], epsilon, out)
            else:
                out.copy_(x)
            leading = out.view(len(x), -1, pages.cache.head_dim)[..., : table.shape[1]]
            own = leading.flatten(1).contiguous()
            self.rope(own, table, 1, result := own.new_empty(own.shape))
            leading.copy_(result.view_as(leading))
        self.attention([*turned, *buffers[2:]], pages, places, scale, sinks, spare)
        if also:
            self.prepare(buffers[3], *also)
