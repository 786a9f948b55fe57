"""Layers of the delta rule, in the place of attention. Their states do not grow with a sequence."""

from collections.abc import Sequence

from torch import Tensor

from outsize._native import MAX_DELTA_DIM, MAX_TAPS
from outsize.kernels.types import DeltaShape, Rule
from outsize.memory.stack import Stack
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.convolution import build_convolution
from outsize.models.model import Weights
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Recurrence

MAX_HEADS = 4096


class DeltaNet:
    """Gated DeltaNet (Yang et al., 2024)."""

    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        hidden = config.count("hidden_size")
        width = config.count("linear_conv_kernel_dim", None, MAX_TAPS)
        key_heads, heads = (
            config.count(f"linear_num_{kind}_heads", limit=MAX_HEADS) for kind in ("key", "value")
        )
        key_dim, value_dim = (
            config.count(f"linear_{x}_head_dim", limit=MAX_DELTA_DIM) for x in ("key", "value")
        )
        if heads % key_heads:
            raise invalid("linear_num_key_heads must divide linear_num_value_heads")
        self.gate = config.get("output_gate_type", "silu")
        if self.gate not in ("silu", "swish", "sigmoid"):
            raise invalid(f"output_gate_type must be silu or sigmoid, not {self.gate!r}")
        self.shape = shape = DeltaShape(key_heads, heads, key_dim, value_dim)
        self.inputs = [
            weights.linear(f"{name}.in_proj_{kind}", rows, hidden)
            for kind, rows in self.projections(config).items()
        ]
        self.convolution = build_convolution(
            weights, f"{name}.conv1d", shape.columns, width, silu=True
        )
        rates, biases = (
            weights.declare(f"{name}.{kind}", Role.VECTOR, heads) for kind in ("A_log", "dt_bias")
        )
        self.recurrence = Recurrence(shape, rates, biases)
        self.norm = weights.norm(f"{name}.norm", value_dim, config.number("rms_norm_eps"))
        self.output = weights.linear(f"{name}.out_proj", hidden, heads * value_dim)
        self.caches = [self.convolution.cache, self.recurrence.cache]

    def projections(self, config: Config) -> dict[str, int]:
        """The rows of each of the input's."""
        shape, heads = self.shape, self.shape.value_heads
        return {"qkv": shape.columns, "a": heads, "b": heads, "z": heads * shape.value_dim}

    def project(self, ops: Ops, x: Tensor) -> Sequence[Tensor]:
        """Gives qkv, a, b and the output's gate."""
        return ops.linear(x, *self.inputs)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        qkv, a, b, gate = self.project(ops, x)
        qkv = ops.convolve(qkv, self.convolution, batch)
        mixed = ops.rms_norm(ops.recur(qkv, a, b, self.recurrence, batch), self.norm)
        return ops.sigmoid_gate(gate, mixed) if self.gate == "sigmoid" else ops.swiglu(gate, mixed)


class KimiDeltaAttention:
    """The same with a decay for each key column (Kimi Team, 2025). A `lower_bound` is that of their
    logarithms. `rate_shape` is how checkpoints hold `A_log`, if not as a vector."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        name: str,
        lower_bound: float | None = None,
        rate_shape: tuple[int, ...] | None = None,
    ) -> None:
        hidden = config.count("hidden_size")
        heads = config.count("linear_num_heads", limit=MAX_HEADS)
        dim = config.count("linear_head_dim", limit=MAX_DELTA_DIM)
        width = config.count("linear_conv_kernel_dim", limit=MAX_TAPS)
        if lower_bound is not None and not (type(lower_bound) in (int, float) and lower_bound < 0):
            raise invalid(f"linear_lower_bound must be a negative number, not {lower_bound!r}")
        shape = DeltaShape(heads, heads, dim, dim, Rule.KIMI, float(lower_bound or 0))
        inner, forget = heads * dim, f"{name}.forget_gate"
        self.qkv = [weights.linear(f"{name}.{kind}_proj", inner, hidden) for kind in "qkv"]
        self.strength = weights.linear(f"{name}.b_proj", heads, hidden)
        gates = f"{forget}.f", f"{name}.g"  # The decays' and the output's, both of low rank.
        self.downs = [weights.linear(f"{gate}_a_proj", dim, hidden) for gate in gates]
        self.ups = [weights.linear(f"{gate}_b_proj", inner, dim) for gate in gates]
        self.convolution = build_convolution(weights, f"{name}.conv1d", 3 * inner, width, silu=True)
        rates = weights.declare(f"{forget}.A_log", Role.VECTOR, heads)
        if rate_shape:
            weights.stacks[rates.name] = Stack(rate_shape, [rates])
        biases = weights.declare(f"{forget}.dt_bias", Role.VECTOR, inner)
        self.recurrence = Recurrence(shape, rates, biases)
        self.norm = weights.norm(f"{name}.o_norm", dim, config.number("rms_norm_eps"))
        self.output = weights.linear(f"{name}.o_proj", hidden, inner)
        self.caches = [self.convolution.cache, self.recurrence.cache]

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, k, v, b, *lows = ops.linear(x, *self.qkv, self.strength, *self.downs)
        a, gate = (ops.linear(low, up)[0] for low, up in zip(lows, self.ups, strict=True))
        qkv = ops.convolve(ops.join(ops.join(q, k, 1), v, 1), self.convolution, batch)
        mixed = ops.recur(qkv, a, b, self.recurrence, batch)
        return ops.sigmoid_gate(gate, ops.rms_norm(mixed, self.norm))
