"""Sends a reply whole or as a stream of events, and notices a client that leaves."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from outsize.engine.handle import RequestHandle
from outsize.server.encoding import Json, encode
from outsize.server.errors import ApiError
from outsize.server.replies import Reply
from outsize.server.request_log import note
from outsize.system.sizes import KIB

# Clients give up on a silent connection, and then repeat a prefill that was under way.
SILENCE_SECONDS = 3
CHUNK_BYTES = 64 * KIB
_STREAM_TYPE, _LINES_TYPE = "text/event-stream", "application/x-ndjson"
KEEP_ALIVE = {_STREAM_TYPE: b": working\n\n", _LINES_TYPE: b" "}
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


def json_response(content: object, status: int = 200) -> Response:
    """A JSON response. A long one goes in chunks, as it is encoded."""
    chunks = _chunks(encode(content))
    if len(first := next(chunks)) >= CHUNK_BYTES:
        return StreamingResponse(_paced(chain([first], chunks)), media_type="application/json")
    headers = {"retry-after": "1"} if status == 429 else None
    return Response(first, status, headers, "application/json")


def error_response(error: BaseException, scope: Scope) -> Response:
    note(scope, error=str(known := ApiError.of(error, scope["path"])))
    is_ollamas = scope["path"].startswith("/api/") and not scope["path"].startswith("/api/v1/")
    return json_response(known.plain_body() if is_ollamas else known.body(), known.status)


class ReplyResponse(Response):
    """The response of a route that generates. It calls `on_close` however it ends."""

    def __init__(self, reply: Reply[Any], on_close: Callable[[RequestHandle], None]) -> None:
        super().__init__()
        self._reply, self._handle, self._on_close = reply, reply.handle, on_close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.ensure_future(self._send(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # The body is read, so this is the disconnect.
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            leaving.cancel()
            self._on_close(handle := self._handle)
            prompt, cached, reply = handle.usage()
            note(scope, model=handle.model, prompt=prompt, cached=cached, reply=reply)
            endings = {output.finish_reason or "abort" for output in handle.outputs}
            note(scope, finish=",".join(sorted(endings)))

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._reply.is_streamed:
            kind = _LINES_TYPE if self._reply.in_lines else _STREAM_TYPE
            events = StreamingResponse(self._stream(scope), 200, _STREAM_HEADERS, kind)
            await events.stream_response(send)
        else:
            await json_response(await self._reply.collected())(scope, receive, send)

    async def _stream(self, scope: Scope) -> AsyncIterator[bytes]:
        reply, handle, clock = self._reply, self._handle, asyncio.get_running_loop().time
        chunks = self._events(() if reply.has_started else reply.start())
        deadline = clock() + SILENCE_SECONDS
        try:
            while not handle.finished:
                async for chunk in _paced(chunks):
                    yield chunk
                    deadline = clock() + SILENCE_SECONDS
                try:
                    async with asyncio.timeout_at(deadline):
                        chunks = self._events(reply.add(await handle.next()))
                except TimeoutError:
                    chunks = iter([KEEP_ALIVE[_LINES_TYPE if reply.in_lines else _STREAM_TYPE]])
            async for chunk in _paced(chain(chunks, self._events(reply.end()))):
                yield chunk
        except Exception as error:
            note(scope, error=str(known := ApiError.of(error, scope["path"])))
            yield b"".join(self._events([reply.fail(known)]))

    def _events(self, events: Iterable[Json | str]) -> Iterator[bytes]:
        frame = _line if self._reply.in_lines else _event
        return _chunks(text for event in events for text in frame(event))


async def _paced(chunks: Iterable[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk
        if len(chunk) >= CHUNK_BYTES:
            await asyncio.sleep(0)  # Other clients' tokens go out in between.


def _chunks(texts: Iterable[str]) -> Iterator[bytes]:
    """The texts in chunks. Only the last has less than CHUNK_BYTES, and none is empty."""
    held = bytearray()
    for text in texts:
        held += text.encode()
        if len(held) >= CHUNK_BYTES:
            yield bytes(held)
            held.clear()
    if held:
        yield bytes(held)


def _line(event: Json | str) -> Iterator[str]:
    yield from encode(event)
    yield "\n"


def _event(event: Json | str) -> Iterator[str]:
    """A server-sent event. One that has a `type` is named after it."""
    if isinstance(event, dict) and "type" in event:
        yield f"event: {event['type']}\n"
    yield "data: "
    yield from [event] if isinstance(event, str) else encode(event)
    yield "\n\n"
