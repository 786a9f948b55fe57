"""DeepSeek V4's attention: a sliding window, and in most layers entries that each compress a group
of positions, under one softmax with sinks. One row is both key and value for all heads."""

import math
from dataclasses import replace

from torch import Tensor

from outsize._native import MAX_HEAD_DIM, PANEL_ROWS
from outsize.kernels.sparse_types import PoolShape
from outsize.memory.kv import EntryCache, KVCache
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.indexed_latent import MAX_RATIO, gated_pooling
from outsize.models.model import Weights
from outsize.models.rope import build_rotary
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import PerHead, Rotary
from outsize.ops.sparse_layers import Index, Latest, SparseHeads

# The second chooses among its entries, which overlap. The third sees all of its own.
KINDS = SLIDING, SPARSE, HEAVY = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
MAX_WINDOW = 4096  # It is kept whole in each sequence's state.


class _Compressor:
    """Makes entries, each rotated as the first token of its group is."""

    def __init__(
        self, config: Config, weights: Weights, name: str, shape: PoolShape, rotary: Rotary
    ) -> None:
        self.inputs = [
            weights.linear(
                f"{name}.{x}_proj", shape.parts * shape.width, config.count("hidden_size")
            )
            for x in ("kv", "gate")
        ]
        self.pooling = gated_pooling(weights, f"{name}.position_bias", shape)
        self.norm = weights.norm(f"{name}.kv_norm", shape.width, config.number("rms_norm_eps"))
        self.rotary = replace(rotary, group=shape.ratio)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        values, gates = ops.linear(x, *self.inputs)
        entries = ops.rms_norm(ops.pool(ops.join(values, gates, 1), self.pooling, batch), self.norm)
        return _turn(ops, entries, self.rotary, self.pooling.shape.width, batch)


class _Indexer:
    """It has a narrower compressor of its own. Positive factors on its scores are left out."""

    def __init__(
        self, config: Config, weights: Weights, name: str, shape: PoolShape, rotary: Rotary
    ) -> None:
        heads, dim = (
            config.count("index_n_heads"),
            config.count("index_head_dim", None, MAX_HEAD_DIM),
        )
        if 2 * len(rotary.frequencies) > dim:
            raise invalid("index_head_dim must be at least the rotated part of a head")
        self.compressor = _Compressor(config, weights, name, shape._replace(width=dim), rotary)
        self.weights = weights.linear(
            f"{name}.scorer.weights_proj", heads, config.count("hidden_size")
        )
        self.q = weights.linear(f"{name}.q_b_proj", heads * dim, config.count("q_lora_rank"))
        self.index = Index(EntryCache(1, dim, ratio=shape.ratio), config.count("index_topk"))
        self.rotary = rotary

    def __call__(self, ops: Ops, x: Tensor, low: Tensor, batch: Batch) -> Tensor:
        keys, (weights,) = self.compressor(ops, x, batch), ops.linear(x, self.weights)
        q = _turn(ops, ops.linear(low, self.q)[0], self.rotary, self.index.cache.head_dim, batch)
        return ops.choose(q, weights, keys, self.index, batch)


class CompressedAttention:
    """A layer of one of the KINDS. Its result has been through the output's first factor."""

    def __init__(self, config: Config, weights: Weights, name: str, kind: str) -> None:
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.dim = dim = config.count("head_dim", limit=MAX_HEAD_DIM)
        low, self.epsilon = config.count("q_lora_rank"), config.number("rms_norm_eps")
        groups, rank = config.count("o_groups"), config.count("o_lora_rank")
        if heads * dim % groups or rank % PANEL_ROWS:
            raise invalid(
                f"o_groups must divide the heads' columns, and {PANEL_ROWS} must divide o_lora_rank"
            )
        rope = Config(config.get("rope_parameters", {})).get(
            "main" if kind == SLIDING else "compress"
        )
        self.rotary = build_rotary(Config({**config.values, "rope_parameters": rope}), dim, True)
        self.inputs = [
            weights.linear(f"{name}.q_a_proj", low, hidden),
            weights.linear(f"{name}.kv_proj", dim, hidden),
        ]
        self.q_norm = weights.norm(f"{name}.q_a_norm", low, self.epsilon)
        self.kv_norm = weights.norm(f"{name}.kv_norm", dim, self.epsilon)
        self.q_up = weights.linear(f"{name}.q_b_proj", heads * dim, low)
        window = Latest(config.count("sliding_window", limit=MAX_WINDOW), dim)
        self.caches: list[KVCache] = [window.cache]
        self.compressor: _Compressor | None = None
        self.indexer: _Indexer | None = None
        cache = None if kind == SLIDING else self._compress(config, weights, name, kind)
        sinks = weights.declare(f"{name}.sinks", Role.VECTOR, heads)
        self.heads = SparseHeads(1 / math.sqrt(dim), cache, 1, window, sinks)
        shape = groups * rank, heads * dim // groups
        self.grouped = PerHead(
            weights.declare(f"{name}.o_a_proj.weight", Role.LATENT, *shape), groups
        )
        self.output = weights.linear(f"{name}.o_b_proj", hidden, groups * rank)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        low, kv = ops.linear(x, *self.inputs)
        (q,) = ops.linear(low := ops.rms_norm(low, self.q_norm), self.q_up)
        q, kv = (
            _turn(ops, each, self.rotary, self.dim, batch)
            for each in (ops.normalise(q, self.dim, self.epsilon), ops.rms_norm(kv, self.kv_norm))
        )
        entries = self.compressor(ops, x, batch) if self.compressor else None
        chosen = self.indexer(ops, x, low, batch) if self.indexer else None
        attended = ops.sparse_attention(q, entries, chosen, kv, self.heads, batch)
        # Values were rotated as keys, so turning back leaves each by its distance from the query.
        return ops.per_head(_turn(ops, attended, self.rotary, self.dim, batch, -1), self.grouped)

    def _compress(self, config: Config, weights: Weights, name: str, kind: str) -> EntryCache:
        ratio = Config(config.get("compress_rates", {})).count(kind, limit=MAX_RATIO)
        shape, name = PoolShape(self.dim, ratio, 1 + (kind == SPARSE), True), f"{name}.compressor"
        self.compressor = _Compressor(config, weights, name, shape, self.rotary)
        self.caches.append(self.compressor.pooling.inputs.cache)
        if kind == SPARSE:
            with weights.freezing():
                self.indexer = own = _Indexer(
                    config, weights, f"{name}.indexer", shape, self.rotary
                )
            self.caches += [own.compressor.pooling.inputs.cache, own.index.cache]
        chosen = self.indexer.index.top_k if self.indexer else 0
        self.caches.append(cache := EntryCache(1, self.dim, ratio=ratio, most_chosen=chosen))
        return cache


def _turn(
    ops: Ops, x: Tensor, rotary: Rotary, dim: int, batch: Batch, direction: int = 1
) -> Tensor:
    """The last columns of each head."""
    return ops.rope_pairs(x, rotary, dim, dim - 2 * len(rotary.frequencies), batch, direction)
