"""Llama 2 and 3, SmolLM2 and their many derivatives."""

from outsize.models.config import Config
from outsize.models.decoder import build_decoder
from outsize.models.model import Model, Weights
from outsize.models.variant import Variant


def build(config: Config, weights: Weights) -> Model:
    bias = config.flag("attention_bias")
    variant = Variant(qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias"))
    return build_decoder(config, weights, variant)
