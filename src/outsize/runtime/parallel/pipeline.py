"""Each rank has a run of blocks. Hidden states go round, back to rank 0, which has the head."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from outsize.errors import RankError
from outsize.gpu.routes import direct_route
from outsize.memory.adapters import Adapter
from outsize.models.model import Model
from outsize.ops.batch import Batch, InputEmbeddings, Segment
from outsize.ops.eager import EagerOps
from outsize.ops.tracing import Trace
from outsize.ranks.group import Ranks, Transfer
from outsize.runtime.backends import Draws, GpuBackend, Scores
from outsize.runtime.executor import HiddenStates
from outsize.runtime.parallel.lockstep import LockstepRunner
from outsize.runtime.parallel.relays import DirectRelay, RamRelay, Relay
from outsize.runtime.parallel.shard_runner import ShardRunner
from outsize.runtime.shard import Shard


class PipelineStage(Shard):
    """One rank's run of blocks."""

    def __init__(self, ranks: Ranks, counts: Sequence[int]) -> None:
        super().__init__("pipeline", ranks, counts)
        self._blocks = slice(first := sum(counts[: ranks.rank]), first + counts[ranks.rank])
        self.inboxes = ranks.size if ranks.leads else 1

    def cut(self, model: Model) -> Model:
        used = [Trace.of(block, model.residual_size).weights for block in model.blocks]
        own = {weight for each in used[self._blocks] for weight in each}
        if self.ranks.leads:
            own |= set(model.weights).difference(*used)
        moe_layers = [layer for layer in model.moe_layers if layer.router.weight in own]
        for layer in moe_layers:
            layer.following = layer.following if layer.following in moe_layers else None
        weights = [weight for weight in model.weights if weight in own]
        if not self.ranks.leads:  # It is given its rows as if they were embeddings.
            model = replace(
                model,
                embed=lambda ops, batch: cast(EagerOps, ops).take(len(batch), width),
                expand=lambda ops, rows, batch: rows,
                hidden_size=(width := model.residual_size),
            )
        return replace(
            model, blocks=model.blocks[self._blocks], weights=weights, moe_layers=moe_layers
        )

    def buffer_bytes(self, model: Model, tokens: int) -> int:
        return 4 * (2 * self.ranks.size + 1) * tokens * model.residual_size

    def runner(self, *arguments: Any) -> ShardRunner:
        return _PipelineRunner(self, *arguments)


class _PipelineRunner(LockstepRunner):
    """Steps pass every rank in order. So one may read the pages that an earlier one is still to
    fill, and may take those that an earlier one is still to read."""

    def __init__(self, shard: Shard, *arguments: Any) -> None:
        super().__init__(shard, *arguments)
        self.depth = self.ranks.size
        self._relay: Relay = RamRelay(self.ranks, self._backend, self.model.residual_size)
        self._followers = self._followers._replace(before_waiting=lambda: self._relay.unblock())
        self._orders: deque[list[Transfer]] = deque()  # The messages of the steps under way.

    def start(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Callable[[], Scores]:
        self.set_drafting(False, self.workspace_floor)
        finish = self._start(batch, scored, draws)
        return lambda: self._checked(finish())

    def close(self) -> None:
        with suppress(RankError):
            self._relay.drain()
            while self._orders:
                self.ranks.wait(self._orders.popleft())
        super().close()

    def _connect(self) -> None:
        backend, ranks = self._backend, self.ranks
        ranks.route = direct_route(
            ranks, backend.device if isinstance(backend, GpuBackend) else None
        )
        if ranks.route:
            shape = self._shard.inboxes, self.plan.step_tokens, self.model.residual_size
            inboxes = self.store.workspace.split_off(math.prod(shape)).view(shape)
            self._relay = DirectRelay(ranks, backend.space, inboxes)

    def _lead(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Scores:
        return self._start(batch, scored, draws)()

    def _start(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Callable[[], Scores]:
        stack = ExitStack()
        stack.enter_context(
            self._holding(batch.adapters)
        )  # Its request may be cancelled meanwhile.
        executor, hidden = self._run_blocks(batch, scored)
        states = executor.gather(hidden, range(len(batch)))
        self._orders.append(orders := self._send_step(batch, scored))
        arrive = self._relay.circulate(states, len(scored) or 1)

        def finish() -> Scores:
            returned = arrive()
            while any(each is orders for each in self._orders):
                self.ranks.wait(self._orders.popleft())
            with stack:
                if scored:
                    yield from self._head([batch.adapters[row] for row in scored], returned, draws)

        return finish

    def _head(self, adapters: Sequence[Adapter | None], states: Tensor, draws: Draws) -> Scores:
        self.make_room(len(states), len(states))
        workspace, batch = self.store.workspace, Batch([Segment([0], 0, [0], a) for a in adapters])
        workspace.top = 0
        put = self._backend.copy if self._relay.on_device else self._backend.put
        put(values := workspace.take(*states.shape), states)
        executor = self._draft_executor if self._uses_draft() else self.executor
        return executor.logits(HiddenStates(batch, values, workspace.top), range(len(batch)), draws)

    def _follow_batch(self, batch: Batch, scored: Sequence[int]) -> None:
        relay, is_last = self._relay, self.ranks.rank == self.ranks.size - 1
        batch = _starting_from(relay.receive(len(batch)), relay.on_device, batch)
        executor, hidden = self._run_blocks(batch, scored)
        relay.send(executor.gather(hidden, (scored or [0]) if is_last else range(len(batch))))


def _starting_from(states: Tensor, on_device: bool, batch: Batch) -> Batch:
    """The same, with an earlier stage's hidden states in place of its embeddings."""
    later = Batch(
        [
            replace(each, embeddings=[InputEmbeddings(each.start, states[row:], b"", on_device)])
            for each, row in zip(batch.segments, batch.bounds, strict=False)
        ]
    )
    later.last_seen = batch.last_seen
    return later
