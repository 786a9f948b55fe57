"""Describes formats and stored rows to the native interleaver, which turns rows into panels."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from outsize import _native
from outsize.formats.layouts import Format
from outsize.system.sizes import ceil_div

# `Widening` in csrc/interleaver.h.
_WIDENINGS = {
    None: 0,
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float8_e8m0fnu: 3,
}
# A scale's bits but the sign, and the least of them that is refused: what is not finite, and from
# 2**100, where weights are of no use and the kernels misread them.
_UNSOUND_SCALES = {
    torch.float32: (0x7FFFFFFF, 227 << 23),
    torch.bfloat16: (0x7FFF, 227 << 7),
    torch.float16: (0x7FFF, 0x7C00),
    torch.float8_e8m0fnu: (0xFF, 227),
    torch.float8_e4m3fn: (0x7F, 0x7F),
}

NativeLayout = tuple[int, int, int, int, int, int, int, list[int]]


class RowField(NamedTuple):
    """A matrix's codes, or one part of its scales, as they are stored. Group `g` of row `r` has
    `size` bytes at `start + r // rows * row_stride + g // groups * group_stride`. A last group that
    the end of its row cuts short is padded with zeros."""

    start: int
    row_stride: int
    group_stride: int
    size: int
    rows: int = 1
    groups: int = 1
    widen: torch.dtype | None = None  # The type of a single scale that becomes an fp32.
    xor: int = 0  # The bits to flip in each scale once widened, or in each four bytes of codes.

    def native(self) -> tuple[int, int, int, int, int, int, int, int]:
        start, row_stride, group_stride, size, rows, groups, widen, xor = self
        return start, row_stride, group_stride, size, rows, groups, _WIDENINGS[widen], xor


@cache
def native_layout(format: Format) -> NativeLayout:
    """`BlockLayout` in csrc/interleaver.h."""
    mask, limit = _UNSOUND_SCALES.get(format.scale_type, (0, 1))
    table = np.empty(0) if format.table is None else format.table
    scales, codes = (format.scale_bytes, format.scale_type.itemsize), format.code_bytes
    nan_codes = np.flatnonzero(np.isnan(table)).tolist()
    return format.groups, *scales, codes, format.lane_bytes, mask, limit, nan_codes


def gguf_fields(format: Format, start: int, row_bytes: int) -> list[RowField]:
    """Of rows of GGUF's blocks, or of plain floats."""
    scales, codes = format.scale_bytes, format.code_bytes
    last = format.gguf and format.gguf.scales_last
    fields = [RowField(start + (0 if last else scales), row_bytes, scales + codes, codes)]
    if scales:
        fields.append(RowField(start + (codes if last else 0), row_bytes, scales + codes, scales))
    return fields


def gguf_nibble_run(format: Format) -> int:
    return 16 if format.gguf and format.gguf.reorder else 0


def interleave_rows(
    format: Format, fields: Sequence[RowField], rows: int, columns: int, nibble_run: int = 0
) -> np.ndarray | None:
    """Packs rows that are in memory, so each field's `start` is an address. The codes come first.
    Gives None if they hold what is not a number."""
    packed = np.empty(format.matrix_bytes(rows, columns), np.uint8)
    given, groups = [field.native() for field in fields], ceil_div(columns, format.group_columns)
    layout, out = native_layout(format), packed.ctypes.data
    return packed if _native.interleave(layout, given, groups, nibble_run, rows, out) else None
