"""One weight's rows, wherever they lie in a checkpoint's tensor."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from outsize.checkpoint.quantisation import Quantisation
from outsize.checkpoint.safetensors_file import TORCH_DTYPES, StoredTensor
from outsize.errors import ModelError
from outsize.formats.layouts import Format
from outsize.formats.pack import interleave, widen
from outsize.memory.stack import Stack
from outsize.memory.weight import Weight
from outsize.system.sizes import ceil_div


@dataclass(frozen=True)
class TensorSlice:
    """A weight in a safetensors file: the part at `index` of a tensor's `stack`."""

    tensor: StoredTensor
    format: Format
    stack: Stack
    index: int
    block: tuple[int, int]
    scales: StoredTensor | None = None

    @property
    def weight(self) -> Weight:
        return self.stack.parts[self.index]

    @property
    def scales_name(self) -> str | None:
        if (form := self.format.safetensors) is None:
            return None
        return self.tensor.name.removesuffix(form.codes_suffix) + form.scales_suffix

    def with_scales(self, scales: StoredTensor) -> "TensorSlice":
        form, shape = self.format.safetensors, self.tensor.shape
        assert form
        shape = shape[:-1] if form.codes_suffix else tuple(map(ceil_div, shape, self.block))
        _check_shape(scales, shape)
        if scales.dtype not in (types := form.scales_dtypes):
            raise ModelError(f"{scales.name} in {scales.path} is {scales.dtype}, not {types[0]}.")
        return replace(self, scales=scales)

    def read_vector(self) -> np.ndarray:
        values = widen(self._read(0, self.weight.shape[0]), self.format.dtype)
        return values + self.stack.shift if self.stack.shift else values

    def read(self, first: int, count: int) -> np.ndarray | None:
        """Rows of floats as they are, and codes packed. None if those hold what is not a number."""
        data = self._read(first, count)
        if self.scales is None:
            return data
        matrix, rows = self.stack.locate(self.index, first, count)
        rows = (matrix * self.stack.matrix_rows + rows) // self.block[0]
        scales = self.scales.read_rows(rows, self.scales.size // math.prod(self.scales.shape[:-1]))
        if self.format.scale_type is torch.float32:
            scales = widen(scales, TORCH_DTYPES[self.scales.dtype])
        groups = np.arange(0, self.weight.shape[1], self.format.group_columns)
        return interleave(self.format, scales.take(groups // self.block[1], 1).view(np.uint8), data)

    def _read(self, first: int, count: int) -> np.ndarray:
        """The bytes of each row."""
        stack, height = self.stack, self.stack.matrix_rows
        matrix, rows = stack.locate(self.index, first, count)
        if not stack.transposed:
            all_rows = height * len(stack.parts) // (len(stack.runs) or 1)
            return self.tensor.read_rows(matrix * height + rows, self.tensor.size // all_rows)
        size, columns = self.format.value_bytes, self.weight.shape[1]
        start, length = matrix * height * columns + int(rows[0]), int(rows[-1] + 1 - rows[0])
        lines = self.tensor.read_lines(start * size, columns, length * size, height * size)
        return np.ascontiguousarray(lines.view(f"u{size}").T[rows - rows[0]]).view(np.uint8)


def parts_of(
    tensor: StoredTensor, stack: Stack, quantisation: Quantisation | None
) -> list[TensorSlice]:
    if quantisation and quantisation.holds(tensor, stack):
        (format, form, block), shape = quantisation, stack.shape
        if form.codes_suffix:
            groups = ceil_div(stack.parts[0].shape[1], format.group_columns)
            shape = shape[0], stack.matrix_rows, groups, format.code_bytes
            stack = stack._replace(transposed=False)
    else:
        format, block, shape = tensor.format, (1, 1), stack.shape
    _check_shape(tensor, shape)
    return [TensorSlice(tensor, format, stack, index, block) for index in range(len(stack.parts))]


def _check_shape(tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ModelError(
            f"{tensor.name} in {tensor.path} has shape {list(tensor.shape)}, but config.json "
            f"implies {list(shape)}. Check that the two belong together."
        )
