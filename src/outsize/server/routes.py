"""What the routes of OpenAI, Anthropic and vLLM do, and the threads that all routes parse in."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from outsize.errors import InputError
from outsize.server.budget import Account
from outsize.server.calls import Protocol, prepare_reply
from outsize.server.encoding import Json
from outsize.server.fields import Fields, Items
from outsize.server.guard import take_json
from outsize.server.processor import RequestProcessor
from outsize.server.protocols.chat import ChatFields
from outsize.server.protocols.messages import MessagesRequest
from outsize.server.replies import Reply
from outsize.server.served import ServedModels
from outsize.server.status import status
from outsize.server.transport import ReplyResponse, json_response
from outsize.server.worker import ServerWorker
from outsize.system.sizes import KIB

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

    def __init__(self, served: ServedModels, worker: ServerWorker) -> None:
        self.served, self.worker, self.budget = served, worker, served.budget
        # Parsing, templates and grammars stay off the event loop. Large bodies take memory one at a
        # time, and no one request, of any size, keeps a small one waiting.
        self._for_large = ThreadPoolExecutor(1, thread_name_prefix="outsize-large-requests")
        self._for_small = ThreadPoolExecutor(2, thread_name_prefix="outsize-requests")

    async def call(
        self, protocol: Protocol, request: Request, parse: Callable[[Request], Any] = take_json
    ) -> Response:
        """Serves a route that takes steps of a model."""

        def prepare(given: Any) -> Reply[Any]:
            account, check = request.scope["account"], self.worker.check_size
            return prepare_reply(self.served, protocol, given, account, check)

        self.worker.check_room(1)
        reply = await self.in_thread(prepare, request, parse)
        if before_opening := request.scope.get("before_opening"):  # A replica's.
            await before_opening(reply)
        self.worker.open(reply.handle)
        return ReplyResponse(reply, self.worker.close)

    async def answer(self, work: Callable[[Any, Account], Json], request: Request) -> Response:
        """Serves a route that needs no step of the engine."""
        account = request.scope["account"]
        return json_response(await self.in_thread(lambda given: work(given, account), request))

    def tokenize(self, given: Any, account: Account) -> Json:
        kind = ChatFields if isinstance(given, dict) and "messages" in given else _TokenizeRequest
        body = kind.model_validate(given)
        processor = self.served.find(body.model)
        if isinstance(body, ChatFields):
            tokens = processor.render(body.inputs(processor.images(account)), body.model).tokens
        else:
            tokens = processor.engine.tokenizer.encode(body.prompt, body.add_special_tokens)
        return {"count": len(tokens), "max_model_len": processor.context, "tokens": tokens}

    def detokenize(self, given: Any, account: Account) -> Json:
        body = _DetokenizeRequest.model_validate(given)
        processor = self.served.find(body.model)
        most, size = 2 * processor.context, processor.engine.runner.model.vocab_size
        if len(body.tokens) > most or not all(0 <= token < size for token in body.tokens):
            raise InputError(f"tokens must be up to {most} ids, from 0 to {size - 1}.")
        return {"prompt": processor.decode(body.tokens)}

    def count_tokens(self, given: Any, account: Account) -> Json:
        body = MessagesRequest.model_validate(given)
        processor = self.served.find(name := body.model or self.served.default_name("completion"))
        chat = body.inputs(processor.images(account))
        return {"input_tokens": len(processor.render(chat, name).tokens)}

    async def models(self, request: Request) -> Response:
        if name := request.path_params.get("name"):
            return json_response(model_entry(self.served.find(name), name))
        data = [model_entry(each, name) for each in self.served.processors for name in each.names]
        return json_response({"object": "list", "data": data})

    async def status(self, request: Request) -> Response:
        return json_response(await asyncio.to_thread(status, self.served, self.worker.group))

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

        is_small = request.scope["size"] <= SMALL_BODY_BYTES
        return asyncio.wrap_future((self._for_small if is_small else self._for_large).submit(run))


def model_entry(processor: RequestProcessor, name: str) -> Json:
    entry = {"id": name, "object": "model", "created": processor.created, "owned_by": "outsize"}
    parent = None if name in processor.own_names else processor.name
    return entry | {"parent": parent, "max_model_len": processor.context}
