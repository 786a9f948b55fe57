"""Qwen3: a norm on each query and key head."""

from outsize.models.config import Config
from outsize.models.decoder import build_decoder, declared_windows
from outsize.models.model import Model, Weights
from outsize.models.variant import Variant


def build(config: Config, weights: Weights) -> Model:
    bias = config.flag("attention_bias")
    variant = Variant(
        qkv_bias=bias, output_bias=bias, head_norms=True, windows=declared_windows(config)
    )
    return build_decoder(config, weights, variant)
