"""The parts of a model that operations take: weights, with their settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from outsize._native import ExpertLayer, ExpertMatrix, Routing
from outsize.errors import ModelError
from outsize.kernels.types import ConvolutionShape, DeltaShape, Gating
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.system.sizes import ceil_div

SILU = Gating("glu", (1, 0, 0))
GELU = Gating("glu", (1.5957691216057308, 0, 0.044715))  # Its form with tanh.
SQUARED_RELU = Gating("squared_relu")  # For experts that have no gate.


class Linear(NamedTuple):
    """A linear layer."""

    weight: Weight
    bias: Weight | None = None

    @property
    def weights(self) -> Sequence[Weight | None]:
        return self


@dataclass(frozen=True)
class PerHead:
    """A linear layer with one matrix for each head."""

    weight: Weight  # Its rows are each head's matrix in turn.
    heads: int

    @property
    def weights(self) -> Sequence[Weight]:
        return [self.weight]


@dataclass(frozen=True)
class Norm:
    """An RMSNorm layer."""

    gain: Weight
    epsilon: float

    @property
    def weights(self) -> Sequence[Weight]:
        return [self.gain]


class LayerNorm(NamedTuple):
    """A LayerNorm: an RMSNorm of what is left once the mean is taken away, and a bias."""

    norm: Norm
    bias: Weight

    @property
    def weights(self) -> Sequence[Weight]:
        return self.norm.gain, self.bias


class Growth(NamedTuple):
    """A factor of 1 + rate * log(n), where n is how many periods the text so far is long, and at
    least 1. If it is `stepped`, a period that has begun counts as whole."""

    rate: float = 0.0
    period: int = 1
    stepped: bool = False


@dataclass(frozen=True, eq=False)
class Rotary:
    """The settings of rotary position embeddings."""

    frequencies: tuple[float, ...]  # Radians per position, for each pair of a head's columns.
    amplitude: float = 1.0
    axes: tuple[int, ...] = ()  # What each frequency follows in a `Grid`: time, row or column.
    group: int = 1  # Positions are rounded down to a multiple of this.
    growth: Growth = Growth()  # noqa: RUF009  Of the amplitude, with the position.

    def __post_init__(self) -> None:
        assert len(self.axes) in (0, len(self.frequencies))
        assert {*self.axes} <= {0, 1, 2}


class HeadRotation(NamedTuple):
    """What queries and keys go through before attention: a norm for each, if any, and RoPE."""

    norms: Sequence[Norm]
    rotary: Rotary


class Heads(NamedTuple):
    """An attention layer's heads. A sink is the score of one more position, whose value is zero."""

    cache: KVCache
    scale: float
    sinks: Weight | None = None  # One for each head.
    causal: bool = False  # Whether it stays so within bidirectional embeddings.

    @property
    def weights(self) -> Sequence[Weight | None]:
        return [self.sinks]


@dataclass(frozen=True, eq=False)
class Convolution:
    """A short causal convolution of each column, with a state of its own."""

    shape: ConvolutionShape
    taps: Weight
    bias: Weight | None = None

    @property
    def weights(self) -> Sequence[Weight | None]:
        return self.taps, self.bias

    @cached_property
    def cache(self) -> KVCache:
        return KVCache(0, 0, state_floats=self.shape.state_floats)


@dataclass(frozen=True, eq=False)
class Recurrence:
    """The recurrent part of a Gated DeltaNet, Kimi Delta Attention or Mamba-2 layer."""

    shape: DeltaShape
    rates: Weight  # For each value head.
    biases: Weight  # For each decay.
    skips: Weight | None = None  # Mamba-2's, for each value head.

    @property
    def weights(self) -> Sequence[Weight | None]:
        return self.rates, self.biases, self.skips

    @cached_property
    def cache(self) -> KVCache:
        return KVCache(0, 0, state_floats=self.shape.state_floats)


class Groups(NamedTuple):
    """DeepSeek's routing. Scores are sigmoids, and are compared with `offsets` added. Experts come
    from the `kept` groups whose two best add up highest, and their weights are times `scale`."""

    number: int
    kept: int
    offsets: Weight | None
    scale: float
    root_softplus: bool = False  # Whether scores are sqrt(softplus) instead.
    hashed: bool = False  # Whether the choices are given, as the router's input's last columns.


@dataclass(eq=False)
class MoE:
    """A mixture-of-experts layer."""

    router: Linear
    gates: Sequence[Linear]  # These three have one matrix for each expert.
    ups: Sequence[Linear]  # If these are the very `gates`, experts have no gate.
    downs: Sequence[Linear]
    top_k: int
    normalise: bool  # Whether the chosen experts' probabilities are scaled to add up to 1.
    gating: Gating = SILU
    groups: Groups | None = None  # Without them, scores are a softmax.
    following: "MoE | None" = None  # The next in the model, if its choices can be predicted.
    expert_scales: Weight | None = None  # On each one's weight, without groups.

    @property
    def kinds(self) -> Sequence[Sequence[Linear]]:
        """Each of an expert's matrices, for all experts."""
        return [self.gates, self.ups, self.downs][self.gates is self.ups :]

    @property
    def per_expert(self) -> Weight | None:
        return self.groups.offsets if self.groups else self.expert_scales

    @property
    def is_hashed(self) -> bool:
        return bool(self.groups and self.groups.hashed)

    @property
    def weights(self) -> Sequence[Weight | None]:
        return [self.per_expert, *self.router, *chain(*chain(*self.kinds))]

    @property
    def sure_k(self) -> int:
        """How many experts to prefetch. The last few predictions are too often wrong."""
        return ceil_div(3 * self.top_k, 4)

    @cached_property
    def matrices(self) -> list[ExpertMatrix]:
        """The shape and format that all gates share, that all ups do, and that all downs do."""
        found = []
        for kind in self.kinds:
            first = kind[0].weight
            for weight in (each.weight for each in kind):
                if weight.format is not first.format or weight.slab_rows != first.slab_rows:
                    raise ModelError(f"{weight.name} and {first.name} must have the same type.")
            format, (rows, columns) = first.format, first.shape
            found.append(
                ExpertMatrix(format.code, format.activations, rows, columns, first.slab_rows)
            )
        return found

    def native(self, numbers: Sequence[int], biases: Sequence[int]) -> ExpertLayer:
        return ExpertLayer(self.matrices, self.gating.function, self.gating.floats, numbers, biases)

    def routing(self, top_k: int) -> Routing:
        number, kept, _, scale, root_softplus, hashed = self.groups or Groups(0, 0, None, 1)
        choice = len(self.gates), top_k, self.normalise
        return Routing(*choice, number, kept, scale, root_softplus, hashed)
