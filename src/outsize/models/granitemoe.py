"""Granite with a mixture of experts, whose checkpoints stack a layer's experts in two tensors."""

from dataclasses import replace

from outsize.models import granite
from outsize.models.config import Config
from outsize.models.decoder import build_decoder
from outsize.models.model import Mlp, Model, Weights
from outsize.models.sparse import build_sparse


def build(config: Config, weights: Weights) -> Model:
    def mlp(layer: int) -> Mlp:
        name = f"model.layers.{layer}.block_sparse_moe"
        sparse = build_sparse(config, weights, name, router="router.layer")
        moe, count = sparse.moe, len(sparse.moe.gates)
        inputs = [x.weight for pair in zip(moe.gates, moe.ups, strict=True) for x in pair]
        weights.stack(f"{name}.input_linear.weight", count, inputs)
        weights.stack(f"{name}.output_linear.weight", count, [x.weight for x in moe.downs])
        return sparse

    return build_decoder(config, weights, replace(granite.variant(config), mlp=mlp))
