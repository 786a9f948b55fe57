"""Products with a matrix for each head, on the native kernels."""

from enum import IntEnum

from torch import Tensor

from outsize import _native
from outsize._native import PANEL_ROWS
from outsize.memory.weight import Slab
from outsize.ops.interface import PerHead


class Result(IntEnum):
    """`HeadResult` in csrc/heads.h."""

    NARROW = 0
    WIDE = 1
    WEIGHT = 2


def multiply_heads(
    cpu: _native.Cpu,
    result: Result,
    layer: PerHead,
    slab: Slab,
    address: int,
    narrow: Tensor,
    wide: Tensor,
    fresh: bool = False,
) -> None:
    """`narrow` has a column for each row of the weight, and `wide` each head's columns."""
    (rows, columns), format, heads = layer.weight.shape, layer.weight.format, layer.heads
    assert narrow.shape == (len(wide), rows)
    assert wide.shape[1] == heads * columns
    cpu.multiply_heads(
        result, format.code, address, format.matrix_bytes(PANEL_ROWS, columns),
        slab.first_row, slab.rows, heads, rows // heads, columns, len(wide),
        narrow.data_ptr(), wide.data_ptr(), fresh,
    )  # fmt: skip
