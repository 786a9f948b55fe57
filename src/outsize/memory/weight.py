"""Handles to weights. A handle holds no values: the Store leases them, slab by slab."""

import math
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise

from outsize._native import PANEL_ROWS
from outsize.errors import ModelError
from outsize.formats.layouts import COMPRESSED, F32, Q4Z, Q8, Format
from outsize.system.sizes import MIB, round_up

ALIGNMENT = 4096  # What direct I/O asks of offsets, sizes and addresses.
SLAB_BYTES = 8 * MIB
LOSSLESS = "compressed"  # As a precision, it is `original` in fewer bytes.


class Role(Enum):
    """What a model does with a weight, which decides its format and its claim to memory."""

    __hash__ = object.__hash__  # An Enum's own is written in Python, and slow.

    VECTOR = auto()  # A gain or a bias: plain fp32, and always in memory.
    PROJECTION = auto()
    HEAD = auto()  # Also the embedding, when the two are tied.
    EMBEDDING = auto()  # Only looked up, so a pass reads little of it.
    TABLE = auto()  # Only looked up, and it stays on the drive. Its rows are read one by one.
    ROUTER = auto()  # Never rounded, and always in memory, for expert prefetch.
    EXPERT = auto()
    LATENT = auto()  # A matrix for each head. It is small, and never rounded or compressed.


@dataclass(eq=False, slots=True)
class Slab:
    """Consecutive rows of a weight: the unit of lease, I/O, checksum and pinning."""

    name: str
    index: int
    first_row: int
    rows: int
    size: int


@dataclass(eq=False, slots=True)
class Weight:
    """A matrix or a vector, which never changes. A large MoE has a hundred thousand, so making
    one is kept cheap: it is not frozen, and its slabs are made when they are first asked for."""

    name: str
    shape: tuple[int, ...]
    role: Role
    format: Format
    slab_rows: int
    slab_sizes: tuple[int, ...] = ()  # Known once it is packed, if they depend on its values.
    first_row: int = 0  # In the whole weight, if this is a part of one.
    uses: int = 1  # How often a pass goes through its layer. `Weights.looped` sets it.
    size: int = field(init=False)
    _slabs: tuple[Slab, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.size, self._slabs = sum(self.slab_sizes), ()
        if self.slab_rows and not self.slab_sizes:
            skipped = self.first_row % self.slab_rows
            self.size = _size(self.shape, self.format, self.slab_rows, skipped)

    @classmethod
    def lay_out(
        cls, name: str, shape: tuple[int, ...], role: Role, source: Format, precision: str
    ) -> "Weight":
        """The handle for a checkpoint's tensor of type `source`, once packed at `precision`."""
        try:
            return cls(name, shape, role, *_layout(shape, role, source, precision, SLAB_BYTES))
        except OverflowError:
            message = f"{name} has {shape[1]:,} columns, more than a slab can hold."
            raise ModelError(message) from None

    def part(self, first: int, end: int) -> "Weight":
        """Those rows. Its slabs end where the whole one's do, so the first may be short."""
        assert not self.slab_sizes
        return replace(self, shape=(end - first, *self.shape[1:]), first_row=first)

    def row_bytes(self, rows: int) -> int:
        return _bytes(self.format, rows, *self.shape[1:])

    def locate(self, row: int) -> tuple[Slab, int]:
        """The slab that holds a row, and its place there."""
        slab = self.slabs[(row + self.first_row % self.slab_rows) // self.slab_rows]
        return slab, row - slab.first_row

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of each slab, padded."""
        if self.slab_sizes or not self.slab_rows:
            return self.slab_sizes
        return _sizes(self.shape, self.format, self.slab_rows, self.first_row % self.slab_rows)

    @property
    def slabs(self) -> tuple[Slab, ...]:
        if not self._slabs:
            before, skipped = divmod(self.first_row, self.slab_rows)
            cuts = zip(_cuts(self.shape[0], self.slab_rows, skipped), self.sizes, strict=True)
            self._slabs = tuple(
                Slab(self.name, index, first, rows, size)
                for index, ((first, rows), size) in enumerate(cuts, before)
            )
        return self._slabs

    @property
    def parameters(self) -> int:
        return math.prod(self.shape)


@lru_cache(1024)
def _layout(
    shape: tuple[int, ...], role: Role, source: Format, precision: str, slab_bytes: int
) -> tuple[Format, int]:
    """A weight's format, and the rows in each of its slabs."""
    if role is Role.VECTOR:
        return F32, shape[0]
    # Errors in the vocabulary's matrices reach the logits undiluted, so they keep 8 bits.
    narrow = Q4Z if role in (Role.PROJECTION, Role.EXPERT) else Q8
    smaller = COMPRESSED if source is COMPRESSED.compresses and role is not Role.TABLE else source
    format = {"original": source, LOSSLESS: smaller, "q8": Q8, "q4": narrow}[precision]
    format = source if role in (Role.ROUTER, Role.LATENT) else format
    panels = slab_bytes // (format.compresses or format).matrix_bytes(PANEL_ROWS, shape[1])
    if panels == 0:
        raise OverflowError
    whole_tiles = panels // 4 * 4 or panels
    return format, whole_tiles * PANEL_ROWS


@lru_cache(1024)
def _size(shape: tuple[int, ...], format: Format, slab_rows: int, skipped: int) -> int:
    """The sum of `_sizes`, in a time that does not grow with the rows."""
    first = min(shape[0], slab_rows - skipped)
    full, last = divmod(shape[0] - first, slab_rows)
    sizes = [_slab_bytes(format, rows, *shape[1:]) for rows in (first, slab_rows, last)]
    return sizes[0] + full * sizes[1] + sizes[2]


@lru_cache(1024)
def _sizes(shape: tuple[int, ...], format: Format, slab_rows: int, skipped: int) -> tuple[int, ...]:
    cuts = _cuts(shape[0], slab_rows, skipped)
    return tuple(_slab_bytes(format, rows, *shape[1:]) for _, rows in cuts)


@lru_cache(1024)
def _cuts(rows: int, slab_rows: int, skipped: int) -> list[tuple[int, int]]:
    """Each slab's first row, and its number of rows."""
    edges = [0, *range(slab_rows - skipped, rows, slab_rows), rows]
    return [(first, end - first) for first, end in pairwise(edges)]


def _slab_bytes(format: Format, rows: int, columns: int | None = None) -> int:
    return round_up(_bytes(format, rows, columns), ALIGNMENT)


def _bytes(format: Format, rows: int, columns: int | None = None) -> int:
    return 4 * rows if columns is None else format.matrix_bytes(rows, columns)
