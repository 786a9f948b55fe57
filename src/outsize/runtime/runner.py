"""A model in memory, under its Plan."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from outsize.errors import DamagedError, ModelError
from outsize.memory.arena import footprint
from outsize.memory.drive import SlabSource
from outsize.memory.inference_store import InferenceStore
from outsize.memory.kv import KVPages
from outsize.memory.kv_spill import SpilledPages
from outsize.memory.pool import Pool
from outsize.memory.store import Store
from outsize.memory.weight import Role
from outsize.memory.weight_cache import WeightCache
from outsize.memory.workspace import Workspace
from outsize.models.draft_layer import DraftLayer
from outsize.models.model import Model
from outsize.ops.batch import Batch, Segment
from outsize.planning.needs import Needs
from outsize.planning.plan import Plan
from outsize.ranks.group import ALONE
from outsize.reporting.progress import bar, log
from outsize.reporting.timeline import Span
from outsize.runtime.backends import Backend, Draws, GpuBackend, Scores
from outsize.runtime.executor import Executor, Head, HiddenStates
from outsize.runtime.expert_scores import read_scores, write_scores
from outsize.runtime.lane import Lane
from outsize.runtime.layer_executor import LayerExecutor
from outsize.runtime.replay import MOST_STREAMS

SCORES_SECONDS = 300  # How often experts' scores are saved, in case the process is killed.


class DraftModel(NamedTuple):
    """A second model in the pool, which proposes tokens for speculative decoding.

    A self-speculative one is the model itself in `q4`. It shares the model's keys and values, and
    so may come and go. Any other has its own in the same pages, and so runs on every batch:
    a model before the step, and a `DraftLayer` after it.
    """

    model: Model
    weights: WeightCache
    is_self: bool
    on_damage: Callable[[DamagedError], DamagedError]


class Runner:
    """A loaded model and its draft. It makes room in the pool for each batch, and then runs it.

    `needs.pins` has the weights that are for this pool's tier, which come from `source`.
    `identity` stands for all that KV pages depend on, besides tokens and adapters.
    """

    ranks = ALONE
    depth = 1  # How many steps may be under way at once.

    def __init__(
        self,
        model: Model,
        needs: Needs,
        plan: Plan,
        pool: Pool,
        source: SlabSource,
        backend: Backend,
        spilled: SpilledPages | None = None,
        draft: DraftModel | None = None,
        identity: bytes = b"",
        scores_file: Path | None = None,
    ) -> None:
        self.model, self.plan, self.identity = model, plan, identity
        self.cpu = backend.compute.cpu
        self.resources = ExitStack()  # Whatever is to be closed after it.
        self.workspace_floor = 0  # Rows that it keeps room for while a model drafts.
        self.block_listeners: Sequence[Iterator[None]] = ()  # Each is advanced before each block.
        self._workspace_for = lru_cache(256)(needs.workspace_bytes)
        self._backend, self._draft = backend, draft

        kv = KVPages(needs.kv, plan.kv_pages, pool.space)
        workspace, limit = Workspace(plan.workspace, pool.space), _client_limit(plan)
        self.store = store = InferenceStore(
            pool, needs.pins, source, plan.ring_slots, workspace, kv, spilled, plan.adapters, limit
        )
        self.executor = Executor(model, backend, store, needs.head_rows(plan.step_tokens))
        self.draft_layer: LayerExecutor | None = None
        self._head_slabs = [s for w in needs.pins.dense if w.role is Role.HEAD for s in w.slabs]
        if draft:
            own = Store(draft.weights, workspace, kv, spilled, store.adapters)
            self._draft_executor = Executor(draft.model, backend, own)
            if isinstance(draft.model, DraftLayer):
                self.draft_layer = LayerExecutor(draft.model, backend, own, self.executor)
        if draft and draft.is_self:
            for cache, shared in zip(draft.model.caches, model.caches, strict=True):
                kv.layout.alias(cache, shared)

        host = backend.host.store if backend.host else None
        self._stores = [store, *([host] if host else [])]
        self.kv_stores = [each.kv_store for each in self._stores if each.kv.count or each is store]
        store.kv_store.host = host.kv_store if host else None
        self.lane: Lane | None = None
        if isinstance(backend, GpuBackend) and plan.cpu and (tokens := plan.cpu.lane_tokens):
            self.lane = Lane(model, backend, store, needs, tokens)
        # Scores are kept for the cache that has to choose.
        self._in_ram = backend.host.experts if backend.host else None
        chooses = host and len(host.experts.scores) and not self._in_ram
        self._experts = (host if host and chooses else store).experts
        self._scores_file, self._scores_saved = scores_file, time.monotonic()

    @property
    def backend(self) -> Backend:
        return self._backend

    @property
    def has_self_draft(self) -> bool:
        return bool(self._draft and self._draft.is_self)

    @property
    def draft_is_loaded(self) -> bool:
        return len(self.store.in_use) > 1

    @property
    def caches(self) -> list[WeightCache]:
        """Its weights, and any draft's."""
        return [self.store.weights, *([self._draft.weights] if self._draft else [])]

    @property
    def head_is_pinned(self) -> bool:
        """Plans with a draft layer see to that, unless a placement orders the weights itself."""
        return all(map(self.store.weights.find, self._head_slabs))

    def load(self, experts: bool = True, lazily: bool = False) -> None:
        """Reads the weights that stay in memory. Without `experts`, those wait to be chosen, and
        `lazily` all wait for the first step."""
        if self._scores_file:
            read_scores(self._scores_file, self._experts.scores)
        on_cpu = self.plan.cpu.pinned if self.plan.cpu else 0
        total = self.plan.pinned + on_cpu if experts else None
        with Span("phase", "loading"), bar("Loading", total) as progress:
            if lazily:
                if self._draft and not self._draft.is_self:
                    self.store.in_use = self._draft.weights, self.store.weights
                return
            if self._draft and not self._draft.is_self and (error := self._load_draft()):
                if not self.draft_layer:  # Not as damage, or the model would be packed again.
                    raise ModelError(str(error)) from error
                self._drop_draft(error)
                self.identity += b"unfilled"  # Its pages still have room for the layer's keys.
            for store in self._stores:
                store.settle(self._workspace_bytes(1, 1), progress.update)
                if experts:
                    store.experts.fill(progress.update)
                if self._in_ram and store is self.store:
                    self._in_ram.rank_below(store.experts)

    def load_self_draft(self) -> None:
        """If there is room to spare for it and for a little growth."""
        assert self._draft
        if self.store.spare(self.plan.workspace, self._draft.weights) < 0:
            return
        if error := self._load_draft():
            self._drop_draft(error)

    def unload_self_draft(self) -> None:
        """The pool takes its memory back as the model wants it."""
        self.store.in_use, self.workspace_floor = (self.store.weights,), 0

    def shortfall(self, tokens: int, scored: int) -> int:
        """The memory missing for every weight to stay through such a step."""
        return self.store.shortfall(self._workspace_bytes(tokens, scored))

    def make_room(self, tokens: int, scored: int) -> None:
        """A self-speculative draft gives way to everything else."""
        drafting = self.draft_is_loaded and self.has_self_draft
        if drafting and self.store.spare(self._workspace_bytes(tokens, scored)) < 0:
            self.unload_self_draft()
        workspace_bytes = self._workspace_bytes(tokens, scored)
        for store in self._stores:
            store.settle(workspace_bytes)

    def run(self, batch: Batch, scored: Sequence[int], draws: Draws = ()) -> Scores:
        """Fills the batch's KV pages, then gives the logits and log-probabilities that follow each
        `scored` token. Each pair is good until the next is asked for."""
        if self._is_resident() and not self.store.spilled:
            batch = self._backend.padded(batch, self.plan.step_tokens)
        self._hidden = self._forward(batch, scored)
        return self.executor.logits(self._hidden, scored, draws)

    def outputs(self, rows: Sequence[int], head: Head) -> Tensor:
        """What a small `head` makes of some other rows of the batch that was last run, once its
        scores have been read. They are in RAM, and good until the next step."""
        return self.executor.outputs(self._hidden, rows, head)

    def start(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Callable[[], Scores]:
        """As `run`, in two halves. Steps are finished in the order that they were started."""
        return lambda: self.run(batch, scored, draws)

    def run_aside(self, batch: Batch, scored: Sequence[int], draws: Draws) -> Future[Scores]:
        """As `run`, in the lane."""
        assert self.lane
        self.make_room(len(batch), len(scored))
        return self.lane.start(batch, scored, draws)

    def run_draft(self, batch: Batch) -> Scores:
        """As `run`, for every token, with the draft model. `make_room` must come first."""
        return self._draft_executor.logits(self._forward_draft(batch), range(len(batch)))

    def follow_with_layer(self, batch: Batch, rows: Sequence[int]) -> list[Tensor]:
        """Runs the draft layer once all of a step's scores have been read. `batch` has the tokens
        that follow the step's. It gives those `rows`, to draft from."""
        assert self.draft_layer
        if len(batch) < (padded := len(self._hidden.batch)):
            batch = self._backend.padded(batch, padded)
        return self.draft_layer.follow(self._hidden, batch, rows)

    def forget_sequences(self, keep_memory: bool = False) -> None:
        """Frees every KV page and adapter. `keep_memory` spares the next pages their faults."""
        for store in self._stores:
            store.forget_sequences(keep_memory)

    def forget_weights(self) -> None:
        """For when the source's slabs are to change. Drops every copy, and stops reading ahead."""
        for store in self._stores:
            store.pool.invalidate(store.weights)

    def close(self) -> None:
        self._save_scores()
        if self.lane:
            self.lane.close()
        self.store.close()
        if self._draft:
            self._draft.weights.close()
        self.resources.close()

    def _workspace_bytes(self, tokens: int, scored: int) -> int:
        tokens, scored = max(tokens, self.workspace_floor), max(scored, self.workspace_floor)
        return self._workspace_for(tokens, min(scored, self.executor.head_rows))

    def _forward(self, batch: Batch, scored: Sequence[int]) -> HiddenStates:
        self.make_room(len(batch.whole), len(scored))
        if time.monotonic() - self._scores_saved > SCORES_SECONDS:
            self._save_scores()
        if self._draft and not (self._draft.is_self or self.draft_layer):
            self._forward_draft(batch.whole)
        # Beside a lane, benchmarks/overlap.py decodes at half the speed without this wait.
        waits = not scored or self.lane is not None
        resident = self._is_resident() and not self.draft_layer  # That needs every row finished.
        listeners = self.block_listeners if len(batch) > MOST_STREAMS else ()  # Or it is recorded.

        def before_block() -> None:
            for each in listeners:
                next(each)

        return self.executor.forward(batch, resident, before_block, waits)

    def _forward_draft(self, batch: Batch) -> HiddenStates:
        if not self.has_self_draft:
            last = self._draft_executor.model.vocab_size - 1
            batch = Batch([_for_other_model(segment, last) for segment in batch.segments])
        self._draft_executor.head_rows = self.executor.head_rows  # They share the workspace.
        return self._draft_executor.forward(batch, resident=True)

    def _load_draft(self) -> DamagedError | None:
        """Gives the error, with its mend, if the draft's file is damaged."""
        assert self._draft
        store, weights = self.store, self._draft.weights
        store.workspace.resize(self._workspace_bytes(1, 1))
        try:
            store.pool.settle([weights])
            weights.experts.fill(lambda size: None)
        except DamagedError as error:
            return self._draft.on_damage(error)
        store.in_use = weights, store.weights
        return None

    def _drop_draft(self, error: DamagedError) -> None:
        assert self._draft
        log.warning("Decoding without a draft. %s", error)
        self._draft.weights.close()
        self._draft = self.draft_layer = None

    def _is_resident(self) -> bool:
        return self.store.weights.is_resident

    def _save_scores(self) -> None:
        self._scores_saved = time.monotonic()
        if self._scores_file and self._experts.scores.any():
            write_scores(self._scores_file, self._experts.scores)


def _for_other_model(segment: Segment, last_token: int) -> Segment:
    """A draft lacks the model's adapters and embeddings, and perhaps its vocabulary's padding."""
    token_ids = [min(token, last_token) for token in segment.token_ids]
    return replace(segment, token_ids=token_ids, adapter=None, embeddings=())


def _client_limit(plan: Plan) -> int:
    """The most that activations, KV pages and adapters take together."""
    if plan.gpu:
        return plan.capacity - plan.gpu.room
    return plan.workspace + footprint(plan.kv_pages * plan.kv_page) + plan.adapters
