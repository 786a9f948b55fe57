"""Starts the kernels of a recurrent layer."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from triton import next_power_of_2

from outsize.gpu.triton import convolution, delta_rule
from outsize.gpu.triton.launch_sampling import SamplingTritonKernels
from outsize.kernels.types import DeltaShape, Segments, States
from outsize.system.sizes import ceil_div

_COLUMNS = convolution.COLUMNS.value


class RecurrentTritonKernels(SamplingTritonKernels):
    """Adds the kernels of a Gated DeltaNet layer, and their gradients."""

    def convolve(self, x: Tensor, taps: int, width: int, states: States, out: Tensor) -> None:
        grid = len(states.segments.starts), ceil_div(x.shape[1], _COLUMNS)
        where = self._where(states.segments, states)
        self.launch(convolution.convolve, grid, x, taps, out, x.shape[1], width, *where)

    def delta_inputs(
        self, buffers: Sequence[Tensor], shape: DeltaShape, rates: int, biases: int
    ) -> None:
        self.launch(
            delta_rule.delta_inputs, (len(buffers[0]), shape.key_heads),
            *buffers, *[None] * (8 - len(buffers)), rates, biases, *shape,
            block=_block(shape), backward=len(buffers) == 8,
        )  # fmt: skip

    delta_inputs_gradient = delta_inputs

    def delta_rule(self, records: Tensor, shape: DeltaShape, states: States, out: Tensor) -> None:
        self._scan([records, None, out], shape, states.segments, states, delta_rule.RESULTS.value)

    def convolve_gradient(
        self, buffers: Sequence[Tensor], taps: int, width: int, runs: Segments, sums: int
    ) -> None:
        columns, records = buffers[0].shape[1], self._table_for(runs, Segments.records)
        self.launch(
            convolution.convolve_gradient, [ceil_div(columns, _COLUMNS)],
            *buffers, taps, sums, columns, width, records, len(runs.starts), num_stages=1,
        )  # fmt: skip

    def delta_rule_gradient(
        self, buffers: Sequence[Tensor], shape: DeltaShape, runs: Segments
    ) -> None:
        trunks = np.flatnonzero(np.array([*runs.starts, 0]) == 0).astype(np.int32)
        self._scan(buffers, shape, runs, None, delta_rule.ERRORS.value)
        self.launch(
            delta_rule.scan_back, (len(trunks) - 1, shape.value_heads),
            *buffers, *shape[1:], self._table_for(runs, Segments.records), self._put(trunks),
            block=_block(shape), num_warps=8, num_stages=1,
        )  # fmt: skip
        self._scan(buffers, shape, runs, None, delta_rule.QUERIES.value)

    def _scan(
        self,
        buffers: Sequence[Tensor | None],
        shape: DeltaShape,
        runs: Segments,
        states: States | None,
        writes: int,
    ) -> None:
        self.launch(
            delta_rule.scan, (len(runs.starts), shape.value_heads),
            *buffers, *shape[1:], *self._where(runs, states),
            block=_block(shape), writes=writes, num_warps=8, num_stages=1,
        )  # fmt: skip

    def _where(self, runs: Segments, states: States | None) -> list[object]:
        records = self._table_for(runs, Segments.records)
        if not (states and states.pages):
            return [records, None, None, None, 0, 1, 0]
        own = states.places
        return [records, own.positions, own.table_starts, own.page_table, *states[2:]]


def _block(shape: DeltaShape) -> int:
    return int(next_power_of_2(max(shape.key_dim, shape.value_dim, 2)))
