"""Nemotron-H and Nemotron 3: each block is only Mamba-2, attention, an MLP or experts."""

import math

from torch import Tensor

from outsize.memory.kv import KVCache
from outsize.models.config import Config, invalid
from outsize.models.decoder import build_decoder
from outsize.models.mamba2 import Mamba2
from outsize.models.model import Block, Mixer, Mlp, Model, Weights
from outsize.models.sparse import build_sparse, route_by_scores
from outsize.models.variant import Dimensions, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Heads, Norm


class _Attention:
    """It knows nothing of positions, which the Mamba-2 layers give."""

    def __init__(self, weights: Weights, name: str, size: Dimensions) -> None:
        self.qkv = [
            weights.linear(f"{name}.{x}_proj", heads * size.head_dim, size.hidden)
            for x, heads in {"q": size.heads, "k": size.kv_heads, "v": size.kv_heads}.items()
        ]
        self.output = weights.linear(f"{name}.o_proj", size.hidden, size.heads * size.head_dim)
        self.caches = [KVCache(size.kv_heads, size.head_dim)]
        self.heads = Heads(self.caches[0], 1 / math.sqrt(size.head_dim))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = ops.linear(x, *self.qkv)
        return ops.attention(q, k, v, self.heads, batch)


class _MixerBlock:
    """A block with no MLP."""

    def __init__(self, norm: Norm, mixer: Mixer) -> None:
        self.norm, self.mixer, self.caches = norm, mixer, mixer.caches

    def __call__(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        mixed = self.mixer(ops, ops.rms_norm(hidden, self.norm), batch)
        return ops.add_linear(hidden, mixed, self.mixer.output)


class _MlpBlock:
    """A block with no mixer."""

    def __init__(self, norm: Norm, mlp: Mlp) -> None:
        self.norm, self.mlp, self.caches = norm, mlp, list[KVCache]()

    def __call__(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        return self.feed(ops, hidden)

    def mix(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        return hidden

    def feed(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.add_residual(hidden, self.mlp(ops, ops.rms_norm(hidden, self.norm)))


def build(config: Config, weights: Weights) -> Model:
    for key, names in {"mamba_hidden_act": ["silu", "swish"], "mlp_hidden_act": ["relu2"]}.items():
        if config.get(key) not in names:
            raise invalid(f"{key} is {config.get(key)!r}, and only {names[0]} is supported")
    kinds = config.get("layers_block_type")
    usual = {
        "num_hidden_layers": len(kinds),
        "rms_norm_eps": config.number("layer_norm_epsilon"),
        "hidden_act": "silu",
        "tie_word_embeddings": False,  # `transformers` never ties this family's.
    }
    config = Config({**config.values, **usual})

    def block(weights: Weights, layer: int, size: Dimensions, variant: Variant) -> Block:
        norm, name = size.norm(weights, f"model.layers.{layer}.norm"), f"model.layers.{layer}.mixer"
        if kinds[layer] == "linear_attention":
            return _MixerBlock(norm, Mamba2(config, weights, name))
        if kinds[layer] == "full_attention":
            return _MixerBlock(norm, _Attention(weights, name, size))
        if kinds[layer] == "moe":
            return _MlpBlock(norm, _experts(config, weights, name))
        return _MlpBlock(norm, _mlp(config, weights, name, config.count("intermediate_size")))

    variant = Variant(rotates=False, table_name="model.embeddings", norm_name="model.norm_f")
    return build_decoder(config, weights, variant, block)


def _mlp(config: Config, weights: Weights, name: str, inner: int) -> Mlp:
    hidden, bias = config.count("hidden_size"), config.flag("mlp_bias")
    up = weights.linear(f"{name}.up_proj", inner, hidden, bias)
    down = weights.linear(f"{name}.down_proj", hidden, inner, bias)
    return lambda ops, x: ops.linear(ops.squared_relu(ops.linear(x, up)[0]), down)[0]


def _experts(config: Config, weights: Weights, name: str) -> Mlp:
    """With `moe_latent_size`, the routed experts work in a narrower space than the shared one."""
    hidden, bias = config.count("hidden_size"), config.flag("mlp_bias")
    latent = 0 if config.get("moe_latent_size") is None else config.count("moe_latent_size")
    into = weights.linear(f"{name}.fc1_latent_proj", latent, hidden, bias) if latent else None
    moe = build_sparse(
        config, weights, name, matrices=("up_proj", "down_proj"), inner="moe_intermediate_size",
        normalise=config.flag("norm_topk_prob"), columns=latent,
    ).moe  # fmt: skip
    route_by_scores(config, weights, moe, f"{name}.gate.e_score_correction_bias")
    out_of = weights.linear(f"{name}.fc2_latent_proj", hidden, latent, bias) if latent else None
    width = config.count("moe_shared_expert_intermediate_size")
    shared = _mlp(config, weights, f"{name}.shared_experts", width)

    def mlp(ops: Ops, x: Tensor) -> Tensor:
        if into and out_of:
            (routed,) = ops.linear(ops.moe(ops.linear(x, into)[0], moe, x), out_of)
        else:
            routed = ops.moe(x, moe)
        return ops.add(routed, shared(ops, x))

    return mlp
