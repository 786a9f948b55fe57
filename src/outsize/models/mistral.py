"""Mistral: every layer may share one sliding window."""

from outsize.models.config import Config
from outsize.models.decoder import Variant, build_decoder, declared_windows, layer_count
from outsize.models.model import Model, Weights


def build(config: Config, weights: Weights) -> Model:
    if config.get("layer_types") or config.get("sliding_window") is None:
        variant = Variant(windows=declared_windows(config))
    else:
        variant = Variant(windows=[config.count("sliding_window")] * layer_count(config))
    return build_decoder(config, weights, variant)
