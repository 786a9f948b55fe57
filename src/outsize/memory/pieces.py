"""The files that hold a training run's weights, gradients, moments and activations."""

from enum import Enum, auto
from typing import NamedTuple

from outsize.memory.drive import Extent
from outsize.memory.written_file import WrittenFile, cannot_write

__all__ = ["Copy", "Home", "Piece", "WrittenFile", "cannot_write"]


class Home(Enum):
    __hash__ = object.__hash__  # An Enum's own is written in Python, and slow.

    BASE = auto()  # The packed model, which is only read.
    STATE = auto()  # What a checkpoint holds. It has two files, its slots.
    SCRATCH = auto()


class Piece(NamedTuple):
    """At most a slab, with its place in its home. Both numbers suit direct I/O."""

    home: Home
    offset: int
    size: int


class Copy(NamedTuple):
    """Where a piece was last written."""

    slot: int
    extent: Extent
