"""Runs a group of engines on a thread of its own."""

import asyncio
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TypeVar

from outsize.engine.engine import Engine
from outsize.engine.group import EngineGroup
from outsize.engine.handle import RequestHandle
from outsize.engine.outputs import CompletionOutput
from outsize.engine.request import Request, SequenceState
from outsize.engine.writer import TokenUpdate
from outsize.errors import InputError, OutsizeError
from outsize.gpu.cuda import default_context

POOLED_TEXTS = 64  # How many of one call's are in the engine at once. Others may pass the rest.
_Delivery = tuple[RequestHandle, CompletionOutput | BaseException]
_Result = TypeVar("_Result")


class _Halt(BaseException):
    """Ends the thread from within a job, whose own errors only fail that job."""


class Worker:
    """The engines' thread. It takes commands from event loops between steps, and also runs jobs
    that need a model, such as passes of training."""

    def __init__(self, group: EngineGroup) -> None:
        self.group = group
        self.fault: BaseException | None = None
        self.handles: set[RequestHandle] = set()  # Those that are open.
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # The engine thread's: each request's handle, and the number of its first choice.
        self._streams: dict[Request, tuple[RequestHandle, int]] = {}
        self._held_back: dict[RequestHandle, Iterator[SequenceState]] = {}
        self._jobs = deque[Callable[[], None]]()
        self._owed = self._resumed = 0.0  # Seconds due to the streams, and when a job last went on.
        self._thread = threading.Thread(target=self._run, name="outsize-engine", daemon=True)

    def start(self, on_death: Callable[[], object] = lambda: None) -> None:
        self._on_death = on_death
        self._thread.start()
        ranks = next(iter(self.group.members)).runner.ranks
        ranks.on_fault(lambda _: self._commands.put(ranks.check))

    def stop(self) -> None:
        """Waits for the step that is under way. Requests that are still open get an error."""
        self._commands.put(None)
        self._thread.join()

    def check_running(self) -> None:
        if self.fault or (self._thread.ident and not self._thread.is_alive()):
            raise self._stopped()

    def open(self, handle: RequestHandle) -> None:
        handle.loop = asyncio.get_running_loop()
        self.check_running()
        self.handles.add(handle)
        self._commands.put(partial(self._add, handle))

    def close(self, handle: RequestHandle) -> None:
        self.handles.discard(handle)
        self._commands.put(partial(self._drop, handle))

    async def run_job(self, work: Callable[[], _Result]) -> _Result:
        """On the engine's thread, after the jobs before it. A long one calls `share_time`."""
        self.check_running()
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
            while not self._commands.empty() or (self.group.busy and self._owed > 0):
                started = time.monotonic()
                self._take_turn()
                self._owed -= time.monotonic() - started
        except Exception as error:
            raise _Halt from error
        self._owed, self._resumed = self._owed * self.group.busy, time.monotonic()

    def _stopped(self) -> Exception:
        """What requests get once the thread has ended."""
        cause = f"has failed: {self.fault}" if self.fault else "is closed."
        return OutsizeError(f"The engine {cause} Make a new one.")

    def _count_token(self, request: Request, choice: int) -> None:
        """These two are for a subclass's metrics."""

    def _count_finished(self, request: Request) -> None:
        pass

    def _add(self, handle: RequestHandle) -> None:
        if handle.engine not in self.group.members:
            _post([(handle, InputError("That model has just been removed. Use another."))])
            return
        for number, request in enumerate(handle.requests):
            self._streams[request] = handle, number * request.params.n
        if handle.is_pooled:
            self._held_back[handle] = iter(handle.sequences)
            self._let_in(handle, POOLED_TEXTS)
        else:
            handle.engine.scheduler.add(*handle.sequences)

    def _let_in(self, handle: RequestHandle, count: int) -> None:
        for seq in islice(self._held_back[handle], count):
            seq.request.arrival = time.monotonic()
            handle.engine.scheduler.add(seq)

    def _drop(self, handle: RequestHandle) -> None:
        self._held_back.pop(handle, None)
        if handle.engine in self.group.members:
            handle.engine.cancel(*handle.requests)
        for request in handle.requests:
            if self._streams.pop(request, None):
                self._count_finished(request)

    def _run(self) -> None:
        try:
            with default_context():
                while True:
                    if self._jobs:
                        self._resumed = time.monotonic()
                        self._jobs.popleft()()
                        self.share_time()
                    else:
                        self._take_turn()
        except BaseException as error:
            self.fault = error.__cause__ if isinstance(error, _Halt) else error
        _post([(handle, self._stopped()) for handle in list(self.handles)])
        if self.fault:
            self._on_death()

    def _take_turn(self) -> None:
        """Does one command or one step, so that nothing of a finished request outlives it."""
        if self.group.busy and self._commands.empty():
            _post(self._step(self.group.next_engine()))
        elif command := self._commands.get():
            command()
        else:
            raise _Halt

    def _step(self, engine: Engine) -> list[_Delivery]:
        """Of several models, one whose files have failed fails only its own requests."""
        try:
            return [self._delivery(update) for update in self.group.step(engine)]
        except OutsizeError as error:
            if len(self.group.members) == 1:
                raise
            handles = {handle for handle, _ in self._streams.values() if handle.engine is engine}
            return [(handle, error) for handle in handles]

    def _delivery(self, update: TokenUpdate) -> _Delivery:
        request, output = update.request, update.output
        handle, first_choice = self._streams[request]
        if request.error:
            return handle, request.error
        if handle.is_pooled:
            self._let_in(handle, 1)
        else:
            self._count_token(request, output.index)
        return handle, update.delta(first_choice)


def _post(deliveries: Iterable[_Delivery]) -> None:
    by_loop = defaultdict[asyncio.AbstractEventLoop, list[_Delivery]](list)
    for each in deliveries:
        by_loop[each[0].loop].append(each)
    for loop, own in by_loop.items():
        with suppress(RuntimeError):  # The loop is closed, so nobody waits.
            loop.call_soon_threadsafe(_deliver, own)


def _deliver(deliveries: Sequence[_Delivery]) -> None:
    for handle, item in deliveries:
        handle.put(item)
