"""Starts the kernels of inference, other than matmuls and attention."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from triton import next_power_of_2

from outsize._native import MAX_RESIDUAL_STREAMS, PANEL_ROWS, Routing
from outsize.gpu.triton import elementwise, gradients, routing, rowwise, runs, tiles
from outsize.gpu.triton.launch_attention import AttentionLauncher
from outsize.gpu.triton.launch_matmul import MatmulLauncher
from outsize.gpu.triton.launcher import BLOCK, are_aligned, row_blocks
from outsize.kernels.types import (
    Choices,
    ElementwiseFunction,
    Operand,
    Prepared,
    Vector,
    strided,
)
from outsize.system.sizes import ceil_div


class ForwardTritonKernels(MatmulLauncher, AttentionLauncher):
    """A GPU's kernels for inference."""

    def expand(self, source: int, size: int, out: int, rows: int, columns: int) -> None:
        grid = ceil_div(rows, PANEL_ROWS), ceil_div(columns, 64)
        self.launch(tiles.expand, grid, source, out, columns)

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
        self.elementwise_for_matmul(function, x, y, out, None)

    def elementwise_for_matmul(
        self,
        function: ElementwiseFunction,
        x: Operand,
        y: Operand,
        out: Tensor,
        also: Prepared | None,
    ) -> None:
        matrices = *strided(x), *strided(y), out, out.stride(0), None, None
        self._apply(function.name, out.shape, matrices, function.floats, also)

    def rms_norm(self, x: Tensor, gain: Vector, epsilon: float, out: Tensor) -> None:
        self.rms_norm_for_matmul(x, gain, epsilon, out, None)

    def rms_norm_for_matmul(
        self, x: Tensor, gain: Vector, epsilon: float, out: Tensor, also: Prepared | None
    ) -> None:
        block, whole = next_power_of_2(gain.size), gain.address % 16 == gain.size % 4 == 0
        self.launch(
            rowwise.rms_norm, [x.numel() // gain.size],
            x, gain.address, out, also and also.address, epsilon,
            width=gain.size, block=block, aligned=whole and are_aligned(x, out), **self._form(also),
            num_warps=min(16, ceil_div(block, 512)), **self._dependent,
        )  # fmt: skip

    def rope(self, x: Tensor, table: Tensor, direction: int, out: Tensor) -> None:
        shape = x.shape[1], table.shape[1] // 2
        self.launch(rowwise.rope, row_blocks(x), x, table, float(direction), out, *shape)

    def mix_runs(self, weights: Tensor | None, x: Tensor, run: int, out: Tensor) -> None:
        if weights is None and out.shape[1] == 1 and x.shape[1] > MAX_RESIDUAL_STREAMS:
            self.launch(runs.sum_row, [len(x)], x, out, x.shape[1])
        else:
            shape = x.shape[1] // run, out.shape[1] // run, run
            self.launch(runs.mix_runs, row_blocks(out), weights, x, out, *shape)

    def sinkhorn(self, x: Tensor, size: int, rounds: int, epsilon: float, out: Tensor) -> None:
        self.launch(
            runs.sinkhorn, [len(x)], x, out, size, rounds, epsilon,
            block=MAX_RESIDUAL_STREAMS, num_warps=1,
        )  # fmt: skip

    def route(self, logits: Tensor, rule: Routing, per_expert: int, choices: Choices) -> None:
        weights, chosen, places, (sources, records, tile_tokens) = choices
        block, count = next_power_of_2(rule.experts), chosen.numel()
        self.launch(
            routing.route, [len(logits)], logits, per_expert, weights, chosen, places, sources,
            records if tile_tokens == 1 else None, rule.scale,
            experts=rule.experts, top_k=rule.top_k, normalise=rule.normalise, groups=rule.groups,
            kept=rule.top_groups, root_softplus=rule.root_softplus, hashed=rule.hashed,
            block=block, choices=next_power_of_2(rule.top_k), num_warps=1, **self._dependent,
        )  # fmt: skip
        if tile_tokens > 1:
            self.launch(
                routing.group, [rule.experts], chosen, places, sources, records, count, rule.top_k,
                tile_tokens, int(len(records) == count), **self._dependent,
            )  # fmt: skip

    def combine(
        self, grouped: Tensor, routing: Routing, weights: Tensor | None, out: Tensor
    ) -> None:
        places = self._put(np.array(routing.places, np.int32))
        weights = self._put(np.ones(len(places), np.float32)) if weights is None else weights
        self.add_combined(grouped, places, weights, None, out)

    def add_combined(
        self, grouped: Tensor, places: Tensor, weights: Tensor, factor: float | None, out: Tensor
    ) -> None:
        tokens, columns = out.shape
        self.launch(
            rowwise.combine, (tokens, ceil_div(columns, 256)),
            grouped, places, weights, out, columns, float(factor or 0),
            top_k=grouped.shape[1] // columns, adds=factor is not None, block=256, num_warps=2,
            **self._dependent,
        )  # fmt: skip

    def _apply(
        self,
        name: str,
        shape: Sequence[int],
        matrices: Sequence[object],
        floats: Sequence[float],
        also: Prepared | None = None,
    ) -> None:
        rows, columns = shape
        self.launch(
            elementwise.apply, (rows, ceil_div(columns, BLOCK)), *matrices, columns, *floats,
            also and also.address, function=getattr(elementwise, name),
            backward=name.endswith("_gradient"), **self._form(also), **self._dependent,
        )  # fmt: skip
