"""Ministral 3: Mistral, with queries that grow with their position."""

from dataclasses import replace

from torch import Tensor

from outsize.models.attention import Attention
from outsize.models.config import Config, invalid
from outsize.models.decoder import build_decoder, shared_window
from outsize.models.model import Model, Weights
from outsize.models.variant import Dimensions, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Growth

_RATE = "llama_4_scaling_beta"


class _GrowingAttention(Attention):
    """The queries' factor is part of their rotation, so it takes no pass of its own."""

    def __init__(self, weights: Weights, layer: int, size: Dimensions, variant: Variant) -> None:
        super().__init__(weights, layer, size, variant)
        rope = Config(size.config.get("rope_parameters"))
        growth = Growth(rope.number(_RATE), rope.count("original_max_position_embeddings"), True)
        self.growing = replace(self.turn.rotary, growth=growth)

    def attend(self, ops: Ops, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        q, k = ops.rope(q, self.growing, batch), ops.rope(k, self.turn.rotary, batch)
        return ops.attention(q, k, v, self.heads, batch)


def build(config: Config, weights: Weights) -> Model:
    if config.get("layer_types"):
        raise invalid("layer_types is not supported for this family")
    variant = Variant(windows=shared_window(config))
    size = Dimensions(config, variant)

    def mixer(layer: int) -> Attention:
        grows = config.get("rope_parameters").get(_RATE)
        return (_GrowingAttention if grows else Attention)(weights, layer, size, variant)

    return build_decoder(config, weights, replace(variant, mixer=mixer))
