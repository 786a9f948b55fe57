"""Runs the engine on a thread of its own."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial

from outsize.engine.engine import Engine
from outsize.engine.outputs import CompletionOutput
from outsize.engine.request import Request
from outsize.engine.writer import TokenUpdate
from outsize.server.errors import ApiError
from outsize.server.handle import RequestHandle
from outsize.server.metrics import ServerMetrics

_Delivery = tuple[RequestHandle, CompletionOutput | BaseException]
_STOPPED = "The engine has failed, and the server is stopping. See its log."


class Worker:
    """The engine's thread. It takes commands from the event loop between steps."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.fault: BaseException | None = None
        self.metrics = ServerMetrics(engine)
        self._engine, self._max_queue = engine, max_queue
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._handles: set[RequestHandle] = set()  # The event loop's own.
        # The engine thread's: each request's handle, and the number of its first choice.
        self._streams: dict[Request, tuple[RequestHandle, int]] = {}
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
        if choices > (limit := self._max_queue):
            raise ApiError(400, f"Prompts times n is {choices}, over the limit of {limit}.")

    def check_room(self, choices: int) -> None:
        if self.fault:
            raise ApiError(503, _STOPPED)
        if sum(len(handle.sequences) for handle in self._handles) + choices > self._max_queue:
            raise ApiError(429, "The server's queue is full. Try again soon.", "queue_full")

    def open(self, handle: RequestHandle) -> None:
        self.check_room(len(handle.sequences))
        self._handles.add(handle)
        self._commands.put(partial(self._add, handle))

    def close(self, handle: RequestHandle) -> None:
        self._handles.discard(handle)
        self._commands.put(partial(self._drop, handle))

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
            while self._take_turn():
                pass
        except BaseException as error:
            self._loop.call_soon_threadsafe(self._die, error)

    def _take_turn(self) -> bool:
        """Does one command or one step, so that nothing of a finished request outlives it."""
        if self._engine.busy and self._commands.empty():
            if deliveries := [self._delivery(update) for update in self._engine.step()]:
                self._loop.call_soon_threadsafe(_deliver, deliveries)
            return True
        if command := self._commands.get():
            command()
        return command is not None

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
