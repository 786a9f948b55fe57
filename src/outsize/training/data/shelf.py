"""Numbered records in temporary files, so that they need not fit in memory."""

import os
import struct
import tempfile
from pathlib import Path

_END, _SPAN = struct.Struct("q"), struct.Struct("2q")


class RecordFile:
    def __init__(self, folder: Path) -> None:
        self._values, self._ends = (tempfile.TemporaryFile(dir=folder) for _ in range(2))  # noqa: SIM115
        self._size = 0
        self._ends.write(_END.pack(0))

    def append(self, record: bytes) -> None:
        self._size += self._values.write(record)
        self._ends.write(_END.pack(self._size))

    def __getitem__(self, number: int) -> bytes:
        self._values.flush()
        self._ends.flush()
        start, end = _SPAN.unpack(os.pread(self._ends.fileno(), _SPAN.size, _END.size * number))
        return os.pread(self._values.fileno(), end - start, start)

    def close(self) -> None:
        self._values.close()
        self._ends.close()
