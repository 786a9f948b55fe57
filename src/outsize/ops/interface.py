"""What each operation means. Activations are contiguous fp32 [tokens, columns]."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple, Protocol

from torch import Tensor

from outsize._native import STATE_LAG, ExpertMatrix, ExpertShape, Gating, Routing
from outsize.errors import ModelError
from outsize.gpu.interface import DeltaShape
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.batch import Batch
from outsize.system.sizes import ceil_div

SILU, SIGMOID = Gating(1, 0), Gating(1, 0, bare=True)
GELU = Gating(1.5957691216057308, 0, cubic=0.044715)  # Its form with tanh.


class Linear(NamedTuple):
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class PerHead:
    weight: Weight  # Its rows are each head's matrix in turn.
    heads: int

    def columns(self, transposed: bool) -> int:
        """Of a product's result."""
        return self.heads * self.weight.shape[1] if transposed else self.weight.shape[0]


@dataclass(frozen=True)
class Norm:
    gain: Weight
    epsilon: float


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: tuple[float, ...]  # Radians per position, for each pair of a head's columns.
    amplitude: float = 1.0


@dataclass(frozen=True, eq=False)
class Recurrence:
    shape: DeltaShape
    taps: Weight  # Each column's in turn, the oldest input's first.
    rates: Weight  # These two are for each value head.
    biases: Weight

    @property
    def width(self) -> int:
        return self.taps.shape[0] // self.shape.columns

    @property
    def input_floats(self) -> int:
        """Its state begins with the latest inputs."""
        return (STATE_LAG + self.width - 1) * self.shape.columns

    @cached_property
    def cache(self) -> KVCache:
        return KVCache(0, 0, state_floats=self.input_floats + self.shape.state_floats)


class Groups(NamedTuple):
    """DeepSeek's routing. Scores are sigmoids, and are compared with `offsets` added. Experts come
    from the `kept` groups whose two best add up highest, and their weights are times `scale`."""

    number: int
    kept: int
    offsets: Weight
    scale: float


@dataclass(eq=False)
class MoE:
    router: Linear
    gates: Sequence[Linear]  # These three have one matrix for each expert.
    ups: Sequence[Linear]
    downs: Sequence[Linear]
    top_k: int
    normalise: bool  # Whether the chosen experts' probabilities are scaled to add up to 1.
    gating: Gating = SILU
    groups: Groups | None = None  # Without them, scores are a softmax.
    following: "MoE | None" = None  # The next in the model.

    @property
    def sure_k(self) -> int:
        """How many experts to foresee. The last few guesses are too often wrong."""
        return ceil_div(3 * self.top_k, 4)

    def routing(self, top_k: int) -> Routing:
        groups = self.groups
        rule = (groups.number, groups.kept, groups.scale) if groups else (0, 0, 1.0)
        return Routing(len(self.gates), top_k, self.normalise, *rule)

    @cached_property
    def offsets(self) -> list[Sequence[Sequence[int]]]:
        """Of each slab from its expert's address: by kind of matrix, and then by expert."""
        experts = zip(self.gates, self.ups, self.downs, strict=True)
        each = (_offsets(a.weight.sizes, b.weight.sizes, c.weight.sizes) for a, b, c in experts)
        return list(zip(*each, strict=True))

    @cached_property
    def shape(self) -> ExpertShape:
        kinds = self.gates, self.ups, self.downs
        first = [layers[0].weight for layers in kinds]
        for model, layers in zip(first, kinds, strict=True):
            for weight in (layer.weight for layer in layers):
                if weight.format is not model.format or weight.slab_rows != model.slab_rows:
                    raise ModelError(f"{weight.name} and {model.name} must have the same type.")
        gate, up, down = (
            ExpertMatrix(w.format.code, w.shape[0], w.shape[1], w.slab_rows, known)
            for w, known in zip(first, self.offsets, strict=True)
        )
        return ExpertShape(gate, up, down, self.gating)


@lru_cache(256)
def _offsets(*matrices: tuple[int, ...]) -> list[list[int]]:
    """Where each matrix's slabs begin, given their sizes, if all lie end to end."""
    offsets, start = [], 0
    for sizes in matrices:
        *starts, start = accumulate(sizes, initial=start)
        offsets.append(starts)
    return offsets


class Ops(Protocol):
    """No operation changes its inputs, and no token's result depends on the rest of the batch."""

    def embed(self, table: Weight, batch: Batch) -> Tensor:
        """The table's row for each token."""

    def linear(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        """x @ weight.T + bias for each layer. Quantised weights see x rounded to int8."""

    def per_head(self, x: Tensor, layer: PerHead, transposed: bool = False) -> Tensor:
        """Each head's columns of x @ its matrix.T, or if `transposed`, @ its matrix."""

    def split(self, x: Tensor, left: int, right: int) -> list[Tensor]:
        """Deals columns out in turn: `left` to the first result, then `right` to the second."""

    def join(self, left: Tensor, right: Tensor, runs: int) -> Tensor:
        """Undoes a `split` that went round `runs` times."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Normalises each run of columns as long as the gain: a whole row, or each head."""

    def rope(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        """Rotates column i of each head with column i + head_dim / 2."""

    def partial_rope(self, x: Tensor, rotary: Rotary, head_dim: int, batch: Batch) -> Tensor:
        """The same for the first columns of each head, as many as `rotary` covers."""

    def recur(self, qkv: Tensor, a: Tensor, b: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
        """Convolves qkv causally, applies silu, and scales each query and key to length 1. Each
        value head's matrix S then decays by exp(-exp(rate) * softplus(a + bias)), gains
        sigmoid(b) * k (v - S.T k).T, and gives S.T q / sqrt(key_dim)."""

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: KVCache,
        scale: float,
        batch: Batch,
        sinks: Weight | None = None,
    ) -> Tensor:
        """Adds k and v to the cache, rounded to its type, then attends to it causally. A sink is,
        for each head, the score of one more position, whose value is zero."""

    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating = SILU) -> Tensor:
        """silu(gate) * up, or with a limit, the form in csrc/kernels/kernels.h."""

    def moe(self, x: Tensor, layer: MoE) -> Tensor:
        """The sum of down(swiglu(gate(x), up(x))) over a token's likeliest experts, best first,
        each times its probability. Ties go to the lower index."""

    def add(self, x: Tensor, y: Tensor, factor: float = 1.0) -> Tensor:
        """x + factor * y."""

    def gated_linear(self, x: Tensor, gate: Linear, up: Linear, gating: Gating = SILU) -> Tensor:
        """swiglu(gate(x), up(x))."""

    def add_linear(self, residual: Tensor, x: Tensor, layer: Linear, factor: float = 1.0) -> Tensor:
        """residual + factor * layer(x)."""

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """factor * x."""


class Compounds:
    """Operations that are defined by others. Kernels may fuse them, to the same bits."""

    def partial_rope(self: Ops, x: Tensor, rotary: Rotary, head_dim: int, batch: Batch) -> Tensor:
        if (width := 2 * len(rotary.frequencies)) == head_dim:
            return self.rope(x, rotary, batch)
        turned, plain = self.split(x, width, head_dim - width)
        return self.join(self.rope(turned, rotary, batch), plain, x.shape[1] // head_dim)

    def gated_linear(
        self: Ops, x: Tensor, gate: Linear, up: Linear, gating: Gating = SILU
    ) -> Tensor:
        gates, ups = self.linear(x, gate, up)
        return self.swiglu(gates, ups, gating)

    def add_linear(
        self: Ops, residual: Tensor, x: Tensor, layer: Linear, factor: float = 1.0
    ) -> Tensor:
        return self.add(residual, self.linear(x, layer)[0], factor)
