"""Gemma 3: norms on both sides of each half of a block, GELU, and two kinds of rotation."""

import math

from torch import Tensor

from outsize.models.config import Config, invalid
from outsize.models.decoder import DecoderBlock, build_decoder, declared_windows, layer_kinds
from outsize.models.model import Model, Weights
from outsize.models.rope import build_rotary
from outsize.models.variant import Dimensions, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops


class GemmaBlock(DecoderBlock):
    """A block with a norm after each half too."""

    mlp_norm_name = "pre_feedforward_layernorm"

    def __init__(self, weights: Weights, layer: int, size: Dimensions, variant: Variant) -> None:
        super().__init__(weights, layer, size, variant)
        self.mixed_norm, self.fed_norm = (
            size.norm(weights, f"model.layers.{layer}.post_{half}_layernorm")
            for half in ("attention", "feedforward")
        )

    def mix(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        mixed = self.mixer(ops, ops.rms_norm(hidden, self.mixer_norm), batch)
        return ops.add_residual(
            hidden, ops.rms_norm(ops.linear(mixed, self.mixer.output)[0], self.mixed_norm)
        )

    def feed(self, ops: Ops, hidden: Tensor) -> Tensor:
        fed = self.mlp(ops, ops.rms_norm(hidden, self.mlp_norm))
        return ops.add_residual(hidden, ops.rms_norm(fed, self.fed_norm))


def build(config: Config, weights: Weights) -> Model:
    for option in "final_logit_softcapping", "use_bidirectional_attention":
        if config.get(option):
            raise invalid(f"{option} is not supported")
    kinds, bias = layer_kinds(config, "sliding_attention"), config.flag("attention_bias")
    ropes = Config(config.get("rope_parameters", {}))
    rotaries = {
        kind: build_rotary(
            Config({**config.values, "rope_parameters": ropes.get(kind)}), config.count("head_dim")
        )
        for kind in set(kinds)
    }
    variant = Variant(
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        zero_centred=True,
        gelu=True,
        windows=declared_windows(config),
        rotaries=[rotaries[kind] for kind in kinds],
        attention_scale=1 / math.sqrt(config.number("query_pre_attn_scalar")),
        embedding_scale=math.sqrt(config.count("hidden_size")),
    )
    return build_decoder(config, weights, variant, GemmaBlock)
