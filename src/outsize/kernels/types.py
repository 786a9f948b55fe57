"""What kernels take. Activations are fp32 tensors on the device, and weights are addresses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from outsize._native import STATE_LAG
from outsize.formats.layouts import Format
from outsize.memory.kv import KVCache
from outsize.system.sizes import ceil_div

VALUE_BLOCK = 128  # A GPU's attention keeps a softmax's two sums for each this many value columns.
BLOCK_TOKENS = 32  # A GPU adds this many of a sequence's tokens at a time to a weight's gradient.
# A GPU's matmul has a tile for up to so many tokens, and the last serves any more.
TOKEN_CLASSES, EXPERT_TILE_TOKENS = (16, 64, 512, 2048), (16, 64, 128)
Lookups = Sequence[tuple[int, int]]  # Each is a row of a result, and the row of a slab for it.
Put = Callable[[np.ndarray], Tensor]


class Matrix(NamedTuple):
    """Consecutive slabs of a weight: `rows` in all, from its `first_row` on."""

    format: Format
    rows: int
    columns: int
    slab_rows: int
    slabs: Sequence[int]
    bias: int = 0  # The whole weight's.
    first_row: int = 0

    @property
    def span(self) -> slice:
        return slice(self.first_row, self.first_row + self.rows)


class Vector(NamedTuple):
    """A weight of plain floats, which is the same for every token."""

    address: int
    size: int


class Prepared(NamedTuple):
    """Room for a result in the form that matmuls with weights in `format` read."""

    format: Format
    address: int


class ExpertTable(NamedTuple):
    """Where some experts lie. A row of `addresses` has an expert's gate, up and down in turn, each
    as its bias and then its slabs. Of `matrices`, only the formats and shapes count."""

    matrices: Sequence[Matrix]
    addresses: Tensor

    @property
    def starts(self) -> list[int]:
        """Each matrix's first column of `addresses`, and then their end."""
        widths = (1 + ceil_div(each.rows, each.slab_rows) for each in self.matrices)
        return list(accumulate(widths, initial=0))


class Grouping(NamedTuple):
    """Grouped rows, cut into tiles that each have one expert."""

    sources: Tensor  # Each grouped row's token.
    tiles: Tensor  # Each one's row of an ExpertTable, its first grouped row, and its end.
    tile_tokens: int  # The most that any has. If it is 1, rows are in the order of choice.


class Choices(NamedTuple):
    """A routing that stays on the device. These three are [tokens, top_k]."""

    weights: Tensor
    chosen: Tensor
    places: Tensor  # Their grouped rows.
    grouping: Grouping


class Turning(NamedTuple):
    """What happens to each head of the queries and keys before attention."""

    table: Tensor  # As for `rope`, which may cover only a head's first columns.
    gains: Sequence[Vector]  # Of the queries' norm and of the keys', if there are any.
    epsilon: float
    queries: Tensor  # Room for them.


class AdapterRows(NamedTuple):
    """Tokens under one adapter, and the addresses of its two factors for a weight."""

    first: int
    tokens: int
    rank: int
    format: Format
    down: int
    up: int
    scale: float


Operand = Tensor | Vector  # One that is a single column wide serves for every column.


class Gating(NamedTuple):
    """How an MLP joins its gate and `up`: by an element-wise function, with its constants."""

    function: str
    constants: tuple[float, ...] = ()

    @property
    def floats(self) -> Sequence[float]:
        return _three(self.constants)


class ElementwiseFunction(NamedTuple):
    """A function of two operands and some `constants`. Each device has one of this `name`."""

    name: str
    reference: Callable[..., Tensor]
    examples: Sequence[tuple[Any, ...]]  # Constants to check it with.
    has_gradient: bool  # Whether its backward needs a kernel.
    constants: tuple[Any, ...] = ()

    def in_torch(self, x: Tensor, y: Tensor) -> Tensor:
        return self.reference(x, y, *self.constants)

    def with_constants(self, *constants: Any) -> "ElementwiseFunction":
        return ElementwiseFunction(*self[:4], constants)

    @property
    def floats(self) -> Sequence[float]:
        """The constants, as the three numbers that compiled kernels take."""
        return _three(self.constants)


def _three(constants: Sequence[float]) -> list[float]:
    return [*map(float, constants), 0.0, 0.0, 0.0][:3]


class Epilogue(NamedTuple):
    """What a matmul's result becomes: function(operand, result)."""

    function: ElementwiseFunction
    operand: Tensor


@dataclass(eq=False)
class Places:
    """Where some tokens lie, as in a `Batch`. With no table, their pages lie end to end."""

    positions: Tensor
    table_starts: Tensor
    page_table: Tensor | None
    bounds: Sequence[int]  # Each sequence's first token, and then the end of the last.
    last_seen: Tensor | None = None

    @classmethod
    def of(
        cls, positions: np.ndarray, starts: np.ndarray, table: np.ndarray | None, put: Put
    ) -> "Places":
        bounds = [0, *(np.flatnonzero(np.diff(starts)) + 1).tolist(), len(starts)]
        return cls(put(positions), put(starts), None if table is None else put(table), bounds)


@dataclass(eq=False)
class Segments:
    """The sequences of a pass. In training, one that `starts` beyond position 0 is a branch."""

    bounds: Sequence[int]  # Each one's first row, and then the end of the last.
    starts: Sequence[int]
    last_seen: np.ndarray | None = None  # As in a `Batch`.

    def within(self, first: int, count: int) -> "Segments":
        """The bounds of those in a run of rows, from its start, for a weight's gradient."""
        if count == self.bounds[-1]:
            return self
        inside = (bound - first for bound in self.bounds if first < bound < first + count)
        return Segments([0, *inside, count], ())

    def records(self) -> list[tuple[int, int, int, int]]:
        """Each one's first row and end, its trunk's first row, and its start."""
        found, trunk = [], 0
        for (first, end), start in zip(pairwise(self.bounds), self.starts, strict=True):
            trunk = trunk if start else first
            found.append((first, end, trunk, start))
        return found

    def lineages(self) -> list[tuple[list[int], int]]:
        """Each one's rows from position 0 on, which begin with its trunk's, and its start."""
        return [
            ([*range(trunk, trunk + start), *range(first, end)], start)
            for first, end, trunk, start in self.records()
        ]


class States(NamedTuple):
    """Where a recurrent layer's states lie. Without `pages` there are none, as in training."""

    segments: Segments
    places: Places
    pages: int = 0
    page_floats: int = 1
    offset: int = 0


class Pages(NamedTuple):
    """One layer's part of the pages of the positions from `start` to `until`."""

    cache: KVCache
    format: Format
    address: int
    stride: int
    start: int
    until: int


class ConvolutionShape(NamedTuple):
    """A short causal convolution. Each column has `width` taps in turn, the oldest input's first.

    With `heads`, each token adds taps of its own for each head. Then all taps go the other way
    round, the newest input's first, and the fixed ones are [width, columns].
    """

    columns: int
    width: int
    dilation: int = 1
    heads: int = 0
    silu: bool = False

    @property
    def reach(self) -> int:
        """How many positions back it looks."""
        return (self.width - 1) * self.dilation

    @property
    def state_floats(self) -> int:
        return (STATE_LAG + self.reach) * self.columns


class Rule(IntEnum):
    """How a recurrent layer's matrices change, which `recur` defines."""

    GATED_DELTA = 0
    KIMI = 1
    MAMBA2 = 2


class DeltaShape(NamedTuple):
    """The sizes of a recurrent layer, and its rule."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    rule: Rule = Rule.GATED_DELTA
    lower_bound: float = 0.0  # Of the logarithms of KIMI's decays, unless it is 0.
    least: float = 0.0  # These two bound MAMBA2's time step.
    most: float = math.inf

    @property
    def decays(self) -> int:
        """How many a head has."""
        return self.key_dim if self.rule is Rule.KIMI else 1

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def columns(self) -> int:
        """Of all queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def record(self) -> int:
        """A head's query, key and value, its decay's logarithm, and its strength. For KIMI that
        logarithm is 0, and each key column's decay follows, ready to multiply by."""
        return 2 * self.key_dim + self.value_dim + 2 + self.key_dim * (self.rule is Rule.KIMI)

    @property
    def state_floats(self) -> int:
        waiting = STATE_LAG * (self.record - self.key_dim)
        return self.value_heads * (self.key_dim * self.value_dim + waiting)


def token_class(tokens: int) -> int:
    return next((each for each in TOKEN_CLASSES if tokens <= each), TOKEN_CLASSES[-1])


def many_rows(tokens: int) -> int:
    """So many fill any GPU, which therefore takes one tile for all matmuls with as many or more."""
    return 16384 if tokens <= TOKEN_CLASSES[0] else 4096


def expert_tile_tokens(choices: int, experts: int) -> int:
    """The `tile_tokens` that suits so many choices, which seldom spread evenly."""
    fitting = (size for size in EXPERT_TILE_TOKENS if 4 * choices <= 3 * size * experts)
    return next(fitting, EXPERT_TILE_TOKENS[-1])


def tile_count(choices: int, experts: int, tile_tokens: int) -> int:
    """How many tiles a device makes, of which some may be empty."""
    return min(choices, choices // tile_tokens + experts)


def strided(x: Operand) -> tuple[int, int, int]:
    """An operand's address, and the floats from one row to the next and one column to the next."""
    if isinstance(x, Vector):
        return x.address, 0, int(x.size > 1)
    return x.data_ptr(), x.stride(0), int(x.shape[1] > 1)
