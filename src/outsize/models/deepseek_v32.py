"""DeepSeek V3.2: V3 with sparse attention."""

from collections.abc import Callable

from outsize.models.config import Config
from outsize.models.decoder import build_decoder, layer_choices
from outsize.models.deepseek_v3 import grouped_mlps
from outsize.models.indexed_latent import IndexedLatentAttention, TokenIndexer
from outsize.models.model import Mlp, Model, Weights
from outsize.models.variant import Variant


def build(config: Config, weights: Weights) -> Model:
    def mixer(layer: int) -> IndexedLatentAttention:
        name = f"model.layers.{layer}.self_attn"
        return IndexedLatentAttention(config, weights, name, TokenIndexer)

    layer_choices(config, "layer_types", "indexed_attention")
    return build_decoder(config, weights, Variant(mixer=mixer, mlp=listed_mlps(config, weights)))


def listed_mlps(config: Config, weights: Weights) -> Callable[[int], Mlp | None]:
    """V3's experts, in the layers that `mlp_layer_types` names."""
    kinds = layer_choices(config, "mlp_layer_types", "dense", "sparse")
    sparse = grouped_mlps(Config({**config.values, "first_k_dense_replace": 0}), weights)
    return lambda layer: sparse(layer) if kinds[layer] == "sparse" else None
