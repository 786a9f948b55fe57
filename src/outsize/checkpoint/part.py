"""One weight's rows, wherever they lie in a checkpoint's tensor."""

import math
from dataclasses import dataclass, replace

import numpy as np

from outsize.checkpoint.quantisation import Quantisation
from outsize.checkpoint.safetensors_file import StoredTensor, widen
from outsize.errors import ModelError
from outsize.formats.layouts import FP8, MXFP4, Format
from outsize.formats.scaled import pack_scaled
from outsize.memory.stack import Stack
from outsize.memory.weight import Role, Weight
from outsize.system.sizes import ceil_div

BLOCKS_SUFFIX = "_blocks"  # What MXFP4 adds to a tensor's name.
_SCALE_TYPES = {FP8: ("F32", "F16", "BF16", "F8_E8M0"), MXFP4: ("U8",)}


@dataclass(frozen=True)
class TensorSlice:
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
        if self.format is MXFP4:
            return self.tensor.name.removesuffix(BLOCKS_SUFFIX) + "_scales"
        return f"{self.tensor.name}_scale_inv" if self.format is FP8 else None

    @property
    def shift(self) -> float:
        return self.stack.shift

    @property
    def is_coded(self) -> bool:
        return self.scales is not None

    @property
    def row_bytes(self) -> int:
        return self.tensor.size // self._all_rows

    def with_scales(self, scales: StoredTensor) -> "TensorSlice":
        if self.format is MXFP4:
            _check_shape(scales, self.tensor.shape[:-1])
        else:
            _check_shape(scales, tuple(map(ceil_div, self.tensor.shape, self.block)))
        if scales.dtype not in (types := _SCALE_TYPES[self.format]):
            raise ModelError(f"{scales.name} in {scales.path} is {scales.dtype}, not {types[0]}.")
        return replace(self, scales=scales)

    def read(self, first: int, count: int) -> np.ndarray:
        """The bytes of each row."""
        matrix, rows = self.stack.locate(self.index, first, count)
        height = self.stack.matrix_rows
        if not self.stack.transposed:
            return read_rows(self.tensor, matrix * height + rows, self.row_bytes)
        size, columns = self.format.value_bytes, self.weight.shape[1]
        lines = np.empty((columns, rows[-1] + 1 - rows[0]), f"u{size}")
        start = matrix * height * columns + int(rows[0])
        self.tensor.read_lines(lines, start * size, height * size)
        return np.ascontiguousarray(lines.T[rows - rows[0]]).view(np.uint8)

    def read_coded(self, first: int, count: int) -> np.ndarray | None:
        """Those rows, packed in their own format. None if they hold what is not a number."""
        return pack_scaled(self.format, self.read(first, count), self._read_scales(first, count))

    def _read_scales(self, first: int, count: int) -> np.ndarray:
        """Those of each row, as `pack_scaled` takes them."""
        assert self.scales
        matrix, rows = self.stack.locate(self.index, first, count)
        rows = (matrix * self.stack.matrix_rows + rows) // self.block[0]
        data = read_rows(self.scales, rows, self.scales.size // math.prod(self.scales.shape[:-1]))
        if self.format is MXFP4:
            return data
        if self.scales.dtype == "F8_E8M0":
            values = (data.astype(np.uint32) << 23).view(np.float32)
        else:
            values = widen(data, self.scales.format)
        return values[:, np.arange(0, self.weight.shape[1], FP8.block_columns) // self.block[1]]

    @property
    def _all_rows(self) -> int:
        return self.stack.matrix_rows * len(self.stack.parts) // (len(self.stack.runs) or 1)


def parts_of(
    tensor: StoredTensor, stack: Stack, quantisation: Quantisation | None
) -> list[TensorSlice]:
    shape, (format, block) = stack.shape, quantisation or (None, (1, 1))
    is_matrix = stack.parts[0].role is not Role.VECTOR
    if format is MXFP4 and tensor.name.endswith(BLOCKS_SUFFIX) and tensor.dtype == "U8":
        groups = ceil_div(stack.parts[0].shape[1], 32)
        shape, stack = (shape[0], stack.matrix_rows, groups, 16), stack._replace(transposed=False)
    elif not (format is FP8 and tensor.dtype == "F8_E4M3" and is_matrix and len(shape) == 2):
        format = tensor.format
    _check_shape(tensor, shape)
    return [TensorSlice(tensor, format, stack, index, block) for index in range(len(stack.parts))]


def read_rows(tensor: StoredTensor, rows: np.ndarray, row_bytes: int) -> np.ndarray:
    """`rows` never descend."""
    span = np.empty((rows[-1] + 1 - rows[0], row_bytes), np.uint8)
    tensor.read_into(span.ravel().data, int(rows[0]) * row_bytes)
    return span if (np.diff(rows) == 1).all() else span[rows - rows[0]]


def _check_shape(tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ModelError(
            f"{tensor.name} in {tensor.path} has shape {list(tensor.shape)}, but config.json "
            f"implies {list(shape)}. Check that the two belong together."
        )
