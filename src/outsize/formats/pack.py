"""Packs a format's scales and codes into panels. It only moves bytes, so nothing is rounded."""

from functools import cache

import numpy as np
import torch

from outsize.formats.interleaving import RowField, gguf_fields, gguf_nibble_run, interleave_rows
from outsize.formats.layouts import Format
from outsize.formats.unpack import decode
from outsize.system.sizes import ceil_div

_DISTINCT_GROUPS = 512


def interleave(
    format: Format, scales: np.ndarray, codes: np.ndarray, nibble_run: int = 0
) -> np.ndarray | None:
    """From each row's bytes of both. Gives None if they hold what is not a number."""
    parts = [np.ascontiguousarray(part).reshape(len(codes), -1) for part in (codes, scales)]
    sizes = zip(parts, (format.code_bytes, format.scale_bytes), strict=True)
    fields = [RowField(part.ctypes.data, part.shape[1], size, size) for part, size in sizes if size]
    columns = ceil_div(parts[0].shape[1], format.code_bytes) * format.group_columns
    return interleave_rows(format, fields, len(codes), columns, nibble_run)


def pack_gguf(format: Format, rows: np.ndarray) -> np.ndarray | None:
    """The same, from each row's blocks in a GGUF file."""
    rows = np.ascontiguousarray(rows).reshape(len(rows), -1)
    fields = gguf_fields(format, rows.ctypes.data, rows.shape[1])
    columns = rows.shape[1] // (format.scale_bytes + format.code_bytes) * format.group_columns
    return interleave_rows(format, fields, len(rows), columns, gguf_nibble_run(format))


def widen(data: np.ndarray, dtype: torch.dtype | None) -> np.ndarray:
    """From bytes to fp32. Torch could do it, but its threads would spin against the kernels'."""
    assert dtype
    size = dtype.itemsize
    if dtype in (torch.bfloat16, torch.float8_e8m0fnu):  # Both are cut out of an fp32.
        return (data.view(f"u{size}").astype(np.uint32) << (23, 16)[size - 1]).view(np.float32)
    return data.view(f"f{size}").astype(np.float32, copy=False)


def random_matrix(format: Format, rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """A packed matrix with values near 1, for trying kernels on every code of a format."""
    if format.dtype:
        values = torch.from_numpy(rng.standard_normal((rows, columns))).to(format.dtype)
        codes, scales = values.view(torch.uint8).numpy(), np.empty((rows, 0), np.uint8)
    else:
        groups = random_groups(format, rows * ceil_div(columns, format.group_columns), rng)
        scales, codes = (part.reshape(rows, -1) for part in groups)
    packed = interleave(format, scales, codes)
    assert packed is not None
    return packed


def random_groups(format: Format, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The scales and the codes of groups: random bytes, of which those with sane values stay."""
    kept = np.empty((0, format.scale_bytes + format.code_bytes), np.uint8)
    while len(kept) < min(count, _DISTINCT_GROUPS):
        data = rng.integers(256, size=(_DISTINCT_GROUPS, kept.shape[1]), dtype=np.uint8)
        scales, codes = np.split(data, [format.scale_bytes], 1)
        codes[np.isin(codes, _nan_codes(format))] = 0
        if format.scale_type.is_floating_point:
            sizes = rng.standard_normal((len(data), format.scales)) / _spread(format)
            scales[:] = torch.from_numpy(sizes).to(format.scale_type).view(torch.uint8).numpy()
            if format.has_zero_points:
                scales[:, 0] &= (1 << 8 * format.code_bytes // format.group_columns) - 1
        values = decode(format, torch.from_numpy(scales.copy()), torch.from_numpy(codes))
        sane = (values.abs() < 16) & ((values.abs() > 2.0**-60) | (values == 0))
        kept = np.concatenate([kept, data[sane.all(1).numpy()]])
    return np.split(kept[rng.integers(len(kept), size=count)], [format.scale_bytes], 1)


@cache
def _spread(format: Format) -> float:
    """Of a format's values under scales of 1."""
    codes = np.random.default_rng(0).integers(256, size=(64, format.code_bytes), dtype=np.uint8)
    ones = torch.ones(len(codes), format.scales).to(format.scale_type).view(torch.uint8)
    return float(decode(format, ones, torch.from_numpy(codes)).nan_to_num().std())


def _nan_codes(format: Format) -> list[int]:
    return [] if format.table is None else list(np.flatnonzero(np.isnan(format.table)).tolist())
