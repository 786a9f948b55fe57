"""The IQ formats' tables, from the `gguf` library into the form that the kernels look up."""

import numpy as np

# Where a grid point's 16 bits hold each of its columns: see csrc/kernels/gguf_codebooks.h.
_SHIFTS = {4: [0, 8, 4, 12], 8: [0, 8, 2, 10, 4, 12, 6, 14]}
_GPU_SHIFTS = [0, 8, 16, 24, 4, 12, 20, 28]  # The same for 32 bits: low nibbles, and then high.


def tables(name: str) -> bytes:
    """A `Codebook` of csrc/kernels/kernels.h."""
    values, points = _read(name)
    grid = (points << _SHIFTS[points.shape[1]]).sum(1).astype("<u2")
    return values.tobytes() + bytes(grid)


def for_gpu(name: str) -> np.ndarray:
    """Four words of the values plus 128, and then a word for each point. With eight columns to a
    point there are at most four levels, so their negatives follow at once."""
    values, points = _read(name)
    if points.shape[1] == 8:
        values = np.tile(values[:, :4], (2, 1))
    grid = (points << _GPU_SHIFTS[: points.shape[1]]).sum(1).astype(np.int32)
    return np.concatenate([(values.ravel().view(np.uint8) ^ 128).view(np.int32), grid])


def _read(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Eight values for each sign, and for each point of the grid, which of them its columns have.
    The IQ4 formats have just 16 values."""
    from gguf import quants  # Only these formats are worth its import.

    if name.startswith("iq4"):
        return np.array(quants.IQ4_NL.kvalues, np.int8), np.empty((0, 4), int)
    kind = getattr(quants, name.upper())
    kind.init_grid()
    levels, values = np.array(kind.grid_map), np.zeros((2, 8), np.int8)
    if hasattr(kind, "delta"):
        values[:, : len(levels)] = levels / kind.delta + [[1], [-1]]
    else:
        values[:, : len(levels)] = levels // np.gcd.reduce(levels) * [[1], [-1]]
    return values, np.searchsorted(levels, kind.grid.reshape(kind.grid_shape))
