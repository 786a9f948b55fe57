"""GGUF's quantised blocks. Packing only interleaves their bytes, so nothing is rounded again."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize._native import PANEL_ROWS
from outsize.formats.layouts import Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, Format


class BlockLayout(NamedTuple):
    columns: int
    size: int
    halves: slice  # Its f16 fields.


BLOCKS = {
    Q4_0: BlockLayout(32, 18, slice(0, 2)),
    Q4_1: BlockLayout(32, 20, slice(0, 4)),
    Q5_0: BlockLayout(32, 22, slice(0, 2)),
    Q5_1: BlockLayout(32, 24, slice(0, 4)),
    Q8_0: BlockLayout(32, 34, slice(0, 2)),
    Q4_K: BlockLayout(256, 144, slice(0, 4)),
    Q5_K: BlockLayout(256, 176, slice(0, 4)),
    Q6_K: BlockLayout(256, 210, slice(208, 210)),
}


def pack_blocks(format: Format, rows: np.ndarray) -> np.ndarray | None:
    """From each row's bytes. Gives None if a scale is not finite."""
    block = BLOCKS[format]
    together = format.block_columns // block.columns
    padded = np.pad(
        rows, ((0, -len(rows) % PANEL_ROWS), (0, -rows.shape[1] % (together * block.size)))
    )
    blocks = padded.reshape(len(padded), -1, together, block.size)
    halves = np.ascontiguousarray(blocks[..., block.halves])
    if not np.isfinite(halves.view(np.float16)).all():
        return None
    rest = (
        blocks[..., : block.halves.start]
        if block.halves.start
        else blocks[..., block.halves.stop :]
    )

    def interleave(values: np.ndarray, kind: type) -> np.ndarray:
        shape = len(padded) // PANEL_ROWS, PANEL_ROWS, blocks.shape[1], -1
        lanes: np.ndarray = (
            np.ascontiguousarray(values).view(kind).reshape(shape).transpose(0, 2, 3, 1)
        )
        return np.ascontiguousarray(lanes).view(np.uint8).reshape(shape[0], shape[2], -1)

    return np.concatenate([interleave(halves, np.uint16), interleave(rest, np.uint32)], 2).ravel()


def random_blocks(
    format: Format, rows: int, columns: int, random: np.random.Generator
) -> np.ndarray:
    """Each row's bytes, for trying kernels."""
    block = BLOCKS[format]
    blocks = random.integers(
        256, size=(rows, -(-columns // block.columns), block.size), dtype=np.uint8
    )
    halves = blocks[..., block.halves]
    scales = random.normal(
        0, 0.1 if block.columns == 32 else 0.002, (*halves.shape[:2], halves.shape[2] // 2)
    )
    halves[:] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def unpack_blocks(blocks: Tensor, format: Format) -> Tensor:
    """From [panel, block, byte] to [panel, block, row, column]."""
    block = BLOCKS[format]
    together = format.block_columns // block.columns
    cut = PANEL_ROWS * together * (block.halves.stop - block.halves.start)
    halves, data = (
        part.unflatten(2, (together, -1, PANEL_ROWS, unit))
        .transpose(3, 4)
        .flatten(4)
        .flatten(1, 2)
        .contiguous()
        for part, unit in zip(blocks.tensor_split([cut], 2), (2, 4), strict=True)
    )
    halves, data = halves.view(torch.float16).float(), data.int()
    return _values(halves, data, format)


def _values(halves: Tensor, data: Tensor, format: Format) -> Tensor:
    scales, offsets = halves[..., :1], halves[..., 1:]
    if format is Q6_K:
        codes = _fields(data[..., :128], 64, 4) + 16 * _fields(data[..., 128:192], 32, 2) - 32
        return codes.mul((scales * _signed(data[..., 192:])).repeat_interleave(16, 3))
    if format is Q8_0:
        return _signed(data).mul(scales)
    run = 32 if format in (Q4_K, Q5_K) else 16
    codes = _fields(data[..., -BLOCKS[format].columns // 2 :], run, 4)
    if format in (Q5_0, Q5_1, Q5_K):
        codes += 16 * (
            _fields(data[..., 12:44], 32, 1) if run == 32 else _fields(data[..., :4], 1, 1)
        )
    if format in (Q4_0, Q5_0):
        offsets = scales * (-8 if format is Q4_0 else -16)
    if format in (Q4_K, Q5_K):
        first, last = data[..., :8].unflatten(3, (2, 4)), _fields(data[..., 8:12], 4, 4)
        small = torch.cat([first & 63, last.view_as(first) + (first >> 6 << 4)], 4)
        scales, minima = (halves[..., None] * small).repeat_interleave(32, 4).unbind(3)
        offsets = -minima
    return codes.mul(scales).add(offsets)


def _fields(data: Tensor, run: int, bits: int) -> Tensor:
    """Each run of bytes gives all its lowest fields, and then all its next."""
    shifts = torch.arange(0, 8, bits, device=data.device)[:, None]
    return torch.flatten(data.unflatten(3, (-1, 1, run)) >> shifts & (1 << bits) - 1, 3)


def _signed(data: Tensor) -> Tensor:
    return (data ^ 128) - 128
