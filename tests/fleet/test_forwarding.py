"""How many lost replicas a request outlives."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from ray.exceptions import ActorDiedError

from outsize.fleet.forwarding import MOST_LOSSES, Fleet, ForwardedResponse
from outsize.fleet.messages import Call, Delta, Piece
from outsize.fleet.routing import ReplicaFacts, RoutedRequest
from outsize.server.errors import ApiError

START = Piece(200, [(b"content-type", b"text/event-stream")], deltas=[])
TOKEN = Piece(body=bytearray(b"."), deltas=[Delta(0, [5], [], False)], is_answered=True)
END = Piece(body=bytearray(b"!"), is_last=True)


class Dying:
    """Each replica gives its pieces, and dies unless they end the reply."""

    name = "replicas"

    def __init__(self, lives):
        self.lives = list(lives)

    @asynccontextmanager
    async def calling(self, choose, *_):
        choose([ReplicaFacts(str(len(self.lives)), 1, 1)], [])
        yield self._pieces(self.lives.pop(0))

    async def _pieces(self, pieces):
        for piece in pieces:
            yield piece
        if END not in pieces:
            raise ActorDiedError


def body_through(lives):
    sent, fleet = [], Fleet(Dying(lives), None, None)

    async def send(message):
        sent.append(message.get("body", b""))

    response = ForwardedResponse(fleet, Call("POST", "/v1/completions"), RoutedRequest())
    asyncio.run(response({}, asyncio.Event().wait, send))
    assert fleet.open_requests == 0
    return b"".join(sent)


def test_a_stream_outlives_runs_of_losses_with_tokens_between():
    run = [[START, TOKEN], *[[START]] * 5]
    assert body_through([*run * 3, [START, END]]) == b"...!"


def test_a_request_that_kills_every_replica_is_given_up():
    with pytest.raises(ApiError, match="Replicas keep failing"):
        body_through([*[[]] * MOST_LOSSES, [START, END]])
    assert body_through([[START, TOKEN], *[[START]] * (MOST_LOSSES - 1), [START, END]]) == b"."
