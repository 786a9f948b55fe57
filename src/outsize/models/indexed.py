"""Qwen 4's attention: gated grouped-query attention over the groups of positions that an indexer
chooses, and over the group that is not yet whole."""

import math
from dataclasses import replace

from torch import Tensor

from outsize._native import MAX_HEAD_DIM
from outsize.kernels.sparse_types import PoolShape
from outsize.memory.kv import EntryCache, KVCache
from outsize.models.config import Config, invalid
from outsize.models.indexed_latent import MAX_RATIO
from outsize.models.model import Weights
from outsize.models.variant import Dimensions, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.sparse_layers import Index, Pooling, SparseHeads


class _Indexer:
    """A group's key is the mean of its tokens', rotated as the first of them is."""

    def __init__(self, weights: Weights, name: str, size: Dimensions) -> None:
        config, self.rotary = size.config, size.rotary(0)
        self.dim = dim = config.count("indexer_head_dim", limit=MAX_HEAD_DIM)
        self.queries = config.count("indexer_n_heads") * dim
        ratio = config.count("indexer_compress_ratio", limit=MAX_RATIO)
        top_k, rest = divmod(config.count("indexer_budget"), ratio)
        config.count("indexer_kv_heads", limit=1)
        if rest:
            raise invalid("indexer_compress_ratio must divide indexer_budget")
        if 2 * len(self.rotary.frequencies) > dim:
            raise invalid("indexer_head_dim must be at least the rotated part of a head")
        self.qk = weights.linear(f"{name}.index_qk_proj", self.queries + dim, size.hidden)
        self.q_norm, self.k_norm = (size.norm(weights, f"{name}.{x}_layernorm", dim) for x in "qk")
        self.pooling, self.key_rotary = (
            Pooling(PoolShape(dim, ratio)),
            replace(self.rotary, group=ratio),
        )
        self.index = Index(EntryCache(1, dim, ratio=ratio), top_k, tail=ratio > 1)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, k = ops.split(ops.linear(x, self.qk)[0], self.queries, self.dim)
        q = ops.partial_rope(ops.rms_norm(q, self.q_norm), self.rotary, self.dim, batch)
        k = ops.rms_norm(ops.pool(k, self.pooling, batch), self.k_norm)
        k = ops.partial_rope(k, self.key_rotary, self.dim, batch)
        return ops.choose(q, None, k, self.index, batch)


class IndexedAttention:
    """Each head of `q_proj` is a query and then a gate."""

    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        size = Dimensions(config, Variant(zero_centred=True, partial_rotary=True))
        dim, bias = size.head_dim, config.flag("attention_bias")
        with weights.freezing():
            self.indexer = _Indexer(weights, f"{name}.indexer", size)
        self.qkv = [
            weights.linear(f"{name}.{x}_proj", heads * dim, size.hidden, bias)
            for x, heads in {"q": 2 * size.heads, "k": size.kv_heads, "v": size.kv_heads}.items()
        ]
        self.norms = [size.norm(weights, f"{name}.{x}_norm", dim) for x in "qk"]
        self.output = weights.linear(f"{name}.o_proj", size.hidden, size.heads * dim, bias)
        index, pooling = self.indexer.index, self.indexer.pooling
        span = index.cache.ratio
        self.cache = EntryCache(
            size.kv_heads, dim, own_values=True, most_chosen=index.columns * span
        )
        self.heads = SparseHeads(1 / math.sqrt(dim), self.cache, span)
        self.caches: list[KVCache] = [pooling.inputs.cache, index.cache, self.cache]

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        chosen, dim = self.indexer(ops, x, batch), self.cache.head_dim
        q, k, v = ops.linear(x, *self.qkv)
        q, gate = ops.split(q, dim, dim)
        q, k = (
            ops.partial_rope(ops.rms_norm(each, norm), self.indexer.rotary, dim, batch)
            for each, norm in zip((q, k), self.norms, strict=True)
        )
        rows = ops.join(k, v, self.cache.kv_heads)
        return ops.sigmoid_gate(
            gate, ops.sparse_attention(q, rows, chosen, None, self.heads, batch)
        )
