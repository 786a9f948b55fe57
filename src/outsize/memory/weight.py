"""Handles to weights. A handle holds no values: the Store leases them, slab by slab."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from outsize._native import PANEL_ROWS
from outsize.errors import ModelError
from outsize.formats.layouts import BF16, COMPRESSED, F32, Q4Z, Q8, Format
from outsize.sizes import MIB, round_up

ALIGNMENT = 4096  # What direct I/O asks of offsets, sizes and addresses.
SLAB_BYTES = 8 * MIB
PRECISIONS = ("original", "q8", "q4")
LOSSLESS = "compressed"  # As a precision, it is `original` in fewer bytes.


class Role(Enum):
    VECTOR = auto()  # A gain or a bias: plain fp32, and always in memory.
    PROJECTION = auto()
    HEAD = auto()  # Also the embedding, when the two are tied.
    EMBEDDING = auto()  # Only looked up, so a pass reads little of it.
    ROUTER = auto()  # Never rounded, and always in memory, so that it can foresee experts.
    EXPERT = auto()
    LATENT = auto()  # A matrix for each head. It is small, and never rounded or compressed.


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
    slab_sizes: tuple[int, ...] = ()  # Known once it is packed, if they depend on its values.
    first_row: int = 0  # In the whole weight, if this is a part of one.

    @classmethod
    def lay_out(
        cls, name: str, shape: tuple[int, ...], role: Role, source: Format, precision: str
    ) -> "Weight":
        """The handle for a checkpoint's tensor of type `source`, once packed at `precision`."""
        if role is Role.VECTOR:
            return cls(name, shape, role, F32, shape[0])
        # Errors in the vocabulary's matrices reach the logits undiluted, so they keep 8 bits.
        narrow = Q4Z if role in (Role.PROJECTION, Role.EXPERT) else Q8
        smaller = COMPRESSED if source is BF16 else source
        format = {"original": source, LOSSLESS: smaller, "q8": Q8, "q4": narrow}[precision]
        format = source if role in (Role.ROUTER, Role.LATENT) else format
        widest = BF16 if format is COMPRESSED else format
        panels = SLAB_BYTES // widest.matrix_bytes(PANEL_ROWS, shape[1])
        if panels == 0:
            raise ModelError(f"{name} has {shape[1]:,} columns, more than a slab can hold.")
        whole_tiles = panels // 4 * 4 or panels
        return cls(name, shape, role, format, whole_tiles * PANEL_ROWS)

    def part(self, first: int, end: int) -> "Weight":
        """Those rows. Its slabs end where the whole one's do, so the first may be short."""
        assert not self.slab_sizes
        return replace(self, shape=(end - first, *self.shape[1:]), first_row=first)

    def row_bytes(self, rows: int) -> int:
        return (
            4 * rows if self.role is Role.VECTOR else self.format.matrix_bytes(rows, self.shape[1])
        )

    def locate(self, row: int) -> tuple[Slab, int]:
        """The slab that holds a row, and its place there."""
        slab = self.slabs[(row + self.first_row % self.slab_rows) // self.slab_rows]
        return slab, row - slab.first_row

    @cached_property
    def slabs(self) -> tuple[Slab, ...]:
        slabs, (before, skipped) = [], divmod(self.first_row, self.slab_rows)
        for index, start in enumerate(range(-skipped, self.shape[0], self.slab_rows), before):
            rows = min(start + self.slab_rows, self.shape[0]) - (first := max(0, start))
            size = self.slab_sizes[index] if self.slab_sizes else self.row_bytes(rows)
            slabs.append(Slab(self.name, index, first, rows, round_up(size, ALIGNMENT)))
        return tuple(slabs)

    @property
    def size(self) -> int:
        return sum(slab.size for slab in self.slabs)

    @property
    def parameters(self) -> int:
        return math.prod(self.shape)
