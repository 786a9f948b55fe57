"""Passes of a model over a batch."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from outsize.memory.adapters import Adapter
from outsize.memory.heap import Heap
from outsize.memory.store import Store
from outsize.models.model import Halved, Model
from outsize.ops.batch import Batch
from outsize.ops.eager import EagerOps
from outsize.ops.interface import Ops
from outsize.ops.lookup import request_rows
from outsize.runtime.backends import Backend, Draws, Scores
from outsize.runtime.replay import MOST_STREAMS

Head = Callable[[Ops, Tensor], Tensor]


class HiddenStates(NamedTuple):
    """A batch's rows after the blocks. They are good until the workspace's next pass."""

    batch: Batch
    values: Tensor
    top: int  # The workspace is free from here.
    unfinished: Halved | None = None  # The last block, if its second half is still to run.


class Executor:
    """Runs a ragged batch through a model's blocks, and gives logits or hidden states.

    The `store` must have room for the batch, and for logits of `head_rows` rows at a time.
    """

    def __init__(self, model: Model, backend: Backend, store: Store, head_rows: int = 1) -> None:
        self.model, self.head_rows = model, head_rows
        self.attention_seconds = 0.0  # In all passes so far.
        self._backend, self._store = backend, store

    def forward(
        self,
        batch: Batch,
        resident: bool = False,
        before_block: Callable[[], None] = lambda: None,
        waits: bool = True,
    ) -> HiddenStates:
        """Fills the batch's KV pages. Only a `resident` model can use its weights out of turn at no
        cost. A GPU need not be waited for if logits will be."""
        model, workspace, ops = self.model, self._store.workspace, self.ops(batch.adapters)
        request_rows(ops, model.tables, batch)
        workspace.top = 0
        hidden, top = workspace.take(len(batch), model.residual_size), workspace.top
        self._backend.copy(hidden, model.expand(ops, self.embed(ops, batch), batch))

        # Of a long step, few tokens are scored, and only those need the last block's second half.
        unfinished, is_long = None, len(batch) > MOST_STREAMS and not batch.part_of
        if resident and is_long and model.blocks and isinstance(last := model.blocks[-1], Halved):
            unfinished = last
        states = HiddenStates(batch, hidden, top, unfinished)
        self._run_blocks(ops, states, before_block, waits)
        return states

    def logits(self, hidden: HiddenStates, rows: Sequence[int], draws: Draws = ()) -> Scores:
        """The logits and log-probabilities that follow the token in each of `rows`. Each pair is
        good until the next is asked for."""

        def head() -> tuple[Tensor, Tensor]:
            logits = self.model.head(ops, chosen)
            return logits, ops.log_softmax(logits)

        for first in range(0, len(rows), self.head_rows):
            part = slice(first, first + self.head_rows)
            chosen = self.gather(hidden, rows[part])
            ops = self.ops([hidden.batch.adapters[row] for row in rows[part]])
            yield from self._backend.rows(head, chosen, self._store, ops, draws[part])

    def outputs(self, hidden: HiddenStates, rows: Sequence[int], head: Head) -> Tensor:
        """What `head` makes of the `rows`, in RAM. It must take no more room than a block."""
        chosen = self.gather(hidden, rows)
        ops = self.ops([hidden.batch.adapters[row] for row in rows])
        return ops.compute.fetch(head(ops, chosen))

    def gather(self, hidden: HiddenStates, rows: Sequence[int]) -> Tensor:
        """The hidden states in `rows`, side by side in the workspace."""
        backend, workspace, chosen = self._backend, self._store.workspace, hidden.values
        workspace.top = hidden.top
        if list(rows) != list(range(len(hidden.batch))):
            chosen = workspace.take(len(rows), self.model.residual_size)
            for skipped, run in groupby(range(len(rows)), lambda place: rows[place] - place):
                start, *others = run
                end = start + 1 + len(others)
                backend.copy(chosen[start:end], hidden.values[start + skipped : end + skipped])
        if hidden.unfinished and rows:
            top = workspace.top
            ops = self.ops([hidden.batch.adapters[row] for row in rows])
            backend.copy(chosen, hidden.unfinished.feed(ops, chosen))
            workspace.top = top
        return chosen

    def embed(self, ops: EagerOps, batch: Batch) -> Tensor:
        """The batch's embeddings, of which some may be ready made."""
        model, backend, given = self.model, self._backend, batch.embeddings
        if sum(len(rows) for _, rows, _ in given) < len(batch):
            embedded = model.embed(ops, batch)
        else:
            embedded = ops.take(len(batch), model.hidden_size)
        for first, rows, on_device in given:
            (backend.copy if on_device else backend.put)(embedded[first : first + len(rows)], rows)
        return embedded

    def ops(self, adapters: Sequence[Adapter | None]) -> EagerOps:
        """For rows under those adapters, with this model's weights."""
        ops = self._backend.ops(self._store, adapters)
        # A result's prepared form is known only by its address, and a heap would reuse its room.
        if ops.compute.on_gpu and not isinstance(self._store.workspace, Heap):
            ops.fuse_for(self.model.main_format)
        return ops

    def _run_blocks(
        self, ops: EagerOps, states: HiddenStates, before_block: Callable[[], None], waits: bool
    ) -> None:
        """From the first block's input, in place."""
        (batch, hidden, top, unfinished), backend, store = states, self._backend, self._store
        if spilled := store.spilled:
            caches = [cache for block in self.model.blocks for cache in block.caches]
            spilled.begin(caches, batch.whole.by_tier[0].spans)
        blocks: list[Callable[[Ops, Tensor, Batch], Tensor]] = list(self.model.blocks)
        if unfinished:
            blocks[-1] = unfinished.mix

        def run_blocks() -> None:
            for block in blocks:
                before_block()
                store.workspace.top = top
                backend.copy(hidden, block(ops, hidden, batch))

        if blocks:
            backend.perform(run_blocks, store, ops, batch)
        if spilled:
            spilled.end()
        if waits:
            backend.space.finish()
        self.attention_seconds += ops.attention_seconds
