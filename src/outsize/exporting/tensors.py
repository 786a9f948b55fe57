"""A model's tensors: copied from a GGUF file, or made from its weights a slab at a time."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from outsize import _native
from outsize.checkpoint.adapters import AdapterFolder
from outsize.checkpoint.gguf.file import I32, TYPE_NUMBERS, row_bytes
from outsize.checkpoint.gguf.part import TRANSPOSED
from outsize.checkpoint.rows import PackedRows
from outsize.checkpoint.safetensors_file import StoredTensor
from outsize.exporting.layout import Layout, Placement, Tensor
from outsize.exporting.tensor_types import rounded
from outsize.exporting.writer import Chunks, Entry
from outsize.formats.layouts import F32, Format
from outsize.memory.weight import SLAB_BYTES, Role, Weight

_INTEGERS = "tid2eid.weight"


class TensorMaker:
    """Makes tensors from a model's `rows`, with any adapter's changes."""

    def __init__(self, cpu: _native.Cpu, rows: PackedRows, adapter: AdapterFolder | None) -> None:
        self._cpu, self._rows, self._adapter = cpu, rows, adapter

    def entries(self, layout: Layout, formats: Mapping[str, Format]) -> list[Entry]:
        """Those with `formats` are made, and the others copied."""
        stale = {scale for name in formats for scale in layout[name].scales}
        stale |= {name.removesuffix("weight") + "input_scale" for name in formats}
        return [
            self._made(name, tensor, formats[name]) if name in formats else _copied(name, tensor)
            for name, tensor in layout.items()
            if name not in stale
        ]

    def _made(self, name: str, tensor: Tensor, format: Format) -> Entry:
        size = math.prod(tensor.shape[:-1]) * row_bytes(format, tensor.shape[-1])
        kind = I32 if name.endswith(_INTEGERS) else TYPE_NUMBERS[format]
        return Entry(name, tensor.shape, kind, size, partial(self._chunks, name, tensor, format))

    def _chunks(self, name: str, tensor: Tensor, format: Format) -> Chunks:
        for placement in tensor.placements:
            for first, rows in self._values(placement.weight, tensor):
                if name.endswith(_INTEGERS):
                    yield 4 * first, rows.astype(np.int32)
                    continue
                if placement.columns is not None:
                    rows = rows[:, placement.columns]
                yield from _placed(rounded(rows, format, name), first, placement)

    def _values(self, weight: Weight, tensor: Tensor) -> Iterator[tuple[int, np.ndarray]]:
        """A weight's rows as a file has them, in parts, each after the number of its first."""
        if weight.name.endswith(TRANSPOSED):
            heads, rank, size = tensor.shape
            for head in range(heads):
                yield head * rank, self._rows.read(weight, head * size, size).T.copy()
            return
        update = self._adapter.update_of(weight.name) if self._adapter and tensor.adapted else None
        for first, rows in self._rows.scan(weight):
            if update:
                update.add_to(self._cpu, rows, first)
            if weight.name.endswith(".A_log"):
                rows = -np.exp(rows.astype(np.float64)).astype(np.float32)
            yield first, rows[:, None] if weight.role is Role.VECTOR else rows


def constant(name: str, values: np.ndarray) -> Entry:
    data = values.astype(np.float32)
    return Entry(name, data.shape, TYPE_NUMBERS[F32], data.nbytes, lambda: [(0, data)])


def _placed(data: np.ndarray, first: int, placement: Placement) -> Chunks:
    """The bytes of a weight's rows from the `first` on, in runs that are adjacent in the tensor."""
    count, size = data.shape
    if placement.order is None:
        yield (placement.first + first) * size, data
        return
    places, rows = np.unique(placement.order[first : first + count], return_index=True)
    places, rows = places[places >= 0], rows[places >= 0]
    for run in np.split(np.arange(len(places)), np.flatnonzero(np.diff(places) > 1) + 1):
        if len(run):
            yield (placement.first + int(places[run[0]])) * size, data[rows[run]]


def _copied(name: str, tensor: Tensor) -> Entry:
    stored = tensor.stored
    assert stored
    kind = I32 if stored.dtype == "I32" else TYPE_NUMBERS[stored.format]
    return Entry(name, stored.shape, kind, stored.size, partial(_bytes_of, stored))


def _bytes_of(stored: StoredTensor) -> Chunks:
    for start in range(0, stored.size, SLAB_BYTES):
        yield start, stored.read_lines(start, 1, min(SLAB_BYTES, stored.size - start))
