"""Gated DeltaNet (Yang et al., 2024), whose state does not grow with the sequence."""

from torch import Tensor

from outsize._native import MAX_DELTA_DIM, MAX_TAPS
from outsize.kernels.types import DeltaShape
from outsize.memory.stack import Stack
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.model import Weights
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Recurrence


class DeltaNet:
    """A recurrent layer, in the place of attention."""

    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        hidden, width = (
            config.count("hidden_size"),
            config.count("linear_conv_kernel_dim", None, MAX_TAPS),
        )
        shape = DeltaShape(
            *(config.count(f"linear_num_{kind}_heads", limit=4096) for kind in ("key", "value")),
            *(config.count(f"linear_{x}_head_dim", limit=MAX_DELTA_DIM) for x in ("key", "value")),
        )
        if shape.value_heads % shape.key_heads:
            raise invalid("linear_num_key_heads must divide linear_num_value_heads")
        heads, values = shape.value_heads, shape.value_heads * shape.value_dim
        self.inputs = [
            weights.linear(f"{name}.in_proj_{kind}", rows, hidden)
            for kind, rows in {"qkv": shape.columns, "a": heads, "b": heads, "z": values}.items()
        ]
        taps = weights.declare(f"{name}.conv1d.weight", Role.VECTOR, shape.columns * width)
        weights.stacks[taps.name] = Stack((shape.columns, 1, width), [taps])
        rates, biases = (
            weights.declare(f"{name}.{kind}", Role.VECTOR, heads) for kind in ("A_log", "dt_bias")
        )
        self.recurrence = Recurrence(shape, taps, rates, biases)
        self.norm = weights.norm(f"{name}.norm", shape.value_dim, config.number("rms_norm_eps"))
        self.output = weights.linear(f"{name}.out_proj", hidden, values)
        self.caches = [self.recurrence.cache]

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        qkv, a, b, gate = ops.linear(x, *self.inputs)
        return ops.swiglu(
            gate, ops.rms_norm(ops.recur(qkv, a, b, self.recurrence, batch), self.norm)
        )
