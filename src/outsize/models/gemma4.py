"""Gemma 4: an embedding for each layer, shared keys and values, and experts beside a dense MLP."""

import math

from torch import Tensor

from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.decoder import GatedMlp, assemble_decoder, declared_windows, layer_kinds
from outsize.models.gemma3 import logit_cap, rotaries_by_kind
from outsize.models.gemma4_attention import Gemma4Attention
from outsize.models.gemma4_rows import Gemma4Rows, LayerEmbeddings
from outsize.models.model import Block, Model, Weights
from outsize.models.sparse import build_sparse
from outsize.models.variant import Dimensions, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import GELU, Norm

_EXTRA = "hidden_size_per_layer_input"


class _Block:
    def __init__(
        self, weights: Weights, layer: int, size: Dimensions, attention: Gemma4Attention
    ) -> None:
        name, config, hidden = f"model.layers.{layer}", size.config, size.hidden
        self.attention, self.caches, self.hidden = attention, attention.caches, hidden

        def norms(*names: str) -> list[Norm]:
            return [size.norm(weights, f"{name}.{each}") for each in names]

        self.mix_norms = norms("input_layernorm", "post_attention_layernorm")
        pre, post = "pre_feedforward_layernorm", "post_feedforward_layernorm"
        self.feed_norms = norms(pre, post)
        is_wide = bool(attention.source) and config.flag("use_double_wide_mlp")
        inner = config.count("intermediate_size") * (1 + is_wide)
        self.mlp, self.moe = GatedMlp(weights, f"{name}.mlp", hidden, inner, gating=GELU), None
        if config.flag("enable_moe_block"):
            self.moe = moe = build_sparse(
                config, weights, name, router="router.proj", inner="moe_intermediate_size",
                choices="top_k_experts",
            ).moe  # fmt: skip
            scales = weights.declare(f"{name}.router.per_expert_scale", Role.VECTOR, len(moe.ups))
            gain = weights.declare(f"{name}.router.scale", Role.VECTOR, hidden)
            moe.gating, moe.expert_scales = GELU, scales
            self.router_norm = Norm(gain, config.number("rms_norm_eps"))
            self.moe_norms = norms(f"{post}_1", f"{pre}_2", f"{post}_2")
        self.extra = extra = config.get(_EXTRA, 0)
        if extra:
            self.gate = weights.linear(f"{name}.per_layer_input_gate", extra, hidden)
            self.projection = weights.linear(f"{name}.per_layer_projection", hidden, extra)
            (self.extra_norm,) = norms("post_per_layer_input_norm")
            self.column = hidden + layer * extra
        self.scalar = weights.buffer(f"{name}.layer_scalar", 1)

    def __call__(self, ops: Ops, rows: Tensor, batch: Batch) -> Tensor:
        return self.feed(ops, self.mix(ops, rows, batch))

    def mix(self, ops: Ops, rows: Tensor, batch: Batch) -> Tensor:
        x, (before, after) = ops.columns(rows, 0, self.hidden), self.mix_norms
        mixed, rows = self.attention.attend(ops, ops.rms_norm(x, before), rows, batch)
        mixed = ops.rms_norm(ops.linear(mixed, self.attention.output)[0], after)
        return ops.replace_columns(rows, 0, ops.add(x, mixed))

    def feed(self, ops: Ops, rows: Tensor) -> Tensor:
        x, (before, after) = ops.columns(rows, 0, self.hidden), self.feed_norms
        fed = self.mlp(ops, ops.rms_norm(x, before))
        if self.moe:
            after_dense, before_experts, after_experts = self.moe_norms
            routed = ops.scale(ops.rms_norm(x, self.router_norm), 1 / math.sqrt(self.hidden))
            sparse = ops.moe(ops.rms_norm(x, before_experts), self.moe, routed)
            fed = ops.add(ops.rms_norm(fed, after_dense), ops.rms_norm(sparse, after_experts))
        x = ops.add(x, ops.rms_norm(fed, after))
        if self.extra:
            own = ops.columns(rows, self.column, self.extra)
            (gate,) = ops.linear(x, self.gate)
            (fed,) = ops.linear(ops.swiglu(gate, own, GELU), self.projection)
            x = ops.add(x, ops.rms_norm(fed, self.extra_norm))
        return ops.replace_columns(rows, 0, ops.multiply(x, self.scalar))


def _layer_configs(config: Config, layers: int) -> list[Config]:
    own = {int(layer): each for layer, each in config.get("per_layer_config", {}).items()}
    if others := set().union(*own.values()) - {"head_dim", "num_key_value_heads"}:
        raise invalid(f"{min(others)} is not supported in per_layer_config")
    return [Config({**config.values, **own.get(layer, {})}) for layer in range(layers)]


def build(config: Config, weights: Weights) -> Model:
    if config.get("use_bidirectional_attention") not in (None, "vision"):
        raise invalid("use_bidirectional_attention is supported only for vision")
    kinds, windows = layer_kinds(config, "sliding_attention"), declared_windows(config)
    configs, readers = _layer_configs(config, len(kinds)), config.get("num_kv_shared_layers", 0)
    if readers not in range(len(kinds)) or set(kinds[: len(kinds) - readers]) != set(kinds):
        raise invalid("num_kv_shared_layers must leave a layer of each type its own keys")
    variant = Variant(
        gelu=True,
        rotaries=rotaries_by_kind(configs, kinds),
        embedding_scale=math.sqrt(config.count("hidden_size")),
        logit_cap=logit_cap(config),
    )
    size = Dimensions(config, variant)
    embeddings = LayerEmbeddings(weights, size, len(kinds)) if config.get(_EXTRA) else None
    width, blocks = size.hidden + (embeddings.width if embeddings else 0), list[Block]()
    latest: dict[str, Gemma4Attention] = {}
    for layer, (kind, own) in enumerate(zip(kinds, configs, strict=True)):
        source = latest[kind] if layer >= len(kinds) - readers else None
        attention = Gemma4Attention(
            weights, layer, Dimensions(own, variant), windows[layer], source
        )
        if source and not source.column:
            source.column, width = width, width + 2 * source.width
        latest[kind] = source or attention
        blocks.append(_Block(weights, layer, size, attention))
    rows = Gemma4Rows(weights, size, embeddings, width)
    return assemble_decoder(weights, size, variant, blocks, rows)
