"""The table of routes, and what a request passes on its way to one."""

from collections.abc import Collection
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from outsize.server import page
from outsize.server.budget import RequestBudget
from outsize.server.calls import PROTOCOLS
from outsize.server.errors import ApiError
from outsize.server.guard import Guard
from outsize.server.ollama_routes import OllamaRoutes
from outsize.server.request_log import RequestLog
from outsize.server.routes import Routes


def build_app(
    routes: Routes,
    api_key: str | None,
    origins: Collection[str],
    logged: bool = False,
    host: str = "localhost",
) -> Starlette:
    """`host` is the name that the server listens at."""
    app = Starlette(exception_handlers={HTTPException: _no_route})
    for path, protocol in PROTOCOLS.items():
        app.add_route(path, partial(routes.call, protocol), ["POST"])
    counting = partial(routes.answer, routes.count_tokens)
    app.add_route("/v1/messages/count_tokens", counting, ["POST"])
    app.add_route("/tokenize", partial(routes.answer, routes.tokenize), ["POST"])
    app.add_route("/detokenize", partial(routes.answer, routes.detokenize), ["POST"])
    app.add_route("/v1/models", routes.models)
    app.add_route("/v1/models/{name:path}", routes.models)
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.metrics)
    app.add_route("/status", routes.status)
    app.routes.extend([*OllamaRoutes(routes).table(), *page.table()])
    return guarded(app, routes.budget, api_key, origins, logged, host)


def guarded(
    app: Starlette,
    budget: RequestBudget,
    api_key: str | None,
    origins: Collection[str],
    logged: bool,
    host: str,
) -> Starlette:
    app.add_middleware(Guard, api_key=api_key, origins=origins, budget=budget, host=host)
    if origins:
        app.add_middleware(CORSMiddleware, list(origins), allow_methods=["*"], allow_headers=["*"])
    if logged:
        app.add_middleware(RequestLog)
    return app


async def _no_route(request: Request, error: Any) -> Response:
    raise ApiError(error.status_code, f"There is no {request.method} {request.url.path}.")
