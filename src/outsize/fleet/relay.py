"""Runs a call through a replica's own routes, from wherever another replica left off."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from itertools import chain
from typing import Any

from starlette.types import ASGIApp, Message

from outsize.engine.handle import RequestHandle
from outsize.engine.outputs import CompletionOutput
from outsize.engine.request import SequenceState
from outsize.engine.scores import TokenScores
from outsize.errors import InputError
from outsize.fleet.messages import Call, Delta, Piece
from outsize.server.budget import Account, RequestBudget
from outsize.server.encoding import encode
from outsize.server.replies import Reply
from outsize.server.response_store import ResponseStore

REPORT_SECONDS = 1  # How often the tokens of a reply that is not streamed are reported.
_OUTGROWN = "The reply has outgrown this replica's context."


class Relay:
    """One call's ASGI server. `on_handle` may hold its request up before it is opened."""

    def __init__(self, call: Call, on_handle: Callable[[RequestHandle], Awaitable[None]]) -> None:
        self._call, self._on_handle = call, on_handle
        self._piece = Piece()  # What is ready to be sent,
        self._unsettled = bytearray()  # and the body of a delta that is not over yet.
        self._ready, self._left = asyncio.Event(), asyncio.Event()
        self._is_read = self._is_answered = self._can_resume = False
        self._reported = 0.0

    async def run(self, app: ASGIApp, budget: RequestBudget) -> AsyncGenerator[Piece]:
        call, account, notes = self._call, Account(budget), dict[str, object]()
        account.stamp, limit = call.stamp, budget.responses.limit
        account.responses = ResponseStore(limit, lambda: limit)
        account.responses.add(call.earlier)
        scope = {
            "type": "http",
            "method": call.method,
            "path": call.path,
            "query_string": b"",
            "headers": [(b"host", b"localhost")],
            "account": account,
            "before_opening": self._before_opening,
            "log": notes,
        }
        answering = asyncio.ensure_future(app(scope, self._receive, self._send))
        answering.add_done_callback(lambda _: self._ready.set())
        try:
            while await self._ready.wait() and not answering.done():
                self._ready.clear()
                piece, self._piece = self._piece, Piece()
                yield piece
            answering.result()
            piece, stored = self._piece, account.responses.turns
            piece.body += self._unsettled
            piece.stored = [turn for turn in stored if turn not in call.earlier]
            piece.is_last, piece.notes = True, notes
            yield piece
        finally:
            self._left.set()

    async def _receive(self) -> Message:
        if self._is_read:
            await self._left.wait()
            return {"type": "http.disconnect"}
        self._is_read = True
        return {"type": "http.request", "body": self._call.body}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._piece.status, self._piece.headers = message["status"], message["headers"]
        else:
            self._unsettled += message["body"]

    async def _before_opening(self, reply: Reply[Any]) -> None:
        call, handle = self._call, reply.handle
        scores_prompt = any(x.params.prompt_logprobs is not None for x in handle.requests)
        self._can_resume = not handle.is_pooled and (reply.is_streamed or not scores_prompt)
        if call.deltas is not None:
            await asyncio.to_thread(catch_up, reply, call.deltas)
        if call.deltas:
            handle.requests[0].result.num_cached_tokens = call.cached_tokens
        handle.on_next = lambda delta: self._settle(handle, delta)
        await self._on_handle(handle)

    def _settle(self, handle: RequestHandle, delta: CompletionOutput | None) -> None:
        """All that this delta led to has been sent here."""
        piece, now, is_first = self._piece, time.monotonic(), delta and not self._is_answered
        piece.body += self._unsettled
        self._unsettled.clear()
        piece.is_answered = self._is_answered = self._is_answered or bool(delta)
        if self._can_resume:
            piece.deltas, piece.cached_tokens = piece.deltas or [], handle.usage()[1]
            piece.deltas += [_packed(delta)] if delta else ()
        if (
            piece.body
            or piece.status
            or is_first
            or (delta and now > self._reported + REPORT_SECONDS)
        ):
            self._reported = now
            self._ready.set()


def catch_up(reply: Reply[Any], deltas: Sequence[Delta]) -> None:
    """Brings a reply and its sequences to where they were after those deltas. Their tokens are
    taken as they are, so the text stands even if this replica would have chosen others."""
    handle, reply.has_started = reply.handle, True
    replayed = (reply.add(_replayed(handle, handle.sequences[x.index], x)) for x in deltas)
    for event in chain(reply.start(), chain.from_iterable(replayed)):
        deque(encode(event), maxlen=0)  # Some are worked out only as they are encoded.
    handle.ended = sum(each.is_last for each in deltas)
    for request in handle.requests:
        fresh = (x for x in request.result.outputs if not (x.token_ids or x.finished()))
        request.scorer = next((output.index for output in fresh), -1)


def _replayed(handle: RequestHandle, seq: SequenceState, delta: Delta) -> CompletionOutput:
    output, replayed = seq.output, CompletionOutput(delta.index, token_ids=list(delta.tokens))
    seq.preempted = True
    if output.logprobs is not None:
        replayed.logprobs = [TokenScores.of_packed(handle.tokenizer, x) for x in delta.scores]
        output.logprobs += replayed.logprobs
    for token in delta.tokens:
        if output.finished():
            raise InputError(_OUTGROWN)
        replayed.text += handle.engine.append(seq, token).text
    if output.finished() and not delta.is_last:
        raise InputError(_OUTGROWN)
    if delta.is_last:
        output.finish_reason = output.finish_reason or "length"
        replayed.finish_reason, replayed.stop_reason = output.finish_reason, output.stop_reason
    return replayed


def _packed(delta: CompletionOutput) -> Delta:
    scores = [each.packed for each in delta.logprobs or () if isinstance(each, TokenScores)]
    return Delta(delta.index, delta.token_ids, scores, delta.finished())
