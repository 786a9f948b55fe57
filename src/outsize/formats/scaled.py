"""Packs codes that come with separate scales and zero points, as in safetensors checkpoints.

Those differ in their groups and their scales' types. Each goes into the smallest format that holds
it without loss, with a scale repeated where its group is wider than the format's.
"""

import numpy as np
import torch

from outsize.formats import layouts
from outsize.formats.layouts import NVFP4_SCALED, Format
from outsize.formats.pack import interleave
from outsize.system.sizes import ceil_div

_LARGEST_SCALE = 2.0**100  # The interleaver's limit, for scales that it sees only as integers.
_SYMMETRIC = {
    (4, torch.bfloat16): layouts.INT4_G32,
    (4, torch.float16): layouts.Q4_0,
    (8, torch.bfloat16): layouts.INT8_G32,
    (8, torch.float16): layouts.Q8_0,
}
SIGNED = layouts.INT8_G32, layouts.INT8_G128, layouts.Q8_0


def integer_format(bits: int, symmetric: bool, group: int, scales: torch.dtype) -> Format | None:
    """`group` is a multiple of 32 columns. Few formats have room for an fp32 scale."""
    if symmetric and bits == 8 and group % 128 == 0:
        return layouts.INT8_G128
    if scales is torch.float32:
        return None
    if symmetric and (bits == 8 or group % 64):
        return _SYMMETRIC[bits, scales]
    if group % 128 == 0:
        return layouts.UINT4_G128 if bits == 4 else layouts.UINT8_G128
    if bits == 8:
        return layouts.UINT8_G32
    return layouts.UINT4_G32 if group % 64 else layouts.UINT4_G64


def pack_scaled(
    format: Format, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | int, group: int
) -> np.ndarray | None:
    """From each row's codes, and its fp32 scales and zero points, one for each `group` columns.

    Nibbles are adjacent, and bytes are as the format has them. None if a value is not a number.
    """
    if not (np.abs(scales) < _LARGEST_SCALE).all():
        return None
    words, runs = scales.view(np.uint32), 2 if format.scale_type is torch.int16 else 1
    if format.has_zero_points:
        words = words | np.asarray(zeros, np.uint32)
    count = runs * ceil_div(codes.shape[1], format.code_bytes)
    words = words.take(np.arange(count) * (format.group_columns // runs) // group, 1, mode="clip")
    if runs == 2:
        pairs = words.reshape(len(words), -1, 2)
        rests = pairs >> 8 & 0xF0 | pairs & 15
        own = np.concatenate([pairs >> 16, rests[..., :1] | rests[..., 1:] << 8], 2).astype("u2")
    elif format.scale_type is torch.float16:
        own = words.view(np.float32).astype(np.float16)
    elif format.scale_type is torch.float8_e8m0fnu:
        own = (words >> 23).astype(np.uint8)
    else:
        own = (words >> 16).astype("u2") if format.scale_type is torch.bfloat16 else words
    return interleave(format, own.view(np.uint8), codes, -format.nibble_run)


def pack_nvfp4(
    codes: np.ndarray,
    scales: np.ndarray,
    factor: float,
    divides: bool = False,
    adjacent: bool = False,
) -> np.ndarray | None:
    """From each row's codes and E4M3 scales, and the tensor's own scale. Nibbles are `adjacent`, or
    lie as in GGUF."""
    if not 0 <= factor < _LARGEST_SCALE or (divides and factor == 0) or scales.max() >= 0x7F:
        return None
    rows, count = scales.shape
    small = np.zeros((rows, ceil_div(count, 16) * 16), np.uint8)
    small[:, :count] = scales
    words = np.full((rows, small.shape[1] // 16, 5), -factor if divides else factor, np.float32)
    words.view(np.uint32)[..., :4] = small.view(np.uint32).reshape(rows, -1, 4)
    return interleave(
        NVFP4_SCALED, words.view(np.uint8), codes, -adjacent * NVFP4_SCALED.nibble_run
    )
