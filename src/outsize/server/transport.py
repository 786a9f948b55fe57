"""Sends a reply whole or as server-sent events, and notices a client that leaves."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from outsize.server.errors import ApiError
from outsize.server.worker import Piece, Ticket

# Clients give up on a silent connection, and then repeat a prefill that was under way.
SILENCE_SECONDS = 3
Json = dict[str, Any]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Protocol):
    """One protocol's answer. Each step gives events to stream, and adds to the whole."""

    def start(self) -> Iterable[Json]: ...
    def add(self, piece: Piece) -> Iterable[Json]: ...
    def end(self) -> Iterable[Json | str]: ...
    def fail(self, error: ApiError) -> Json: ...
    def whole(self) -> Json: ...


def json_response(content: object, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status == 429 else None
    return Response(_encode(content), status, headers, "application/json")


def error_response(error: BaseException) -> Response:
    known = ApiError.of(error)
    return json_response(known.body(), known.status)


class ReplyResponse(Response):
    def __init__(self, ticket: Ticket, reply: Reply, stream: bool) -> None:
        super().__init__()
        self._ticket, self._reply, self._stream = ticket, reply, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.ensure_future(
            self._send_events(send) if self._stream else self._send_whole(scope, receive, send)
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

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            list(self._reply.start())
            while not self._ticket.finished:
                list(self._reply.add(await self._ticket.next()))
            list(self._reply.end())
            response = json_response(self._reply.whole())
        except Exception as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        clock = asyncio.get_running_loop().time
        try:
            await write(_events(self._reply.start()))
            deadline = clock() + SILENCE_SECONDS
            while not self._ticket.finished:
                try:
                    async with asyncio.timeout_at(deadline):
                        data = _events(self._reply.add(await self._ticket.next()))
                except TimeoutError:
                    data = b": working\n\n"
                if data:
                    await write(data)
                    deadline = clock() + SILENCE_SECONDS
            data = _events(self._reply.end())
        except Exception as error:
            data = _events([self._reply.fail(ApiError.of(error))])
        await write(data, more=False)


def _events(events: Iterable[Json | str]) -> bytes:
    """An event that has a `type` is named after it."""
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else _encode(event)}\n\n")
    return "".join(lines).encode()


def _encode(content: object) -> str:
    """In ASCII, since some clients split lines at U+2028 and the like."""
    return json.dumps(content, separators=(",", ":"))
