"""What the calls of a training client do."""

import asyncio
import math
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from outsize.errors import BudgetError, InputError
from outsize.server.encoding import Json
from outsize.server.tinker import bodies, losses, wire
from outsize.server.tinker.call_queue import CallQueue
from outsize.server.tinker.checkpoints import SAMPLER, SNAPSHOT, STATE, Checkpoint, Checkpoints
from outsize.server.tinker.futures import Futures
from outsize.server.tinker.sessions import DOUBTFUL_SECONDS, Model, Session, Sessions
from outsize.server.worker import ServerWorker
from outsize.service.client import AdamParams, AdapterSpec, ClientAdapter
from outsize.service.datum import Datum
from outsize.service.saving import read_spec
from outsize.service.service import TrainingService, Work

MAX_SNAPSHOTS = 16  # Of a training client. RL makes one each step, and samples from the last few.


class Training:
    """The training clients. A call joins its client's queue before it first waits."""

    def __init__(
        self,
        service: TrainingService,
        worker: ServerWorker,
        checkpoints: Checkpoints,
        futures: Futures,
    ) -> None:
        self.sessions, self.queue = Sessions(), CallQueue(service, worker)
        self._service, self._between = service, worker.share_time
        self._checkpoints, self._futures = checkpoints, futures

    async def create(self, run: str, body: bodies.CreateModel) -> Json:
        lora = body.lora_config
        seed = secrets.randbits(63) if lora.seed is None else lora.seed
        spec = AdapterSpec(lora.rank, seed, lora.train_attn, lora.train_mlp, lora.train_unembed)
        await self._open(run, body, spec, lambda adapter: None)
        return {"model_id": run}

    async def load(self, run: str, body: bodies.LoadWeights) -> Json:
        folder = self._checkpoints.find(Checkpoint.parse(body.path))
        fill = partial(self._service.load, folder=folder, optimiser=body.optimizer)
        await self._open(run, body, read_spec(folder), fill)
        return {"model_id": run, "path": body.path}

    def check(self, request: wire.PassRequest) -> list[Datum]:
        """Its data as the service takes them. Any thread may call this."""
        data = [_datum(each, request) for each in request.data]
        for each in data:
            self._service.check(each)
        return data

    async def compute(self, model: Model, request: wire.PassRequest, data: list[Datum]) -> bytes:
        logprobs = await self.queue.compute(Work(model.adapter, data), not request.forward_only)
        return await asyncio.to_thread(_pass_result, request, logprobs)

    async def step(self, model: Model, params: AdamParams) -> Json:
        work = partial(self._service.optim_step, model.adapter, params)
        if not math.isfinite(norm := await self.queue.call(model.adapter, work)):
            raise InputError(
                "The gradients were not finite, so they were dropped, and the weights are as they "
                "were. Check the loss's inputs, or lower the learning rate."
            )
        return {"metrics": {"unclipped_grad_l2:mean": norm}}

    async def save_state(self, model: Model, body: bodies.SaveWeights) -> Json:
        checkpoint = Checkpoint.named(model.id, STATE, body.path)
        await self._save(model, checkpoint, body, body.overwrite)
        return {"path": checkpoint.uri}

    async def save_for_sampler(self, model: Model, body: bodies.SaveForSampler) -> Json:
        if body.path is not None:
            await self._save(model, named := Checkpoint.named(model.id, SAMPLER, body.path), body)
            await asyncio.to_thread(self._checkpoints.open, named.uri)  # So /v1/models lists it.
            return {"path": named.uri}
        await self._save(model, snapshot := Checkpoint(model.id, SNAPSHOT, str(body.seq_id)), body)
        model.snapshots.append(snapshot)
        if follows := body.kind == "inflight":
            model.inflight = snapshot
        if len(model.snapshots) > MAX_SNAPSHOTS:
            await asyncio.to_thread(self._checkpoints.delete, model.snapshots.popleft())
        session, number = self.sessions.of(model.id), body.sampling_session_seq_id
        return {"sampling_session_id": session.add_sampler(number, model if follows else snapshot)}

    async def end(self, session: Session) -> None:
        self.sessions.remove(session)
        self._futures.cancel_all(f"{session.id}:")
        while session.models:
            _, model = session.models.popitem()
            await self.queue.call(model.adapter, partial(self._service.drop, model.adapter))
            for snapshot in model.snapshots:
                await asyncio.to_thread(self._checkpoints.delete, snapshot)

    async def _open(
        self,
        run: str,
        body: bodies.NewModel,
        spec: AdapterSpec,
        fill: Callable[[ClientAdapter], None],
    ) -> None:
        service, session = self._service, self.sessions.of(run)

        def create() -> None:
            adapter = service.create(spec)
            try:
                fill(adapter)
                self._checkpoints.add_run(run, spec.rank, body.user_metadata)
            except BaseException:
                service.drop(adapter)
                raise
            session.models[run] = Model(run, adapter)

        service.check_spec(spec)
        try:
            await self.queue.call(None, create)
        except BudgetError:  # A script that has exited says nothing of it.
            for silent in self.sessions.silent_for(DOUBTFUL_SECONDS):
                await self.end(silent)
            await self.queue.call(None, create)
        self.queue.expect(session.models[run].adapter)

    async def _save(
        self, model: Model, checkpoint: Checkpoint, body: bodies.Save, overwrite: bool = True
    ) -> None:
        def save(folder: Path) -> None:
            if folder.exists() and not overwrite:
                raise InputError(
                    f"{checkpoint.uri} exists. Choose another name, or overwrite=True."
                )
            folder.parent.mkdir(exist_ok=True)
            self._service.save(model.adapter, folder, checkpoint.kind == STATE, self._between)
            self._checkpoints.describe(
                checkpoint, body.ttl_seconds, user_metadata=body.user_metadata
            )

        await self.queue.call(model.adapter, partial(save, self._checkpoints.folder(checkpoint)))


def _datum(given: wire.Datum, request: wire.PassRequest) -> Datum:
    rows = np.arange(len(given.tokens)).repeat(given.targets.size // len(given.tokens))

    def slopes(logprobs: np.ndarray) -> np.ndarray:
        return request.loss(logprobs, given.inputs).slopes

    targets = given.targets.ravel()
    if request.forward_only:
        return Datum(given.tokens, targets, rows=rows)
    # Slopes that are known beforehand save a pass over the head.
    is_linear = request.loss.function is losses.cross_entropy
    return Datum(given.tokens, targets, slopes(0 * targets) if is_linear else slopes, rows=rows)


def _pass_result(request: wire.PassRequest, logprobs: list[np.ndarray]) -> bytes:
    pairs = list(zip(request.data, logprobs, strict=True))
    terms = (request.loss(own, datum.inputs) for datum, own in pairs)
    loss = sum(sum(term.losses.tolist()) for term in terms)
    return wire.write_pass([own.reshape(datum.targets.shape) for datum, own in pairs], loss)
