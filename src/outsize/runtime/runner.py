"""Runs a model's blocks over one batch, within the Plan."""

import ctypes
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from outsize import _native
from outsize.memory.drive import SlabFile
from outsize.memory.kv import KVPages
from outsize.memory.store import Store
from outsize.memory.workspace import Workspace
from outsize.models.model import Model
from outsize.ops.batch import Batch
from outsize.ops.cpu import CpuOps
from outsize.planning.needs import Needs
from outsize.planning.planner import Plan
from outsize.progress import bar
from outsize.runtime.expert_scores import read_scores, write_scores

SCORES_SECONDS = 300  # How often they are saved, in case the process is killed.


class Runner:
    """`identity` stands for all that KV pages depend on, besides tokens and adapters."""

    def __init__(
        self,
        model: Model,
        needs: Needs,
        plan: Plan,
        file: SlabFile,
        cpu: _native.Cpu,
        identity: bytes,
        scores_file: Path,
    ) -> None:
        self.model = model
        self.plan = plan
        self.cpu = cpu
        self.identity = identity
        self.attention_seconds = 0.0  # In all steps so far.
        self._needs = needs
        self._scores_file, self._scores_saved = scores_file, time.monotonic()
        self._head_rows = needs.head_rows(plan.step_tokens)
        kv, workspace = KVPages(needs.kv, plan.kv_pages), Workspace(plan.workspace)
        self.store = Store(
            model.weights, file, kv, workspace, plan.capacity, plan.ring_slots, plan.adapters
        )

    def load(self) -> None:
        """Reads the weights that stay in memory."""
        with bar("Loading", self.plan.pinned) as progress:
            self.store.settle(self.workspace_bytes(1, 1), progress.update)
            if self.model.mixtures:
                read_scores(self._scores_file, self.store.experts.scores)
                self.store.experts.fill(progress.update)

    def workspace_bytes(self, tokens: int, scored: int) -> int:
        return self._needs.workspace_bytes(tokens, min(scored, self._head_rows))

    def run(self, batch: Batch, scored: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Fills the batch's KV pages, then gives the logits and log-probabilities that follow each
        `scored` token. Each pair is good until the next is asked for."""
        self.store.settle(self.workspace_bytes(len(batch), len(scored)))
        if time.monotonic() - self._scores_saved > SCORES_SECONDS:
            self._save_scores()
        model, workspace = self.model, self.store.workspace
        ops = CpuOps(self.cpu, self.store, batch.adapters)
        workspace.top = 0
        hidden = workspace.take(len(batch), model.hidden_size)
        after_hidden = workspace.top
        _copy(hidden, model.embed(ops, batch))
        for block in model.blocks:
            workspace.top = after_hidden
            _copy(hidden, block(ops, hidden, batch))
        self.attention_seconds += ops.attention_seconds
        return self._score(batch, hidden, scored, after_hidden)

    def close(self) -> None:
        self._save_scores()
        self.store.close()

    def _save_scores(self) -> None:
        self._scores_saved = time.monotonic()
        if self.store.experts.scores.any():
            write_scores(self._scores_file, self.store.experts.scores)

    def _score(
        self, batch: Batch, hidden: Tensor, scored: Sequence[int], top: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        workspace = self.store.workspace
        for first in range(0, len(scored), self._head_rows):
            rows = scored[first : first + self._head_rows]
            workspace.top = top
            chosen = workspace.take(len(rows), self.model.hidden_size)
            for place, row in enumerate(rows):
                _copy(chosen[place], hidden[row])
            ops = CpuOps(self.cpu, self.store, [batch.adapters[row] for row in rows])
            logits = self.model.head(ops, chosen)
            yield from zip(logits, ops.log_softmax(logits), strict=True)


def _copy(destination: Tensor, source: Tensor) -> None:
    """Torch's own copy would wake its threads, which then spin against the kernels' team."""
    assert destination.shape == source.shape
    ctypes.memmove(destination.data_ptr(), source.data_ptr(), source.nbytes)
