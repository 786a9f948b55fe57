"""One line in the log for each request, when it ends."""

import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outsize.reporting.progress import log

_POLLED = ("/health", "/metrics", "/status", "/api/v1/session_heartbeat", "/api/v1/retrieve_future")


def note(scope: Scope, **facts: object) -> None:
    """Adds to a request's line."""
    scope.get("log", {}).update(facts)


class RequestLog:
    """Middleware that logs each request's status and time, and what `note` has added."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        facts: dict[str, object] = scope.setdefault("log", {})
        started, status = time.monotonic(), 499  # As in nginx, if the client leaves first.

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            if status not in (200, 408) or scope["path"] not in _POLLED:
                client, path = (scope["client"] or "-")[0], quote(scope["path"][:200])
                words = [f"{name}={_quoted(value)}" for name, value in facts.items()]
                head = f"{time.strftime('%F %T')} {client} {scope['method'][:20]} {path} {status}"
                log.info("%s", " ".join([head, f"{time.monotonic() - started:.3f}s", *words]))


def _quoted(value: object) -> str:
    """No text of a client's can start a line or a field."""
    return ascii(value[:300] if isinstance(value, str) else value)
