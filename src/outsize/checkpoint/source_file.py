"""Reads slabs from a checkpoint's own files. csrc/source_reader.h does the usual cases."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import numpy as np

from outsize import _native
from outsize.checkpoint.locator import AnyPart
from outsize.checkpoint.source import FileStamp
from outsize.errors import DamagedError, ModelError
from outsize.formats.interleaving import gguf_fields, interleave_rows, native_layout
from outsize.formats.layouts import Format
from outsize.memory.arena import Arena
from outsize.memory.drive import ReadPattern, SlabSource, item_name
from outsize.memory.row_readers import FindRow, RowReader, SerialRowReader
from outsize.memory.weight import Role, Slab, Weight
from outsize.reporting.timeline import Span
from outsize.system.sizes import MIB, ceil_div

CONVERTED_BYTES = 2 * MIB  # What Python converts at a time.

# A part's number, its first row and its rows, and the size with padding: `SourceSlab` in C++.
Rows = tuple[int, int, int, int]


class SourceIndex(_native.SourceIndex):
    """Where parts of a checkpoint lie, each under a number, and the checksums of those read."""

    def __init__(self, parts: Iterable[AnyPart], stamp: Callable[[Path], FileStamp]) -> None:
        super().__init__()
        self.converted: dict[int, AnyPart] = {}  # Those that take more than interleaving.
        self.stamps: dict[Path, FileStamp] = {}
        files, layouts = dict[Path, int](), dict[Format, int]()
        orders: dict[int, tuple[int, np.ndarray]] = {}  # By identity, so each is kept alive.

        def file(path: Path) -> int:
            if (number := files.get(path)) is None:
                *version, drive = self.stamps[path] = stamp(path)
                inode, size, mtime, ctime = version
                name = os.fsencode(path.resolve())
                number = files[path] = self.add_file(name, (inode, size, mtime, ctime), drive)
            return number

        for part in parts:
            format, is_vector = part.format, part.weight.role is Role.VECTOR
            if is_vector or (rows := part.stored_rows()) is None:
                self.converted[self.add_converted([file(x.path) for x in part.tensors])] = part
                continue
            if format not in layouts:
                layouts[format] = self.add_layout(native_layout(format))
            if rows.order is not None and id(rows.order) not in orders:
                orders[id(rows.order)] = self.add_order(rows.order.tolist()), rows.order
            self.add_matrix(
                layouts[format],
                [file(path) for path, _ in rows.fields],
                [field.native() for _, field in rows.fields],
                ceil_div(part.weight.shape[1], format.group_columns),
                rows.nibble_run,
                rows.first,
                -1 if rows.order is None else orders[id(rows.order)][0],
            )


class SourceFile(SlabSource):
    """The slabs of a checkpoint that is used where it lies, as a packed model would hold them.

    `numbers` has each weight's part in the index. A rank's `parts` of weights begin at their rows.
    """

    def __init__(
        self,
        index: SourceIndex,
        pattern: ReadPattern,
        numbers: Mapping[str, int] | None = None,
        parts: Iterable[Weight] = (),
    ) -> None:
        super().__init__()
        self._index, self._numbers, self._depth = index, numbers or {}, pattern.depth
        self._first_rows = {slab: part.first_row for part in parts for slab in part.slabs}
        self._reader = _native.SourceReader(index, pattern.request_bytes, pattern.depth)
        self._converting = threading.Lock()  # Its copies are in the reserve only once.

    def read(self, slab: Slab, address: int) -> None:
        self.read_rows(self._rows(slab), address, slab.name)

    def read_rows(self, rows: Rows, address: int, name: str) -> None:
        if (part := self._index.converted.get(rows[0])) is None:
            return self._reader.read(address, [rows], name)
        try:
            return self._read_converted(part, rows, address, name)
        except DamagedError:  # Like any read, it is tried twice.
            return self._read_converted(part, rows, address, name)

    def fetch_rows(self, rows: Rows, address: int, name: str) -> Future[None]:
        return self.io.submit(self.read_rows, rows, address, name)

    def numbered(self, items: Sequence[Sequence[Slab]]) -> _native.ItemSource:
        converted, left = self._index.converted, dict[int, Sequence[Slab]]()
        others = _native.PythonSource(lambda item, address: self.fetch_all(left[item], address))
        source = _native.SourceItems(self._reader, others)
        for number, slabs in enumerate(items):
            rows = list(map(self._rows, slabs))
            if any(each[0] in converted for each in rows):
                left[number], rows = slabs, []
            source.add(rows, item_name(slabs))
        return source

    def close(self) -> None:
        super().close()
        self._reader.close()

    def _open_table(self, parts: Sequence[Weight]) -> RowReader:
        index, numbers = self._index, [self._numbers[part.name] for part in parts]
        if not index.converted.keys().isdisjoint(numbers):
            return SerialRowReader(parts, partial(self._row_converter, parts), self.io)
        reader = _native.RowReader(parts[0].shape[1], self._depth)
        for part, number in zip(parts, numbers, strict=True):
            reader.add_stored(part.name, part.format.code, part.shape[0], index, number)
        return reader

    def _row_converter(self, parts: Sequence[Weight]) -> FindRow:
        room = Arena(max(part.row_bytes(1) for part in parts))

        def convert(part: Weight, row: int) -> tuple[int, int]:
            number, size = self._numbers[part.name], part.row_bytes(1)
            if stored := self._index.converted.get(number):
                _convert(stored, row, 1, room.address, size)
                self._index.check_files(number)
            else:
                self.read_rows((number, row, 1, size), room.address, part.name)
            return room.address, 0

        return convert

    def _rows(self, slab: Slab) -> Rows:
        first = slab.first_row + self._first_rows.get(slab, 0)
        return self._numbers[slab.name], first, slab.rows, slab.size

    def _read_converted(self, part: AnyPart, rows: Rows, address: int, name: str) -> None:
        number, first, count, size = rows
        try:
            with self._converting, Span("disk", "read", size):
                _convert(part, first, count, address, size)
        except ModelError as error:
            self._index.check_files(number)
            raise DamagedError(str(error)) from error
        self._index.check(rows, address, name)


def _convert(part: AnyPart, first: int, count: int, address: int, size: int) -> None:
    format, end = part.format, address + size

    def write(data: np.ndarray) -> int:
        assert address + data.nbytes <= end
        data = np.ascontiguousarray(data)
        ctypes.memmove(address, data.ctypes.data, data.nbytes)
        return address + data.nbytes

    if part.weight.role is Role.VECTOR:
        address = write(part.read_vector().ravel()[first : first + count])
    else:
        columns, panel = part.weight.shape[1], _native.PANEL_ROWS
        step = max(1, CONVERTED_BYTES // format.matrix_bytes(panel, columns)) * panel
        for done in range(0, count, step):
            data = part.read(first + done, rows := min(step, count - done))
            if data is not None and not format.scales:
                floats = np.ascontiguousarray(data)
                fields = gguf_fields(format, floats.ctypes.data, floats.nbytes // rows)
                data = interleave_rows(format, fields, rows, columns)
            if data is None:
                raise ModelError(
                    f"{part.tensor.name} in {part.tensor.path} holds values that are not finite. "
                    "Check the checkpoint."
                )
            address = write(data)
    ctypes.memset(address, 0, end - address)
