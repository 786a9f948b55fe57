"""Runs a model's blocks over one batch, within the Plan."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from outsize import _native
from outsize.errors import DamagedError, ModelError
from outsize.memory.drive import Slabs
from outsize.memory.guest import Guest
from outsize.memory.kv import KVPages
from outsize.memory.kv_spill import SpilledPages
from outsize.memory.store import Store
from outsize.memory.workspace import Workspace
from outsize.models.model import Model
from outsize.ops.batch import Batch
from outsize.planning.needs import Needs
from outsize.planning.plan import Plan
from outsize.ranks.group import ALONE
from outsize.reporting.progress import bar, log
from outsize.reporting.timeline import Span
from outsize.runtime.backends import Backend, Draws, GpuBackend, Scores
from outsize.runtime.expert_scores import read_scores, write_scores
from outsize.runtime.lane import Lane
from outsize.runtime.passing import ModelPass

SCORES_SECONDS = 300  # How often they are saved, in case the process is killed.


class Drafter(NamedTuple):
    """A substitute is the model itself in `q4`. It shares the model's keys and values, and comes
    and goes. Any other draft has its own in the same pages, so it runs on every batch."""

    model: Model
    file: Slabs
    is_substitute: bool
    on_damage: Callable[[DamagedError], DamagedError]


class Runner:
    """`identity` stands for all that KV pages depend on, besides tokens and adapters."""

    ranks = ALONE
    depth = 1  # How many steps may be under way at once.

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
        self._workspace_for = lru_cache(256)(needs.workspace_bytes)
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
        self.far_kv = host.store.kv if host and host.store.kv.count else None
        if self.far_kv:
            self.far_kv.layout = needs.kv
        self.lane: Lane | None = None
        if isinstance(backend, GpuBackend) and plan.cpu and (tokens := plan.cpu.lane_tokens):
            self.lane = Lane(model, backend, self.store, needs, tokens)
        self.workspace_floor = 0  # Rows that it keeps room for while a model drafts.
        self._drafter = drafter
        self._guest = Guest(drafter.model.weights, drafter.file, self.store) if drafter else None
        if drafter and drafter.is_substitute:
            for own, shared in zip(drafter.model.blocks, model.blocks, strict=True):
                for places in kv.layout.offsets, kv.layout.state_offsets:
                    places[own.cache] = places[shared.cache]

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
        with Span("phase", "loading"), bar("Loading", self.plan.pinned + on_cpu) as progress:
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
        return self._workspace_for(tokens, min(scored, self._head_rows))

    def shortfall(self, tokens: int, scored: int) -> int:
        """The memory missing for every weight to stay through such a step."""
        return self.store.shortfall(self.workspace_bytes(tokens, scored))

    def make_room(self, tokens: int, scored: int) -> None:
        """The substitute gives way to everything else."""
        if self.store.lent and self.store.spare(self.workspace_bytes(tokens, scored)) < 0:
            self.unload_substitute()
        workspace_bytes = self.workspace_bytes(tokens, scored)
        for store in self._stores:
            store.settle(workspace_bytes)

    def run(self, batch: Batch, scored: Sequence[int], draws: Draws = ()) -> Scores:
        """Fills the batch's KV pages, then gives the logits and log-probabilities that follow each
        `scored` token. Each pair is good until the next is asked for."""
        self._prepare(batch, scored)
        return self._pass(self.model, self.store, batch).scores(scored, self._head_rows, draws)

    def start(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Callable[[], Scores]:
        """As `run`, in two halves. Steps are finished in the order that they were started."""
        return lambda: self.run(batch, scored, draws)

    def run_aside(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Future[Scores]:
        """As `run`, in the lane."""
        assert self.lane
        self.make_room(len(batch), len(scored))
        return self.lane.start(batch, scored, draws)

    def forget_sequences(self) -> None:
        for store in self._stores:
            store.forget_sequences()

    def prepare_draft(self) -> bool:
        """Makes room for any new pages, and says whether the draft model is still there."""
        self.make_room(1, 1)
        return self.drafts

    def draft(self, batch: Batch) -> Scores:
        """As `run`, for every token, with the draft model."""
        return self._run_draft(batch, range(len(batch)))

    def close(self) -> None:
        self._save_scores()
        if self.lane:
            self.lane.close()
        self.store.close()
        if self._guest:
            self._guest.close()
        self._backend.close()

    def _prepare(self, batch: Batch, scored: Sequence[int]) -> None:
        self.make_room(len(batch), len(scored))
        if time.monotonic() - self._scores_saved > SCORES_SECONDS:
            self._save_scores()
        if self.drafts and not self.has_substitute:
            self._run_draft(batch, [])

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
                    replace(s, token_ids=[min(t, last) for t in s.token_ids], adapter=None)
                    for s in batch.segments
                ]
            )
        return self._pass(model, self._guest, batch).scores(scored, self._head_rows)

    def _is_resident(self) -> bool:
        return self.store.arrangement is not None

    def _pass(self, model: Model, store: Store | Guest, batch: Batch) -> ModelPass:
        resident = store is not self.store or self._is_resident()
        done = ModelPass(model, self._backend, store, self.store.workspace, batch, None, resident)
        self.attention_seconds += done.attention_seconds
        return done
