"""Mamba-2 (Dao and Gu, 2024), a state space layer in the place of attention."""

import math

from torch import Tensor

from outsize._native import MAX_DELTA_DIM, MAX_STATE_ROWS, MAX_TAPS
from outsize.kernels.types import DeltaShape, Rule
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.convolution import build_convolution
from outsize.models.model import Weights
from outsize.models.recurrent import MAX_HEADS
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Recurrence


class Mamba2:
    """To `recur`, a group's B is a key, its C a query, and a head's x a value."""

    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        hidden, bias = config.count("hidden_size"), config.flag("use_bias")
        groups, heads = (config.count(x, limit=MAX_HEADS) for x in ("n_groups", "mamba_num_heads"))
        if heads % groups:
            raise invalid("n_groups must divide mamba_num_heads")
        rows = config.count("ssm_state_size", limit=MAX_STATE_ROWS)
        dim = config.count("mamba_head_dim", limit=MAX_DELTA_DIM)
        shape = DeltaShape(groups, heads, rows, dim, Rule.MAMBA2, 0.0, *_time_step_limit(config))
        self.inner, self.epsilon = heads * dim, config.number("layer_norm_epsilon")
        projected = self.inner + shape.columns + heads
        self.input = weights.linear(f"{name}.in_proj", projected, hidden, bias)
        self.convolution = build_convolution(
            weights, f"{name}.conv1d", shape.columns, config.count("conv_kernel", limit=MAX_TAPS),
            config.flag("use_conv_bias"), silu=True,
        )  # fmt: skip
        vectors = (
            weights.declare(f"{name}.{x}", Role.VECTOR, heads) for x in ("A_log", "dt_bias", "D")
        )
        self.recurrence = Recurrence(shape, *vectors)
        self.gain = weights.declare(f"{name}.norm.weight", Role.VECTOR, self.inner)
        self.output = weights.linear(f"{name}.out_proj", hidden, self.inner, bias)
        self.caches = [self.convolution.cache, self.recurrence.cache]

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        (projected,), shape = ops.linear(x, self.input), self.recurrence.shape
        gate, rest = ops.split(projected, self.inner, shape.columns + shape.value_heads)
        inputs, steps = ops.split(rest, shape.columns, shape.value_heads)
        inputs = ops.convolve(inputs, self.convolution, batch)
        gated = ops.swiglu(gate, ops.recur(inputs, steps, None, self.recurrence, batch))
        normed = ops.normalise(gated, self.inner // shape.key_heads, self.epsilon)
        return ops.multiply(normed, self.gain)


def _time_step_limit(config: Config) -> list[float]:
    limit = config.get("time_step_limit", [0.0, math.inf])
    if len(limit) != 2 or not 0 <= limit[0] <= limit[1]:
        raise invalid(f"time_step_limit must be a least and a greatest step, not {limit!r}")
    return [float(each) for each in limit]
