"""An adapter's tensors for experts, as PEFT stores them and as blocks.

PEFT adapts a layer's fused parameter. Its A has each expert's rows in turn, and its B a column for
each rank and expert, of which the expert varies faster. Older adapters have a pair for each matrix.
"""

import ctypes
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from outsize.checkpoint.safetensors_file import TORCH_DTYPES, StoredTensor
from outsize.errors import ModelError
from outsize.memory.adapters import BlockSource
from outsize.memory.drive import Extent, ReadPattern, checksum
from outsize.memory.factors import ExpertFactors, ExpertMatrices
from outsize.memory.weight import Slab
from outsize.memory.written_file import WrittenFile, nameless_file
from outsize.system.sizes import MIB

_PART_BYTES = MIB  # Of a tensor, at a time.
_LAYER = re.compile(r".*?\.\d+\.")

Parts = Callable[[StoredTensor], Iterator[tuple[int, np.ndarray]]]


class Pair(NamedTuple):
    """A module's two tensors."""

    down: StoredTensor
    up: StoredTensor
    scale: float

    @property
    def rank(self) -> int:
        return self.down.shape[0]


class StoredExperts(NamedTuple):
    """The tensors that some `factors` are made of: a `fused` pair, or pairs by kind and expert."""

    factors: ExpertFactors
    fused: Pair | None
    separate: Mapping[tuple[int, int], Pair]
    interleaved: bool

    @classmethod
    def of_fused(cls, matrices: ExpertMatrices, pair: Pair, interleaved: bool) -> "StoredExperts":
        rank = pair.rank // len(matrices.kinds[0])
        return cls(ExpertFactors.of(matrices, rank, pair.scale), pair, {}, interleaved)

    @classmethod
    def of_separate(
        cls, matrices: ExpertMatrices, pairs: Mapping[tuple[int, int], Pair]
    ) -> "StoredExperts":
        """A gate's A and its up's are stacked, as PEFT converts them, so their ranks add up."""
        scale = max((pair.scale for pair in pairs.values()), key=abs) or 1.0
        return cls(ExpertFactors.of(matrices, _first_ranks(pairs)[-1], scale), None, pairs, False)

    @property
    def pairs(self) -> list[Pair]:
        return [self.fused] if self.fused else list(self.separate.values())

    def blocks(self) -> np.ndarray:
        """A row for each expert."""
        out = np.empty((len(self.factors.weights), self.factors.weights[0].size // 4), np.float32)
        self.fill(out, parts_of)
        return out

    def fill(self, out: np.ndarray, parts: Parts) -> None:
        factors, kinds = self.factors, len(self.factors.matrices.kinds)
        out.fill(0)
        downs, ups = factors.weights[0].split(out, kinds)
        if self.fused:
            for first, rows in parts(self.fused.down):
                downs[np.divmod(np.arange(first, first + len(rows)), factors.rank)] = rows
            for first, rows in parts(self.fused.up):
                kind, row = places_in_up(factors, first, len(rows), self.interleaved)
                ups[:, kind, :, row] = rows.reshape(len(rows), factors.rank, -1).swapaxes(1, 2)
        starts = _first_ranks(self.separate)
        for (number, expert), pair in self.separate.items():
            own = slice(starts[number], starts[number] + pair.rank)
            for first, rows in parts(pair.down):
                downs[expert, own][first : first + len(rows)] = rows
            for first, rows in parts(pair.up):
                scaled = rows.T * (pair.scale / factors.scale)
                ups[expert, number, own, first : first + len(rows)] = scaled


class StoredBlocks(BlockSource):
    """A served adapter's blocks. PEFT scatters an expert's B through a whole tensor, so those that
    are to be read one by one are first written to a nameless file in the `scratch` folder."""

    def __init__(self, stored: Sequence[StoredExperts], scratch: Path | None) -> None:
        self._stored, self._scratch = {each.factors: each for each in stored}, scratch
        self.checksums = {
            tensor.name: [checksum(rows.data) for _, rows in parts_of(tensor)]
            for each in stored
            for pair in each.pairs
            for tensor in (pair.down, pair.up)
        }
        self._file: WrittenFile | None = None
        self._extents: dict[Slab, Extent] = {}
        self._preparing = threading.Lock()

    def load(self, factors: ExpertFactors, address: int) -> None:
        memory = memoryview((ctypes.c_char * factors.size).from_address(address))
        out = np.frombuffer(memory, np.float32)
        self._stored[factors].fill(out.reshape(len(factors.weights), -1), self._checked)

    def prepare(self, room: int) -> None:
        assert self._scratch
        with self._preparing:
            if self._file:
                return
            file = nameless_file(self._scratch, ".outsize-adapter", ReadPattern())
            close = weakref.finalize(self, file.close)
            try:
                self._write(file, room)
            except BaseException:
                close()
                raise
            self._file = file

    def read(self, slab: Slab, address: int) -> None:
        assert self._file
        self._file.read(address, slab.size, self._extents[slab], slab.name)

    def _write(self, file: WrittenFile, room: int) -> None:
        offset = 0
        for factors in self._stored:
            self.load(factors, room)
            for number, (slab,) in enumerate(block.slabs for block in factors.weights):
                self._extents[slab] = file.write(room + number * slab.size, slab.size, offset)
                offset += slab.size

    def _checked(self, tensor: StoredTensor) -> Iterator[tuple[int, np.ndarray]]:
        for part, known in zip(parts_of(tensor), self.checksums[tensor.name], strict=True):
            if checksum(part[1].data) != known:
                raise changed(tensor)
            yield part


def changed(tensor: StoredTensor) -> ModelError:
    return ModelError(f"{tensor.path} changed while in use. Send the request again.")


def parts_of(tensor: StoredTensor) -> Iterator[tuple[int, np.ndarray]]:
    """A matrix's rows in fp32, each part after the number of its first."""
    (rows, columns), dtype = tensor.shape, TORCH_DTYPES[tensor.dtype]
    step = max(1, _PART_BYTES // (row_bytes := columns * dtype.itemsize))
    for first in range(0, rows, step):
        data = tensor.read_lines(first * row_bytes, min(step, rows - first), row_bytes, row_bytes)
        yield first, _widened(data, dtype)


def places_in_up(
    factors: ExpertFactors, first: int, count: int, interleaved: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For some rows of a fused B: whether each is a gate's or an up's, and which row of that."""
    rows, matrices = np.arange(first, first + count), factors.matrices
    if interleaved:
        return rows % len(matrices.kinds), rows // len(matrices.kinds)
    return rows // matrices.first.shape[0], rows % matrices.first.shape[0]


def fused_shapes(matrices: ExpertMatrices, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of A and B."""
    (rows, columns), ranks = matrices.first.shape, rank * len(matrices.kinds[0])
    return (ranks, columns), (len(matrices.kinds) * rows, ranks)


def fused_module(matrices: ExpertMatrices) -> str:
    """The parameter's name in `transformers`, which has renamed Mixtral's block."""
    is_mixtral = matrices.first.name.endswith((".w1.weight", ".w2.weight"))
    return matrices.module.replace("block_sparse_moe", "mlp") if is_mixtral else matrices.module


def layer_of(module: str) -> str:
    """Like `model.layers.3.`, which is the same whatever its block is called."""
    return found[0] if (found := _LAYER.match(module)) else module


def _first_ranks(pairs: Mapping[tuple[int, int], Pair]) -> list[int]:
    """Where the gates' ranks begin, and the ups', and where those end."""
    widest = [0, 0]
    for (kind, _), pair in pairs.items():
        widest[kind] = max(widest[kind], pair.rank)
    return [0, widest[0], sum(widest)]


def _widened(data: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """In NumPy, since torch's threads would spin against the kernels' team."""
    if dtype is torch.bfloat16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.asarray(data.view(f"f{dtype.itemsize}"), np.float32)
