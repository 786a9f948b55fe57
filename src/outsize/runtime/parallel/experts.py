"""Each rank has some of every layer's experts. Rank 0 also has all the rest of the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import Tensor

from outsize.memory.adapters import Adapter
from outsize.memory.kv import KVCache
from outsize.memory.store import Store
from outsize.memory.weight import Role, Weight
from outsize.models.model import Block, Model
from outsize.ops.batch import Batch
from outsize.ops.eager import EagerOps
from outsize.ops.expert_parallel import ExpertParallel
from outsize.ops.experts import add_moe, moe
from outsize.ops.interface import Ops
from outsize.ops.layers import MoE
from outsize.ops.operation import Operation
from outsize.ops.tracing import Trace
from outsize.planning.cluster import deal
from outsize.ranks.group import Ranks
from outsize.runtime.backends import Draws, Scores
from outsize.runtime.expert_scores import read_scores, write_scores
from outsize.runtime.parallel.shard_runner import ShardRunner
from outsize.runtime.shard import Shard, WrappedBlock


class MoEShard(Shard):
    """A shard with some of each layer's experts, dealt by the loads that rank 0 last saw."""

    replays = False  # Ranks meet in the middle of a block.

    def __init__(
        self, mode: str, ranks: Ranks, counts: Sequence[int], model: Model, loads_file: Path
    ) -> None:
        super().__init__(mode, ranks, counts)
        self._loads_file = loads_file
        count = len(model.moe_layers[0].gates) if model.moe_layers else 0
        self._loads = np.zeros((len(model.moe_layers), count), np.float32)
        read_scores(loads_file, self._loads.reshape(-1))
        self._dealt = [
            deal(loads, counts, even=True) for loads in ranks.broadcast(self._loads.tolist())
        ]

    def staged_bytes(self, model: Model, tokens: int) -> int:
        top_k = max((layer.top_k for layer in model.moe_layers), default=0)
        widths = (weight.shape[1] for weight in model.weights if weight.role is Role.PROJECTION)
        return 8 * tokens * max([top_k * model.hidden_size, *widths])

    def save(self) -> None:
        if self.ranks.leads and self._loads.any():
            write_scores(self._loads_file, self._loads.reshape(-1))

    def _divide_experts(self, model: Model) -> tuple[ExpertParallel, set[Weight]]:
        """Also gives the weights of the other ranks' experts."""
        owned = dict(zip(model.moe_layers, self._dealt, strict=True))
        foreign = {
            weight
            for layer, dealt in owned.items()
            for expert in (expert for peer in self.ranks.peers for expert in dealt[peer])
            for kind in layer.kinds
            for weight in filter(None, [kind[expert].weight, kind[expert].bias])
        }
        return ExpertParallel(self.ranks, owned, self._loads), foreign


class ExpertShard(MoEShard):
    """Some experts, and on rank 0 all the rest of the model too."""

    def cut(self, model: Model) -> Model:
        self.experts, foreign = self._divide_experts(model)
        wrap = partial(_LeadingOps, experts=self.experts)
        blocks: list[Block] = [WrappedBlock(b.caches, b, wrap) for b in model.blocks]
        if not self.ranks.leads:
            blocks = [_FollowingBlock(layer) for layer in model.moe_layers]
            used = [Trace.of(block, model.residual_size).weights for block in blocks]
            foreign |= set(model.weights).difference(*used)
        return replace(model, blocks=blocks, weights=[w for w in model.weights if w not in foreign])

    def runner(self, *arguments: Any) -> ShardRunner:
        return _DispatchingRunner(self, *arguments)


@dataclass
class _LeadingOps(Ops):
    """Rank 0's operations, which send an MoE layer's tokens to the ranks of their experts."""

    local: EagerOps
    experts: ExpertParallel

    def dispatch(self, op: Operation[..., Any], *arguments: Any) -> Any:
        if op is add_moe:
            return op.decompose(self, *arguments)
        if op is moe:
            return self.experts.run_for_leader(self.local, *arguments)
        return self.local.dispatch(op, *arguments)


@dataclass(frozen=True)
class _FollowingBlock:
    """A block that is only ever sized, and takes the room that `ExpertParallel.answer` does."""

    layer: MoE
    caches: Sequence[KVCache] = ()

    def __call__(self, ops: Any, hidden: Tensor, batch: Batch) -> Tensor:
        layer, rows = self.layer, len(hidden)
        columns, routed = layer.gates[0].weight.shape[1], layer.router.weight.shape[1]
        routed += layer.top_k * layer.is_hashed
        ops.take(rows, (layer.top_k + 1) * columns + routed)
        return cast(Tensor, ops.moe(ops.take(rows, columns), layer, ops.take(rows, routed)))


class _DispatchingRunner(ShardRunner):
    """Rank 0 runs the model, and the others answer for their experts, layer by layer."""

    def execute(self, message: Any) -> None:
        """ExpertParallel sends only a layer's number, and its tokens' shape and adapters."""
        super().execute(message if isinstance(message, dict) else {"calls": [], "step": message})

    def _lead(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Scores:
        self._followers.send()
        executor, hidden = self._run_blocks(batch, scored)
        return executor.logits(hidden, scored, draws)

    def _follow(self, *step: Any) -> None:
        number, tokens, width, runs = step
        adapters: list[Adapter | None] = [None] * tokens
        for first, end, name in runs:
            adapters[first:end] = [self._find_adapter(name)] * (end - first)
        with self._holding(adapters):
            self._answer(number, adapters, width)

    def _answer(self, number: int, adapters: Sequence[Adapter | None], width: int) -> None:
        self.make_room(len(adapters), 1)
        shard, store = self._shard, cast(Store, self.store)
        if self._uses_draft() and self._draft and shard.draft:
            shard, store = shard.draft, Store(self._draft.weights, store.workspace, store.kv)
        store.workspace.top = 0
        ops = self._backend.ops(store, adapters)
        cast(ExpertShard, shard).experts.answer(ops, number, len(adapters), width)
        self._backend.space.finish()
