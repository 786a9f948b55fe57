"""An engine among others in one pool: what it holds, and what it can give up."""

import math
import time

from outsize.engine.engine import Engine
from outsize.engine.request import SequenceState
from outsize.engine.step_record import StepRecord
from outsize.engine.stepping import IDLE_SHARE
from outsize.memory.pool import Pool
from outsize.planning.images import ImageRoom
from outsize.runtime.loading import pool_bytes

HALF_LIFE_SECONDS = 1  # Of a quiet model's claim to the pool.
HALF_LIVES = 8  # After so many it has none.


class GroupMember:
    """Its plan counts on the whole pool. To leave room for others, it keeps its last KV pages out
    of use, as it does for images."""

    def __init__(self, engine: Engine, pool: Pool, trainer_bytes: int) -> None:
        runner, planner = engine.runner, engine.planner
        self.engine, self.steps = engine, StepRecord(engine)
        self.in_pool = runner.store.pool is pool
        self.seconds = 0.0  # Of steps. The busy model that has had least goes next.
        self.used_at = -math.inf
        self._pool, self._store = pool, runner.store
        self._room = ImageRoom.of(runner.plan, planner.needs(), planner.files.image_memory)
        self._planned = pool_bytes(planner, runner.plan) + trainer_bytes - planner.trainer.ram

    @property
    def weight(self) -> float:
        """Its claim to the pool. That falls in steps, since each moves weights."""
        if self.engine.busy:
            return 1
        halvings = 1 + (time.monotonic() - self.used_at) / HALF_LIFE_SECONDS
        return 0.5 ** int(halvings) if halvings < HALF_LIVES else 0

    @property
    def held_bytes(self) -> int:
        """All but its weights, which the pool can take back itself."""
        images = self.engine.images
        return self._store.size + (images.claimed_bytes if images else 0)

    @property
    def deficit(self) -> int:
        """What its plan counted on that it cannot have, since models or adapters were added."""
        more_adapters = self._store.adapters.limit - self.engine.runner.plan.adapters
        return self._planned - self._pool.capacity + more_adapters

    @property
    def first(self) -> SequenceState | None:
        scheduler = self.engine.scheduler
        heads = scheduler.running[:1] + scheduler.waiting[:1]
        return min(heads, key=lambda seq: seq.turn, default=None)

    @property
    def lacking_for_context(self) -> int:
        """The bytes that its longest sequence would lack, even with the pool to itself."""
        pages = self._pages(self.engine.runner.plan.max_model_len)
        return self._room.lacking(self.deficit, pages) if self.in_pool else 0

    def is_crowded(self, others: int) -> bool:
        """Whether its sequences could use pages that must stay free for `others` bytes."""
        pages = sum(self._pages(len(seq.tokens) + 1) for seq in self.engine.scheduler.sequences)
        return self._room.lacking(others + self.deficit, pages) > 0

    def has_room(self, others: int) -> bool:
        """Whether its first sequence could go on beside `others` bytes."""
        seq, images, pages, size = self.first, self.engine.images, 0, others + self.deficit
        if seq:  # Pages that it only reads from are held beside its own.
            groups = self._store.kv_store.groups
            pages = self._pages(len(seq.tokens) + 1) + groups.state_pages + len(groups.windows)
        if images:
            size += images.claimed_bytes + (images.wanted_bytes(seq) if seq else 0)
        return not self._room.lacking(size, pages)

    def leave(self, others: int) -> bool:
        """Keeps clear of `others` bytes. It fails if its running sequences are in the way."""
        images, size = self.engine.images, others + self.deficit
        pages = self._room.pages_for(size + (images.claimed_bytes if images else 0))
        if images:
            images.beside = size
        return self.engine.scheduler.cache.withhold(min(pages, self._room.kv_pages))

    def shed(self, weight: float = 0) -> None:
        """Gives up what no sequence holds, but for the idle pages that its `weight` is worth."""
        cache = self.engine.scheduler.cache
        while cache.idle_bytes > weight * IDLE_SHARE * self._pool.capacity:
            cache.evict()
        if weight < 1:
            self._store.workspace.resize(0)
        if not weight:
            cache.evict_all()
            self._store.adapters.free_idle()

    def preempt_last(self) -> None:
        """Without a running sequence, an image's memory goes too."""
        scheduler = self.engine.scheduler
        scheduler.preempt_last()
        if self.engine.images:
            self.engine.images.release(scheduler)

    def _pages(self, tokens: int) -> int:
        store = self._store.kv_store
        return store.groups.pages_for(min(tokens, store.resident_tokens))
