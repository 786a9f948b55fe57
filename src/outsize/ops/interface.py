"""What each operation means. Activations are contiguous fp32 [tokens, columns]."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Protocol

from torch import Tensor

from outsize._native import ExpertMatrix, ExpertShape
from outsize.errors import ModelError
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


@dataclass(eq=False)
class Mixture:
    router: Linear
    gates: Sequence[Linear]  # These three have one matrix for each expert.
    ups: Sequence[Linear]
    downs: Sequence[Linear]
    top_k: int
    normalise: bool  # Whether the chosen experts' probabilities are scaled to add up to 1.
    following: "Mixture | None" = None  # The next in the model.

    @cached_property
    def shape(self) -> ExpertShape:
        """How each expert's slabs lie in memory, end to end."""
        kinds = self.gates, self.ups, self.downs
        first = [layers[0].weight for layers in kinds]
        for model, layers in zip(first, kinds, strict=True):
            for weight in (layer.weight for layer in layers):
                if (weight.format, weight.slab_rows) != (model.format, model.slab_rows):
                    raise ModelError(f"{weight.name} and {model.name} must have the same type.")
        offsets = accumulate((weight.size for weight in first), initial=0)
        gate, up, down = (
            ExpertMatrix(
                w.format.code, w.shape[0], w.shape[1], offset, w.slab_rows, w.slabs[0].size
            )
            for w, offset in zip(first, offsets, strict=False)
        )
        return ExpertShape(gate, up, down)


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

    def mixture(self, x: Tensor, layer: Mixture) -> Tensor:
        """The sum of down(swiglu(gate(x), up(x))) over a token's likeliest experts, best first,
        each times its probability. Ties go to the lower index."""

    def add(self, x: Tensor, y: Tensor, factor: float = 1.0) -> Tensor:
        """x + factor * y."""

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """factor * x."""
