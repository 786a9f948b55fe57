"""What every request passes before any route sees it: who may ask, and how much."""

import asyncio
import hmac
import json
import sys
from collections.abc import Collection
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from outsize.server.budget import Account, RequestBudget
from outsize.server.errors import ApiError
from outsize.server.transport import error_response
from outsize.system.sizes import format_size

MAX_NESTING = 64
MAX_VALUES = 300_000
BODY_SECONDS = 60


class Guard:
    """Middleware that checks the caller, reads the body, and turns any error into a response."""

    def __init__(
        self, app: ASGIApp, api_key: str | None, origins: Collection[str], budget: RequestBudget
    ) -> None:
        self._app = app
        self._key = api_key and api_key.encode()
        self._origins = origins
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["account"] = account = Account(self._budget)
        try:
            request = Request(scope, receive)
            self._check_caller(scope["path"], request.headers)
            scope["body"] = await _read_body(request, account)
            await self._app(scope, receive, send)
        except Exception as error:
            await error_response(error, scope)(scope, receive, send)
        finally:
            account.clear()

    def _check_caller(self, path: str, headers: Headers) -> None:
        # Any web page can make a browser post to localhost, but cannot hide where it comes from.
        origin = headers.get("origin")
        if origin is not None and not {origin, "*"} & set(self._origins):
            raise ApiError(403, "Web pages may not call this server. See --allow-origin.")
        if self._key and path != "/health":
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            given = [headers.get("x-api-key", ""), bearer.strip() * (scheme.lower() == "bearer")]
            if not any(hmac.compare_digest(key.encode("latin-1"), self._key) for key in given):
                raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")


def take_json(request: Request) -> Any:
    """The body that `Guard` has read. From here on it is charged as parsed."""
    data, account = request.scope["body"], request.scope["account"]
    # Counted before parsing, which takes up to 30 times the size of a body of small values.
    if sum(map(data.count, b"[{,")) > MAX_VALUES:
        raise ApiError(400, f"The body is over the limit of {MAX_VALUES:,} commas and brackets.")
    try:
        content = json.loads(data, parse_constant=_no_constant)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error
    data.clear()
    account.clear()
    level = [content]
    for _ in range(MAX_NESTING + 2):
        account.charge(sum(map(sys.getsizeof, level)), "body")
        lists = [x.values() if type(x) is dict else x for x in level if type(x) in (dict, list)]
        if not (level := [value for values in lists for value in values]):
            return content
    raise _too_deep()


async def _read_body(request: Request, account: Account) -> bytearray:
    _check_size(int(request.headers.get("content-length") or 0), account.budget)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk), account.budget)
                account.charge(len(chunk), "body")
                body += chunk
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    except ClientDisconnect:
        raise ApiError(400, "The body was cut short.") from None
    return body


def _check_size(size: int, budget: RequestBudget) -> None:
    if size > (limit := budget.largest_body):
        mend = " Scale its images down, or raise --request-memory." * budget.takes_images
        raise ApiError(413, f"The body is over the limit of {format_size(limit)}.{mend}")


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number in JSON")


def _too_deep() -> ApiError:
    return ApiError(400, f"The body is nested more than {MAX_NESTING} deep.")
