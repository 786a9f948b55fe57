"""Qwen3.5, dense or with experts: most layers are recurrent, and the rest gate their attention."""

from dataclasses import replace

from torch import Tensor

from outsize.models.attention import Attention
from outsize.models.config import Config
from outsize.models.decoder import GatedMlp, build_decoder, layer_kinds
from outsize.models.model import Mixer, Mlp, Model, Weights
from outsize.models.recurrent import DeltaNet
from outsize.models.sparse import build_sparse
from outsize.models.variant import Dimensions, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops


class GatedAttention(Attention):
    """Each head of `q_proj` is a query and then a gate."""

    query_parts = 2

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = ops.linear(x, *self.qkv)
        q, gate = ops.split(q, self.cache.head_dim, self.cache.head_dim)
        return ops.sigmoid_gate(gate, self.attend(ops, q, k, v, batch))


def build(config: Config, weights: Weights) -> Model:
    kinds, variant = layer_kinds(config, "linear_attention"), gated_variant(config)
    size, sparse = Dimensions(config, variant), config.get("model_type") == "qwen3_5_moe_text"

    def mixer(layer: int) -> Mixer:
        if kinds[layer] == "linear_attention":
            return DeltaNet(config, weights, f"model.layers.{layer}.linear_attn")
        return GatedAttention(weights, layer, size, variant)

    def mlp(layer: int) -> Mlp | None:
        return sparse_with_shared(config, weights, f"model.layers.{layer}.mlp") if sparse else None

    return build_decoder(config, weights, replace(variant, mixer=mixer, mlp=mlp))


def gated_variant(config: Config) -> Variant:
    bias = config.flag("attention_bias")
    return Variant(
        qkv_bias=bias, output_bias=bias, head_norms=True, zero_centred=True, partial_rotary=True
    )


def sparse_with_shared(config: Config, weights: Weights, name: str, normalise: bool = True) -> Mlp:
    """Routed experts, and a shared one behind a gate."""
    routed = build_sparse(config, weights, name, inner="moe_intermediate_size", normalise=normalise)
    hidden, width = config.count("hidden_size"), config.count("shared_expert_intermediate_size")
    gate = weights.linear(f"{name}.shared_expert_gate", 1, hidden)
    shared = GatedMlp(weights, f"{name}.shared_expert", hidden, width)

    def mlp(ops: Ops, x: Tensor) -> Tensor:
        experts, (column,) = routed(ops, x), ops.linear(x, gate)
        return ops.add_linear(experts, ops.sigmoid_gate(column, shared.inner(ops, x)), shared.down)

    return mlp
