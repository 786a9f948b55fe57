"""Passes of a model's own layer for multi-token prediction."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from outsize.memory.store import Store
from outsize.models.draft_layer import DraftLayer
from outsize.models.model import Halved
from outsize.ops.batch import Batch
from outsize.ops.eager import EagerOps
from outsize.runtime.backends import Backend, Row
from outsize.runtime.executor import Executor, HiddenStates


class LayerExecutor(Executor):
    """Runs a draft layer, with the embedding and the head of the model that `main` runs.

    Every token has to fill the layer's pages, but only one that is drafted from needs the block's
    second half. So a pass stops before that, and gives rows in RAM, which `finish` takes.
    """

    model: DraftLayer

    def __init__(self, layer: DraftLayer, backend: Backend, store: Store, main: Executor) -> None:
        super().__init__(layer, backend, store)
        self._main, last = main, layer.blocks[-1]
        self._unfinished = last if isinstance(last, Halved) else None

    def follow(self, hidden: HiddenStates, batch: Batch, rows: Sequence[int]) -> list[Tensor]:
        """From the model's `hidden` states, and a `batch` of the tokens that follow them."""
        return self._pass(batch, self._main, hidden.values, rows)

    def extend(self, batch: Batch, hidden: Sequence[Tensor]) -> list[Tensor]:
        """From its own hidden states, one for each token."""
        return self._pass(batch, self, self._put(hidden), range(len(batch)))

    def finish(self, rows: Sequence[Tensor]) -> Iterator[tuple[Row, Tensor]]:
        """For each row, its logits and its hidden state. Logits are good until the next's."""
        backend, size = self._backend, self._main.head_rows
        for first in range(0, len(rows), size):
            x, finished = self._put(rows[first : first + size]), None
            plain = [None] * len(x)
            ops = self._main.ops(plain)
            head = partial(self._head, self.ops(plain), ops, x)
            # The head is pinned, so only this store's arrangement matters to a replay.
            for place, scores in enumerate(backend.rows(head, x, self._store, ops, ())):
                finished = backend.fetch(x) if finished is None else finished
                yield scores, finished[place]

    def _pass(self, batch: Batch, of: Executor, last: Tensor, rows: Sequence[int]) -> list[Tensor]:
        """`last` is at the workspace's bottom, where the layer's own rows take its place."""
        backend, workspace, layer = self._backend, self._store.workspace, self.model
        workspace.top = 0
        hidden, top = workspace.take(len(batch), layer.residual_size), workspace.top
        workspace.top = 0
        workspace.take(len(batch), max(layer.residual_size, last.shape[1]))
        ops, main = self.ops(batch.adapters), self._main
        embedded = main.embed(main.ops(batch.adapters), batch)
        state = layer.state(of.model, of.ops(batch.adapters), last)
        backend.copy(hidden, layer.enter(ops, embedded, state, batch))
        states = HiddenStates(batch, hidden, top, self._unfinished)
        self._run_blocks(ops, states, lambda: None, waits=not rows)
        if not rows:
            return []
        return list(backend.fetch(self.gather(HiddenStates(batch, hidden, top), rows)))

    def _head(self, ops: EagerOps, shared: EagerOps, x: Tensor) -> tuple[Tensor, Tensor]:
        workspace, top = self._store.workspace, self._store.workspace.top
        if self._unfinished:
            self._backend.copy(x, self._unfinished.feed(ops, x))
            workspace.top = top
        logits = self._main.model.unembed(shared, self.model.collapse(ops, x))
        return logits, shared.log_softmax(logits)

    def _put(self, rows: Sequence[Tensor]) -> Tensor:
        workspace = self._store.workspace
        workspace.top = 0
        x = workspace.take(len(rows), self.model.residual_size)
        for place, row in enumerate(rows):
            self._backend.put(x[place], row)
        return x
