"""Runs the engine on a thread of its own."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial

from outsize.engine.engine import Engine
from outsize.engine.request import Request
from outsize.engine.writer import TokenUpdate
from outsize.server.errors import ApiError
from outsize.server.handle import OutputDelta, RequestHandle
from outsize.server.metrics import ServerMetrics

_Delivery = tuple[RequestHandle, OutputDelta | BaseException]
_STOPPED = "The engine has failed, and the server is stopping. See its log."


class Worker:
    """The engine's thread. It takes commands from the event loop between steps."""

    def __init__(self, engine: Engine, metrics: ServerMetrics, max_queue: int) -> None:
        self.fault: BaseException | None = None
        self._engine, self._metrics, self._max_queue = engine, metrics, max_queue
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._handles: set[RequestHandle] = set()  # The event loop's own.
        # The engine thread's: a request's handle, its first choice, and the tokens sent of each.
        self._streams: dict[Request, tuple[RequestHandle, int, list[int]]] = {}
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
            self._streams[request] = handle, number * request.params.n, [0] * request.params.n
        self._engine.scheduler.add(*handle.sequences)

    def _drop(self, handle: RequestHandle) -> None:
        self._engine.cancel(*handle.requests)
        for request in handle.requests:
            del self._streams[request]
            self._metrics.count_finished(request)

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
        request, output, text, end = update.request, update.output, update.text, update.length
        handle, first_choice, sent = self._streams[request]
        if request.error:
            return handle, request.error
        self._metrics.count_token(request, output.index)
        start, sent[output.index] = sent[output.index], end
        tokens, logprobs = output.token_ids[start:end], (output.logprobs or [])[start:end]
        ending = output.finish_reason if update.is_last else None
        return handle, OutputDelta(first_choice + output.index, text, tokens, logprobs, ending)

    def _die(self, error: BaseException) -> None:
        self.fault = error
        _deliver([(handle, ApiError(503, _STOPPED)) for handle in self._handles])
        self._on_death()


def _deliver(deliveries: Sequence[_Delivery]) -> None:
    for handle, item in deliveries:
        handle.put(item)
