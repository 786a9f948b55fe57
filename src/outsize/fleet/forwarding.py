"""Sends a request to a replica, and on to another if that one dies, drains or has no room."""

import asyncio
from collections.abc import Sequence

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from outsize.errors import brief
from outsize.fleet.calling import LOST, Replicas
from outsize.fleet.messages import Call, Piece, Source
from outsize.fleet.routing import ReplicaFacts, RoutedRequest, Router
from outsize.reporting.progress import log
from outsize.server.errors import ApiError
from outsize.server.request_log import note
from outsize.server.response_store import ResponseStore
from outsize.server.transport import KEEP_ALIVE, SILENCE_SECONDS

# In a row, with no token between. The request itself may be what kills them. But a stream that has
# moved is silent while it is computed again, so in a storm of failures it can lose several.
MOST_LOSSES = 8


class Fleet:
    """The replicas that answer, and any that prefill for them, each with a router."""

    def __init__(
        self, replicas: Replicas, prefill: Replicas | None, responses: ResponseStore
    ) -> None:
        self.replicas, self.prefill, self.responses = replicas, prefill, responses
        self.router, self.prefill_router = Router(), Router()
        self.open_requests = self.moves = 0

    def assign(
        self, request: RoutedRequest, call: Call, running: Sequence[ReplicaFacts]
    ) -> ReplicaFacts:
        """Also tells the call where its keys and values may come from."""
        self.router.update(running)
        chosen = self.router.assign(request)
        assert chosen
        call.source = None
        if self.prefill and request.blocks:
            self.prefill_router.update(self.prefill.current())
            if source := self.prefill_router.assign(request, chosen.pages):
                call.source = Source(self.prefill.name, source.id)
        if not call.source and (source := self.router.holder(request)):
            call.source = Source(self.replicas.name, source.id)
        return chosen

    def answered(self, request: RoutedRequest) -> None:
        self.router.answered(request)
        self.prefill_router.release(request)

    def release(self, request: RoutedRequest) -> None:
        self.router.release(request)
        self.prefill_router.release(request)


class ForwardedResponse(Response):
    """The response of whichever replicas it takes."""

    def __init__(self, fleet: Fleet, call: Call, request: RoutedRequest) -> None:
        super().__init__()
        self._fleet, self._call, self._request = fleet, call, request
        self._replica: ReplicaFacts | None = None  # That of the present try.
        self._keep_alive: bytes | None = None  # For a stream that has started.
        self._losses, self._is_over = 0, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._send = scope, send
        sending = asyncio.ensure_future(self._forward())
        leaving = asyncio.ensure_future(receive())  # The body is read, so this is the disconnect.
        self._fleet.open_requests += 1
        try:
            waits = [sending, leaving]
            while not (
                await asyncio.wait(waits, timeout=SILENCE_SECONDS, return_when="FIRST_COMPLETED")
            )[0]:
                if self._losses and self._keep_alive:  # It may have to wait for a new replica.
                    await self._send_body(self._keep_alive)
            if sending.done():
                sending.result()
        except ApiError as error:
            if self._keep_alive is None:
                raise
            note(scope, error=str(error))  # Cutting the connection is all that is left.
        finally:
            self._is_over = True
            sending.cancel()
            leaving.cancel()
            self._fleet.open_requests -= 1
            self._fleet.release(self._request)

    async def _forward(self) -> None:
        while True:
            try:
                if await self._try():
                    return
            except LOST as error:
                self._losses += 1
                if self._losses == MOST_LOSSES:
                    log.error("A request has lost %s replicas: %s.", MOST_LOSSES, brief(error))
                    raise ApiError(503, "Replicas keep failing. See the server's log.") from error
                self._fleet.moves += 1
            if self._replica:
                self._request.avoided.add(self._replica.id)
                self._replica = None

    def _choose(self, running: Sequence[ReplicaFacts], unresponsive: Sequence[str]) -> str:
        if (own := self._replica) and own.id in {x.id for x in running} - {*unresponsive}:
            return own.id  # Serve is asking again.
        self._request.avoided.update(unresponsive)
        self._replica = self._fleet.assign(self._request, self._call, running)
        if self._is_over:  # It was on Serve's thread as the client left.
            self._fleet.release(self._request)
        return self._replica.id

    async def _try(self) -> bool:
        """Says whether that was the end of it."""
        async with self._fleet.replicas.calling(self._choose, "answer", self._call) as pieces:
            async for piece in pieces:
                if piece.status >= 400 and self._may_suit_another(piece.status):
                    return False
                await self._pass_on(piece)
        return True

    def _may_suit_another(self, status: int) -> bool:
        """Machines differ in their queues, and in the context that they have room for."""
        request, own = self._request, self._replica
        assert own
        others = [
            x for x in self._fleet.replicas.current() if x.id not in {own.id, *request.avoided}
        ]
        longest = max((each.context for each in others), default=0)
        if status == 400 and longest > own.context:
            request.least_context = longest
            return True
        return status == 429 and bool(others)

    async def _pass_on(self, piece: Piece) -> None:
        call, fleet, own = self._call, self._fleet, self._replica
        assert own
        if piece.is_answered:
            fleet.answered(self._request)
            self._losses = 0
        if piece.deltas is not None:
            call.deltas, call.cached_tokens = call.deltas or [], piece.cached_tokens
            call.deltas += piece.deltas
        if call.deltas and not self._request.arithmetic:
            self._request.arithmetic = own.arithmetic
        if piece.stored:
            fleet.responses.add([*call.earlier, *piece.stored])
        note(self._scope, **piece.notes, **{"replica": own.id} if piece.is_last else {})
        if piece.status and self._keep_alive is None:
            kind = dict(piece.headers).get(b"content-type", b"").decode().partition(";")[0]
            self._keep_alive = KEEP_ALIVE.get(kind, b"")
            await self._send(
                {"type": "http.response.start", "status": piece.status, "headers": piece.headers}
            )
        elif piece.status >= 400:
            raise ApiError(503, "No replica can carry the reply on.")
        if piece.body or piece.is_last:
            await self._send_body(bytes(piece.body), piece.is_last)

    async def _send_body(self, body: bytes, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
