"""GLM-5: as DeepSeek V3.2, but a layer may share the choice of the last one that has an indexer."""

from functools import partial

from torch import Tensor

from outsize.models.config import Config, invalid
from outsize.models.decoder import DecoderBlock, build_decoder, layer_choices
from outsize.models.deepseek_v32 import listed_mlps
from outsize.models.indexed_latent import IndexedLatentAttention, TokenIndexer, choice_columns
from outsize.models.model import Model, Weights
from outsize.models.variant import Carrying, Dimensions, Residual, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops


class _SharingBlock(DecoderBlock):
    """Its rows are each token's hidden state, and then the positions last chosen for it."""

    mixer: IndexedLatentAttention

    def __init__(self, weights: Weights, layer: int, size: Dimensions, variant: Variant) -> None:
        super().__init__(weights, layer, size, variant)
        self.widths = size.hidden, choice_columns(size.config)

    def mix(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        hidden, chosen = ops.split(hidden, *self.widths)
        mixed, chosen = self.mixer.attend(ops, ops.rms_norm(hidden, self.mixer_norm), batch, chosen)
        return ops.join(ops.add_linear(hidden, mixed, self.mixer.output), chosen, 1)

    def feed(self, ops: Ops, hidden: Tensor) -> Tensor:
        hidden, chosen = ops.split(hidden, *self.widths)
        return ops.join(super().feed(ops, hidden), chosen, 1)


def build(config: Config, weights: Weights) -> Model:
    layer_choices(config, "layer_types", "indexed_attention")
    kinds = layer_choices(config, "indexer_types", "full", "shared")
    if kinds[0] == "shared":
        raise invalid("indexer_types must begin with a full indexer")
    if not config.flag("indexer_rope_interleave", True):
        raise invalid("indexer_rope_interleave cannot be false")

    def mixer(layer: int) -> IndexedLatentAttention:
        indexer = partial(TokenIndexer, pairs=True) if kinds[layer] == "full" else None
        return IndexedLatentAttention(config, weights, f"model.layers.{layer}.self_attn", indexer)

    mlp = listed_mlps(config, weights)
    if "shared" not in kinds:
        return build_decoder(config, weights, Variant(mixer=mixer, mlp=mlp))

    def residual(weights: Weights, size: Dimensions) -> Residual:
        return Carrying(Residual(weights, size), choice_columns(config))

    variant = Variant(mixer=mixer, mlp=mlp, residual=residual)
    return build_decoder(config, weights, variant, _SharingBlock)
