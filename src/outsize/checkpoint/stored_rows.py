"""Where a matrix's rows lie in a checkpoint, in the terms that the native reader takes."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outsize.formats.interleaving import RowField
from outsize.memory.stack import Stack


class StoredRows(NamedTuple):
    """A matrix that needs only interleaving. Its row `r` is the stored row `first + order[r]`.

    `fields` are its codes, and then the parts of a group's scales, each with its file.
    """

    fields: Sequence[tuple[Path, RowField]]
    first: int = 0
    order: np.ndarray | None = None  # None if its rows are consecutive.
    nibble_run: int = 0  # How its codes are reordered: see csrc/interleaver.h.


def rows_in(stack: Stack, index: int) -> tuple[int, np.ndarray | None]:
    """The `first` and the `order` of a stack's part, unless that is transposed."""
    runs, rows = stack.runs or (1,), stack.parts[index].shape[0]
    matrix, turn = divmod(index, len(runs))
    first = matrix * stack.matrix_rows
    if len(runs) == 1 or runs[turn] >= rows:
        return first + sum(runs[:turn]), None
    return first, _taking_turns(rows, runs[turn], sum(runs), sum(runs[:turn]))


@lru_cache(16)
def _taking_turns(rows: int, run: int, period: int, start: int) -> np.ndarray:
    """All experts share one array."""
    rounds, rests = np.divmod(np.arange(rows), run)
    return np.asarray(rounds * period + start + rests)
