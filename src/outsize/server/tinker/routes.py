"""The routes under `/api/v1`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from outsize.errors import OutsizeError
from outsize.reporting.progress import log
from outsize.server.budget import Account
from outsize.server.encoding import Json
from outsize.server.errors import ApiError
from outsize.server.routes import Routes
from outsize.server.tinker import bodies, wire
from outsize.server.tinker.checkpoints import Checkpoint, Checkpoints
from outsize.server.tinker.futures import Futures, Result
from outsize.server.tinker.records import Records
from outsize.server.tinker.sampling import Sampler
from outsize.server.tinker.sessions import DOUBTFUL_SECONDS, MAX_SESSIONS, SILENT_SECONDS, Model
from outsize.server.tinker.training import Training
from outsize.server.transport import json_response
from outsize.service.client import AdamParams
from outsize.service.datum import Datum
from outsize.service.service import TrainingService
from outsize.system.sizes import MIB

_CLEANING_SECONDS = 60
# What the SDK is asked to do. Each call that waits holds a connection.
_CLIENT_CONFIG = {
    "parallel_fwdbwd_chunks": False,  # So a client's calls arrive in their order.
    "fwdbwd_max_chunk_len": wire.MAX_DATUMS,
    "fwdbwd_max_chunk_bytes_count": 2 * MIB,
    "sample_max_concurrent_requests": 128,
    "sample_enable_stuck_detection": False,  # A streamed model may be slow, and still be working.
}
_Body = TypeVar("_Body", bound=bodies.Body)
_Handler = Callable[[Request], Awaitable[Response]]


class TinkerRoutes:
    """What each route does. `tokenizer` names the one that clients are to load."""

    def __init__(
        self, routes: Routes, service: TrainingService, folder: Path, tokenizer: str
    ) -> None:
        self._routes, self._service, self._tokenizer = routes, service, tokenizer
        self._processor = processor = routes.served.processors[0]
        checkpoints = Checkpoints(folder, processor.engine.input_processor, processor.own_names)
        self._checkpoints, self._futures = checkpoints, Futures()
        self._training = Training(service, routes.worker, checkpoints, self._futures)
        self._sessions, self._sampler = self._training.sessions, Sampler(processor, routes.worker)
        processor.is_trained = True
        processor.open_saved = checkpoints.open

    def table(self) -> list[Route]:
        training, records = self._training, Records(self._checkpoints)
        checkpoint = "training_runs/{run}/checkpoints/{kind}/{name}"
        capabilities = {
            "model_name": self._processor.name,
            "max_context_length": self._service.max_length,
            "trainable": True,
            "sampleable": True,
        }
        handlers: dict[str, _Handler] = {
            "GET healthz": self._routes.health,
            "GET get_server_capabilities": _constant({"supported_models": [capabilities]}),
            "POST client/config": _constant(_CLIENT_CONFIG),
            "POST client/dynamic_config": _constant({"sample_cancel_enabled": True}),
            "POST telemetry": _constant({"status": "accepted"}),  # It is dropped.
            "POST create_session": self._create_session,
            "POST session_heartbeat": self._json(bodies.OfSession, self._heartbeat),
            "POST sessions/{session}/finish": self._finish,
            "POST create_model": self._new_model(bodies.CreateModel, training.create),
            "POST load_weights": self._new_model(bodies.LoadWeights, training.load),
            "POST get_info": self._json(bodies.OfModel, self._info),
            "POST forward_backward": self._forward_backward,
            "POST optim_step": self._model_call(bodies.OptimStep, self._step),
            "POST save_weights": self._model_call(bodies.SaveWeights, training.save_state),
            "POST save_weights_for_sampler": self._model_call(
                bodies.SaveForSampler, training.save_for_sampler
            ),
            "POST create_sampling_session": self._json(bodies.CreateSampler, self._create_sampler),
            "GET samplers/{sampler}": self._describe_sampler,
            "POST asample": self._json(bodies.Sample, self._sample),
            "POST retrieve_future": self._retrieve,
            "POST cancel_future": self._json(bodies.OfFuture, self._cancel),
            "GET training_runs": _from_drive(records.runs),
            "GET training_runs/{run}": _from_drive(records.run),
            "GET training_runs/{run}/checkpoints": _from_drive(records.of_run),
            "GET checkpoints": _from_drive(records.of_all),
            "POST weights_info": _from_drive(records.weights_info),
            f"DELETE {checkpoint}": _from_drive(records.delete),
            f"PUT {checkpoint}/ttl": _from_drive(records.set_ttl),
        }
        rows = [(key.split(), handler) for key, handler in handlers.items()]
        return [Route(f"/api/v1/{path}", handler, methods=[verb]) for (verb, path), handler in rows]

    async def run(self) -> None:
        """The work behind the routes, until it is cancelled."""
        await asyncio.gather(self._training.queue.run(), self._clean())

    async def _clean(self) -> None:
        while True:
            self._futures.expire()
            for session in self._sessions.silent_for(SILENT_SECONDS):
                await self._training.end(session)
            try:
                await asyncio.to_thread(self._checkpoints.expire)
            except (OSError, OutsizeError) as error:
                log.warning("Cannot delete the checkpoints that have expired: %s", error)
            await asyncio.sleep(_CLEANING_SECONDS)

    def _json(self, kind: type[_Body], answer: Callable[[_Body, Account], Json]) -> _Handler:
        async def handle(request: Request) -> Response:
            body = await self._routes.in_thread(kind.model_validate, request)
            return json_response(answer(body, request.scope["account"]))

        return handle

    def _new_model(
        self, kind: type[bodies.NewModel], work: Callable[[str, Any], Awaitable[Result]]
    ) -> _Handler:
        def start(body: bodies.NewModel, account: Account) -> Json:
            self._check_base(body.base_model)
            run = f"{self._sessions.of(body.session_id).id}:train:{body.model_seq_id}"
            return self._futures.start(run, lambda _: work(run, body), account)

        return self._json(kind, start)

    def _model_call(
        self, kind: type[bodies.ModelCall], work: Callable[[Model, Any], Awaitable[Result]]
    ) -> _Handler:
        def start(body: bodies.ModelCall, account: Account) -> Json:
            model = self._sessions.model(body.model_id)
            call = f"{model.id}:{body.seq_id}"
            return self._futures.start(call, lambda _: work(model, body), account)

        return self._json(kind, start)

    async def _create_session(self, request: Request) -> Response:
        if len(self._sessions) >= MAX_SESSIONS:
            for session in self._sessions.silent_for(DOUBTFUL_SECONDS):
                await self._training.end(session)
        return json_response({"session_id": self._sessions.create().id})

    def _heartbeat(self, body: bodies.OfSession, account: Account) -> Json:
        self._sessions.of(body.session_id)
        return {}

    async def _finish(self, request: Request) -> Response:
        await self._training.end(self._sessions.of(request.path_params["session"]))
        return json_response({})

    def _info(self, body: bodies.OfModel, account: Account) -> Json:
        model, name = self._sessions.model(body.model_id), self._processor.name
        return {
            "model_id": model.id,
            "model_name": name,
            "model_data": {"model_name": name, "tokenizer_id": self._tokenizer},
            "is_lora": True,
            "lora_rank": model.adapter.spec.rank,
        }

    async def _forward_backward(self, request: Request) -> Response:
        account, size = request.scope["account"], self._processor.engine.runner.model.vocab_size

        def read(body: bytes) -> tuple[wire.PassRequest, list[Datum]]:
            given = wire.read_pass(body, size, account)
            return given, self._training.check(given)

        given, data = await self._routes.in_thread(read, request, lambda r: bytes(r.scope["body"]))
        model = self._sessions.model(given.model_id)
        work = partial(self._training.compute, model, given, data)
        call = f"{model.id}:{given.seq_id}"
        return json_response(self._futures.start(call, lambda _: work(), account))

    def _step(self, model: Model, body: bodies.OptimStep) -> Awaitable[Json]:
        return self._training.step(model, AdamParams(**body.adam_params.model_dump()))

    def _create_sampler(self, body: bodies.CreateSampler, account: Account) -> Json:
        self._check_base(body.base_model)
        session, number = self._sessions.of(body.session_id), body.sampling_session_seq_id
        if checkpoint := Checkpoint.parse(body.model_path) if body.model_path else None:
            self._checkpoints.find(checkpoint)
        return {"sampling_session_id": session.add_sampler(number, checkpoint)}

    async def _describe_sampler(self, request: Request) -> Response:
        checkpoint = self._sessions.sampled(name := request.path_params["sampler"])
        path = checkpoint.uri if checkpoint else None
        base = self._processor.name
        return json_response({"sampler_id": name, "base_model": base, "model_path": path})

    def _sample(self, body: bodies.Sample, account: Account) -> Json:
        checkpoint = self._sessions.sampled(body.sampling_session_id)
        work = partial(self._sampler.sample, body, checkpoint.uri if checkpoint else None)
        call = f"{body.sampling_session_id}:{body.seq_id}"
        names = [f"{call}:{index}" for index in range(body.num_samples)]
        return self._futures.start(call, work, account) | {"sample_sequence_ids": names}

    async def _retrieve(self, request: Request) -> Response:
        body = await self._routes.in_thread(bodies.OfFuture.model_validate, request)
        return await self._futures.retrieve(body.request_id)

    def _cancel(self, body: bodies.OfFuture, account: Account) -> Json:
        if ":sample:" in body.request_id:  # A training call that was left out would be a gap.
            self._futures.cancel(body.request_id)
        return {}

    def _check_base(self, name: str | None) -> None:
        if name is not None and name not in self._processor.own_names:
            mend = f"Use {self._processor.name!r}, or start it with --served-model-name."
            raise ApiError(404, f"This server does not have {name[:200]!r}. {mend}")


def _constant(content: Json) -> _Handler:
    async def handle(request: Request) -> Response:
        return json_response(content)

    return handle


def _from_drive(answer: Callable[[Request], Json]) -> _Handler:
    async def handle(request: Request) -> Response:
        return json_response(await asyncio.to_thread(answer, request))

    return handle
