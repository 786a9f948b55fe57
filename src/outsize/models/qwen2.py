"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

from outsize.models.config import Config
from outsize.models.decoder import build_decoder, declared_windows
from outsize.models.model import Model, Weights
from outsize.models.variant import Variant


def build(config: Config, weights: Weights) -> Model:
    variant = Variant(qkv_bias=True, windows=declared_windows(config))
    return build_decoder(config, weights, variant)
