"""GLM-5-Next: Kimi Delta Attention in most layers, sparse latent attention with no rotation in the
rest, and several residual streams."""

from functools import partial

from torch import Tensor

from outsize.kernels.types import Gating
from outsize.models.config import Config, invalid
from outsize.models.decoder import GatedMlp, build_decoder, layer_choices
from outsize.models.deepseek_v3 import with_shared_experts
from outsize.models.hyper_connections import HyperConnection, Streams
from outsize.models.indexed_latent import IndexedLatentAttention, PooledIndexer, choice_columns
from outsize.models.model import Mixer, Mlp, Model, Weights
from outsize.models.recurrent import KimiDeltaAttention
from outsize.models.variant import Carrying, Dimensions, Residual, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops


class _Block:
    """Its rows are the streams, and then, if any layer shares one, the last indexer's choice."""

    def __init__(self, weights: Weights, layer: int, size: Dimensions, variant: Variant) -> None:
        config, name = size.config, f"model.layers.{layer}"
        self.carried = _carried_columns(config)
        self.before_mixer = HyperConnection(config, weights, f"{name}.attn_hc")
        self.mixer_norm = size.norm(weights, f"{name}.input_layernorm")
        self.mixer = _mixer(config, weights, layer)
        self.caches = self.mixer.caches
        self.before_mlp = HyperConnection(config, weights, f"{name}.ffn_hc")
        self.mlp_norm = size.norm(weights, f"{name}.post_attention_layernorm")
        self.mlp = _mlp(config, weights, layer)

    def __call__(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        return self.feed(ops, self.mix(ops, hidden, batch))

    def mix(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        streams, chosen = self._parts(ops, hidden)
        branch = self.before_mixer(ops, streams)
        x = ops.rms_norm(branch.x, self.mixer_norm)
        if chosen is not None and isinstance(self.mixer, IndexedLatentAttention):
            mixed, chosen = self.mixer.attend(ops, x, batch, chosen)
        else:
            mixed = self.mixer(ops, x, batch)
        return _joined(ops, branch.merged(ops, ops.linear(mixed, self.mixer.output)[0]), chosen)

    def feed(self, ops: Ops, hidden: Tensor) -> Tensor:
        streams, chosen = self._parts(ops, hidden)
        branch = self.before_mlp(ops, streams)
        fed = self.mlp(ops, ops.rms_norm(branch.x, self.mlp_norm))
        return _joined(ops, branch.merged(ops, fed), chosen)

    def _parts(self, ops: Ops, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.carried:
            return hidden, None
        streams, chosen = ops.split(hidden, hidden.shape[1] - self.carried, self.carried)
        return streams, chosen


def build(config: Config, weights: Weights) -> Model:
    if next(filter(None, _indexers(config)), None) == "shared":
        raise invalid("indexer_types must give the first indexed layer a full indexer")
    if config.get("qk_rope_head_dim"):
        raise invalid("qk_rope_head_dim must be 0")

    def residual(weights: Weights, size: Dimensions) -> Residual:
        streams, carried = Streams(weights, size), _carried_columns(config)
        return Carrying(streams, carried) if carried else streams

    variant = Variant(rotates=False, residual=residual)
    return build_decoder(_with_head_dim(config), weights, variant, _Block)


def build_with_one_stream(config: Config, weights: Weights) -> Model:
    """As its layer for multi-token prediction is."""
    mixer, mlp = partial(_mixer, config, weights), partial(_mlp, config, weights)
    variant = Variant(rotates=False, mixer=mixer, mlp=mlp)
    return build_decoder(_with_head_dim(config), weights, variant)


def _with_head_dim(config: Config) -> Config:
    return Config({**config.values, "head_dim": config.count("qk_nope_head_dim")})


def _indexers(config: Config) -> list[str | None]:
    """Each layer's kind of indexer, or None if it is recurrent."""
    kinds = layer_choices(config, "layer_types", "linear_attention", "indexed_attention")
    indexers = layer_choices(config, "indexer_types", "full", "shared")
    return [y if x == "indexed_attention" else None for x, y in zip(kinds, indexers, strict=True)]


def _carried_columns(config: Config) -> int:
    return choice_columns(config) if "shared" in _indexers(config) else 0


def _joined(ops: Ops, streams: Tensor, chosen: Tensor | None) -> Tensor:
    return streams if chosen is None else ops.join(streams, chosen, 1)


def _mixer(config: Config, weights: Weights, layer: int) -> Mixer:
    name, kind = f"model.layers.{layer}.self_attn", _indexers(config)[layer]
    if kind:
        indexer, epsilon = PooledIndexer if kind == "full" else None, config.number("rms_norm_eps")
        return IndexedLatentAttention(config, weights, name, indexer, False, epsilon)
    bound = config.get("linear_lower_bound")
    if bound is not None and not (type(bound) in (int, float) and -87 <= bound < 0):
        raise invalid(f"linear_lower_bound must be from -87 to below 0, not {bound!r}")
    return KimiDeltaAttention(config, weights, name, bound)


def _mlp(config: Config, weights: Weights, layer: int) -> Mlp:
    name, gating = (
        f"model.layers.{layer}.mlp",
        Gating("clamped_glu", (config.number("swiglu_limit"),)),
    )
    if layer_choices(config, "mlp_layer_types", "dense", "sparse")[layer] == "sparse":
        return with_shared_experts(config, weights, name, gating)
    sizes = config.count("hidden_size"), config.count("intermediate_size")
    return GatedMlp(weights, name, *sizes, gating=gating)
