"""Appends tensors to a packed model's weights file, one slab in memory at a time."""

import os
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from outsize import _native
from outsize.checkpoint.locator import AnyPart
from outsize.checkpoint.manifest import PackedTensor
from outsize.errors import ModelError
from outsize.formats.layouts import F32, Format
from outsize.memory.drive import checksum
from outsize.memory.weight import ALIGNMENT, Role, Slab, Weight
from outsize.reporting.timeline import Span
from outsize.system.sizes import MIB, round_up

WIDENED_BYTES = 4 * MIB  # The fp32 rows that are quantised at a time.
# Fills an array with so many of a part's rows from the first, as panels of its own format.
ReadRows = Callable[[int, int, np.ndarray], None]


class SlabWriter:
    """Packs weights into slabs, and appends those to a file."""

    def __init__(self, file: BinaryIO, cpu: _native.Cpu) -> None:
        self._file = file
        self._cpu = cpu
        self._buffers = [np.empty(0, np.uint8)] * 3

    def append(
        self, part: AnyPart, read: ReadRows, weight: Weight, on_write: Callable[[int], object]
    ) -> PackedTensor:
        offset, checksums, sizes = self._file.tell(), [], []
        for slab in weight.slabs:
            data = self._pack(part, read, weight, slab)
            with Span("wait", "transfer"), Span("disk", "write", len(data)):
                sizes.append(self._file.write(data))
            checksums.append(f"{checksum(data):016x}")
            on_write(slab.size)
        format = weight.format
        known = tuple(sizes) if format.compresses else ()
        return PackedTensor(weight.shape, format.name, weight.slab_rows, offset, checksums, known)

    def checksums(self, part: AnyPart, read: ReadRows, weight: Weight) -> list[str]:
        """What `append` would record, with nothing written."""
        return [f"{checksum(self._pack(part, read, weight, slab)):016x}" for slab in weight.slabs]

    def sync(self) -> None:
        """Also drops the written pages from the page cache, since direct reads never use them."""
        self._file.flush()
        os.fdatasync(self._file.fileno())
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _pack(self, part: AnyPart, read: ReadRows, weight: Weight, slab: Slab) -> memoryview:
        """Good until the next."""
        if weight.role is Role.VECTOR:
            packed, size = self._buffer(0, slab.size), 4 * slab.rows
            read(0, slab.rows, packed[:size])
        elif plain_format := weight.format.compresses:
            plain, columns = self._pack_matrix(part, read, plain_format, slab), weight.shape[1]
            packed = self._buffer(1, _native.compressed_room(slab.rows, columns))
            size = self._cpu.compress(plain.ctypes.data, slab.rows, columns, packed.ctypes.data)
        else:
            packed = self._pack_matrix(part, read, weight.format, slab)
            size = weight.format.matrix_bytes(slab.rows, weight.shape[1])
        packed[size : (end := round_up(size, ALIGNMENT))] = 0
        return packed[:end].data

    def _pack_matrix(self, part: AnyPart, read: ReadRows, format: Format, slab: Slab) -> np.ndarray:
        source, columns, panel = part.format, part.weight.shape[1], _native.PANEL_ROWS
        packed = self._buffer(0, size := format.matrix_bytes(slab.rows, columns))
        if format is source:
            read(slab.first_row, slab.rows, packed[:size])
            return packed
        step = max(1, WIDENED_BYTES // (4 * columns * panel)) * panel
        for first in range(0, slab.rows, step):
            rows, out = min(step, slab.rows - first), packed[format.matrix_bytes(first, columns) :]
            own = self._buffer(1, size := source.matrix_bytes(rows, columns))
            read(slab.first_row + first, rows, own[:size])
            values = self._buffer(2, 4 * rows * columns).ctypes.data
            self._cpu.unpack(source.code, own.ctypes.data, 0, rows, columns, values)
            if not self._cpu.pack(F32.code, format.code, values, rows, columns, out.ctypes.data):
                raise ModelError(
                    f"{part.tensor.name} holds values that are not finite, or too large for "
                    f"{format.name}. Check the checkpoint, or use --weights original."
                )
        return packed

    def _buffer(self, which: int, size: int) -> np.ndarray:
        if len(self._buffers[which]) < (size := round_up(size, ALIGNMENT)):
            self._buffers[which] = np.empty(size, np.uint8)
        return self._buffers[which]
