"""What each operation means. Activations are contiguous fp32 [tokens, columns]."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.batch import Batch


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class Norm:
    gain: Weight
    epsilon: float


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: tuple[float, ...]  # Radians per position, for each pair of a head's columns.
    amplitude: float = 1.0


class Ops(Protocol):
    """No operation changes its inputs, and no token's result depends on the rest of the batch."""

    def embed(self, table: Weight, batch: Batch) -> Tensor:
        """The table's row for each token."""

    def linear(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        """x @ weight.T + bias for each layer. Quantised weights see x rounded to int8."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Normalises each run of columns as long as the gain: a whole row, or each head."""

    def rope(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        """Rotates column i of each head with column i + head_dim / 2."""

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: KVCache, scale: float, batch: Batch
    ) -> Tensor:
        """Adds k and v to the cache, rounded to its type, then attends to it causally."""

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """silu(gate) * up."""

    def add(self, x: Tensor, y: Tensor, factor: float = 1.0) -> Tensor:
        """x + factor * y."""

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """factor * x."""
