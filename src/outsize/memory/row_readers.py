"""Readers of single rows, for tables on the drive. The usual one is csrc/row_reader.h."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from itertools import accumulate
from typing import Protocol

import numpy as np

from outsize import _native
from outsize.memory.weight import Weight


class RowRequest(Protocol):
    """Rows that are on their way."""

    def result(self) -> np.ndarray:
        """Waits for them, and gives them in fp32."""


class RowReader(Protocol):
    """Reads the rows of one table, which are counted through all its parts."""

    def request(self, cpu: _native.Cpu, rows: np.ndarray, /) -> RowRequest: ...


# Gives the address of panels that hold a part's row, and its place in them. They are good until
# it is next called.
FindRow = Callable[[Weight, int], tuple[int, int]]


class SerialRowReader:
    """Reads one row after another, for sources that only Python can read. `finder` is called once
    for each request, so that what it gives may own a buffer."""

    def __init__(
        self, parts: Sequence[Weight], finder: Callable[[], FindRow], io: Executor
    ) -> None:
        self._parts, self._finder, self._io = parts, finder, io

    def request(self, cpu: _native.Cpu, rows: np.ndarray, /) -> RowRequest:
        return self._io.submit(self._read, cpu, rows)

    def _read(self, cpu: _native.Cpu, rows: np.ndarray) -> np.ndarray:
        find, columns = self._finder(), self._parts[0].shape[1]
        out, order = np.empty((len(rows), columns), np.float32), np.argsort(rows)
        for place, (part, row) in zip(order, locate_rows(self._parts, rows[order]), strict=True):
            cpu.unpack_row(part.format.code, *find(part, row), columns, out[place].ctypes.data)
        return out


def locate_rows(parts: Sequence[Weight], rows: np.ndarray) -> list[tuple[Weight, int]]:
    """The part that holds each of a table's rows, and its place there."""
    starts = np.array([0, *accumulate(part.shape[0] for part in parts)])
    numbers = np.searchsorted(starts, rows, "right") - 1
    pairs = zip(numbers.tolist(), (rows - starts[numbers]).tolist(), strict=True)
    return [(parts[number], row) for number, row in pairs]
