"""OLMoE: a mixture of experts, and one norm across all the queries and one across all the keys."""

from outsize.models.config import Config, invalid
from outsize.models.decoder import build_decoder
from outsize.models.model import Mlp, Model, Weights
from outsize.models.sparse import build_sparse
from outsize.models.variant import Variant


def build(config: Config, weights: Weights) -> Model:
    if config.get("clip_qkv") is not None:
        raise invalid("clip_qkv is not supported")

    def mlp(layer: int) -> Mlp:
        name = f"model.layers.{layer}.mlp"
        return build_sparse(config, weights, name, normalise=config.flag("norm_topk_prob"))

    bias = config.flag("attention_bias")
    variant = Variant(qkv_bias=bias, output_bias=bias, row_norms=True, mlp=mlp)
    return build_decoder(config, weights, variant)
