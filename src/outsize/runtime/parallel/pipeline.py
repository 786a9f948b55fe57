"""Each rank has a run of blocks. Hidden states go round, back to rank 0, which has the head."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from outsize.errors import RankError
from outsize.memory.adapters import Adapter
from outsize.models.model import Model
from outsize.ops.batch import Batch, InputEmbeddings, Segment
from outsize.ops.tracing import Trace
from outsize.ranks.group import Ranks, Transfer
from outsize.runtime.backends import Draws, Scores
from outsize.runtime.executor import HiddenStates
from outsize.runtime.parallel.lockstep import LockstepRunner
from outsize.runtime.parallel.shard_runner import ShardRunner
from outsize.runtime.shard import Shard


class PipelineStage(Shard):
    """One rank's run of blocks."""

    def __init__(self, ranks: Ranks, counts: Sequence[int]) -> None:
        super().__init__("pipeline", ranks, counts)
        self._blocks = slice(first := sum(counts[: ranks.rank]), first + counts[ranks.rank])

    def cut(self, model: Model) -> Model:
        used = [Trace.of(block, model.hidden_size).weights for block in model.blocks]
        own = {weight for each in used[self._blocks] for weight in each}
        if self.ranks.leads:
            own |= set(model.weights).difference(*used)
        if moe_layers := [layer for layer in model.moe_layers if layer.router.weight in own]:
            moe_layers[-1].following = None
        weights = [weight for weight in model.weights if weight in own]
        return replace(
            model, blocks=model.blocks[self._blocks], weights=weights, moe_layers=moe_layers
        )

    def buffer_bytes(self, model: Model, tokens: int) -> int:
        return 4 * (2 * self.ranks.size + 1) * tokens * model.hidden_size

    def runner(self, *arguments: Any) -> ShardRunner:
        return _PipelineRunner(self, *arguments)


class _PipelineRunner(LockstepRunner):
    """Steps pass every rank in order. So one may read the pages that an earlier one is still to
    fill, and may take those that an earlier one is still to read."""

    def __init__(self, shard: Shard, *arguments: Any) -> None:
        super().__init__(shard, *arguments)
        self.depth = self.ranks.size
        self._under_way: deque[list[Transfer]] = deque()

    def start(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Callable[[], Scores]:
        self.set_drafting(False, self.workspace_floor)
        return self._start(batch, scored, draws)

    def _lead(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Scores:
        return self._start(batch, scored, draws)()

    def _start(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Callable[[], Scores]:
        ranks, stack = self.ranks, ExitStack()
        stack.enter_context(self._holding(batch))  # Its request may be cancelled meanwhile.
        executor, hidden = self._run_blocks(batch, scored)
        states = self._backend.fetch(executor.gather(hidden, range(len(batch))))
        returning = torch.empty(len(scored) or 1, self.model.hidden_size, dtype=torch.float32)
        transfers = [*self._send_step(batch, scored), ranks.send(states, 1)]
        transfers.append(ranks.receive(returning, ranks.size - 1))
        self._under_way.append(transfers)

        def finish() -> Scores:
            while any(each is transfers for each in self._under_way):
                ranks.wait(self._under_way.popleft())
            with stack:
                if scored:
                    yield from self._head([batch.adapters[row] for row in scored], returning, draws)

        return finish

    def _head(self, adapters: Sequence[Adapter | None], states: Tensor, draws: Draws) -> Scores:
        self.make_room(len(states), len(states))
        workspace, batch = self.store.workspace, Batch([Segment([0], 0, [0], a) for a in adapters])
        workspace.top = 0
        self._backend.put(values := workspace.take(*states.shape), states)
        executor = self._draft_executor if self._uses_draft() else self.executor
        return executor.logits(HiddenStates(batch, values, workspace.top), range(len(batch)), draws)

    def close(self) -> None:
        with suppress(RankError):
            self._drain()
        super().close()

    def _follow_batch(self, batch: Batch, scored: Sequence[int]) -> None:
        ranks = self.ranks
        states = torch.empty(len(batch), self.model.hidden_size, dtype=torch.float32)
        ranks.wait([ranks.receive(states, ranks.rank - 1)])
        executor, hidden = self._run_blocks(_starting_from(states, batch), scored)
        following = (ranks.rank + 1) % ranks.size
        states = self._backend.fetch(
            executor.gather(hidden, range(len(batch)) if following else scored or [0])
        )
        self._drain()
        self._under_way.append([ranks.send(states, following)])

    def _drain(self) -> None:
        while self._under_way:
            self.ranks.wait(self._under_way.popleft())


def _starting_from(states: Tensor, batch: Batch) -> Batch:
    """The same, with an earlier stage's hidden states in place of its embeddings."""
    return Batch(
        [
            replace(segment, embeddings=[InputEmbeddings(segment.start, states[row:], b"")])
            for segment, row in zip(batch.segments, batch.bounds, strict=False)
        ]
    )
