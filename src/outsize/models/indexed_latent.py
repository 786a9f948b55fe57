"""DeepSeek Sparse Attention (DeepSeek-AI, 2025): latent attention in which a small indexer chooses
the positions that each token attends to."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from outsize._native import MAX_HEAD_DIM
from outsize.kernels.sparse_types import PoolShape
from outsize.memory.kv import EntryCache, KVCache
from outsize.memory.stack import Stack
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.latent import INNER_EPSILON, LatentAttention
from outsize.models.model import Weights
from outsize.models.rope import build_rotary
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Linear
from outsize.ops.sparse_layers import Index, Pooling, SparseHeads

MAX_RATIO = 1024  # The most positions in a group.


class Indexer(Protocol):
    """Chooses for each token, from the layer's input and its queries' low-rank form."""

    caches: list[KVCache]

    def __call__(self, ops: Ops, x: Tensor, low: Tensor, batch: Batch, /) -> Tensor: ...


class _WeightedIndexer:
    """Many heads score one key for each group of positions, and each token weighs its heads.

    Positive factors on the scores cannot change the choice, and so are left out.
    """

    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        hidden, heads = config.count("hidden_size"), config.count("index_n_heads")
        self.dim = dim = config.count("index_head_dim", limit=MAX_HEAD_DIM)
        self.q = weights.linear(f"{name}.wq_b", heads * dim, config.count("q_lora_rank"))
        self.inputs = [
            weights.linear(f"{name}.wk", dim, hidden),
            weights.linear(f"{name}.weights_proj", heads, hidden),
        ]
        self.norm = weights.layer_norm(f"{name}.k_norm", dim, INNER_EPSILON)
        ratio, top_k, tail = _choice(config)
        self.index = Index(EntryCache(1, dim, ratio=ratio), top_k, tail)
        self.caches: list[KVCache] = [self.index.cache]


class TokenIndexer(_WeightedIndexer):
    """The lightning indexer, with a key for each position. Its rotation is of `pairs` or halves."""

    def __init__(self, config: Config, weights: Weights, name: str, pairs: bool = False) -> None:
        super().__init__(config, weights, name)
        if (turned := config.count("qk_rope_head_dim")) > self.dim:
            raise invalid("index_head_dim must be at least qk_rope_head_dim")
        self.rotary, self.pairs = build_rotary(config, turned), pairs

    def __call__(self, ops: Ops, x: Tensor, low: Tensor, batch: Batch) -> Tensor:
        (q,), (k, weights) = ops.linear(low, self.q), ops.linear(x, *self.inputs)
        q, k = (
            ops.rope_pairs(each, self.rotary, self.dim, 0, batch)
            if self.pairs
            else ops.partial_rope(each, self.rotary, self.dim, batch)
            for each in (q, ops.layer_norm(k, self.norm))
        )
        return ops.choose(q, weights, k, self.index, batch)


class PooledIndexer(_WeightedIndexer):
    """GLM's, with no rotation, and with one key for each group of `index_kpool` positions."""

    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        super().__init__(config, weights, name)
        shape = self.dim, config.count("hidden_size")
        gate = weights.declare(f"{name}.index_kpool_compress_gate", Role.PROJECTION, *shape)
        self.inputs.append(Linear(gate))
        pooled = PoolShape(self.dim, self.index.cache.ratio, gated=True)
        self.pooling = gated_pooling(weights, f"{name}.index_kpool_compress_ape", pooled)
        self.caches.append(self.pooling.inputs.cache)

    def __call__(self, ops: Ops, x: Tensor, low: Tensor, batch: Batch) -> Tensor:
        (q,), (k, weights, gates) = ops.linear(low, self.q), ops.linear(x, *self.inputs)
        keys = ops.pool(ops.join(ops.layer_norm(k, self.norm), gates, 1), self.pooling, batch)
        return ops.choose(q, weights, keys, self.index, batch)


class IndexedLatentAttention(LatentAttention):
    """Without an `indexer` of its own, it has to be given an earlier layer's choice."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        name: str,
        indexer: Callable[[Config, Weights, str], Indexer] | None,
        rotates: bool = True,
        epsilon: float = INNER_EPSILON,
    ) -> None:
        config.count("q_lora_rank")
        if not config.flag("rope_interleave", True):
            raise invalid("rope_interleave cannot be false with an indexer")
        self._build_indexer = indexer
        super().__init__(config, weights, name, rotates, epsilon)
        span, self.interleaved = _choice(config)[0], True
        self.cache = cache = EntryCache(
            1, self.cache.head_dim, None, self.rank, most_chosen=span * choice_columns(config)
        )
        self.sparse = SparseHeads(self.absorbed.scale, cache, span)
        self.caches = [*(self.indexer.caches if self.indexer else ()), cache]

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        return self.attend(ops, x, batch)[0]

    def attend(
        self, ops: Ops, x: Tensor, batch: Batch, chosen: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Also gives the choice that it used, in `choice_columns` floats."""
        assert self.q_norm
        low, kv = ops.linear(x, self.q, self.kv)
        (q,) = ops.linear(low := ops.rms_norm(low, self.q_norm), self.q_up)
        if self.indexer:
            chosen = self.indexer(ops, x, low, batch)
        assert chosen is not None
        q, k, _ = self._absorb(ops, q, kv, batch)
        attended = ops.sparse_attention(q, k, chosen, None, self.sparse, batch)
        return ops.per_head(attended, self.to_values), chosen

    def _declare_indexer(self, config: Config, weights: Weights, name: str) -> None:
        build = self._build_indexer
        with weights.freezing():
            self.indexer = build(config, weights, f"{name}.indexer") if build else None


def choice_columns(config: Config) -> int:
    _, top_k, tail = _choice(config)
    return top_k + tail


def gated_pooling(weights: Weights, name: str, shape: PoolShape) -> Pooling:
    """`name` is that of the gates' bias."""
    bias = weights.declare(name, Role.VECTOR, shape.reach * shape.width)
    weights.stacks[name] = Stack((shape.ratio, shape.parts * shape.width), [bias])
    return Pooling(shape, bias)


def _choice(config: Config) -> tuple[int, int, bool]:
    """The positions in a group, the groups that a token chooses, and whether it adds the tail."""
    ratio = config.count("index_kpool", 1, MAX_RATIO)
    top_k, rest = divmod(config.count("index_topk"), ratio)
    if rest:
        raise invalid("index_kpool must divide index_topk")
    return ratio, top_k, ratio > 1 and config.flag("index_kpool_always_select_tail")
