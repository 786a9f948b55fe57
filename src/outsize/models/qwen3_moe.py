"""Qwen3 with a mixture of experts in some or all of its layers."""

from outsize.models.config import Config
from outsize.models.decoder import build_decoder, shared_window
from outsize.models.model import Mlp, Model, Weights
from outsize.models.sparse import build_sparse
from outsize.models.variant import Variant


def build(config: Config, weights: Weights) -> Model:
    def mlp(layer: int) -> Mlp | None:
        dense = layer in config.get("mlp_only_layers", [])
        if dense or (layer + 1) % config.count("decoder_sparse_step", 1):
            return None
        name, normalise = f"model.layers.{layer}.mlp", config.flag("norm_topk_prob")
        return build_sparse(
            config, weights, name, inner="moe_intermediate_size", normalise=normalise
        )

    bias = config.flag("attention_bias")
    variant = Variant(
        qkv_bias=bias, output_bias=bias, head_norms=True, windows=shared_window(config), mlp=mlp
    )
    return build_decoder(config, weights, variant)
