"""Each rank has the whole model, and some of a step's tokens."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from outsize.memory.weight import Role
from outsize.models.model import Model
from outsize.ops.batch import Batch
from outsize.ops.context_parallel import ContextParallelOps, Tiling
from outsize.planning.cluster import edges_for
from outsize.ranks.group import Ranks
from outsize.runtime.backends import Draws, Scores
from outsize.runtime.executor import Executor, HiddenStates
from outsize.runtime.parallel.lockstep import LockstepRunner
from outsize.runtime.parallel.shard_runner import ShardRunner
from outsize.runtime.shard import Shard, WrappedBlock

# For each rank. Fewer take as long as reading the weights does, so every rank runs them all.
LEAST_TOKENS = 8


class ContextShard(Shard):
    """All the weights, and the keys and values of one column of a `tiling`."""

    def __init__(self, ranks: Ranks, counts: Sequence[int], tiling: Tiling) -> None:
        super().__init__("context", ranks, counts)
        self.tiling = tiling
        if tiling.columns > 1:  # Then ranks meet even in short steps, and pages are partly filled.
            self.replays = False
            self.name += f", {tiling.columns} columns of {tiling.block}"

    def edges_of(self, tokens: int) -> list[int]:
        """Where each rank's rows of a step begin, and then their end. None is left without."""
        shared = edges_for(tokens - self.ranks.size, self.counts)
        return [edge + rank for rank, edge in enumerate(shared)]

    def cut(self, model: Model) -> Model:
        own: Any = {"ranks": self.ranks, "tiling": self.tiling, "edges_of": self.edges_of}
        wrap = partial(ContextParallelOps, **own)
        return replace(model, blocks=[WrappedBlock(b.caches, b, wrap) for b in model.blocks])

    def staged_bytes(self, model: Model, tokens: int) -> int:
        widths = (weight.shape[0] for weight in model.weights if weight.role is Role.PROJECTION)
        return 8 * tokens * max([model.residual_size, *widths])

    def runner(self, *arguments: Any) -> ShardRunner:
        return _ContextRunner(self, *arguments)


class _ContextRunner(LockstepRunner):
    """Only rank 0 runs the head."""

    _shard: ContextShard

    def _lead(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Scores:
        self.ranks.wait(self._send_step(batch, scored))
        executor, hidden = self._run_own_rows(batch, scored)
        if hidden.batch.part_of:
            workspace = self.store.workspace
            workspace.top = 0  # Its own rows are the first, and already lie there.
            values = workspace.take(len(batch), self.model.residual_size)
            wanted = {peer: self._scored_rows(peer, batch, scored) for peer in self.ranks.peers}
            arriving = {peer: values[x.start : x.stop] for peer, x in wanted.items() if x}
            _ = arriving and self.ranks.exchange({}, arriving)()
            hidden = HiddenStates(batch, values, workspace.top)
        return executor.logits(hidden, scored, draws)

    def _follow_batch(self, batch: Batch, scored: Sequence[int]) -> None:
        hidden, rank = self._run_own_rows(batch, scored)[1], self.ranks.rank
        if hidden.batch.part_of and (rows := self._scored_rows(rank, batch, scored)):
            first = self._shard.edges_of(len(batch))[rank]
            self.ranks.exchange({0: hidden.values[rows.start - first : rows.stop - first]}, {})()
        self._backend.space.finish()

    def _run_own_rows(self, batch: Batch, scored: Sequence[int]) -> tuple[Executor, HiddenStates]:
        if len(batch) >= LEAST_TOKENS * self.ranks.size:
            batch = batch.part(*self._shard.edges_of(len(batch))[self.ranks.rank :][:2])
        return self._run_blocks(batch, scored)

    def _scored_rows(self, rank: int, batch: Batch, scored: Sequence[int]) -> range:
        """From the first to the last of those that a rank has."""
        first, end = self._shard.edges_of(len(batch))[rank:][:2]
        own = [row for row in scored if first <= row < end]
        return range(min(own), max(own) + 1) if own else range(0)
