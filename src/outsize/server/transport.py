"""Sends a reply whole or as server-sent events, and notices a client that leaves."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from outsize.server.encoding import Json, encode
from outsize.server.errors import ApiError
from outsize.server.request_log import note
from outsize.server.worker import OutputDelta, RequestHandle
from outsize.system.sizes import KIB

# Clients give up on a silent connection, and then repeat a prefill that was under way.
SILENCE_SECONDS = 3
CHUNK_BYTES = 64 * KIB
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Protocol):
    """One protocol's answer. Each step gives events to stream, and adds to the whole.

    An event is encoded before the next is asked for, so it may hold what will change.
    """

    def start(self) -> Iterable[Json]: ...
    def add(self, piece: OutputDelta) -> Iterable[Json]: ...
    def end(self) -> Iterable[Json | str]: ...
    def fail(self, error: ApiError) -> Json: ...
    def whole(self) -> Json: ...


class JsonResponse(Response):
    """A long one goes in chunks, as it is encoded."""

    def __init__(self, content: object, status: int = 200) -> None:
        super().__init__(status_code=status)
        self._content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunks = _chunks(encode(self._content))
        first = next(chunks)
        headers = [(b"content-type", b"application/json")]
        headers += [(b"content-length", b"%d" % len(first))] * (len(first) < CHUNK_BYTES)
        headers += [(b"retry-after", b"1")] * (self.status_code == 429)
        await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
        await _write(send, itertools.chain([first], chunks))
        await send({"type": "http.response.body"})


def error_response(error: BaseException, scope: Scope) -> Response:
    note(scope, error=str(known := ApiError.of(error)))
    return JsonResponse(known.body(), known.status)


class ReplyResponse(Response):
    def __init__(self, ticket: RequestHandle, reply: Reply, stream: bool) -> None:
        super().__init__()
        self._ticket, self._reply, self._stream = ticket, reply, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.ensure_future(
            self._send_events(scope, send)
            if self._stream
            else self._send_whole(scope, receive, send)
        )
        leaving = asyncio.ensure_future(receive())  # The body is read, so this is the disconnect.
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            leaving.cancel()
            self._ticket.close()
            job = self._ticket.job
            endings = ",".join(sorted({output.finish_reason or "abort" for output in job.outputs}))
            note(scope, model=job.model, prompt=job.prompt_tokens, cached=job.cached_tokens)
            note(scope, reply=job.reply_tokens, finish=endings)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response
        try:
            list(self._reply.start())
            while not self._ticket.finished:
                list(self._reply.add(await self._ticket.next()))
            list(self._reply.end())
            response = JsonResponse(self._reply.whole())
        except Exception as error:
            response = error_response(error, scope)
        await response(scope, receive, send)

    async def _send_events(self, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        clock = asyncio.get_running_loop().time
        try:
            await _write(send, _events(self._reply.start()))
            deadline = clock() + SILENCE_SECONDS
            while not self._ticket.finished:
                try:
                    async with asyncio.timeout_at(deadline):
                        chunks = _events(self._reply.add(await self._ticket.next()))
                except TimeoutError:
                    chunks = iter([b": working\n\n"])
                if await _write(send, chunks):
                    deadline = clock() + SILENCE_SECONDS
            await _write(send, _events(self._reply.end()))
        except Exception as error:
            note(scope, error=str(known := ApiError.of(error)))
            await _write(send, _events([self._reply.fail(known)]))
        await send({"type": "http.response.body"})


async def _write(send: Send, chunks: Iterable[bytes]) -> bool:
    """Says whether there was anything to write."""
    chunk = b""
    for chunk in chunks:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        if len(chunk) >= CHUNK_BYTES:
            await asyncio.sleep(0)  # Other clients' tokens go out in between.
    return bool(chunk)


def _chunks(texts: Iterable[str]) -> Iterator[bytes]:
    """Only the last has less than CHUNK_BYTES, and none is empty."""
    held = bytearray()
    for text in texts:
        held += text.encode()
        if len(held) >= CHUNK_BYTES:
            yield bytes(held)
            held.clear()
    if held:
        yield bytes(held)


def _events(events: Iterable[Json | str]) -> Iterator[bytes]:
    return _chunks(text for event in events for text in _event(event))


def _event(event: Json | str) -> Iterator[str]:
    """One that has a `type` is named after it."""
    if isinstance(event, dict) and "type" in event:
        yield f"event: {event['type']}\n"
    yield "data: "
    yield from [event] if isinstance(event, str) else encode(event)
    yield "\n\n"
