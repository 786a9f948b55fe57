"""Runs a model's blocks over one batch, within the Plan."""

import time
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from torch import Tensor

from outsize import _native
from outsize.errors import DamagedError, ModelError
from outsize.memory.drive import Slabs
from outsize.memory.guest import Guest
from outsize.memory.kv import KVPages
from outsize.memory.kv_spill import Span, SpilledPages
from outsize.memory.store import Store
from outsize.memory.workspace import Workspace
from outsize.models.model import Model
from outsize.ops.batch import Batch, Segment
from outsize.planning.needs import Needs
from outsize.planning.planner import Plan
from outsize.progress import bar, log
from outsize.runtime.backends import Backend, Scores
from outsize.runtime.drafting import Drafter
from outsize.runtime.expert_scores import read_scores, write_scores

SCORES_SECONDS = 300  # How often they are saved, in case the process is killed.


class Runner:
    """`identity` stands for all that KV pages depend on, besides tokens and adapters."""

    def __init__(
        self,
        model: Model,
        needs: Needs,
        plan: Plan,
        file: Slabs,
        cpu: _native.Cpu,
        backend: Backend,
        identity: bytes,
        scores_file: Path,
        drafter: Drafter | None,
        spilled: SpilledPages | None,
    ) -> None:
        self.model = model
        self.plan = plan
        self.cpu = cpu
        self.identity = identity
        self.attention_seconds = 0.0  # In all steps so far.
        self._needs = needs
        self._scores_file, self._scores_saved = scores_file, time.monotonic()
        self._head_rows = needs.head_rows(plan.step_tokens)
        self._backend, space = backend, backend.space
        kv, workspace = KVPages(needs.kv, plan.kv_pages, space), Workspace(plan.workspace, space)
        host = backend.host
        weights = [weight for weight in model.weights if not (host and weight in host.weights)]
        self.store = Store(
            weights, file, kv, workspace, plan.capacity, plan.ring_slots, plan.adapters,
            spilled, space, plan.gpu.room if plan.gpu else None,
        )  # fmt: skip
        self._stores = [self.store, *([host.store] if host else [])]
        # Scores are kept for the cache that has to choose.
        self._experts = (
            host.store if host and len(host.store.experts.scores) else self.store
        ).experts
        self.workspace_floor = 0  # Rows that it keeps room for while a model drafts.
        self._drafter = drafter
        self._guest = Guest(drafter.model.weights, drafter.file, self.store) if drafter else None
        if drafter and drafter.is_substitute:
            for own, shared in zip(drafter.model.blocks, model.blocks, strict=True):
                kv.layout.offsets[own.cache] = kv.layout.offsets[shared.cache]

    @property
    def drafts(self) -> bool:
        """Whether a draft model is in memory."""
        return bool(self._guest and self._guest.loaded)

    @property
    def has_substitute(self) -> bool:
        return bool(self._drafter and self._drafter.is_substitute)

    def load(self) -> None:
        """Reads the weights that stay in memory."""
        if self._drafter and self._guest and not self.has_substitute:
            try:
                self._guest.load()
            except DamagedError as error:  # Not as such, or the model itself would be packed again.
                raise ModelError(str(self._drafter.on_damage(error))) from error
        read_scores(self._scores_file, self._experts.scores)
        on_cpu = min(cpu.weights, cpu.capacity) if (cpu := self.plan.cpu) else 0
        with bar("Loading", self.plan.pinned + on_cpu) as progress:
            for store in self._stores:
                store.settle(self.workspace_bytes(1, 1), progress.update)
                store.experts.fill(progress.update)

    def load_substitute(self) -> None:
        """If there is room to spare for it and for a little growth."""
        assert self._drafter
        assert self._guest
        if self.store.spare(self.plan.workspace) < self._guest.size:
            return
        self.store.lent = self._guest.size
        self.store.settle(self.workspace_bytes(1, 1))
        try:
            self._guest.load()
        except DamagedError as error:
            log.warning("Decoding without a draft. %s", self._drafter.on_damage(error))
            self._drafter = None
        finally:
            if not self._guest.loaded:
                self.unload_substitute()

    def unload_substitute(self) -> None:
        assert self._guest
        self._guest.unload()
        self.store.lent = self.workspace_floor = 0

    def workspace_bytes(self, tokens: int, scored: int) -> int:
        tokens, scored = max(tokens, self.workspace_floor), max(scored, self.workspace_floor)
        return self._needs.workspace_bytes(tokens, min(scored, self._head_rows))

    def make_room(self, tokens: int, scored: int) -> None:
        """The substitute gives way to everything else."""
        if self.store.lent and self.store.spare(self.workspace_bytes(tokens, scored)) < 0:
            self.unload_substitute()
        for store in self._stores:
            store.settle(self.workspace_bytes(tokens, scored))

    def run(self, batch: Batch, scored: Sequence[int]) -> Scores:
        """Fills the batch's KV pages, then gives the logits and log-probabilities that follow each
        `scored` token. Each pair is good until the next is asked for."""
        self.make_room(len(batch), len(scored))
        if time.monotonic() - self._scores_saved > SCORES_SECONDS:
            self._save_scores()
        if self.drafts and not self.has_substitute:
            self._run_draft(batch, [])
        return self._run(self.model, self.store, batch, scored)

    def prepare_draft(self) -> bool:
        """Makes room for any new pages, and says whether the draft model is still there."""
        self.make_room(1, 1)
        return self.drafts

    def draft(self, batch: Batch) -> Scores:
        """As `run`, for every token, with the draft model."""
        return self._run_draft(batch, range(len(batch)))

    def close(self) -> None:
        self._save_scores()
        self.store.close()
        if self._guest:
            self._guest.close()
        self._backend.close()

    def _save_scores(self) -> None:
        self._scores_saved = time.monotonic()
        if self._experts.scores.any():
            write_scores(self._scores_file, self._experts.scores)

    def _run_draft(self, batch: Batch, scored: Sequence[int]) -> Scores:
        assert self._drafter
        assert self._guest
        model = self._drafter.model
        if not self.has_substitute:  # It lacks the model's adapters, and perhaps its padding.
            last = model.vocab_size - 1
            batch = Batch(
                [
                    Segment([min(t, last) for t in s.token_ids], s.start, s.pages)
                    for s in batch.segments
                ]
            )
        return self._run(model, self._guest, batch, scored)

    def _run(
        self, model: Model, store: Store | Guest, batch: Batch, scored: Sequence[int]
    ) -> Scores:
        workspace, ops = self.store.workspace, self._backend.ops(store, batch.adapters)
        workspace.top = 0
        hidden = workspace.take(len(batch), model.hidden_size)
        after_hidden = workspace.top
        self._backend.copy(hidden, model.embed(ops, batch))
        if spilled := store.spilled:
            spans = (Span(s.start, s.start + len(s.token_ids), s.pages) for s in batch.segments)
            spilled.begin([block.cache for block in model.blocks], spans)
        for block in model.blocks:
            workspace.top = after_hidden
            self._backend.copy(hidden, block(ops, hidden, batch))
        if spilled:
            spilled.end()
        self._backend.space.finish()
        self.attention_seconds += ops.attention_seconds
        return self._score(model, store, batch, hidden, scored, after_hidden)

    def _score(
        self,
        model: Model,
        store: Store | Guest,
        batch: Batch,
        hidden: Tensor,
        scored: Sequence[int],
        top: int,
    ) -> Scores:
        workspace = self.store.workspace
        for first in range(0, len(scored), self._head_rows):
            rows = scored[first : first + self._head_rows]
            workspace.top = top
            chosen = workspace.take(len(rows), model.hidden_size)
            for skipped, run in groupby(range(len(rows)), lambda place: rows[place] - place):  # noqa: B023
                start, *others = run
                end = start + 1 + len(others)
                self._backend.copy(chosen[start:end], hidden[start + skipped : end + skipped])
            ops = self._backend.ops(store, [batch.adapters[row] for row in rows])
            logits = model.head(ops, chosen)
            yield from self._backend.rows_in_ram(logits, ops.log_softmax(logits))
