"""Saved activations on their way down a tier, and back."""

from functools import cache
from typing import NamedTuple

from torch import Tensor

from outsize.memory import weight
from outsize.memory.pieces import Home, Piece
from outsize.ops.tape import Saved
from outsize.system.sizes import round_up
from outsize.training.parameters import Parameters


class Spilled(NamedTuple):
    tensors: int = 0
    size: int = 0  # Without the padding of each.


class ActivationOffload:
    """For one pass. Its pieces follow the gradients in the scratch file."""

    def __init__(self, parameters: Parameters) -> None:
        self.total = Spilled()
        self._parameters = parameters
        self._end = parameters.layout.ends[Home.SCRATCH]
        self._pieces: list[Piece] = []

    def __call__(self, x: Tensor) -> Saved:
        (rows, columns), parts = x.shape, []
        self.total = Spilled(self.total.tensors + 1, self.total.size + x.nbytes)
        for offset in range(0, x.nbytes, weight.SLAB_BYTES):
            size = min(weight.SLAB_BYTES, x.nbytes - offset)
            piece = Piece(Home.SCRATCH, self._end, round_up(size, weight.ALIGNMENT))
            self._parameters.put_away(piece, x.data_ptr() + offset, size)
            self._end += piece.size
            self._pieces.append(piece)
            parts.append((piece, offset, size))

        @cache
        def restore() -> Tensor:
            out = self._parameters.workspace.take(rows, columns)
            for piece, offset, size in parts:
                self._parameters.bring_back(piece, out.data_ptr() + offset, size)
            return out

        return restore

    def close(self) -> None:
        self._parameters.abandon(self._pieces)
