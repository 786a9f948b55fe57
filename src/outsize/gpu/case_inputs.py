"""What the checks of a GPU's kernels are made of."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize import _native
from outsize._native import Routing
from outsize.formats.layouts import Format
from outsize.formats.pack import random_matrix
from outsize.gpu.device import Device
from outsize.kernels.interface import Kernels
from outsize.kernels.types import Matrix, Operand, Prepared, Vector
from outsize.system.sizes import ceil_div, round_up


class CaseInputs:
    """Random inputs on a device. Each instance gives the same ones."""

    def __init__(self, device: Device) -> None:
        self.cpu, self.random = _native.Cpu("portable", 1), np.random.default_rng(0)
        self._device, self._held = device, list[Tensor]()

    def put(self, values: np.ndarray) -> Tensor:
        self._held.append(memory := self._device.allocate(values.nbytes))
        return memory.copy_(torch.from_numpy(values.ravel().view(np.uint8)))

    def table(self, values: np.ndarray) -> Tensor:
        return self._device.put(values)

    def finish(self) -> None:
        self._device.compute.mark().wait()

    def normal(self, *shape: int) -> Tensor:
        values = self.random.standard_normal(shape, np.float32)
        return self.put(values).view(torch.float32).view(shape)

    def packed(self, format: Format, rows: int, columns: int) -> np.ndarray:
        return random_matrix(format, rows, columns, self.random)

    def matrix(self, format: Format, rows: int, columns: int, slab_rows: int) -> Matrix:
        sizes = (min(slab_rows, rows - first) for first in range(0, rows, slab_rows))
        slabs = [self.put(self.packed(format, size, columns)).data_ptr() for size in sizes]
        return Matrix(format, rows, columns, slab_rows, slabs, self.normal(rows).data_ptr())

    def large_matrix(self, format: Format, rows: int, columns: int) -> Matrix:
        """It repeats one small slab."""
        slab = self.matrix(format, 48, columns, 48).slabs
        return Matrix(format, rows, columns, 48, [*slab] * ceil_div(rows, 48), self.vector(rows)[0])

    def integers(self, values: np.ndarray) -> Tensor:
        kind = torch.int64 if values.dtype == np.int64 else torch.int32
        return self.put(values).view(kind).view(values.shape)

    def room_to_prepare(self, out: Tensor, format: Format | None) -> Prepared | None:
        return Prepared(format, self.normal(*out.shape).data_ptr()) if format else None

    def with_prepared(self, kernels: Kernels, out: Tensor, also: Prepared | None) -> list[Tensor]:
        """Only a matmul can read a result's prepared form, so that adds one's result."""
        if also is None:
            return [out]
        matrix, read = self.matrix(also.format, 16, out.shape[1], 16), self.normal(len(out), 16)
        kernels.matmul(out, also.address, [(matrix._replace(bias=0), read)])
        return [out, read]

    def inputs(
        self, kernels: Kernels, format: Format, tokens: int, columns: int, always: bool = True
    ) -> tuple[Tensor, int]:
        """A matmul's input and its prepared form: `always`, or only where it must have one."""
        x, prepared = self.normal(tokens, columns), self.normal(tokens, round_up(columns, 32))
        if not (always or format.rotated):
            return x, 0
        kernels.prepare(x, format, prepared.data_ptr())
        return x, prepared.data_ptr()

    def vector(self, size: int) -> Vector:
        return Vector(self.normal(size).data_ptr(), size)

    def operands(self, rows: int, columns: int) -> list[tuple[Operand, Operand]]:
        """Two matrices whose rows lie apart, a column with a row, and a number with a matrix."""
        x, y = self.normal(2, rows, columns + 3)[..., 2:-1]
        return [(x, y), (self.normal(rows, 1), self.vector(columns)), (self.vector(1), y)]

    def routing(self, tokens: int) -> Routing:
        """Two of three experts."""
        routing, logits = Routing(3, 2, True, 0, 0, 1), self.random.random((tokens, 3), np.float32)
        weights = np.empty((tokens, 2), np.float32)
        self.cpu.route(routing, logits.ctypes.data, 0, tokens, weights.ctypes.data)
        return routing


class Case(NamedTuple):
    """A problem for one kernel. `run` gives all that it wrote."""

    kernel: str
    label: str
    run: Callable[[Kernels, CaseInputs], Tensor | list[Tensor]]
    rounds: bool = False  # Whether the kernel rounds its operands, where the reference does not.
