"""Moves a prompt's keys and values between replicas, where that beats computing them.

They travel through Ray's object store: by shared memory within a machine, and else by the network.
"""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple

import numpy as np

from outsize.engine.engine import Engine
from outsize.engine.handle import RequestHandle
from outsize.engine.page_export import PART_BYTES, PageExport
from outsize.engine.params import SamplingParams
from outsize.engine.prefix import keys_between, last_boundary
from outsize.engine.request import Request, SequenceState
from outsize.errors import OutsizeError
from outsize.fleet.calling import LOST, Replicas
from outsize.fleet.messages import PREFILL, Source
from outsize.memory.incoming_pages import IncomingPages, PagePart
from outsize.server.routes import Routes
from outsize.system.sizes import ceil_div
from outsize.text.image_tokens import PromptImage

PARTS_IN_FLIGHT = 2  # The engine waits for these to be taken, so their memory is bounded.
OFFER_SECONDS = 2  # The longest that a request waits to hear what a source has.
LINK_SECONDS = 600  # How long a link's timing stands.


class Wanted(NamedTuple):
    """A prompt whose pages a replica has up to position `known`."""

    model: str
    tokens: Sequence[int]
    images: Sequence[PromptImage]
    priority: int
    known: int
    computes: bool  # Whether the source is to compute what it lacks.
    identity: bytes  # The source must have the same.


class Link(NamedTuple):
    """The way from a source, as it was last timed."""

    latency: float
    rate: float
    timed_at: float


def transfer_pays(engine: Engine, known: int, position: int, link: Link) -> bool:
    """Whether those positions would arrive sooner than this engine computes them."""
    plan, step_time = engine.runner.plan, engine.step_time
    groups = plan.kv_groups
    pages = min(groups.pages_for(position), groups.pages_for(position - known))
    # The pass over the weights for its last tokens is spent either way.
    passes = ceil_div(position - known, plan.step_tokens) - 1
    computing = max(step_time.cost(known, position), passes * step_time.pass_seconds)
    return link.latency + pages * plan.kv_page / link.rate < computing


class PageTransfers:
    """A replica's part as the source of pages, and as their receiver. `identity` stands for all
    that its pages depend on, besides a request's own."""

    def __init__(self, routes: Routes, application: str, identity: str) -> None:
        self._routes, self._application, self._identity = routes, application, identity
        self._sources: dict[str, Replicas] = {}
        self._links: dict[Source, asyncio.Task[Link]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def offer(self, wanted: Wanted) -> AsyncGenerator[int | PagePart]:
        """Yields the position that it will send pages up to, and then their parts."""
        try:
            handle = await asyncio.to_thread(self._prepare, wanted)
            self._routes.worker.check_room(1)
        except OutsizeError:
            return
        (seq,), engine, loop = handle.sequences, handle.engine, asyncio.get_running_loop()
        groups, manager = engine.runner.store.kv_store.groups, engine.scheduler.manager_of(seq)
        position = last_boundary(groups, seq) if wanted.computes else manager.cached_tokens(seq)
        if position <= wanted.known or self._identity_of(seq.request) != wanted.identity:
            return
        parts, room = asyncio.Queue[PagePart | None](), threading.Semaphore(PARTS_IN_FLIGHT)

        def send(part: PagePart | None) -> None:
            room.acquire()
            loop.call_soon_threadsafe(parts.put_nowait, part)

        keys = keys_between(groups, seq, wanted.known, position)
        seq.request.export = PageExport(keys, wanted.computes, send)
        self._routes.worker.open(handle)
        ending = asyncio.ensure_future(_until_ended(handle, parts))
        try:
            yield position
            while part := await parts.get():
                room.release()
                yield part
        finally:
            seq.request.export.abandon()
            room.release(PARTS_IN_FLIGHT)
            ending.cancel()
            self._routes.worker.close(handle)

    async def fetch(self, handle: RequestHandle, source: Source) -> None:
        """Before a request is opened. If anything fails, its prompt is simply computed here."""
        seq = next((each for each in handle.sequences if not each.output.finished()), None)
        if not seq or len(handle.requests) > 1 or handle.is_pooled or seq.unscored:
            return
        engine, request = handle.engine, seq.request
        known = engine.scheduler.manager_of(seq).cached_tokens(seq)
        async with AsyncExitStack() as stack:
            with suppress(TimeoutError, *LOST):
                async with asyncio.timeout(OFFER_SECONDS):
                    link = await self._link(source)
                    if not transfer_pays(engine, known, max(known, seq.prompt_length - 1), link):
                        return
                    wanted = Wanted(
                        *(handle.model, request.result.prompt_token_ids, request.images),
                        *(request.priority, known, source.deployment == PREFILL),
                        self._identity_of(request),
                    )
                    calling = self._source(source).calling(
                        lambda *_: source.replica, "offer", wanted
                    )
                    position = await anext(parts := await stack.enter_async_context(calling), 0)
                if position and transfer_pays(engine, known, position, link):
                    self._expect(handle, seq, wanted, position, parts, stack.pop_all())

    def _expect(
        self,
        handle: RequestHandle,
        seq: SequenceState,
        wanted: Wanted,
        position: int,
        parts: AsyncIterator[PagePart],
        call: AsyncExitStack,
    ) -> None:
        engine, store = handle.engine, handle.engine.runner.store
        keys = keys_between(store.kv_store.groups, seq, wanted.known, position)
        seq.incoming = incoming = IncomingPages(store.kv.layout, keys, not wanted.computes)
        # A replica that decodes may be too full to hand its pages over soon.
        patience = OFFER_SECONDS + engine.step_time.cost(wanted.known, position)

        async def receive() -> None:
            try:
                with suppress(TimeoutError, *LOST):
                    async with call:
                        await asyncio.shield(asyncio.wrap_future(incoming.opened))
                        async with asyncio.timeout(None if wanted.computes else patience):
                            async for part in parts:
                                await asyncio.to_thread(incoming.write, part)
            finally:
                incoming.finish()

        loop = asyncio.get_running_loop()
        self._tasks.add(task := asyncio.create_task(receive()))
        task.add_done_callback(self._tasks.discard)
        incoming.arrival.add_done_callback(lambda _: loop.call_soon_threadsafe(task.cancel))

    def _prepare(self, wanted: Wanted) -> RequestHandle:
        processor = self._routes.served.find(wanted.model)
        request = processor.engine.input_processor.prepare(
            wanted.tokens,
            SamplingParams(max_tokens=0),
            adapter=processor.adapter_for(wanted.model),
            priority=wanted.priority,
            images=wanted.images,
        )
        return RequestHandle.of(wanted.model, processor.engine, [request])

    def _identity_of(self, request: Request) -> bytes:
        adapter = request.adapter.digest if request.adapter else b""
        return self._identity.encode() + adapter + request.tower_identity

    def _source(self, source: Source) -> Replicas:
        if source.deployment not in self._sources:
            self._sources[source.deployment] = Replicas(self._application, source.deployment)
        return self._sources[source.deployment]

    async def _link(self, source: Source) -> Link:
        """Requests share one timing, which goes on even if they cannot wait for it."""
        stale = time.monotonic() - LINK_SECONDS
        for each, task in list(self._links.items()):
            if task.done() and (task.exception() or task.result().timed_at < stale):
                del self._links[each]
        if source not in self._links:
            self._links[source] = asyncio.create_task(self._time_link(source))
        return await asyncio.shield(self._links[source])

    async def _time_link(self, source: Source) -> Link:
        async def seconds(parts: int) -> float:
            started = time.perf_counter()
            await self._source(source).call(source.replica, "probe", parts)
            return time.perf_counter() - started

        latency = min([await seconds(0) for _ in range(3)])
        longer = min([await seconds(4) for _ in range(2)])
        return Link(latency, 4 * PART_BYTES / max(longer - latency, longer / 2), time.monotonic())


def probe_part() -> np.ndarray:
    return np.zeros(PART_BYTES, np.uint8)


async def _until_ended(handle: RequestHandle, parts: "asyncio.Queue[Any]") -> None:
    """A request that fails sends no end of its own."""
    with suppress(Exception):
        await handle.next()
    parts.put_nowait(None)
