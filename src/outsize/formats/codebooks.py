"""The IQ formats' tables, from the `gguf` library into the form that the kernels look up."""

import numpy as np

# Where a grid point's 16 bits hold each of its columns: see csrc/kernels/gguf_codebooks.h.
_SHIFTS = {4: [0, 8, 4, 12], 8: [0, 8, 2, 10, 4, 12, 6, 14]}


def tables(name: str) -> bytes:
    """A `Codebook` of csrc/kernels/kernels.h."""
    from gguf import quants  # Only these formats are worth its import.

    if name.startswith("iq4"):
        return np.array(quants.IQ4_NL.kvalues, np.int8).tobytes()
    kind = getattr(quants, name.upper())
    kind.init_grid()
    levels, values = np.array(kind.grid_map), np.zeros((2, 8), np.int8)
    points = np.searchsorted(levels, kind.grid.reshape(kind.grid_shape))
    if hasattr(kind, "delta"):
        values[:, : len(levels)] = levels / kind.delta + [[1], [-1]]
    else:
        values[:, : len(levels)] = levels // np.gcd.reduce(levels) * [[1], [-1]]
    grid = (points << _SHIFTS[points.shape[1]]).sum(1).astype("<u2")
    return values.tobytes() + bytes(grid)


def for_gpu(name: str) -> np.ndarray:
    """The table that a GPU's unpacker is given, in words."""
    return np.frombuffer(tables(name), np.int32).copy()
