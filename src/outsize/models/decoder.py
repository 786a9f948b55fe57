"""The pre-norm transformer that the families share, under Hugging Face's tensor names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from outsize._native import MAX_HEAD_DIM
from outsize.memory.kv import KVCache
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.model import Model, Weights
from outsize.models.rope import build_rotary
from outsize.ops.batch import Batch
from outsize.ops.interface import Linear, Ops

Mlp = Callable[[Ops, Tensor], Tensor]


class Mixer(Protocol):
    """What tokens exchange through. Its result is yet to be projected by `output`."""

    cache: KVCache
    output: Linear

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, /) -> Tensor: ...


@dataclass(frozen=True)
class Variant:
    """How a family departs from the plain decoder."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # Normalise each query and key head before RoPE.
    row_norms: bool = False  # The same, across all heads together.
    sinks: bool = False
    windows: Sequence[int | None] = ()  # For each layer. Empty if none slides.
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    attention: Callable[[str], Mixer] | None = None  # Builds one of another kind, from its name.
    mlp: Callable[[int], Mlp | None] = lambda layer: None  # Builds a layer's, if it is not plain.


class Dimensions:
    def __init__(self, config: Config) -> None:
        self.hidden = config.count("hidden_size")
        self.inner = config.count("intermediate_size")
        self.heads = config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_dim = config.count("head_dim", self.hidden // self.heads, MAX_HEAD_DIM)
        self.epsilon = config.number("rms_norm_eps")
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise invalid("num_key_value_heads must divide the heads, and head_dim must be even")
        if config.get("hidden_act") not in ("silu", "swish"):
            raise invalid(f"hidden_act is {config.get('hidden_act')!r}, and only silu is supported")
        self.rotary = build_rotary(config, self.head_dim)


class Attention:
    def __init__(
        self, weights: Weights, name: str, size: Dimensions, variant: Variant, window: int | None
    ) -> None:
        widths = {"q": size.heads, "k": size.kv_heads, "v": size.kv_heads}
        self.qkv = [
            weights.linear(f"{name}.{x}_proj", heads * size.head_dim, size.hidden, variant.qkv_bias)
            for x, heads in widths.items()
        ]
        self.norms = [
            weights.norm(
                f"{name}.{x}_norm",
                size.head_dim * (widths[x] if variant.row_norms else 1),
                size.epsilon,
            )
            for x in ("qk" if variant.head_norms or variant.row_norms else "")
        ]
        self.output = weights.linear(
            f"{name}.o_proj", size.hidden, size.heads * size.head_dim, variant.output_bias
        )
        self.sinks = (
            weights.declare(f"{name}.sinks", Role.VECTOR, size.heads) if variant.sinks else None
        )
        self.rotary = size.rotary
        self.scale = variant.attention_scale or 1 / math.sqrt(size.head_dim)
        self.cache = KVCache(size.kv_heads, size.head_dim, window)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = ops.linear(x, *self.qkv)
        if self.norms:
            q, k = ops.rms_norm(q, self.norms[0]), ops.rms_norm(k, self.norms[1])
        q, k = ops.rope(q, self.rotary, batch), ops.rope(k, self.rotary, batch)
        return ops.attention(q, k, v, self.cache, self.scale, batch, self.sinks)


class GatedMlp:
    def __init__(
        self, weights: Weights, name: str, hidden: int, inner: int, bias: bool = False
    ) -> None:
        self.gate = weights.linear(f"{name}.gate_proj", inner, hidden, bias)
        self.up = weights.linear(f"{name}.up_proj", inner, hidden, bias)
        self.down = weights.linear(f"{name}.down_proj", hidden, inner, bias)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(self.inner(ops, x), self.down)[0]

    def inner(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.gated_linear(x, self.gate, self.up)


class DecoderBlock:
    def __init__(self, weights: Weights, layer: int, size: Dimensions, variant: Variant) -> None:
        name = f"model.layers.{layer}"
        window = variant.windows[layer] if variant.windows else None
        self.attention_norm = weights.norm(f"{name}.input_layernorm", size.hidden, size.epsilon)
        build = variant.attention or (lambda own: Attention(weights, own, size, variant, window))
        self.attention = build(f"{name}.self_attn")
        self.mlp_norm = weights.norm(f"{name}.post_attention_layernorm", size.hidden, size.epsilon)
        self.mlp = variant.mlp(layer) or GatedMlp(
            weights, f"{name}.mlp", size.hidden, size.inner, variant.mlp_bias
        )
        self.residual_scale = variant.residual_scale
        self.cache = self.attention.cache

    def __call__(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        return self.feed(ops, self.mix(ops, hidden, batch))

    def mix(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        mixed = self.attention(ops, ops.rms_norm(hidden, self.attention_norm), batch)
        return ops.add_linear(hidden, mixed, self.attention.output, self.residual_scale)

    def feed(self, ops: Ops, hidden: Tensor) -> Tensor:
        mlp, scale = self.mlp, self.residual_scale
        if isinstance(mlp, GatedMlp):
            inner = mlp.inner(ops, ops.rms_norm(hidden, self.mlp_norm))
            return ops.add_linear(hidden, inner, mlp.down, scale)
        return ops.add(hidden, mlp(ops, ops.rms_norm(hidden, self.mlp_norm)), scale)


def layer_count(config: Config) -> int:
    return config.count("num_hidden_layers", limit=4096)


def declared_windows(config: Config) -> list[int | None]:
    """Each layer's window, for families whose config lists `layer_types`."""
    kinds = config.get("layer_types", ["full_attention"] * layer_count(config))
    if len(kinds) != layer_count(config) or set(kinds) - {"full_attention", "sliding_attention"}:
        raise invalid("layer_types must name full_attention or sliding_attention for each layer")
    return [None if kind == "full_attention" else config.count("sliding_window") for kind in kinds]


def shared_window(config: Config) -> list[int | None]:
    """The same, for families in which one `sliding_window` may cover every layer."""
    if config.get("layer_types") or config.get("sliding_window") is None:
        return declared_windows(config)
    return [config.count("sliding_window")] * layer_count(config)


def build_decoder(config: Config, weights: Weights, variant: Variant) -> Model:
    size = Dimensions(config)
    vocab_size = config.count("vocab_size")
    blocks = [DecoderBlock(weights, layer, size, variant) for layer in range(layer_count(config))]
    norm = weights.norm("model.norm", size.hidden, size.epsilon)
    table_name, head_name = "model.embed_tokens.weight", "lm_head.weight"
    tied = config.flag("tie_word_embeddings")
    table = weights.declare(
        table_name, Role.HEAD if tied else Role.EMBEDDING, vocab_size, size.hidden
    )
    output = Linear(table if tied else weights.declare(head_name, Role.HEAD, *table.shape))

    def embed(ops: Ops, batch: Batch) -> Tensor:
        return _scaled(ops, ops.embed(table, batch), variant.embedding_scale)

    def head(ops: Ops, hidden: Tensor) -> Tensor:
        return _scaled(ops, ops.linear(ops.rms_norm(hidden, norm), output)[0], variant.logit_scale)

    return Model(
        embed,
        blocks,
        head,
        weights.declared,
        {head_name: table_name} if tied else {},
        size.hidden,
        vocab_size,
        config.count("max_position_embeddings"),
        weights.stacks,
        weights.mixtures,
    )


def _scaled(ops: Ops, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)
