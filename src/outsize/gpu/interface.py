"""A device's kernels. Activations are fp32 tensors in its memory, and weights are addresses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor

from outsize._native import STATE_LAG, Gating, Routing
from outsize.formats.layouts import Format
from outsize.gpu.draws import Draw
from outsize.memory.kv import KVCache

VALUE_BLOCK = 128  # Attention keeps a softmax's two sums for each this many columns of a value.
BLOCK_TOKENS = 32  # A weight's gradient takes in this many of a sequence's tokens at a time.
Put = Callable[[np.ndarray], Tensor]
_States = TypeVar("_States", contravariant=True)
_Runs = TypeVar("_Runs", contravariant=True)


class Matrix(NamedTuple):
    """Consecutive slabs, `rows` in all. It is never compressed."""

    format: Format
    rows: int
    columns: int
    slab_rows: int
    slabs: Sequence[int]
    bias: int = 0


class ExpertRows(NamedTuple):
    """An expert's matrix, and its range of grouped rows."""

    matrix: Matrix
    start: int
    end: int


@dataclass(eq=False)
class Places:
    """Where some tokens lie, as in a `Batch`. With no table, their pages lie end to end."""

    positions: Tensor
    table_starts: Tensor
    page_table: Tensor | None
    bounds: Sequence[int]  # Each sequence's first token, and then the end of the last.

    @classmethod
    def of(
        cls, positions: np.ndarray, starts: np.ndarray, table: np.ndarray | None, put: Put
    ) -> "Places":
        bounds = [0, *(np.flatnonzero(np.diff(starts)) + 1).tolist(), len(starts)]
        return cls(put(positions), put(starts), None if table is None else put(table), bounds)


@dataclass(eq=False)
class Segments:
    """Those of a pass in training. One that `starts` beyond position 0 is a branch."""

    bounds: Sequence[int]
    starts: Sequence[int]
    blocks: Tensor

    @classmethod
    def of(cls, bounds: Sequence[int], starts: Sequence[int], put: Put) -> "Segments":
        return cls(bounds, starts, put(block_edges(bounds)))

    def records(self) -> list[tuple[int, int, int, int]]:
        """Each one's first row and end, its trunk's first row, and its start."""
        found, trunk = [], 0
        for (first, end), start in zip(pairwise(self.bounds), self.starts, strict=True):
            trunk = trunk if start else first
            found.append((first, end, trunk, start))
        return found


class States(NamedTuple):
    """Where a recurrent layer's states lie. Without `places` there are none, as in training."""

    segments: Segments
    places: Places | None = None
    pages: int = 0
    page_floats: int = 1
    offset: int = 0


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def columns(self) -> int:
        """Of all queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def record(self) -> int:
        """A head's query, key and value, its decay's logarithm, and its strength."""
        return 2 * self.key_dim + self.value_dim + 2

    @property
    def state_floats(self) -> int:
        waiting = STATE_LAG * (self.record - self.key_dim)
        return self.value_heads * (self.key_dim * self.value_dim + waiting)


def block_edges(bounds: Sequence[int]) -> np.ndarray:
    firsts = (first for pair in pairwise(bounds) for first in range(*pair, BLOCK_TOKENS))
    return np.array([*firsts, bounds[-1]], np.int32)


class Pages(NamedTuple):
    """One layer's part of the pages of the positions from `start` to `until`."""

    cache: KVCache
    format: Format
    address: int
    stride: int
    start: int
    until: int


class RecurrentKernels(Protocol[_States, _Runs]):
    """A CPU has them too, with its own way to say where sequences lie."""

    def convolve(self, x: Tensor, taps: int, width: int, states: _States, out: Tensor) -> None: ...

    def delta_inputs(
        self, buffers: Sequence[Tensor], shape: DeltaShape, rates: int, biases: int
    ) -> None:
        """`buffers` are qkv, a, b, and room for the records."""

    def delta_rule(
        self, records: Tensor, shape: DeltaShape, states: _States, out: Tensor
    ) -> None: ...

    def convolve_gradient(
        self, buffers: Sequence[Tensor], taps: int, width: int, runs: _Runs, sums: int
    ) -> None:
        """`buffers` are x, the gradient, and room for one more. `sums` are the taps'."""

    def delta_inputs_gradient(
        self, buffers: Sequence[Tensor], shape: DeltaShape, rates: int, biases: int
    ) -> None:
        """`buffers` are qkv, a, b, the gradient, and room for three more and for each token's share
        of the rates' gradient."""

    def delta_rule_gradient(
        self, buffers: Sequence[Tensor], shape: DeltaShape, runs: _Runs
    ) -> None:
        """`buffers` are the records, the gradient, and room for one more."""


class Kernels(RecurrentKernels[States, Segments], Protocol):
    """Each call is queued on the present stream. ops/interface.py says what they mean."""

    def expand(self, source: int, size: int, out: int, rows: int, columns: int) -> None:
        """From a compressed slab to one in bf16."""

    def prepare(self, x: Tensor, format: Format, out: Tensor) -> None:
        """Rounds `x` for products with weights in `format`, and rotates it if they are quantised.
        The rows of `out` are padded to whole groups, and only those products can read them."""

    def matmul(
        self, x: Tensor, matrix: Matrix, out: Tensor, scale: float = 0, prepared: bool = False
    ) -> None:
        """With a `scale`, adds that many times the product to `out`, whose rows may lie apart.
        Quantised weights need a `prepared` input, and others are faster with one."""

    def grouped_matmul(
        self, x: Tensor, routing: Routing | None, groups: Sequence[ExpertRows], out: Tensor
    ) -> None:
        """With a `routing`, the rows of `x` are in token order. It is prepared if the weights are
        quantised."""

    def per_head(
        self, slab: Matrix, first_row: int, narrow: Tensor, wide: Tensor, transposed: bool
    ) -> None:
        """One slab's share, as in csrc/heads.h. Slabs come in order."""

    def embed(self, format: Format, lookups: np.ndarray, out: Tensor) -> None:
        """Each lookup is a slab's address, a row of that, and the row of `out` that gets it."""

    def rms_norm(self, x: Tensor, gain: int, epsilon: float, out: Tensor) -> None: ...

    def rope(self, x: Tensor, table: Tensor, out: Tensor) -> None: ...

    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating, out: Tensor) -> None: ...

    def add_scaled(self, x: Tensor | None, y: Tensor, factor: float, out: Tensor) -> None:
        """The rows of `y` and of `out` may lie apart."""

    def combine(self, grouped: Tensor, routing: Routing, weights: Tensor, out: Tensor) -> None: ...

    def log_softmax(self, x: Tensor, out: Tensor) -> None: ...

    def sample(self, logits: Tensor, logprobs: Tensor, draws: Sequence[Draw], out: Tensor) -> None:
        """Each row of `out` gets a token and its log-probability."""

    def attention(
        self,
        buffers: Sequence[Tensor],
        pages: Pages,
        places: Places,
        scale: float,
        sinks: int,
        spare: Tensor | None = None,
    ) -> None:
        """`buffers` are q, k, v, the result and the softmax's sums. A query that lies beyond
        `pages.until` leaves its sums in the last two, and the next call carries on from them.
        `spare` floats let a few queries' work be spread over the GPU, and change no bit."""

    def copy(self, destination: int, source: int, size: int) -> None:
        """A `source` of 0 gives zeros. Only training needs this kernel and those below."""

    def copy_rows(
        self, destination: int, to: Sequence[int], source: int, rows: Sequence[int], columns: int
    ) -> None: ...

    def input_gradient(self, gradient: Tensor, matrix: Matrix, out: Tensor, fresh: bool) -> None:
        """Adds to `out`, unless that is `fresh`. The rows of `gradient` may lie apart."""

    def weight_gradient(
        self, gradient: Tensor, x: Tensor, blocks: Tensor, slab: int, fresh: bool
    ) -> None:
        """The same for a slab in f32. `blocks` are `block_edges`."""

    def bias_gradient(self, gradient: Tensor, blocks: Tensor, sums: int) -> None: ...

    def embedding_gradient(
        self, gradient: Tensor, places: Sequence[int], rows: Sequence[int], slab: int
    ) -> None: ...

    def rms_norm_gradient(
        self, buffers: Sequence[Tensor], gain: int, epsilon: float, blocks: Tensor, sums: int
    ) -> None:
        """`buffers` are x, the gradient, room for a float for each run, and the result."""

    def swiglu_gradient(self, buffers: Sequence[Tensor], gating: Gating) -> None:
        """`buffers` are gate, up, the gradient, and then room for two more."""

    def combine_gradient(self, buffers: Sequence[Tensor], routing: Routing) -> None:
        """`buffers` are the grouped rows, the weights, the gradient, and then room for two more."""

    def loss_gradient(
        self, logprobs: Tensor, labels: Sequence[int], weights: Sequence[float]
    ) -> None: ...

    def attention_gradient(
        self,
        buffers: Sequence[Tensor],
        cache: KVCache,
        format: Format,
        segments: Segments,
        scale: float,
        sinks: int,
        sums: int,
    ) -> None:
        """`buffers` are those of `attention`, the gradient, room for three more, and room for two
        floats for each query. `sums` are the sinks'."""
