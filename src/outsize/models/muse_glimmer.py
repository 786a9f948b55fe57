"""Muse Glimmer: Gemma's block, with gated attention whose norms have no gains, layers that do
not rotate, and embeddings that are normalised."""

import math
from dataclasses import replace

from torch import Tensor

from outsize.models.attention import Attention
from outsize.models.config import Config, invalid
from outsize.models.decoder import build_decoder, declared_windows, layer_count
from outsize.models.gemma3 import GemmaBlock
from outsize.models.model import Model, Weights
from outsize.models.variant import Dimensions, Residual, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Linear, Norm


class _GatedAttention(Attention):
    def __init__(self, weights: Weights, layer: int, size: Dimensions, variant: Variant) -> None:
        super().__init__(weights, layer, size, variant)
        self.epsilon = size.config.number("rms_norm_eps")
        self.rotates = bool(size.config.get("layer_rope_theta")[layer])

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, k, v, gate = ops.linear(x, *self.qkv)
        q, k = (ops.normalise(each, self.cache.head_dim, self.epsilon) for each in (q, k))
        if self.rotates:
            return ops.sigmoid_gate(gate, self.attend(ops, q, k, v, batch))
        return ops.sigmoid_gate(gate, ops.attention(q, k, v, self.heads, batch))

    def _projections(
        self, weights: Weights, name: str, size: Dimensions, bias: bool
    ) -> list[Linear]:
        qkv = super()._projections(weights, name, size, bias)
        return [*qkv, weights.linear(f"{name}.gate_proj", size.heads * size.head_dim, size.hidden)]


class _Block(GemmaBlock):
    def __init__(self, weights: Weights, layer: int, size: Dimensions, variant: Variant) -> None:
        super().__init__(weights, layer, size, variant)
        epsilon = size.config.number("post_norm_eps")
        self.mixed_norm = Norm(self.mixed_norm.gain, epsilon)
        self.fed_norm = Norm(self.fed_norm.gain, epsilon)


def build(config: Config, weights: Weights) -> Model:
    config = Config({**config.values, "hidden_act": config.get("hidden_activation")})
    thetas, theta = config.get("layer_rope_theta"), config.get("rope_parameters")["rope_theta"]
    if len(thetas) != layer_count(config) or set(thetas) - {0, theta}:
        raise invalid("layer_rope_theta must be 0 or rope_theta for each layer")
    bias, plain = config.flag("attention_bias"), Dimensions(config, Variant())
    variant = Variant(
        qkv_bias=bias,
        output_bias=bias,
        zero_centred=True,
        windows=declared_windows(config),
        attention_scale=config.number("qk_scale_factor") / math.sqrt(plain.head_dim),
        logit_scale=config.number("output_multiplier"),
        logit_cap=config.number("final_logit_softcapping"),
        residual=lambda weights, size: Residual(weights, plain),  # The last gain is stored whole.
    )
    mixed = replace(variant, mixer=lambda layer: _GatedAttention(weights, layer, plain, variant))
    model, epsilon = build_decoder(config, weights, mixed, _Block), config.number("rms_norm_eps")

    def embed(ops: Ops, batch: Batch) -> Tensor:
        return ops.normalise(model.embed(ops, batch), plain.hidden, epsilon)

    return replace(model, embed=embed)
