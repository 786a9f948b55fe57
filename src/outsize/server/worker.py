"""Runs the engine on a thread of its own."""

import asyncio
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from outsize.engine.engine import Engine
from outsize.engine.outputs import CompletionOutput
from outsize.engine.request import Request
from outsize.engine.writer import TokenUpdate
from outsize.server.errors import ApiError
from outsize.server.handle import RequestHandle
from outsize.server.metrics import ServerMetrics

_Delivery = tuple[RequestHandle, CompletionOutput | BaseException]
_STOPPED = "The engine has failed, and the server is stopping. See its log."
_Result = TypeVar("_Result")


class _Halt(BaseException):
    """Ends the thread from within a job, whose own errors only fail that job."""


class Worker:
    """The engine's thread. It takes commands from the event loop between steps, and also runs
    jobs that need the model, such as passes of training."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.fault: BaseException | None = None
        self.metrics = ServerMetrics(engine)
        self._engine, self.max_queue = engine, max_queue
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._handles: set[RequestHandle] = set()  # The event loop's own.
        # The engine thread's: each request's handle, and the number of its first choice.
        self._streams: dict[Request, tuple[RequestHandle, int]] = {}
        self._jobs = deque[Callable[[], None]]()
        self._owed = self._resumed = 0.0  # Seconds due to the streams, and when a job last went on.
        self._thread = threading.Thread(target=self._run, name="outsize-engine", daemon=True)

    def start(self, on_death: Callable[[], None]) -> None:
        self._loop, self._on_death = asyncio.get_running_loop(), on_death
        self._thread.start()
        ranks = self._engine.runner.ranks
        ranks.on_fault(lambda _: self._commands.put(ranks.check))

    async def stop(self) -> None:
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join)

    def check_size(self, choices: int) -> None:
        if choices > (limit := self.max_queue):
            raise ApiError(400, f"Prompts times n is {choices}, over the limit of {limit}.")

    def check_room(self, choices: int) -> None:
        if self.fault:
            raise ApiError(503, _STOPPED)
        if sum(len(handle.sequences) for handle in self._handles) + choices > self.max_queue:
            raise ApiError(429, "The server's queue is full. Try again soon.", "queue_full")

    def open(self, handle: RequestHandle) -> None:
        self.check_room(len(handle.sequences))
        self._handles.add(handle)
        self._commands.put(partial(self._add, handle))

    def close(self, handle: RequestHandle) -> None:
        self._handles.discard(handle)
        self._commands.put(partial(self._drop, handle))

    async def run_job(self, work: Callable[[], _Result]) -> _Result:
        """On the engine's thread, after the jobs before it. A long one calls `share_time`."""
        self.check_room(0)
        result = Future[_Result]()

        def job() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(work())
                except Exception as error:
                    result.set_exception(error)

        self._commands.put(partial(self._jobs.append, job))
        return await asyncio.wrap_future(result)

    def share_time(self) -> None:
        """From within a job: gives the streams as much time as the job has had."""
        self._owed += time.monotonic() - self._resumed
        try:
            while not self._commands.empty() or (self._engine.busy and self._owed > 0):
                started = time.monotonic()
                self._take_turn()
                self._owed -= time.monotonic() - started
        except Exception as error:
            raise _Halt from error
        self._owed, self._resumed = self._owed * self._engine.busy, time.monotonic()

    def _add(self, handle: RequestHandle) -> None:
        for number, request in enumerate(handle.requests):
            self._streams[request] = handle, number * request.params.n
        self._engine.scheduler.add(*handle.sequences)

    def _drop(self, handle: RequestHandle) -> None:
        self._engine.cancel(*handle.requests)
        for request in handle.requests:
            del self._streams[request]
            self.metrics.count_finished(request)

    def _run(self) -> None:
        try:
            while True:
                if self._jobs:
                    self._resumed = time.monotonic()
                    self._jobs.popleft()()
                    self.share_time()
                else:
                    self._take_turn()
        except BaseException as error:
            if fault := error.__cause__ if isinstance(error, _Halt) else error:
                self._loop.call_soon_threadsafe(self._die, fault)

    def _take_turn(self) -> None:
        """Does one command or one step, so that nothing of a finished request outlives it."""
        if self._engine.busy and self._commands.empty():
            if deliveries := [self._delivery(update) for update in self._engine.step()]:
                self._loop.call_soon_threadsafe(_deliver, deliveries)
        elif command := self._commands.get():
            command()
        else:
            raise _Halt

    def _delivery(self, update: TokenUpdate) -> _Delivery:
        request, output = update.request, update.output
        handle, first_choice = self._streams[request]
        if request.error:
            return handle, request.error
        self.metrics.count_token(request, output.index)
        new = slice(update.length - 1, update.length)  # Empty if only the prompt was scored.
        delta = CompletionOutput(first_choice + output.index, update.text, output.token_ids[new])
        delta.logprobs = (output.logprobs or [])[new]
        delta.finish_reason = output.finish_reason if update.is_last else None
        return handle, delta

    def _die(self, error: BaseException) -> None:
        self.fault = error
        _deliver([(handle, ApiError(503, _STOPPED)) for handle in self._handles])
        self._on_death()


def _deliver(deliveries: Sequence[_Delivery]) -> None:
    for handle, item in deliveries:
        handle.put(item)
