"""Granite: Llama with four constant multipliers."""

from outsize.models.config import Config
from outsize.models.decoder import build_decoder
from outsize.models.model import Model, Weights
from outsize.models.variant import Variant


def build(config: Config, weights: Weights) -> Model:
    return build_decoder(config, weights, variant(config))


def variant(config: Config) -> Variant:
    return Variant(
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        attention_scale=config.number("attention_multiplier"),
        embedding_scale=config.number("embedding_multiplier"),
        residual_scale=config.number("residual_multiplier"),
        logit_scale=1 / config.number("logits_scaling"),
    )
