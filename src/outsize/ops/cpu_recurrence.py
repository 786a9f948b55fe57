"""The native kernels of a recurrent layer, in the form that a GPU's have."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from outsize import _native
from outsize.gpu.interface import DeltaShape


class Runs(NamedTuple):
    bounds: Sequence[int]
    starts: Sequence[int]


class CpuRecurrence:
    """`states` are those of `Sequences` in csrc/bindings/recurrence.cpp."""

    def __init__(self, cpu: _native.Cpu) -> None:
        self._cpu = cpu

    def convolve(
        self, x: Tensor, taps: int, width: int, states: Sequence[int], out: Tensor
    ) -> None:
        self._cpu.convolve(x.data_ptr(), x.shape[1], taps, width, states, out.data_ptr())

    def delta_inputs(
        self, buffers: Sequence[Tensor], shape: DeltaShape, rates: int, biases: int
    ) -> None:
        *inputs, out = map(Tensor.data_ptr, buffers)
        self._cpu.delta_inputs(shape, len(buffers[0]), [*inputs, rates, biases], out)

    def delta_rule(
        self, records: Tensor, shape: DeltaShape, states: Sequence[int], out: Tensor
    ) -> None:
        self._cpu.delta_rule(shape, records.data_ptr(), states, out.data_ptr())

    def convolve_gradient(
        self, buffers: Sequence[Tensor], taps: int, width: int, runs: Runs, sums: int
    ) -> None:
        (x, gradient, out), columns = map(Tensor.data_ptr, buffers), buffers[0].shape[1]
        self._cpu.convolve_gradient(
            x, columns, taps, width, runs.bounds, runs.starts, gradient, out, sums
        )

    def delta_inputs_gradient(
        self, buffers: Sequence[Tensor], shape: DeltaShape, rates: int, biases: int
    ) -> None:
        qkv, a, b, gradient, *outs = map(Tensor.data_ptr, buffers)
        inputs = qkv, a, b, rates, biases
        self._cpu.delta_inputs_gradient(shape, len(buffers[0]), inputs, gradient, outs)

    def delta_rule_gradient(self, buffers: Sequence[Tensor], shape: DeltaShape, runs: Runs) -> None:
        records, gradient, out = map(Tensor.data_ptr, buffers)
        self._cpu.delta_rule_gradient(shape, records, runs.bounds, runs.starts, gradient, out)
