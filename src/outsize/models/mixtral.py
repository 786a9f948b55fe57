"""Mixtral: Mistral with a mixture of experts in every layer."""

from outsize.models.config import Config
from outsize.models.decoder import build_decoder, shared_window
from outsize.models.model import Mlp, Model, Weights
from outsize.models.sparse import build_sparse
from outsize.models.variant import Variant


def build(config: Config, weights: Weights) -> Model:
    def mlp(layer: int) -> Mlp:
        name = f"model.layers.{layer}.block_sparse_moe"
        return build_sparse(config, weights, name, matrices=("w1", "w3", "w2"))

    return build_decoder(config, weights, Variant(windows=shared_window(config), mlp=mlp))
