"""Tinker's futures. A call is answered at once with an id, and its result is fetched by that."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.responses import Response

from outsize.server.budget import Account
from outsize.server.encoding import Json
from outsize.server.errors import ApiError
from outsize.server.tinker.wire import CONTENT_TYPE
from outsize.server.transport import json_response
from outsize.system.sizes import KIB, MIB

POLL_SECONDS = 10  # The SDK then asks again.
UNCLAIMED_SECONDS = 600  # A call that nobody has polled for this long is dropped.
_CALL_BYTES = 8 * KIB
_DELIVERED_BYTES = 2 * MIB

Result = bytes | Json  # A protocol buffer, or JSON.
Work = Callable[[Account], Awaitable[Result]]


@dataclass
class _Call:
    task: "asyncio.Task[Result]"
    account: Account
    polled: float


class Futures:
    """The calls that are under way. They belong to the event loop.

    An id follows from what the SDK numbers a call with, so one that is sent again runs only once.
    """

    def __init__(self) -> None:
        self._calls: dict[str, _Call] = {}
        self._delivered = OrderedDict[str, Result]()  # The latest, in case a response was lost.
        self._delivered_bytes = 0

    def start(self, request_id: str, work: Work, account: Account) -> Json:
        """The call keeps what its request's `account` holds, until its result is fetched.
        Calls begin in the order in which they are started."""
        if request_id not in self._calls and request_id not in self._delivered:
            account.charge(_CALL_BYTES, "call")
            own = account.hand_over()
            task = asyncio.create_task(_reported(work, own))
            self._calls[request_id] = _Call(task, own, time.monotonic())
        return {"request_id": request_id}

    async def retrieve(self, request_id: str) -> Response:
        if call := self._calls.get(request_id):
            call.polled = time.monotonic()
            await asyncio.wait([call.task], timeout=POLL_SECONDS)
            if not call.task.done():
                waiting = {"type": "try_again", "request_id": request_id, "queue_state": "active"}
                return json_response(waiting, 408)
            if self._calls.pop(request_id, None):  # Or it was cancelled, or fetched meanwhile.
                call.account.clear()
                self._remember(request_id, call.task.result())
        if (result := self._delivered.get(request_id)) is None:
            raise ApiError(404, "This call is not known. The server may have been restarted.")
        if isinstance(result, bytes):
            return Response(result, media_type=CONTENT_TYPE)
        return json_response(result)

    def cancel(self, request_id: str) -> None:
        if call := self._calls.pop(request_id, None):
            call.task.cancel()
            call.task.add_done_callback(lambda _: call.account.clear())

    def cancel_all(self, prefix: str) -> None:
        for request_id in [each for each in self._calls if each.startswith(prefix)]:
            self.cancel(request_id)

    def expire(self) -> None:
        oldest = time.monotonic() - UNCLAIMED_SECONDS
        for request_id in [name for name, call in self._calls.items() if call.polled < oldest]:
            self.cancel(request_id)

    def _remember(self, request_id: str, result: Result) -> None:
        while self._delivered_bytes > _DELIVERED_BYTES:
            self._delivered_bytes -= _size(self._delivered.popitem(last=False)[1])
        self._delivered[request_id] = result
        self._delivered_bytes += _size(result)


async def _reported(work: Work, account: Account) -> Result:
    """A failure is a result too."""
    try:
        return await work(account)
    except Exception as error:
        known = ApiError.of(error, "")
        return {"error": str(known), "category": "user" if known.status < 500 else "server"}


def _size(result: Result) -> int:
    return KIB + len(result)
