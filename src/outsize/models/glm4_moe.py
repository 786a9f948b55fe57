"""GLM-4.5: DeepSeek's mixture of experts, with plain attention of which only part is rotated."""

from outsize.models.config import Config
from outsize.models.decoder import build_decoder
from outsize.models.deepseek_v3 import grouped_mlps
from outsize.models.model import Model, Weights
from outsize.models.variant import Variant


def build(config: Config, weights: Weights) -> Model:
    variant = Variant(
        qkv_bias=config.flag("attention_bias"),
        head_norms=config.flag("use_qk_norm"),
        partial_rotary=True,
        mlp=grouped_mlps(config, weights),
    )
    return build_decoder(config, weights, variant)
