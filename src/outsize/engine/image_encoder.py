"""Encodes the images that running sequences are about to read, a little between each two steps."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize import _native
from outsize.engine.request import Request, SequenceState
from outsize.engine.scheduler import Scheduler
from outsize.engine.step_time import QUIET_FACTOR
from outsize.errors import BudgetError, InputError, OutsizeError
from outsize.reporting.timeline import Span
from outsize.runtime.image_memory import ImageMemory
from outsize.runtime.runner import Runner
from outsize.runtime.tower_runner import TowerRunner
from outsize.text.image_tokens import PromptImage

Failures = dict[Request, Exception]


class _Job(NamedTuple):
    """An image that is being encoded."""

    image: PromptImage
    rows: Tensor
    tower: TowerRunner
    stages: Generator[None, None, None]


class ImageEncoder:
    """Gives sequences their images' rows, which are held from then until they have been read.

    Memory comes first from weights, which stream meanwhile, and then from KV pages that are kept
    out of use. A sequence that finds its image's pages in the prefix cache needs no rows at all.
    """

    def __init__(self, memory: ImageMemory, runner: Runner, settle: Callable[[], None]) -> None:
        self.encoded = self.reused = 0  # Counts of images.
        self.beside = 0  # The bytes that other models in the pool must be left.
        self._memory, self._runner, self._settle = memory, runner, settle
        self._held: dict[bytes, Tensor] = {}
        self._readers: list[SequenceState] = []
        self._job: _Job | None = None
        self._restarted: str | None = None  # The id of the last request that was.

    @property
    def claimed_bytes(self) -> int:
        held = sum(rows.nbytes for rows in self._held.values())
        return held + (self._work_bytes(self._job.image) if self._job else 0)

    def wanted_bytes(self, seq: SequenceState) -> int:
        """What a sequence must be able to claim, to go on."""
        image = seq.next_image
        return self._work_bytes(image) if image and image not in seq.encoded else 0

    def check(self, tokens: int, images: Sequence[PromptImage]) -> bytes:
        """Refuses, in any thread, a prompt whose images it could never encode. Gives the tower's
        identity."""
        identity, plan = self._memory.vision.prepare(), self._runner.plan
        for each in images:
            self._memory.check(each.image.name, each.tiles, each.image.decoding_bytes, tokens)
            if (longest := max(map(len, each.spans), default=0)) > plan.step_tokens:
                budget = "--vram" if plan.gpu else "--ram"
                raise InputError(
                    f"This model reads an image's {longest} tokens in one step, but has memory "
                    f"for steps of only {plan.step_tokens}. Raise {budget}, or lower "
                    "--max-image-tokens."
                )
        return identity

    def advance(self, scheduler: Scheduler) -> Failures:
        """Comes before each step. It takes about as long as that step's prefill may."""
        failures: Failures = {}
        if not (self._readers or self._job or any(seq.next_image for seq in scheduler.running)):
            return failures
        deadline = time.perf_counter() + _allowance(scheduler)
        while job := self._assign(scheduler, failures):
            try:
                with Span("phase", "images"):
                    self._work(job, deadline)
            except OutsizeError as error:  # Such as a file that is damaged, which is its own fault.
                self._job = None
                readers = (seq for seq in self._readers if _wants(seq, job.image))
                failures |= {seq.request: error for seq in readers}
            if time.perf_counter() >= deadline:
                self._assign(scheduler, failures)
                break
        return failures

    def release(self, scheduler: Scheduler) -> None:
        """Lets go of whatever no running sequence is still to read."""
        if not (self._readers or self._job):
            return
        readers = [seq for seq in scheduler.running if seq.next_image]
        windows = {seq: self._window(seq) for seq in readers}
        for seq in self._readers:
            seq.hold({x: seq.encoded[x] for x in windows.get(seq, ()) if x in seq.encoded})
        self._readers = readers
        in_use = {each.image.digest for window in windows.values() for each in window}
        for digest in self._held.keys() - in_use:
            self._memory.idle.put(digest, self._held.pop(digest))
        if self._job and self._job.image.image.digest not in in_use:
            self._job.stages.close()
            self._job = None
        self._claim(scheduler, 0)

    def _window(self, seq: SequenceState) -> list[PromptImage]:
        """Its next image, and the others that the same step could read."""
        unread = [each for each in seq.request.images if each.end > seq.computed]
        end = max(seq.computed, unread[0].start) + self._runner.plan.step_tokens
        return [each for each in unread if each.start < end]

    def _assign(self, scheduler: Scheduler, failures: Failures) -> _Job | None:
        """Hands out the rows that are at hand, in order of turn, and begins a job if none is on."""
        self._readers += [seq for seq in scheduler.running if seq.next_image]
        self.release(scheduler)
        for seq in list(self._readers):
            if seq.request in failures or seq.kv.restore or seq not in scheduler.running:
                continue
            try:
                for image in self._window(seq):
                    if image not in seq.encoded and not self._provide(scheduler, seq, image):
                        break
                self._check_progress(scheduler, seq)
            except OutsizeError as error:
                failures[seq.request] = error
        return self._job

    def _provide(self, scheduler: Scheduler, seq: SequenceState, image: PromptImage) -> bool:
        memory, digest = self._memory, image.image.digest
        if digest not in self._held:
            is_kept = digest in memory.idle
            if self._job and not is_kept:
                return False
            size = memory.vision.row_bytes(image.tiles) if is_kept else self._work_bytes(image)
            if not self._make_room(scheduler, seq, size, is_next=image is seq.next_image):
                return False
            if digest not in memory.idle:
                if not is_kept:  # Or else it has just made way for the rows of others.
                    self._begin(image)
                return False
            self._held[digest] = memory.idle.take(digest)
            self.reused += 1
            self._claim(scheduler, 0)
        seq.hold(seq.encoded | {image: image.embeddings(self._held[digest])})
        return True

    def _make_room(
        self, scheduler: Scheduler, seq: SequenceState, size: int, is_next: bool
    ) -> bool:
        """A sequence waits for those before it in turn, and then the others make way."""
        if not is_next:  # Reading ahead must not crowd out the pages that it is yet to need.
            spared = 2 * self._pages_for(size) <= scheduler.cache.room(0)
            return spared and self._claim(scheduler, size)
        while not self._claim(scheduler, size):
            if self._job or scheduler.running[0] is not seq:
                return False
            if scheduler.running == [seq]:
                self._restart(scheduler, seq)
                return False
            if not scheduler.preempt_last():
                return False
            self.release(scheduler)
        return True

    def _restart(self, scheduler: Scheduler, seq: SequenceState) -> None:
        """Its own pages lie among the last ones. In an empty cache it will get the first."""
        if self._restarted == seq.request.result.request_id:
            raise _no_room()
        if scheduler.preempt_last():
            self._restarted = seq.request.result.request_id
            while scheduler.cache.idle_bytes:
                scheduler.cache.evict()

    def _check_progress(self, scheduler: Scheduler, seq: SequenceState) -> None:
        """Windowed layers are sure of pages only for a short chunk, which an image may exceed."""
        span = seq.span_at(seq.computed + 1)
        if span and seq.ready and scheduler.running == [seq] and not scheduler.busy:
            manager = scheduler.manager_of(seq)
            if not seq.kv.stepped and seq.computed + manager.longest_chunk(seq) < span.stop:
                raise _no_room()

    def _work_bytes(self, image: PromptImage) -> int:
        return self._memory.work_bytes(image.tiles, image.image.decoding_bytes)

    def _pages_for(self, more: int) -> int:
        return self._memory.room.pages_for(more + self.claimed_bytes + self.beside)

    def _claim(self, scheduler: Scheduler, more: int) -> bool:
        """Makes sure of room for all that it has, and `more`."""
        memory, pages, job = self._memory, self._pages_for(more), self._job
        if pages > memory.room.kv_pages or not scheduler.cache.withhold(pages):
            return False
        memory.size = sum(rows.nbytes for rows in self._held.values())
        memory.size += (
            memory.own_bytes(job.image.tiles, job.image.image.decoding_bytes) if job else 0
        )
        return True

    def _begin(self, image: PromptImage) -> None:
        memory = self._memory
        tower = memory.tower(self._settle)
        rows = torch.from_numpy(
            np.empty((image.tokens, memory.vision.tower.vocab_size), np.float32)
        )
        self._job = _Job(image, rows, tower, self._stages(tower, image, rows))
        memory.size += memory.own_bytes(image.tiles, image.image.decoding_bytes)
        memory.settle()

    def _work(self, job: _Job, deadline: float) -> None:
        try:
            for _ in job.stages:
                if time.perf_counter() >= deadline:
                    return
        finally:
            job.tower.pause()
        self._held[job.image.image.digest], self._job = job.rows, None
        self.encoded += 1

    def _stages(
        self, tower: TowerRunner, image: PromptImage, rows: Tensor
    ) -> Generator[None, None, None]:
        def patches() -> Iterator[np.ndarray]:
            yield from tower.vision.processor.patches(image.image.decode())

        try:
            with closing(_InThread(patches())) as source:
                yield from tower.encode(image.tiles, source.poll, rows)
        finally:
            _native.trim_heap()  # Pixels come from the C heap, which would keep their memory.


class _InThread:
    """Takes an iterator's items in a thread. Scaling a large image takes too long for one stage."""

    def __init__(self, items: Iterator[np.ndarray]) -> None:
        self._items, self._thread = items, ThreadPoolExecutor(1, "outsize-images")
        self._next: Future[np.ndarray] | None = None

    def poll(self) -> np.ndarray | None:
        self._next = coming = self._next or self._thread.submit(next, self._items)
        if not wait([coming], timeout=0.005).done:
            return None
        self._next = None
        return coming.result()

    def close(self) -> None:
        self._thread.shutdown()
        del self._items, self._next


def _wants(seq: SequenceState, image: PromptImage) -> bool:
    return any(each.image.digest == image.image.digest for each in seq.request.images)


def _allowance(scheduler: Scheduler) -> float:
    step_time = scheduler.step_time
    if step_time.target is None:
        return math.inf
    if any(seq.output.token_ids for seq in scheduler.running):
        return step_time.reachable_target - step_time.pass_seconds
    return QUIET_FACTOR * step_time.target


def _no_room() -> BudgetError:
    return BudgetError(
        "The KV cache has too little room for this prompt beside its image. Shorten the prompt, or "
        "raise --ram or --vram."
    )
