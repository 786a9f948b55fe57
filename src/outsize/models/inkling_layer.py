"""One of Inkling's layers, which takes its inputs from the states of the blocks before it."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Self

from torch import Tensor

from outsize.kernels.types import Gating
from outsize.memory.kv import KVCache
from outsize.memory.stack import Stack
from outsize.memory.weight import Role
from outsize.models.convolution import build_convolution
from outsize.models.inkling_attention import InklingAttention, add_convolution
from outsize.models.model import Weights
from outsize.models.sparse import build_sparse, route_by_scores
from outsize.models.variant import Dimensions
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Norm, Rotary

_STATE_EPSILON = 1e-6  # It is not the config's.


def residual_queries(weights: Weights, name: str, *shape: int) -> list[Norm]:
    """Each row of a module's `query`, for `attention_residual`."""
    stored, count = f"{name}.query", math.prod(shape[:-1])
    names = [f"{stored}.{n}" for n in range(count)] if len(shape) > 1 else [stored]
    parts = [weights.declare(each, Role.VECTOR, shape[-1]) for each in names]
    weights.stacks[stored] = Stack(shape, parts)
    return [Norm(part, _STATE_EPSILON) for part in parts]


class _MessageGate:
    """Lets a message from a loop's last pass into an input. Its matrices are never rounded."""

    def __init__(self, weights: Weights, name: str, size: Dimensions) -> None:
        rank, role = size.config.count("loop_gate_rank"), Role.ROUTER
        self.epsilon = size.config.number("rms_norm_eps")
        self.down = weights.linear(f"{name}.down_proj", rank, 2 * size.hidden, role=role)
        self.ups = [
            weights.linear(f"{name}.{x}_gate_proj", size.hidden, rank, role=role)
            for x in ("forget", "message")
        ]

    def __call__(self, ops: Ops, x: Tensor, message: Tensor) -> Tensor:
        both = ops.normalise(ops.join(x, message, 1), x.shape[1], self.epsilon)
        forget, take = map(ops.tanh, ops.linear(ops.linear(both, self.down)[0], *self.ups))
        return ops.add(ops.add(x, ops.multiply(forget, x), -1), ops.multiply(take, message))


class InklingLayer:
    """Attention and experts, each followed by a convolution. It is full if it has a `log_scale`."""

    def __init__(
        self, weights: Weights, layer: int, size: Dimensions, log_scale: Rotary | None, loops: bool
    ) -> None:
        name, config, hidden = f"model.layers.{layer}", size.config, size.hidden
        shape = (3, hidden) if log_scale else (hidden,)
        self.queries = residual_queries(weights, f"{name}.attention_input", *shape) if layer else []
        self.mlp_queries = residual_queries(weights, f"{name}.mlp_input", hidden)
        prefixes = ["q_", "k_", "v_"] if log_scale else [""]
        self.norms = [size.norm(weights, f"{name}.{x}input_layernorm") for x in prefixes]
        gated = ["q", "k", "v", "mlp"] * loops
        self.gates = [_MessageGate(weights, f"{name}.{x}_message_gate", size) for x in gated]
        self.attention = InklingAttention(config, weights, f"{name}.self_attn", log_scale)
        self.mlp_norm = size.norm(weights, f"{name}.post_attention_layernorm")
        self.moe = build_sparse(config, weights, f"{name}.mlp", inner="moe_intermediate_size").moe
        offsets = f"{name}.mlp.gate.e_score_correction_bias"
        route_by_scores(config, weights, self.moe, offsets, config.get("scoring_func"))
        caps = (config.number(f"mlp_{x}_softcap") for x in ("gate", "up"))
        self.moe.gating, taps = Gating("softcapped_glu", (*caps,)), config.count("conv_kernel_size")
        self.convolutions = [
            build_convolution(weights, f"{name}.post_{x}_convolution.conv1d", hidden, taps)
            for x in ("attention", "mlp")
        ]

    @property
    def caches(self) -> list[KVCache]:
        return [*self.attention.caches, *(each.cache for each in self.convolutions)]

    def again(self) -> Self:
        """The same weights, with caches of its own."""
        other = copy(self)
        other.attention = self.attention.again()
        other.convolutions = [replace(each) for each in self.convolutions]
        return other

    def mix(self, ops: Ops, states: Tensor, messages: Sequence[Tensor], batch: Batch) -> Tensor:
        """What attention adds to the block's state. Layer 0's `states` are the embedding."""
        inputs = ops.attention_residual(states, *self.queries) if self.queries else [states]
        if messages:
            each = zip(self.gates[:3], inputs * 3, messages, strict=False)
            inputs = [gate(ops, x, message) for gate, x, message in each]
        if len(inputs) > len(self.norms):  # In one call, which keeps its gradient in token order.
            joined = ops.join(ops.join(inputs[0], inputs[1], 1), inputs[2], 1)
            joined = ops.rms_norm(joined, self.norms[0])
            inputs = [ops.columns(joined, n * x.shape[1], x.shape[1]) for n, x in enumerate(inputs)]
        else:
            inputs = [*map(ops.rms_norm, inputs * 3, self.norms)]
        mixed = self.attention(ops, (inputs * 3)[:3], batch)
        return add_convolution(ops, mixed, self.convolutions[0], batch)

    def feed(self, ops: Ops, states: Tensor, messages: Sequence[Tensor], batch: Batch) -> Tensor:
        """The same for the experts."""
        (x,) = ops.attention_residual(states, *self.mlp_queries)
        x = self.gates[3](ops, x, messages[3]) if messages else x
        fed = ops.moe(ops.rms_norm(x, self.mlp_norm), self.moe)
        return add_convolution(ops, fed, self.convolutions[1], batch)
