"""Mistral: every layer may share one sliding window."""

from outsize.models.config import Config
from outsize.models.decoder import build_decoder, shared_window
from outsize.models.model import Model, Weights
from outsize.models.variant import Variant


def build(config: Config, weights: Weights) -> Model:
    return build_decoder(config, weights, Variant(windows=shared_window(config)))
