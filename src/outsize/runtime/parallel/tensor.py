"""Each rank has some rows of every matrix, some KV heads, and some of the experts."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from outsize._native import GROUP_COLUMNS, PANEL_ROWS
from outsize.checkpoint.adapters import AdapterFolder
from outsize.memory.kv import KVCache
from outsize.memory.weight import Role, Weight
from outsize.models.model import Model
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.tensor_parallel import Edges, Sharding, TensorParallelOps
from outsize.ops.tracing import Trace
from outsize.planning.cluster import edges_for
from outsize.runtime.backends import Draws, Scores
from outsize.runtime.parallel.experts import MoEShard
from outsize.runtime.parallel.lockstep import LockstepRunner
from outsize.runtime.parallel.shard_runner import ShardRunner
from outsize.runtime.shard import WrappedBlock
from outsize.system.sizes import ceil_div, round_up


class TensorShard(MoEShard):
    """One rank's rows, heads and experts."""

    def cut(self, model: Model) -> Model:
        rank, edges = self.ranks.rank, self._edges(model)
        parts, caches, self.wholes = {}, {}, {}
        for whole, (first, end) in ((whole, own[rank:][:2]) for whole, own in edges.items()):
            if isinstance(whole, KVCache):
                caches[whole] = replace(whole, kv_heads=end - first)
            elif first < end:
                parts[whole] = part = whole.part(first, end)
                self.wholes[part] = whole
        experts, foreign = self._divide_experts(model)
        self.sharding = sharding = Sharding(self.ranks, edges, parts, caches, experts)

        def wrap(ops: Any) -> TensorParallelOps:
            return TensorParallelOps(ops, sharding)

        def embed(ops: Ops, batch: Batch) -> Tensor:
            return (sharded := wrap(ops)).whole(model.embed(sharded, batch))

        def expand(ops: Ops, embedded: Tensor, batch: Batch) -> Tensor:
            return (sharded := wrap(ops)).whole(model.expand(sharded, embedded, batch))

        def head(ops: Ops, hidden: Tensor) -> Tensor:
            return (sharded := wrap(ops)).whole(model.head(sharded, hidden), receivers=[0])

        blocks = [WrappedBlock([caches.get(c, c) for c in b.caches], b, wrap) for b in model.blocks]
        weights = [parts.get(w) if w in edges else w for w in model.weights if w not in foreign]
        own = list(filter(None, weights))
        return replace(model, embed=embed, expand=expand, blocks=blocks, head=head, weights=own)

    def buffer_bytes(self, model: Model, tokens: int) -> int:
        return max((whole.slabs[0].size for whole in self.wholes.values()), default=0)

    def runner(self, *arguments: Any) -> ShardRunner:
        return _TensorRunner(self, *arguments)

    def _edges(self, model: Model) -> dict[Weight | KVCache, Edges]:
        """Where heads do not end with a panel of rows, attention moves the few that are astray."""
        edges: dict[Weight | KVCache, Edges] = {}
        for weight in model.weights:
            if weight.role in (Role.PROJECTION, Role.HEAD, Role.EMBEDDING):
                groups = edges_for(ceil_div(weight.shape[0], GROUP_COLUMNS), self.counts)
                edges[weight] = [min(n * GROUP_COLUMNS, weight.shape[0]) for n in groups]
        for block in model.blocks:
            trace = Trace.of(block, model.residual_size)
            for cache, weights in trace.by_head.items():
                edges[cache] = heads = edges_for(count := cache.kv_heads, self.counts)
                for weight in weights:
                    rows, unit = weight.shape[0], 1 if weight.role is Role.VECTOR else PANEL_ROWS
                    edges[weight] = [min(round_up(n * rows // count, unit), rows) for n in heads]
            edges |= {layer.bias: edges[layer.weight] for layer in trace.layers if layer.bias}
        return edges


class _TensorRunner(LockstepRunner):
    """The ranks must do all their work in one order, and trade it in one format."""

    _shard: TensorShard

    def synchronize(self, folders: Sequence[AdapterFolder]) -> None:
        super().synchronize(folders)
        whole = self.plan.pinned == self.plan.weights
        self._shard.sharding.resident = all(self.ranks.gather(whole))

    def _is_resident(self) -> bool:
        return self._shard.sharding.resident

    def _uses_draft(self) -> bool:
        return self._drafting and all(self.ranks.gather(self.draft_is_loaded))

    def _lead(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Scores:
        self.ranks.wait(self._send_step(batch, scored))
        executor, hidden = self._run_blocks(batch, scored)
        return executor.logits(hidden, scored, draws)

    def _follow_batch(self, batch: Batch, scored: Sequence[int]) -> None:
        executor, hidden = self._run_blocks(batch, scored)
        deque(self._checked(executor.logits(hidden, scored)), maxlen=0)
        self._backend.space.finish()
