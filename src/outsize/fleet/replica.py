"""One replica: a whole server without its socket, as a Ray Serve deployment."""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from logging.handlers import BufferingHandler
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from ray import serve

from outsize._native import PAGE_TOKENS
from outsize.checkpoint.records import digest
from outsize.engine.engine import Engine
from outsize.engine.handle import RequestHandle
from outsize.errors import OutsizeError
from outsize.fleet import rank_group
from outsize.fleet.kv_transfer import PageTransfers, Wanted, probe_part
from outsize.fleet.messages import PREFILL, Call, Piece
from outsize.fleet.relay import Relay
from outsize.fleet.routing import ReplicaFacts
from outsize.fleet.scaling import Load
from outsize.memory.incoming_pages import PagePart
from outsize.options.serving import ServerOptions
from outsize.ranks.ray_cluster import Share
from outsize.reporting.progress import log
from outsize.runtime.loading import identity_of
from outsize.runtime.parallel.opening import among_ranks, lead_or_follow
from outsize.runtime.parallel.survey import kind_of
from outsize.server.app import build_app
from outsize.server.lineup import ModelToServe, entries_of, lineup
from outsize.server.serving import open_models

REFUSAL = "Outsize refuses to start: "  # Serve passes on only the text of a traceback.
RECENT_SECONDS = 5
# An adapter's read is taken to be this fast, and to cost its request a step besides.
ADAPTER_BYTES_PER_SECOND = 1e9


class Spec(NamedTuple):
    """What every replica is given."""

    models: Sequence[str]
    settings: ServerOptions
    share: Share

    def on_this_machine(self) -> tuple[ServerOptions, list[ModelToServe]]:
        given = self.settings
        settings = replace(given, **self.share.settle(given.ram, given.device))
        return settings, lineup(entries_of(self.models, settings), settings)


class Replica:
    """Each method that Serve routes yields its results, and has a first argument for the router."""

    def __init__(self, spec: Spec, prefill: object = None) -> None:
        """`prefill` only makes that deployment a part of the application."""
        context, self._stack = serve.get_replica_context(), ExitStack()
        log.addHandler(notices := BufferingHandler(100))
        try:
            self._open(spec)
        except OutsizeError as error:
            raise RuntimeError(REFUSAL + " ".join(str(error).split())) from None
        log.removeHandler(notices)
        self._notices = [x.getMessage() for x in notices.buffer if x.levelno >= logging.WARNING]
        self._engines = engines = list(self._routes.worker.group.members)
        self._facts = _facts_of(context.replica_id.unique_id, engines)
        self._transfers = PageTransfers(self._routes, context.app_name, self._facts.pages)
        self._app = build_app(self._routes, None, ())
        self._adapters: dict[str, tuple[Engine, bytes]] = {}  # Those that have been asked for.
        self._waiting: dict[object, float] = {}  # Since when.
        self._waits = deque[tuple[float, float]](
            maxlen=1024
        )  # When each ended, and how long it was.
        for engine in engines if context.deployment == PREFILL else ():
            engine.step_time.target = None  # It has no streams to keep smooth.
        self._routes.worker.start(on_death=self._die)

    async def answer(self, _: object, call: Call) -> AsyncIterator[Piece]:
        handles: list[RequestHandle] = []

        async def on_handle(handle: RequestHandle) -> None:
            handles.append(handle)
            if handle.requests and (adapter := handle.requests[0].adapter):
                self._adapters[handle.model] = handle.engine, adapter.digest
            if call.source:
                await self._transfers.fetch(handle, call.source)
            self._waiting[relay] = started

        relay, started = Relay(call, on_handle), time.monotonic()
        try:
            async with aclosing(relay.run(self._app, self._routes.budget)) as pieces:
                async for piece in pieces:
                    self._routes.worker.check_running()  # Another replica can still answer.
                    if piece.is_answered:
                        self._stop_waiting(relay)
                    yield piece
        finally:
            self._stop_waiting(relay)
            for seq in (seq for handle in handles for seq in handle.sequences):
                if incoming := seq.incoming:
                    incoming.finish()

    async def offer(self, _: object, wanted: Wanted) -> AsyncIterator[int | PagePart]:
        with self._waited_for():
            async with aclosing(self._transfers.offer(wanted)) as results:
                async for each in results:
                    yield each

    async def probe(self, _: object, parts: int) -> AsyncIterator[np.ndarray]:
        for _ in range(parts):
            yield probe_part()

    async def describe(self, _: object) -> AsyncIterator[tuple[list[str], list[str]]]:
        """Its models' names, and the warnings that it gave while it loaded them."""
        yield [each.name for each in self._routes.served.processors], self._notices

    async def record_replica_metadata(self) -> dict[str, Any]:
        return self._facts._asdict() | await self.record_routing_stats()

    async def record_routing_stats(self) -> dict[str, Any]:
        names = [name for each in self._routes.served.processors for name in each.own_names]
        known = self._adapters.items()
        return {"loaded": names + [x for x, (e, own) in known if own in e.runner.store.adapters]}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        now = time.monotonic()
        waits = [seconds for ended, seconds in self._waits if ended > now - RECENT_SECONDS]
        waits += [now - since for since in self._waiting.values()]
        fullness = sum(map(_fullness, self._engines))
        return Load(fmean(waits or [0]), len(self._waiting), fullness)._asdict()

    async def __del__(self) -> None:
        """Serve awaits this once the replica has drained. It saves what the caches have learnt."""
        if hasattr(self, "_waits"):
            await asyncio.to_thread(self._routes.worker.stop)
            self._stack.close()

    def _open(self, spec: Spec) -> None:
        if size := spec.settings.ranks:
            self._followers = rank_group.launch(size, spec.share, partial(_follow, spec))
        settings, (first, *others) = spec.on_this_machine()
        with ExitStack() as stack:
            models = [
                first._replace(options=stack.enter_context(among_ranks(first.options))),
                *others,
            ]
            name = entries_of(spec.models, settings)[0].names[0]
            self._routes = open_models(stack, models, settings, name)
            self._stack = stack.pop_all()

    def _die(self) -> None:
        """Serve then starts another, and the ingress moves its streams."""
        log.error("The engine has failed.", exc_info=self._routes.worker.fault)
        os._exit(1)

    @contextmanager
    def _waited_for(self) -> Iterator[None]:
        self._waiting[key := object()] = time.monotonic()
        try:
            yield
        finally:
            self._stop_waiting(key)

    def _stop_waiting(self, key: object) -> None:
        if (since := self._waiting.pop(key, None)) is not None:
            self._waits.append((now := time.monotonic(), now - since))


def _follow(spec: Spec) -> None:
    _, (model,) = spec.on_this_machine()
    lead_or_follow(model.entry.model, model.options, lambda _: None)


def _facts_of(name: str, engines: Sequence[Engine]) -> ReplicaFacts:
    runner, planner, step_time = (first := engines[0]).runner, first.planner, first.step_time
    plan, gpu, disk = runner.plan, planner.accelerator, runner.store.kv_store.disk
    pages = ""
    if runner.ranks.size == 1:
        own = [
            (identity_of(x.planner, x.runner.plan, True).hex(), str(x.runner.store.kv.layout))
            for x in engines
        ]
        pages = digest(own)
    sizes = [folder.size for each in engines for folder in each.input_processor.adapters.values()]
    return ReplicaFacts(
        name,
        step_time.least_token_seconds(plan.step_tokens),
        step_time.pass_seconds,
        f"{kind_of(planner.files.options, gpu.name if gpu else None)}, {bool(plan.streamed)}",
        digest([version("outsize"), *map(_arithmetic, engines)]),
        pages,
        sum(each.runner.plan.max_model_len for each in engines),
        (plan.kv_pages + (disk.limit // plan.kv_page if disk else 0))
        * PAGE_TOKENS
        // len(plan.kv_groups.windows),
        max(sizes, default=0) / ADAPTER_BYTES_PER_SECOND + step_time.pass_seconds * bool(sizes),
    )


def _arithmetic(engine: Engine) -> list[object]:
    """What its bits depend on, besides the options that all replicas share."""
    gpu, cpu = engine.planner.accelerator, engine.runner.plan.cpu
    return [gpu and gpu.numerics, sorted(cpu.names) if cpu else []]


def _fullness(engine: Engine) -> float:
    scheduler, step_time = engine.scheduler, engine.step_time
    seconds = len(scheduler.running) * step_time.token_seconds
    pages = scheduler.cache.held_pages / max(1, engine.runner.plan.kv_pages)
    return max(pages, seconds / step_time.reachable_target if step_time.target else 0)
