"""The engine on a thread of its own, and each client's line to it."""

import asyncio
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from outsize.engine.engine import Engine
from outsize.engine.outputs import Logprob
from outsize.engine.request import Request
from outsize.engine.writer import TokenUpdate
from outsize.server.errors import ApiError
from outsize.server.metrics import ServerMetrics
from outsize.server.processor import PreparedRequest

# A client that is this many pieces behind gets its tokens several at a time, which saves memory.
BACKLOG = 1024


@dataclass(slots=True)
class OutputDelta:
    """What one choice has gained. Choices are numbered across all of a ticket's prompts."""

    choice: int
    text: str
    token_ids: list[int]
    logprobs: list[Mapping[int, Logprob]]
    finish_reason: str | None
    stop_reason: int | str | None


class RequestHandle:
    def __init__(self, job: PreparedRequest, on_close: Callable[["RequestHandle"], None]) -> None:
        self.job = job
        self.choices = self._open_choices = len(job.choices)
        self._inbox: asyncio.Queue[OutputDelta | BaseException] = asyncio.Queue()
        self._newest: dict[int, OutputDelta] = {}  # Of each choice, if it is still in the inbox.
        self._on_close = on_close

    @property
    def finished(self) -> bool:
        return not self._open_choices

    def close(self) -> None:
        self._on_close(self)

    def put(self, item: OutputDelta | BaseException) -> None:
        if isinstance(item, OutputDelta):
            if self._inbox.qsize() >= BACKLOG and (waiting := self._newest.get(item.choice)):
                waiting.text += item.text
                waiting.token_ids += item.token_ids
                waiting.logprobs += item.logprobs
                waiting.finish_reason, waiting.stop_reason = item.finish_reason, item.stop_reason
                return
            self._newest[item.choice] = item
        self._inbox.put_nowait(item)

    async def next(self) -> OutputDelta:
        if not self._inbox.empty():
            await asyncio.sleep(0)  # A backlog must not keep other clients waiting.
        piece = await self._inbox.get()
        if isinstance(piece, BaseException):
            raise piece
        if self._newest.get(piece.choice) is piece:
            del self._newest[piece.choice]
        self._open_choices -= piece.finish_reason is not None
        return piece


class _Line(NamedTuple):
    ticket: RequestHandle
    first_choice: int
    sent: list[int]  # Tokens, of each choice.


class Worker:
    """`open` and a ticket's methods belong to the event loop's thread."""

    def __init__(self, engine: Engine, metrics: ServerMetrics, max_queue: int) -> None:
        self.fault: BaseException | None = None
        self._engine, self._metrics, self._max_queue = engine, metrics, max_queue
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lines: dict[Request, _Line] = {}  # The engine thread's own.
        self._tickets: set[RequestHandle] = set()
        self._thread = threading.Thread(target=self._run, name="outsize-engine", daemon=True)

    def start(self, on_death: Callable[[], None]) -> None:
        self._loop, self._on_death = asyncio.get_running_loop(), on_death
        self._thread.start()
        self._engine.runner.ranks.on_fault(
            lambda _: self._commands.put(self._engine.runner.ranks.check)
        )

    async def stop(self) -> None:
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join)

    def check_size(self, choices: int) -> None:
        if choices > self._max_queue:
            raise ApiError(
                400, f"Prompts times n is {choices}, over the limit of {self._max_queue}."
            )

    def check_room(self, choices: int) -> None:
        if self.fault:
            raise _stopped()
        if sum(ticket.choices for ticket in self._tickets) + choices > self._max_queue:
            raise ApiError(429, "The server's queue is full. Try again soon.", "queue_full")

    def open(self, job: PreparedRequest) -> RequestHandle:
        ticket = RequestHandle(job, self._close)
        self.check_room(ticket.choices)
        self._tickets.add(ticket)
        self._commands.put(partial(self._add, ticket))
        return ticket

    def _close(self, ticket: RequestHandle) -> None:
        self._tickets.discard(ticket)
        self._commands.put(partial(self._drop, ticket))

    def _add(self, ticket: RequestHandle) -> None:
        for number, request in enumerate(ticket.job.requests):
            self._lines[request] = _Line(ticket, number * request.params.n, [0] * request.params.n)
        for choice in ticket.job.choices:
            self._engine.scheduler.add(choice)

    def _drop(self, ticket: RequestHandle) -> None:
        self._engine.cancel(*ticket.job.requests)
        for request in ticket.job.requests:
            del self._lines[request]
            self._metrics.count_finished(request)

    def _run(self) -> None:
        try:
            while self._take_turn():
                pass
        except BaseException as error:
            self._loop.call_soon_threadsafe(self._die, error)

    def _take_turn(self) -> bool:
        """One command or one step, so that nothing of a finished request outlives it."""
        if self._engine.busy and self._commands.empty():
            if mail := [self._address(update) for update in self._engine.step()]:
                self._loop.call_soon_threadsafe(_deliver, mail)
            return True
        if command := self._commands.get():
            command()
        return command is not None

    def _address(self, update: TokenUpdate) -> tuple[RequestHandle, OutputDelta | BaseException]:
        request, output, text, end = update
        ticket, first_choice, sent = self._lines[request]
        if request.error:
            return ticket, request.error
        self._metrics.count_token(request, output.index)
        start, sent[output.index] = sent[output.index], end
        tokens, logprobs = output.token_ids[start:end], (output.logprobs or [])[start:end]
        ending = (output.finish_reason, output.stop_reason) if update.is_last else (None, None)
        return ticket, OutputDelta(first_choice + output.index, text, tokens, logprobs, *ending)

    def _die(self, error: BaseException) -> None:
        self.fault = error
        _deliver([(ticket, _stopped()) for ticket in self._tickets])
        self._on_death()


def _deliver(mail: Sequence[tuple[RequestHandle, OutputDelta | BaseException]]) -> None:
    for ticket, item in mail:
        ticket.put(item)


def _stopped() -> ApiError:
    return ApiError(503, "The engine has failed, and the server is stopping. See its log.")
