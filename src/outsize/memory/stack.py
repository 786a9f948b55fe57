"""How a checkpoint's tensor is made of weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outsize.memory.weight import Weight


class Stack(NamedTuple):
    """One or more matrices, end to end. With `runs`, each matrix is that many of the parts, which
    take turns to give it a run of rows. A vector counts as a matrix of one column."""

    shape: tuple[int, ...]
    parts: Sequence[Weight]
    runs: Sequence[int] = ()
    transposed: bool = False  # Whether each matrix is stored column by column.
    shift: float = 0  # What is added to a vector's stored values.
    integer: bool = False  # Whether a vector is stored as integers. It is then never trained.
    frozen: bool = False  # Whether it is a buffer, which no gradient changes either.
    values: Sequence[int] = ()  # Those of a constant, which has no parts.

    @classmethod
    def of(
        cls, count: int, parts: Sequence[Weight], runs: Sequence[int] = (), transposed: bool = False
    ) -> "Stack":
        rows, *columns = parts[0].shape
        shape = (rows * len(parts) // count, *columns)[:: -1 if transposed else 1]
        return cls((count, *shape), parts, runs, transposed)

    @classmethod
    def constant(cls, values: Sequence[int]) -> "Stack":
        """Integers that follow from the config. A checkpoint may lack them, but not have others."""
        return cls((len(values),), (), integer=True, values=values)

    @property
    def matrix_rows(self) -> int:
        return sum(part.shape[0] for part in self.parts[: len(self.runs) or 1])

    def locate(self, part: int, first: int, count: int) -> tuple[int, np.ndarray]:
        """Which matrix holds `count` rows of a part, and which rows of that they are."""
        runs = self.runs or [1]
        matrix, turn = divmod(part, len(runs))
        rounds, rests = np.divmod(np.arange(first, first + count), runs[turn])
        return matrix, rounds * sum(runs) + sum(runs[:turn]) + rests
