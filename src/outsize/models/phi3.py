"""Phi-3 and Phi-4: one matrix for queries, keys and values, and one for the gate and its input."""

from dataclasses import replace

from torch import Tensor

from outsize.models.attention import Attention
from outsize.models.config import Config
from outsize.models.decoder import build_decoder, shared_window
from outsize.models.model import Mlp, Model, Weights
from outsize.models.variant import Dimensions, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Linear


class _FusedAttention(Attention):
    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        keys = self.cache.kv_heads * self.cache.head_dim
        (qkv,), rows = ops.linear(x, *self.qkv), self.qkv[0].weight.shape[0]
        q, kv = ops.split(qkv, rows - 2 * keys, 2 * keys)
        k, v = ops.split(kv, keys, keys)
        return self.attend(ops, q, k, v, batch)

    def _projections(
        self, weights: Weights, name: str, size: Dimensions, bias: bool
    ) -> list[Linear]:
        rows = (size.heads + 2 * size.kv_heads) * size.head_dim
        return [weights.linear(f"{name}.qkv_proj", rows, size.hidden, bias)]


def build(config: Config, weights: Weights) -> Model:
    variant = Variant(windows=shared_window(config), partial_rotary=True)
    size, inner = Dimensions(config, variant), config.count("intermediate_size")

    def mixer(layer: int) -> Attention:
        return _FusedAttention(weights, layer, size, variant)

    def mlp(layer: int) -> Mlp:
        both = weights.linear(f"model.layers.{layer}.mlp.gate_up_proj", 2 * inner, size.hidden)
        down = weights.linear(f"model.layers.{layer}.mlp.down_proj", size.hidden, inner)

        def run(ops: Ops, x: Tensor) -> Tensor:
            gate, up = ops.split(ops.linear(x, both)[0], inner, inner)
            return ops.linear(ops.swiglu(gate, up), down)[0]

        return run

    return build_decoder(config, weights, replace(variant, mixer=mixer, mlp=mlp))
