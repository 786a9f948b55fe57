"""Grouped-query attention with rotary positions, under Hugging Face's tensor names."""

import math

from torch import Tensor

from outsize.memory.kv import KVCache
from outsize.memory.weight import Role
from outsize.models.model import Weights
from outsize.models.variant import Dimensions, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import HeadRotation, Heads, Linear


class Attention:
    """The usual attention layer."""

    query_parts = 1  # How many runs of `head_dim` rows `q_proj` has for each head.

    def __init__(self, weights: Weights, layer: int, size: Dimensions, variant: Variant) -> None:
        name, heads = f"model.layers.{layer}.self_attn", {"q": size.heads, "k": size.kv_heads}
        self.qkv = self._projections(weights, name, size, variant.qkv_bias)
        norms = [
            size.norm(weights, f"{name}.{x}_norm", size.head_dim * (n if variant.row_norms else 1))
            for x, n in heads.items()
            if variant.head_norms or variant.row_norms
        ]
        self.output = weights.linear(
            f"{name}.o_proj", size.hidden, size.heads * size.head_dim, variant.output_bias
        )
        sinks = weights.declare(f"{name}.sinks", Role.VECTOR, size.heads) if variant.sinks else None
        self.turn = HeadRotation(norms, size.rotary(layer))
        scale = variant.attention_scale or 1 / math.sqrt(size.head_dim)
        window = variant.windows[layer] if variant.windows else None
        self.cache = KVCache(size.kv_heads, size.head_dim, window)
        self.caches, self.heads = [self.cache], Heads(self.cache, scale, sinks)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = ops.linear(x, *self.qkv)
        return self.attend(ops, q, k, v, batch)

    def attend(self, ops: Ops, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        return ops.rotary_attention(q, k, v, self.turn, self.heads, batch)

    def _projections(
        self, weights: Weights, name: str, size: Dimensions, bias: bool
    ) -> list[Linear]:
        heads = {"q": size.heads * self.query_parts, "k": size.kv_heads, "v": size.kv_heads}
        return [
            weights.linear(f"{name}.{x}_proj", count * size.head_dim, size.hidden, bias)
            for x, count in heads.items()
        ]
