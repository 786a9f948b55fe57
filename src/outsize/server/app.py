"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from outsize.errors import InputError
from outsize.server.budget import Account
from outsize.server.encoding import Json
from outsize.server.errors import ApiError
from outsize.server.fields import Fields, GenerationRequest, Items
from outsize.server.guard import Guard, take_json
from outsize.server.processor import RequestProcessor
from outsize.server.protocols.chat import ChatFields, ChatReply, ChatRequest
from outsize.server.protocols.completions import CompletionReply, CompletionRequest
from outsize.server.protocols.messages import MessagesReply, MessagesRequest
from outsize.server.protocols.responses import ResponsesReply, ResponsesRequest
from outsize.server.replies import Reply
from outsize.server.request_log import RequestLog
from outsize.server.transport import ReplyResponse, json_response
from outsize.server.worker import Worker
from outsize.system.sizes import KIB

PROTOCOLS: dict[str, tuple[type[GenerationRequest], type[Reply[Any]]]] = {
    "/v1/chat/completions": (ChatRequest, ChatReply),
    "/v1/completions": (CompletionRequest, CompletionReply),
    "/v1/responses": (ResponsesRequest, ResponsesReply),
    "/v1/messages": (MessagesRequest, MessagesReply),
}
SMALL_BODY_BYTES = 256 * KIB
_Result = TypeVar("_Result")


class _TokenizeRequest(Fields):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class _DetokenizeRequest(Fields):
    model: str | None = None
    tokens: Items[int]


class Routes:
    """What each route does."""

    def __init__(self, processor: RequestProcessor, worker: Worker) -> None:
        self.processor, self.worker = processor, worker
        self.budget = processor.budget
        self._created = int(time.time())
        # Parsing, templates and grammars stay off the event loop. Large bodies take memory one at a
        # time, and no one request, of any size, keeps a small one waiting.
        self._for_large = ThreadPoolExecutor(1, thread_name_prefix="outsize-large-requests")
        self._for_small = ThreadPoolExecutor(2, thread_name_prefix="outsize-requests")

    async def generate(self, path: str, request: Request) -> Response:
        body_type, reply_type = PROTOCOLS[path]

        def prepare(given: Any) -> Reply[Any]:
            body = body_type.model_validate(given)
            self.worker.check_size(body.choices)
            return reply_type(body, self.processor.prepare(body, request.scope["account"]))

        self.worker.check_room(1)
        reply = await self.in_thread(prepare, request)
        self.worker.open(reply.handle)
        return ReplyResponse(reply, self.worker.close)

    async def answer(self, work: Callable[[Any, Account], Json], request: Request) -> Response:
        """Serves a route that needs no step of the engine."""
        account = request.scope["account"]
        return json_response(await self.in_thread(lambda given: work(given, account), request))

    def tokenize(self, given: Any, account: Account) -> Json:
        kind = ChatFields if isinstance(given, dict) and "messages" in given else _TokenizeRequest
        body = kind.model_validate(given)
        self.processor.adapter_for(body.model)
        if isinstance(body, ChatFields):
            tokens = self.processor.render(body.inputs(self.processor.images(account))).tokens
        else:
            tokens = self.processor.engine.tokenizer.encode(body.prompt, body.add_special_tokens)
        return {"count": len(tokens), "max_model_len": self.processor.context, "tokens": tokens}

    def detokenize(self, given: Any, account: Account) -> Json:
        body = _DetokenizeRequest.model_validate(given)
        self.processor.adapter_for(body.model)
        most, size = 2 * self.processor.context, self.processor.engine.runner.model.vocab_size
        if len(body.tokens) > most or not all(0 <= token < size for token in body.tokens):
            raise InputError(f"tokens must be up to {most} ids, from 0 to {size - 1}.")
        return {"prompt": self.processor.decode(body.tokens)}

    def count_tokens(self, given: Any, account: Account) -> Json:
        body = MessagesRequest.model_validate(given)
        self.processor.adapter_for(body.model)
        chat = body.inputs(self.processor.images(account))
        return {"input_tokens": len(self.processor.render(chat).tokens)}

    async def models(self, request: Request) -> Response:
        if name := request.path_params.get("name"):
            self.processor.adapter_for(name)
            return json_response(self._model(name))
        return json_response({"object": "list", "data": [*map(self._model, self.processor.names)]})

    async def health(self, request: Request) -> Response:
        self.worker.check_room(0)
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        report = generate_latest(self.worker.metrics.registry)
        return Response(report, media_type=CONTENT_TYPE_LATEST)

    def in_thread(
        self,
        work: Callable[[Any], _Result],
        request: Request,
        parse: Callable[[Request], Any] = take_json,
    ) -> Awaitable[_Result]:
        """Parses the body, and gives it to `work`."""

        def run() -> _Result:
            self.budget.trim()
            return work(parse(request))

        is_small = len(request.scope["body"]) <= SMALL_BODY_BYTES
        return asyncio.wrap_future((self._for_small if is_small else self._for_large).submit(run))

    def _model(self, name: str) -> Json:
        entry = {"id": name, "object": "model", "created": self._created, "owned_by": "outsize"}
        parent = None if name in self.processor.own_names else self.processor.name
        return entry | {"parent": parent, "max_model_len": self.processor.context}


def build_app(
    routes: Routes, api_key: str | None, origins: Collection[str], logged: bool = False
) -> Starlette:
    app = Starlette(exception_handlers={HTTPException: _no_route})
    for path in PROTOCOLS:
        app.add_route(path, partial(routes.generate, path), ["POST"])
    counting = partial(routes.answer, routes.count_tokens)
    app.add_route("/v1/messages/count_tokens", counting, ["POST"])
    app.add_route("/tokenize", partial(routes.answer, routes.tokenize), ["POST"])
    app.add_route("/detokenize", partial(routes.answer, routes.detokenize), ["POST"])
    app.add_route("/v1/models", routes.models)
    app.add_route("/v1/models/{name:path}", routes.models)
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.metrics)
    app.add_middleware(Guard, api_key=api_key, origins=origins, budget=routes.budget)
    if origins:
        app.add_middleware(CORSMiddleware, list(origins), allow_methods=["*"], allow_headers=["*"])
    if logged:
        app.add_middleware(RequestLog)
    return app


async def _no_route(request: Request, error: Any) -> Response:
    raise ApiError(error.status_code, f"There is no {request.method} {request.url.path}.")
