"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from outsize.errors import InputError
from outsize.server.budget import Account
from outsize.server.encoding import Json
from outsize.server.errors import ApiError, in_anthropics_words
from outsize.server.guard import Guard, take_json
from outsize.server.metrics import ServerMetrics
from outsize.server.processor import PreparedRequest, RequestProcessor
from outsize.server.protocols.chat import ChatBody, ChatFields
from outsize.server.protocols.completions import TextBody
from outsize.server.protocols.fields import Body, Fields, Items
from outsize.server.protocols.messages import MessagesBody
from outsize.server.protocols.responses import ResponsesBody
from outsize.server.request_log import RequestLog
from outsize.server.transport import JsonResponse, Reply, ReplyResponse, error_response
from outsize.server.worker import Worker
from outsize.system.sizes import KIB

PROTOCOLS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": TextBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
SMALL_BODY_BYTES = 256 * KIB
Route = Callable[[Request], Awaitable[Response]]


class TokenizeText(Fields):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(ChatFields):
    model: str | None = None


class Detokenize(Fields):
    model: str | None = None
    tokens: Items[int]


class Routes:
    def __init__(self, desk: RequestProcessor, worker: Worker, metrics: ServerMetrics) -> None:
        self._desk, self._worker, self._metrics = desk, worker, metrics
        self.budget = desk.budget
        self._created = int(time.time())
        # Parsing, templates and grammars stay off the event loop. Large bodies take memory one at a
        # time, and no one request, of any size, keeps a small one waiting.
        self._for_large = ThreadPoolExecutor(1, thread_name_prefix="outsize-large-requests")
        self._for_small = ThreadPoolExecutor(2, thread_name_prefix="outsize-requests")

    def generating(self, protocol: type[Body]) -> Route:
        def prepare(account: Account, given: Any) -> tuple[PreparedRequest, Reply, bool]:
            body = protocol.model_validate(given)
            self._worker.check_size(body.choices)
            job = self._desk.prepare(body.ask(), account)
            return job, body.reply(job), body.stream

        async def route(request: Request) -> Response:
            self._worker.check_room(1)
            account = request.scope["account"]
            job, reply, stream = await self._with_body(request, partial(prepare, account))
            return ReplyResponse(self._worker.open(job), reply, stream)

        return route

    def answering(self, answer: Callable[[Any], Json]) -> Route:
        async def route(request: Request) -> Response:
            return JsonResponse(await self._with_body(request, answer))

        return route

    def tokenize(self, given: Any) -> Json:
        is_chat = isinstance(given, dict) and "messages" in given
        body = TokenizeChat.model_validate(given) if is_chat else TokenizeText.model_validate(given)
        self._desk.adapter_for(body.model)
        if isinstance(body, TokenizeChat):
            tokens = self._desk.render(body.conversation()).tokens
        else:
            tokens = self._desk.engine.tokenizer.encode(body.prompt, body.add_special_tokens)
        return {"count": len(tokens), "max_model_len": self._desk.context, "tokens": tokens}

    def detokenize(self, given: Any) -> Json:
        body, size = Detokenize.model_validate(given), self._desk.engine.runner.model.vocab_size
        self._desk.adapter_for(body.model)
        if len(body.tokens) > 2 * self._desk.context or not all(0 <= t < size for t in body.tokens):
            raise InputError(
                f"tokens must be up to {2 * self._desk.context} ids, from 0 to {size - 1}."
            )
        return {"prompt": self._desk.decode(body.tokens)}

    def count_tokens(self, given: Any) -> Json:
        body = MessagesBody.model_validate(given)
        self._desk.adapter_for(body.model)
        return {"input_tokens": len(self._desk.render(body.conversation()).tokens)}

    async def models(self, request: Request) -> Response:
        if name := request.path_params.get("name"):
            self._desk.adapter_for(name)
            return JsonResponse(self._model(name))
        return JsonResponse({"object": "list", "data": list(map(self._model, self._desk.names))})

    async def health(self, request: Request) -> Response:
        self._worker.check_room(0)
        return JsonResponse({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _model(self, name: str) -> Json:
        entry = {"id": name, "object": "model", "created": self._created, "owned_by": "outsize"}
        parent = None if name in self._desk.own_names else self._desk.name
        return entry | {"parent": parent, "max_model_len": self._desk.context}

    async def _with_body(self, request: Request, work: Callable[[Any], Any]) -> Any:
        is_small = len(request.scope["body"]) <= SMALL_BODY_BYTES
        threads = self._for_small if is_small else self._for_large
        return await asyncio.wrap_future(threads.submit(self._take, request, work))

    def _take(self, request: Request, work: Callable[[Any], Any]) -> Any:
        self.budget.trim()
        return work(take_json(request))


def build_app(
    routes: Routes, api_key: str | None, origins: Collection[str], logged: bool = False
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    posts = {path: routes.generating(protocol) for path, protocol in PROTOCOLS.items()}
    posts["/v1/messages/count_tokens"] = routes.answering(routes.count_tokens)
    posts["/tokenize"] = routes.answering(routes.tokenize)
    posts["/detokenize"] = routes.answering(routes.detokenize)
    gets = {"/v1/models": routes.models, "/v1/models/{name:path}": routes.models}
    gets |= {"/health": routes.health, "/metrics": routes.metrics}
    for method, table in ("POST", posts), ("GET", gets):
        for path, route in table.items():
            app.add_route(path, _with_errors(route), [method])
    app.add_exception_handler(HTTPException, _no_route)
    app.add_middleware(Guard, api_key=api_key, origins=origins, budget=routes.budget)
    if origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=list(origins), allow_methods=["*"], allow_headers=["*"]
        )
    if logged:
        app.add_middleware(RequestLog)
    return app


def _with_errors(route: Route) -> Route:
    async def guarded(request: Request) -> Response:
        try:
            return await route(request)
        except Exception as error:
            is_anthropic = request.scope["path"].startswith("/v1/messages")
            return error_response(
                in_anthropics_words(error) if is_anthropic else error, request.scope
            )

    return guarded


async def _no_route(request: Request, error: Exception) -> Response:
    status = error.status_code if isinstance(error, HTTPException) else 404
    message = f"There is no {request.method} {request.url.path}."
    return error_response(ApiError(status, message), request.scope)
