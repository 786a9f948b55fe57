"""Puts the calls of all training clients in order, so that they share passes over the model."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from outsize.server.worker import ServerWorker
from outsize.service.client import ClientAdapter
from outsize.service.service import TrainingService, Work

# A pass waits for the clients that are likely to join it, for this share of the last one's time.
_WAIT_SHARE = 0.1
_WAIT_SECONDS = 0.02, 2.0
_Result = TypeVar("_Result")


class _Pass(NamedTuple):
    work: Work
    backward: bool


@dataclass
class _Call:
    what: _Pass | Callable[[], Any]
    result: "asyncio.Future[Any]" = field(default_factory=asyncio.Future)
    arrival: float = field(default_factory=time.monotonic)


class CallQueue:
    """Each client's calls run in the order that it made them. It belongs to the event loop."""

    def __init__(self, service: TrainingService, worker: ServerWorker) -> None:
        self._service, self._worker = service, worker
        self._calls: dict[ClientAdapter | None, deque[_Call]] = {}
        self._expected: set[ClientAdapter] = set()  # Those of the last pass, and any new ones.
        self._pass_seconds = 0.0
        self._arrived = asyncio.Event()

    async def call(self, adapter: ClientAdapter | None, work: Callable[[], _Result]) -> _Result:
        """Runs `work` on the engine's thread."""
        result: _Result = await self._add(adapter, _Call(work))
        return result

    async def compute(self, work: Work, backward: bool) -> list[np.ndarray]:
        """Gives each datum's log-probabilities."""
        logprobs: list[np.ndarray] = await self._add(work.adapter, _Call(_Pass(work, backward)))
        return logprobs

    def expect(self, adapter: ClientAdapter) -> None:
        self._expected.add(adapter)

    async def run(self) -> None:
        """Until it is cancelled."""
        deadline = None
        while True:
            self._arrived.clear()
            firsts = sorted(self._firsts(), key=lambda call: call.arrival)
            passes = [call.what for call in firsts if isinstance(call.what, _Pass)]
            others = [(call, call.what) for call in firsts if not isinstance(call.what, _Pass)]
            if not firsts:
                await self._arrived.wait()
            elif others:
                await self._run_other(*others[0])
            elif self._expected - self._calls.keys() and (
                (left := (deadline := deadline or self._deadline()) - time.monotonic()) > 0
            ):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._arrived.wait(), left)
            else:
                await self._run_pass(passes[0].backward)
                deadline = None

    def _add(self, adapter: ClientAdapter | None, call: _Call) -> "asyncio.Future[Any]":
        self._calls.setdefault(adapter, deque()).append(call)
        self._arrived.set()
        return call.result

    def _firsts(self) -> list[_Call]:
        """Each client's next call."""
        for calls in self._calls.values():
            while calls and calls[0].result.done():
                calls.popleft()
        self._calls = {adapter: calls for adapter, calls in self._calls.items() if calls}
        return [calls[0] for calls in self._calls.values()]

    def _deadline(self) -> float:
        least, most = _WAIT_SECONDS
        return time.monotonic() + min(most, max(least, _WAIT_SHARE * self._pass_seconds))

    async def _run_other(self, call: _Call, work: Callable[[], Any]) -> None:
        await self._settle([call], lambda: [work()])

    async def _run_pass(self, backward: bool) -> None:
        taken, works = [], []
        for calls in self._calls.values():
            for call in calls:
                if not (isinstance(call.what, _Pass) and call.what.backward == backward):
                    break
                taken.append(call)
                works.append(call.what.work)
        run = self._service.forward_backward if backward else self._service.forward
        self._expected, started = {work.adapter for work in works}, time.monotonic()
        await self._settle(taken, lambda: run(works, self._worker.share_time))
        self._pass_seconds = time.monotonic() - started

    async def _settle(self, calls: list[_Call], job: Callable[[], list[Any]]) -> None:
        """`job` gives a result for each call."""
        try:
            results = await self._worker.run_job(job)
        except Exception as error:
            for call in calls:
                if not call.result.done():
                    call.result.set_exception(error)
            return
        for call, result in zip(calls, results, strict=True):
            if not call.result.done():
                call.result.set_result(result)
