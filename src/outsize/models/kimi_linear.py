"""Kimi Linear: Kimi Delta Attention, latent attention with no rotation, and DeepSeek's experts."""

from outsize.models.config import Config
from outsize.models.decoder import build_decoder, layer_choices, layer_kinds
from outsize.models.deepseek_v3 import grouped_mlps
from outsize.models.latent import LatentAttention
from outsize.models.model import Mixer, Mlp, Model, Weights
from outsize.models.recurrent import KimiDeltaAttention
from outsize.models.variant import Variant

# DeepSeek's keys, and this family's for the same.
_KEYS = {
    "max_position_embeddings": "model_max_length",
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
}


def build(config: Config, weights: Weights) -> Model:
    usual = {key: config.get(own) for key, own in _KEYS.items()}
    config = Config({**config.values, **usual, "first_k_dense_replace": 0})
    kinds = layer_kinds(config, "linear_attention")
    mlps = layer_choices(config, "mlp_layer_types", "dense", "sparse")
    sparse = grouped_mlps(config, weights)

    def mixer(layer: int) -> Mixer:
        name = f"model.layers.{layer}.self_attn"
        if kinds[layer] == "full_attention":
            return LatentAttention(config, weights, name, rotates=False)
        rates = 1, 1, config.count("linear_num_heads"), 1
        return KimiDeltaAttention(config, weights, name, rate_shape=rates)

    def mlp(layer: int) -> Mlp | None:
        return sparse(layer) if mlps[layer] == "sparse" else None

    return build_decoder(config, weights, Variant(rotates=False, mixer=mixer, mlp=mlp))
