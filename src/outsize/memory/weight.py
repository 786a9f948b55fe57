"""Handles to weights. A handle holds no values: the Store leases them, slab by slab."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from outsize._native import PANEL_ROWS
from outsize.errors import ModelError
from outsize.formats.layouts import F32, Q4, Q8, Format
from outsize.sizes import MIB, round_up

ALIGNMENT = 4096  # What direct I/O asks of offsets, sizes and addresses.
SLAB_BYTES = 8 * MIB
PRECISIONS = ("original", "q8", "q4")


class Role(Enum):
    VECTOR = auto()  # A gain or a bias: plain fp32, and always in memory.
    PROJECTION = auto()
    HEAD = auto()  # Also the embedding, when the two are tied.
    EMBEDDING = auto()  # Only looked up, so a pass reads little of it.
    ROUTER = auto()  # Never rounded, and always in memory, so that it can foresee experts.
    EXPERT = auto()


@dataclass(frozen=True, eq=False)
class Slab:
    """Consecutive rows of a weight: the unit of lease, I/O, checksum and pinning."""

    name: str
    index: int
    first_row: int
    rows: int
    size: int


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    shape: tuple[int, ...]
    role: Role
    format: Format
    slab_rows: int

    @classmethod
    def lay_out(
        cls, name: str, shape: tuple[int, ...], role: Role, source: Format, precision: str
    ) -> "Weight":
        """The handle for a checkpoint's tensor of type `source`, once packed at `precision`."""
        if role is Role.VECTOR:
            return cls(name, shape, role, F32, shape[0])
        # Errors in the vocabulary's matrices reach the logits undiluted, so they keep 8 bits.
        narrow = Q4 if role in (Role.PROJECTION, Role.EXPERT) else Q8
        format = {"original": source, "q8": Q8, "q4": narrow}[precision]
        format = source if role is Role.ROUTER else format
        panels = SLAB_BYTES // format.matrix_bytes(PANEL_ROWS, shape[1])
        if panels == 0:
            raise ModelError(f"{name} has {shape[1]:,} columns, more than a slab can hold.")
        whole_tiles = panels // 4 * 4 or panels
        return cls(name, shape, role, format, whole_tiles * PANEL_ROWS)

    @cached_property
    def slabs(self) -> tuple[Slab, ...]:
        slabs = []
        for index, first in enumerate(range(0, self.shape[0], self.slab_rows)):
            rows = min(self.slab_rows, self.shape[0] - first)
            vector = self.role is Role.VECTOR
            size = 4 * rows if vector else self.format.matrix_bytes(rows, self.shape[1])
            slabs.append(Slab(self.name, index, first, rows, round_up(size, ALIGNMENT)))
        return tuple(slabs)

    @property
    def size(self) -> int:
        return sum(slab.size for slab in self.slabs)

    @property
    def parameters(self) -> int:
        return math.prod(self.shape)


class Stack(NamedTuple):
    """A checkpoint's tensor that holds the rows of several weights, one after another."""

    shape: tuple[int, ...]
    parts: Sequence[Weight]
