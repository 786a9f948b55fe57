"""One pass of a model over a batch."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from torch import Tensor

from outsize.memory.kv_spill import TokenSpan
from outsize.memory.workspace import Workspace
from outsize.models.model import Halved, Model
from outsize.ops.batch import Batch
from outsize.ops.cpu import CpuOps
from outsize.ops.gpu import GpuOps
from outsize.ops.holdings import Holdings
from outsize.ops.interface import Ops
from outsize.runtime.backends import Backend, Draws, Scores
from outsize.runtime.replay import MOST_STREAMS


class ModelPass:
    """Making one fills the batch's KV pages. `workspace` is that of `store`. Hidden states that
    are `given`, in RAM, take the place of the embedding. Only a `resident` model can use its
    weights out of turn at no cost."""

    def __init__(
        self,
        model: Model,
        backend: Backend,
        store: Holdings,
        workspace: Workspace,
        batch: Batch,
        given: Tensor | None = None,
        resident: bool = False,
    ) -> None:
        self._model, self._backend, self._store, self._batch = model, backend, store, batch
        self._workspace, ops = workspace, backend.ops(store, batch.adapters)
        workspace.top = 0
        self._hidden = hidden = workspace.take(len(batch), model.hidden_size)
        self._top = top = workspace.top
        if given is None:
            backend.copy(hidden, model.embed(ops, batch))
        else:
            backend.put(hidden, given)
        if spilled := store.spilled:
            near = batch.by_tier[0].segments
            spans = (TokenSpan(s.start, s.start + len(s.token_ids), s.pages) for s in near)
            spilled.begin([block.cache for block in model.blocks], spans)

        # Of a long step, few tokens are scored, and only those need the last block's second half.
        self._unfinished: Halved | None = None
        blocks: list[Callable[[Ops, Tensor, Batch], Tensor]] = list(model.blocks)
        if (
            resident
            and len(batch) > MOST_STREAMS
            and blocks
            and isinstance(last := blocks[-1], Halved)
        ):
            self._unfinished, blocks[-1] = last, last.mix

        def run_blocks() -> None:
            for block in blocks:
                workspace.top = top
                backend.copy(hidden, block(ops, hidden, batch))

        if model.blocks:
            backend.perform(run_blocks, store, ops, batch)
        if spilled:
            spilled.end()
        backend.space.finish()
        self.attention_seconds = ops.attention_seconds

    def scores(self, scored: Sequence[int], head_rows: int, draws: Draws = ()) -> Scores:
        """The logits and log-probabilities that follow each `scored` token. Each pair is good
        until the next is asked for."""
        for first in range(0, len(scored), head_rows):
            rows = scored[first : first + head_rows]
            hidden = self._gather(rows)
            ops = self._backend.ops(self._store, [self._batch.adapters[row] for row in rows])
            head, own = partial(self._head, ops, hidden), draws[first : first + head_rows]
            yield from self._backend.rows(head, hidden, self._store, ops, own)

    def states(self, rows: Sequence[int]) -> Tensor:
        """A copy in RAM of those tokens' hidden states."""
        return self._backend.fetch(self._gather(rows))

    def _gather(self, rows: Sequence[int]) -> Tensor:
        chosen = self._choose(rows)
        if self._unfinished and rows:
            top = self._workspace.top
            ops = self._backend.ops(self._store, [self._batch.adapters[row] for row in rows])
            self._backend.copy(chosen, self._unfinished.feed(ops, chosen))
            self._workspace.top = top
        return chosen

    def _choose(self, rows: Sequence[int]) -> Tensor:
        self._workspace.top = self._top
        if list(rows) == list(range(len(self._batch))):
            return self._hidden
        chosen = self._workspace.take(len(rows), self._model.hidden_size)
        for skipped, run in groupby(range(len(rows)), lambda place: rows[place] - place):
            start, *others = run
            end = start + 1 + len(others)
            self._backend.copy(chosen[start:end], self._hidden[start + skipped : end + skipped])
        return chosen

    def _head(self, ops: CpuOps | GpuOps, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._model.head(ops, hidden)
        return logits, ops.log_softmax(logits)
