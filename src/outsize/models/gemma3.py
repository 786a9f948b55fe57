"""Gemma 3: norms on both sides of each half of a block, GELU, and two kinds of rotation."""

import math
from collections.abc import Sequence

from torch import Tensor

from outsize.models.config import Config, invalid
from outsize.models.decoder import DecoderBlock, build_decoder, declared_windows, layer_kinds
from outsize.models.model import Model, Weights
from outsize.models.rope import build_rotary
from outsize.models.variant import Dimensions, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Rotary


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


def rotaries_by_kind(configs: Sequence[Config], kinds: Sequence[str]) -> list[Rotary]:
    """Each layer's, from its own config. Layers that are alike share one, and so its table."""
    keys = [(kind, own.count("head_dim")) for kind, own in zip(kinds, configs, strict=True)]
    ropes, values = Config(configs[0].get("rope_parameters", {})), configs[0].values
    rotaries = {
        (kind, dim): build_rotary(Config({**values, "rope_parameters": ropes.get(kind)}), dim)
        for kind, dim in set(keys)
    }
    return [rotaries[key] for key in keys]


def logit_cap(config: Config) -> float | None:
    key = "final_logit_softcapping"
    return None if config.get(key) is None else config.number(key)


def build(config: Config, weights: Weights) -> Model:
    if config.get("use_bidirectional_attention"):
        raise invalid("use_bidirectional_attention is not supported")
    kinds, bias = layer_kinds(config, "sliding_attention"), config.flag("attention_bias")
    variant = Variant(
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        zero_centred=True,
        gelu=True,
        windows=declared_windows(config),
        rotaries=rotaries_by_kind([config] * len(kinds), kinds),
        attention_scale=1 / math.sqrt(config.number("query_pre_attn_scalar")),
        embedding_scale=math.sqrt(config.count("hidden_size")),
        logit_cap=logit_cap(config),
    )
    return build_decoder(config, weights, variant, GemmaBlock)
