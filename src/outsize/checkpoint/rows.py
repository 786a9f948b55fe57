"""Between slabs and plain fp32 rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from outsize import _native
from outsize._native import PANEL_ROWS
from outsize.formats.layouts import F32
from outsize.memory.arena import Arena
from outsize.memory.drive import SlabSource
from outsize.memory.weight import Role, Slab, Weight


class SlabRows:
    """Unpacks slabs into fp32 rows. Each array that it gives is good until the next."""

    def __init__(self, cpu: _native.Cpu) -> None:
        self._cpu = cpu
        self._floats = np.empty(0, np.float32)

    def room(self, weight: Weight, rows: int) -> np.ndarray:
        shape = (rows, *weight.shape[1:])
        if len(self._floats) < (count := int(np.prod(shape))):
            self._floats = np.empty(count, np.float32)
        return self._floats[:count].reshape(shape)

    def unpack(self, weight: Weight, slab: Slab, address: int) -> np.ndarray:
        self.unpack_into(out := self.room(weight, slab.rows), weight, address)
        return out

    def unpack_into(self, out: np.ndarray, weight: Weight, address: int, first: int = 0) -> None:
        """From the slab's row `first` on."""
        if weight.role is Role.VECTOR:
            self._cpu.copy(out.ctypes.data, address, out.nbytes)
        else:
            rows, columns = out.shape
            self._cpu.unpack(weight.format.code, address, first, rows, columns, out.ctypes.data)


class PackedRows:
    """Reads a model's weights with one slab in memory. Each array is good until the next."""

    def __init__(self, cpu: _native.Cpu, file: SlabSource, weights: Sequence[Weight]) -> None:
        self._file, self._rows = file, SlabRows(cpu)
        self._buffer = Arena(max(slab.size for weight in weights for slab in weight.slabs))
        self._slab: Slab | None = None

    def read(self, weight: Weight, first: int, count: int) -> np.ndarray:
        """`first` begins a panel."""
        assert first % PANEL_ROWS == 0
        out = self._rows.room(weight, count)
        for slab in weight.slabs[first // weight.slab_rows :]:
            start = max(first, slab.first_row)
            if (end := min(first + count, slab.first_row + slab.rows)) <= start:
                break
            if slab is not self._slab:
                self._slab = None
                self._file.read(slab, self._buffer.address)
                self._slab = slab
            part = out[start - first : end - first]
            self._rows.unpack_into(part, weight, self._buffer.address, start - slab.first_row)
        return out

    def scan(self, weight: Weight) -> Iterator[tuple[int, np.ndarray]]:
        """All of a weight's rows in parts, each after the number of its first row."""
        for slab in Weight.lay_out(weight.name, weight.shape, weight.role, F32, "original").slabs:
            yield slab.first_row, self.read(weight, slab.first_row, slab.rows)


def pack_rows(cpu: _native.Cpu, weight: Weight, slab: Slab, rows: np.ndarray, address: int) -> None:
    """Into a slab of an fp32 weight."""
    assert rows.shape == (slab.rows, *weight.shape[1:])
    assert rows.dtype == np.float32
    cpu.copy(address, 0, slab.size)
    if weight.role is Role.VECTOR:
        cpu.copy(address, rows.ctypes.data, rows.nbytes)
    else:
        cpu.pack(F32.code, F32.code, rows.ctypes.data, slab.rows, weight.shape[1], address)
