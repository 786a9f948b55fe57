"""Appends tensors to a packed model's weights file, one slab in memory at a time."""

import os
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np

from outsize import _native
from outsize.checkpoint.manifest import PackedTensor
from outsize.checkpoint.safetensors_file import StoredTensor
from outsize.errors import ModelError
from outsize.formats.layouts import BF16, F16, Format
from outsize.memory.drive import checksum
from outsize.memory.weight import ALIGNMENT, Role, Slab, Weight
from outsize.sizes import MIB

READ_BYTES = 4 * MIB


class SlabWriter:
    def __init__(self, file: BinaryIO, cpu: _native.Cpu) -> None:
        self._file = file
        self._cpu = cpu
        self._source = self._packed = np.empty(0, np.uint8)

    def append(
        self, tensor: StoredTensor, weight: Weight, on_write: Callable[[int], object]
    ) -> PackedTensor:
        offset, checksums = self._file.tell(), []
        for data in self._slabs(tensor, weight):
            self._file.write(data)
            checksums.append(f"{checksum(data):016x}")
            on_write(len(data))
        return PackedTensor(
            list(weight.shape), weight.format.name, weight.slab_rows, offset, checksums
        )

    def checksums(self, tensor: StoredTensor, weight: Weight) -> list[str]:
        """What `append` would record, with nothing written."""
        return [f"{checksum(data):016x}" for data in self._slabs(tensor, weight)]

    def sync(self) -> None:
        """Also drops the written pages from the page cache, since direct reads never use them."""
        self._file.flush()
        os.fdatasync(self._file.fileno())
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _slabs(self, tensor: StoredTensor, weight: Weight) -> Iterator[memoryview]:
        for slab in weight.slabs:
            if len(self._packed) < slab.size:
                self._packed = np.empty(slab.size, np.uint8)
            self._packed[slab.size - ALIGNMENT : slab.size] = 0  # The padding.
            if weight.role is Role.VECTOR:
                values = _widen(self._read(tensor, 0, tensor.size), tensor.format)
                self._packed[: values.nbytes] = values.view(np.uint8)
            else:
                self._pack_matrix(tensor, weight, slab)
            yield self._packed[: slab.size].data

    def _pack_matrix(self, tensor: StoredTensor, weight: Weight, slab: Slab) -> None:
        columns, panel = weight.shape[1], _native.PANEL_ROWS
        row_bytes = columns * tensor.format.value_bytes
        step = max(1, READ_BYTES // row_bytes // panel) * panel
        for first in range(0, slab.rows, step):
            rows = min(step, slab.rows - first)
            source = self._read(tensor, (slab.first_row + first) * row_bytes, rows * row_bytes)
            packed = self._packed.ctypes.data + weight.format.matrix_bytes(first, columns)
            codes = tensor.format.code, weight.format.code
            if not self._cpu.pack(*codes, source.ctypes.data, rows, columns, packed):
                raise ModelError(
                    f"{tensor.name} holds values that are not finite, or too large for "
                    f"{weight.format.name}. Check the checkpoint, or use --weights original."
                )

    def _read(self, tensor: StoredTensor, offset: int, size: int) -> np.ndarray:
        if len(self._source) < size:
            self._source = np.empty(size, np.uint8)
        tensor.read_into(self._source[:size].data, offset)
        return self._source[:size]


def _widen(data: np.ndarray, format: Format) -> np.ndarray:
    if format is BF16:
        return data.view(np.uint16).astype(np.uint32) << 16
    return data.view(np.float16).astype(np.float32) if format is F16 else data
