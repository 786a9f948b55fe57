"""Packs FP8 and MXFP4, which only moves their bytes."""

import numpy as np

from outsize._native import PANEL_ROWS
from outsize.formats.layouts import FP8, Format
from outsize.system.sizes import ceil_div


def pack_scaled(format: Format, codes: np.ndarray, scales: np.ndarray) -> np.ndarray | None:
    """Both have a row for each of the matrix's. Gives None for values that the kernels would not
    read rightly: NaNs, and scales so large that their weights are of no use."""
    if format is FP8:
        sound = ((codes & 0x7F) != 0x7F).all() and (np.abs(scales) < 2.0**100).all()
    else:
        sound = (scales < 127 + 100).all()
    if not sound:
        return None
    words, scales_each = (64, 1) if format is FP8 else (16, 2)
    blocks = ceil_div(codes.shape[1], 2 * words)

    def interleave(values: np.ndarray, each: int, kind: type) -> np.ndarray:
        size = np.dtype(kind).itemsize
        padded = np.zeros((len(values) + -len(values) % PANEL_ROWS, blocks * each * size), np.uint8)
        data = np.ascontiguousarray(values).view(np.uint8)
        padded[: len(data), : data.shape[1]] = data
        lanes: np.ndarray = padded.view(kind).reshape(-1, PANEL_ROWS, blocks, each)
        return np.ascontiguousarray(lanes.transpose(0, 2, 3, 1)).view(np.uint8)

    parts = interleave(scales, scales_each, scales.dtype.type), interleave(codes, words, np.uint16)
    return np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=2).ravel()
