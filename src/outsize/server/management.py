"""Adds and removes models and adapters while the server runs."""

import asyncio
import gc
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from outsize.checkpoint.adapters import base_model, base_precision
from outsize.checkpoint.cache import Cache
from outsize.checkpoint.hub import find_source
from outsize.engine.engine import Engine, OpenedModel
from outsize.errors import BudgetError, InputError
from outsize.options.served_models import ModelEntry
from outsize.options.serving import ServerOptions
from outsize.planning.probe import PROBE_BYTES
from outsize.reporting.progress import log
from outsize.runtime import loading
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.shared_budget import unpooled_bytes
from outsize.server.lineup import adapter_folder, base_entry, is_same_model, options_for
from outsize.server.processor import RequestProcessor
from outsize.server.served import ServedModels
from outsize.server.worker import ServerWorker
from outsize.system.sizes import MIB
from outsize.text.tokenizer import likely_bytes

OPENING_BYTES = 48 * MIB  # For headers, downloads and packing.
_POLL_SECONDS = 0.05
_Result = TypeVar("_Result")


class Management:
    """One change at a time. Downloading, packing and reading a tokenizer happen beside the steps,
    in memory that the pool has given up first."""

    def __init__(self, served: ServedModels, worker: ServerWorker, settings: ServerOptions) -> None:
        self._served, self._worker, self._settings = served, worker, settings
        self._group, self._job, self._turn = worker.group, worker.run_job, asyncio.Lock()
        self._taken = 0  # From the pool, by what the model that is being added holds so far.

    async def add(
        self, entry: ModelEntry, base: str | None = None, opens_base: bool = True
    ) -> None:
        """An adapter goes on `base`, or else on the model that it names. If it `opens_base`,
        that is added too where it is missing."""
        self._check_alone()
        async with self._turn:
            self._served.check_unused(entry.names)
            if folder := await asyncio.to_thread(adapter_folder, entry.model):
                await self._add_adapter(entry, folder, base, opens_base)
            elif base:
                raise InputError(f"{entry.names[0]} is not an adapter, so it has no base.")
            else:
                await self._add_model(entry)
        log.info("Now also serving %s.", entry.names[0])

    async def remove(self, name: str) -> None:
        """A model takes its aliases and adapters with it. Its open requests finish first."""
        self._check_alone()
        async with self._turn:
            if name not in self._served.find(name).own_names:
                self._served.find(name).remove_adapter(name)
            else:
                before = await self._job(unpooled_bytes)
                await self._close(name)
                await self._reclaim(before)
        log.info("No longer serving %s.", name)

    def _check_alone(self) -> None:
        if self._settings.parallel:
            raise InputError("Ranks serve what they started with. Start them again.")

    async def _close(self, name: str) -> None:
        processor = self._served.find(name)
        if processor.is_trained or len(self._served.processors) == 1:
            why = "being trained" if processor.is_trained else "the only model"
            raise InputError(f"{name} is {why}, so it stays. Stop the server instead.")
        self._served.remove(processor)
        while any(handle.engine is processor.engine for handle in self._worker.handles):
            await asyncio.sleep(_POLL_SECONDS)
        await self._job(partial(self._group.remove, processor.engine))

    async def _reclaim(self, before: int) -> None:
        """Gives the pool what the process has handed back since it held so much."""

        def collect() -> None:
            gc.unfreeze()
            for _ in range(2):  # The first frees the grammars' tables, which hold the rest.
                gc.collect()
            gc.freeze()
            self._group.budget.give_back(max(0, before - unpooled_bytes()))

        await self._job(collect)

    async def _add_adapter(
        self, entry: ModelEntry, path: Path, base: str | None, opens_base: bool
    ) -> None:
        if entry.options:
            raise InputError("An adapter has the options of its base. Leave them out.")
        if not (processor := self._served.find(base) if base else self._base_of(path)):
            if not opens_base:
                raise InputError("This adapter's model is not served here. Add it, or give base.")
            self._served.check_unused((own := base_entry(path)).names)
            processor = await self._add_model(own)
        engine = processor.engine
        folder = await asyncio.to_thread(engine.planner.files.find_adapter, path)
        await self._job(partial(self._group.make_adapter_room, engine, folder.size))
        for name in entry.names:
            engine.input_processor.add_adapter(name, folder)
            await asyncio.to_thread(processor.use_own_template, name)

    def _base_of(self, adapter: Path) -> RequestProcessor | None:
        """Of several copies, the one at the precision that it was trained over."""
        name, precision = base_model(adapter), base_precision(adapter)
        files = {each: each.engine.planner.files for each in self._served.processors}
        fitting = [each for each, own in files.items() if is_same_model(own.source.name, name)]
        return max(fitting, key=lambda each: files[each].precision == precision, default=None)

    async def _add_model(self, entry: ModelEntry) -> RequestProcessor:
        self._taken = 0
        try:
            engine = await self._open(entry)
        except BaseException:
            self._group.budget.give_back(self._taken)  # Its objects go with the error.
            raise
        engine.step_time.target = self._settings.target_tpot
        gc.freeze()
        return self._served.add(engine, entry.names[0], entry.names[1:])

    async def _open(self, entry: ModelEntry) -> Engine:
        group, budget = self._group, self._group.budget
        options = await asyncio.to_thread(options_for, entry, self._settings)
        self._served.check_unused([*entry.names, *options.adapters])
        if options.chooses_device and budget.vram_left is not None and budget.vram_left < MIB:
            options = replace(options, chooses_device=False)
        async with self._borrowing(OPENING_BYTES):
            root = Cache(options.cache_dir).root
            source = await asyncio.to_thread(find_source, entry.model, root)
            planner = await self._probing(partial(ModelPlanner.open, source, options))
        async with self._borrowing(OPENING_BYTES + likely_bytes(planner.files.model.vocab_size)):
            opened = await asyncio.to_thread(OpenedModel.of, planner, grammars=True)

        def plan() -> None:
            budget.assign(planner)
            try:
                group.fit()
            except BudgetError:  # No step may see the pool as it now is.
                budget.release(planner)
                raise
            group.vacate(PROBE_BYTES)
            planner.plan()

        def load() -> Engine:
            plan()
            loading.prepare(planner)
            return group.load(opened)

        try:
            await self._job(plan)
            async with self._borrowing(OPENING_BYTES):
                await asyncio.to_thread(loading.fetch, planner)
            return await self._job(load)
        except BaseException:
            budget.release(planner)
            raise

    async def _probing(self, work: Callable[[], _Result]) -> _Result:
        """For work that may time the machine, which takes memory and wants it quiet."""

        def job() -> _Result:
            self._group.vacate(PROBE_BYTES)
            return work()

        return await self._job(job)

    @asynccontextmanager
    async def _borrowing(self, size: int) -> AsyncIterator[None]:
        """Takes memory out of the pool for some work, and keeps out what that has added."""
        group = self._group

        def begin() -> int:
            group.take(size)
            return unpooled_bytes()

        def end() -> None:
            grown = max(0, unpooled_bytes() - before)
            group.budget.give_back(size - min(size, grown))
            self._taken += min(size, grown)
            group.take(max(0, grown - size))
            self._taken += max(0, grown - size)

        before = await self._job(begin)
        try:
            yield
        finally:
            await self._job(end)
