"""What every request passes before any route sees it: who may ask, and how much."""

import asyncio
import hmac
import ipaddress
import json
import sys
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from outsize.server import page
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
        self,
        app: ASGIApp,
        api_key: str | None,
        origins: Collection[str],
        budget: RequestBudget,
        host: str,
    ) -> None:
        self._app, self._host = app, host.lower()
        self._key = api_key and api_key.encode()
        self._origins = origins
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        account = scope.setdefault("account", Account(self._budget))
        try:
            request = Request(scope, receive)
            self._check_caller(scope["path"], request.headers)
            scope["body"] = await _read_body(request, account)
            scope["size"] = len(scope["body"])
            await self._app(scope, receive, send)
        except Exception as error:
            await error_response(error, scope)(scope, receive, send)
        finally:
            account.clear()

    def _check_caller(self, path: str, headers: Headers) -> None:
        # Any web page can make a browser post to localhost, but cannot hide where it comes from.
        origin, host = headers.get("origin"), headers.get("host", "").lower()
        if path in page.PATHS:
            return
        if origin is None and path == "/status":  # A page's GET to its own site names no origin.
            origin = next((x for x in self._origins if x == f"https://{host}"), f"http://{host}")
        is_own = origin == f"http://{host}" and self._is_own_name(host)
        if origin is not None and not is_own and not {origin, "*"} & set(self._origins):
            mend = f"Start it with --allow-origin {origin[:200]}, if that site is yours."
            raise ApiError(403, f"Web pages may not call this server. {mend}")
        if self._key and path != "/health":
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            given = [headers.get("x-api-key", ""), bearer.strip() * (scheme.lower() == "bearer")]
            if not any(hmac.compare_digest(key.encode("latin-1"), self._key) for key in given):
                raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")

    def _is_own_name(self, host: str) -> bool:
        """Another site can point its own name at this machine, and then it has the same origin."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", self._host) or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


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
