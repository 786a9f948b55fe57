"""Packs a format's scales and codes into panels. It only moves bytes, so nothing is rounded."""

import numpy as np
import torch

from outsize._native import PANEL_ROWS
from outsize.formats.layouts import Format
from outsize.formats.unpack import decode
from outsize.system.sizes import ceil_div

_LARGEST_SCALE = 2.0**100  # Beyond it, weights are of no use, and the kernels misread them.


def interleave(format: Format, scales: np.ndarray, codes: np.ndarray) -> np.ndarray | None:
    """From each row's bytes of both. Gives None if they hold what is not a number."""
    sound = (np.abs(widen(scales, format.scale_type)) < _LARGEST_SCALE).all()
    if not sound or any((codes == code).any() for code in _nan_codes(format)):
        return None
    panels = ceil_div(len(codes), PANEL_ROWS)
    blocks = ceil_div(codes[0].size, format.groups * format.code_bytes)

    def lanes(data: np.ndarray, group_bytes: int, lane_bytes: int) -> np.ndarray:
        padded = np.zeros((panels * PANEL_ROWS, blocks * format.groups * group_bytes), np.uint8)
        padded[: len(data), : data[0].size] = data.reshape(len(data), -1)
        by_row = padded.view(f"u{lane_bytes}").reshape(panels, PANEL_ROWS, blocks, -1)
        by_lane = np.ascontiguousarray(by_row.transpose(0, 2, 3, 1))
        return by_lane.view(np.uint8).reshape(panels, blocks, -1)

    first = lanes(scales, format.scale_bytes, format.scale_type.itemsize)
    return np.concatenate([first, lanes(codes, format.code_bytes, format.lane_bytes)], 2).ravel()


def pack_gguf(format: Format, rows: np.ndarray) -> np.ndarray | None:
    """The same, from each row's blocks in a GGUF file."""
    assert format.gguf
    blocks = rows.reshape(len(rows), -1, format.scale_bytes + format.code_bytes)
    if format.gguf.scales_last:
        codes, scales = np.split(blocks, [format.code_bytes], 2)
    else:
        scales, codes = np.split(blocks, [format.scale_bytes], 2)
    return interleave(format, scales, format.gguf.reorder(codes) if format.gguf.reorder else codes)


def widen(data: np.ndarray, dtype: torch.dtype | None) -> np.ndarray:
    """From bytes to fp32. Torch could do it, but its threads would spin against the kernels'."""
    assert dtype
    size = dtype.itemsize
    if dtype in (torch.bfloat16, torch.float8_e8m0fnu):  # Both are cut out of an fp32.
        return (data.view(f"u{size}").astype(np.uint32) << (23, 16)[size - 1]).view(np.float32)
    return data.view(f"f{size}").astype(np.float32, copy=False)


def random_matrix(format: Format, rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """A packed matrix with values near 1, for trying kernels on every code of a format."""
    shape = rows, ceil_div(columns, format.group_columns)
    if format.dtype:
        values = torch.from_numpy(rng.standard_normal((rows, columns))).to(format.dtype)
        codes, scales = values.view(torch.uint8).numpy(), np.empty((rows, 0), np.uint8)
    else:
        codes = rng.integers(256, size=(*shape, format.code_bytes), dtype=np.uint8)
        codes[np.isin(codes, _nan_codes(format))] = 0
        unscaled = decode(format, torch.ones(*shape, format.scales), torch.from_numpy(codes))
        spread = torch.from_numpy(rng.standard_normal((*shape, format.scales)))
        factors = (spread / unscaled.std()).to(format.scale_type)
        scales = factors.view(torch.uint8).numpy()
    packed = interleave(format, scales, codes)
    assert packed is not None
    return packed


def _nan_codes(format: Format) -> list[int]:
    return [] if format.table is None else list(np.flatnonzero(np.isnan(format.table)).tolist())
