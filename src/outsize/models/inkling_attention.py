"""Inkling's attention: no rotation, but a bias by distance and a sink that each query makes."""

import math
from copy import copy
from dataclasses import replace
from typing import Self

from torch import Tensor

from outsize._native import MAX_HEAD_DIM
from outsize.memory.kv import KVCache
from outsize.memory.stack import Stack
from outsize.memory.weight import Role, Weight
from outsize.models.config import Config, invalid
from outsize.models.convolution import build_convolution, build_dynamic_convolution
from outsize.models.model import Weights
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Convolution, Heads, PerHead, Rotary


def add_convolution(ops: Ops, x: Tensor, layer: Convolution, batch: Batch, *taps: Tensor) -> Tensor:
    """x plus its convolution, over the root of how many terms that is."""
    terms = (1 + len(taps)) * layer.shape.width + 1
    return ops.scale(ops.add(ops.convolve(x, layer, batch, *taps), x), 1 / math.sqrt(terms))


class InklingAttention:
    """It takes its queries, keys and values from three inputs. Without a window, its convolutions
    have taps of each token's own, and its scores grow with the position by `log_scale`."""

    def __init__(
        self, config: Config, weights: Weights, name: str, log_scale: Rotary | None
    ) -> None:
        prefix, hidden = "" if log_scale else "swa_", config.count("hidden_size")
        heads, kv_heads = (
            config.count(f"{prefix}num_{x}_heads") for x in ("attention", "key_value")
        )
        dim, self.rank = (
            config.count(f"{prefix}head_dim", limit=MAX_HEAD_DIM),
            config.count("d_rel"),
        )
        if heads % kv_heads or dim % 2 or self.rank % 2:
            raise invalid(
                "key and value heads must divide the heads, and head_dim and d_rel be even"
            )
        window = None if log_scale else config.count("sliding_window_size")
        taps, relative = config.count("conv_kernel_size"), f"{name}.relative_position_bias"
        rows = {"q_proj.linear": dim, "o_proj.gate_proj": dim, "sink_proj": 1}
        self.queries = [weights.linear(f"{name}.{x}", heads * n, hidden) for x, n in rows.items()]
        self.queries.append(weights.linear(f"{relative}.linear", heads * self.rank, hidden))
        self.scales = [
            _scale(weights, f"{x}.norm.scale", heads, n)
            for x, n in ((f"{name}.q_proj", dim), (relative, self.rank))
        ]
        self.inputs, self.convolutions, width = [], [], kv_heads * dim
        for own in f"{name}.k_proj", f"{name}.v_proj":
            layers, sconv = [weights.linear(f"{own}.linear", width, hidden)], f"{own}.sconv"
            if window:
                made = build_convolution(weights, f"{sconv}.conv1d", width, taps)
            else:
                layers.append(weights.linear(f"{sconv}.weight_proj", kv_heads * taps, hidden))
                fixed = f"{sconv}.static_weight"
                made = build_dynamic_convolution(weights, fixed, width, taps, kv_heads)
            self.inputs.append(layers)
            self.convolutions.append(made)
        shape = self.rank, window or config.count("rel_extent")
        self.by_distance = PerHead(weights.declare(f"{relative}.proj", Role.LATENT, *shape), 1)
        self.output = weights.linear(f"{name}.o_proj.linear", hidden, heads * dim)
        self.heads = Heads(KVCache(kv_heads, dim, window), 1 / math.sqrt(dim))
        self.limits = [config.number(f"{x}_l2_clip_threshold") for x in ("qk", "rel")]
        self.log_scale, self.epsilon = log_scale, config.number("rms_norm_eps")

    @property
    def caches(self) -> list[KVCache]:
        return [*(each.cache for each in self.convolutions), self.heads.cache]

    def again(self) -> Self:
        """The same weights, with caches of its own."""
        other = copy(self)
        other.convolutions = [replace(each) for each in self.convolutions]
        other.heads = self.heads._replace(cache=replace(self.heads.cache))
        return other

    def __call__(self, ops: Ops, inputs: list[Tensor], batch: Batch) -> Tensor:
        q, gate, sinks, relative = ops.linear(inputs[0], *self.queries)
        dim, convolved = self.heads.cache.head_dim, []
        for x, layers, convolution in zip(inputs[1:], self.inputs, self.convolutions, strict=True):
            plain, *taps = ops.linear(x, *layers)
            convolved.append(add_convolution(ops, plain, convolution, batch, *taps))
        k = ops.clip_norm(convolved[0], dim, self.limits[0])
        v = ops.normalise(convolved[1], dim, self.epsilon)
        q = ops.clip_norm(ops.multiply(q, self.scales[0]), dim, self.limits[0])
        relative = ops.clip_norm(ops.multiply(relative, self.scales[1]), self.rank, self.limits[1])
        if self.log_scale:
            q, relative = (ops.rope(x, self.log_scale, batch) for x in (q, relative))
        bias = ops.each_head(relative, self.by_distance)
        attended = ops.attention(q, k, v, self.heads, batch, sinks, bias)
        return ops.linear(ops.sigmoid_gate(gate, attended), self.output)[0]


def _scale(weights: Weights, name: str, heads: int, width: int) -> Weight:
    vector = weights.declare(name, Role.VECTOR, heads * width)
    weights.stacks[name] = Stack((heads, width), [vector])
    return vector
