"""Tinker's `sample`: one more kind of request to the engine."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from outsize.engine.handle import RequestHandle
from outsize.engine.params import SamplingParams
from outsize.errors import InputError
from outsize.server.budget import Account
from outsize.server.errors import ApiError
from outsize.server.processor import RequestProcessor
from outsize.server.tinker import wire
from outsize.server.tinker.bodies import Sample
from outsize.server.worker import ServerWorker

_RETRY_SECONDS = 0.1


class Sampler:
    """A step of RL asks for thousands of sequences at once. They wait here, and take at most half
    of the engine's queue, so that chat still finds room."""

    def __init__(self, processor: RequestProcessor, worker: ServerWorker) -> None:
        self._processor, self._worker = processor, worker
        self._sequences = 0
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def sample(self, body: Sample, model: str | None, account: Account) -> bytes:
        self._worker.check_size(body.num_samples)
        async with self._running(body, model, account) as handle:
            while not handle.finished:
                await handle.next()
        result = handle.requests[0].result
        length = len(result.prompt_token_ids)
        unscored = max(0, length - (body.prompt_logprobs_last_n or length))
        counts = body.topk_sample_logprobs, body.topk_prompt_logprobs
        return await asyncio.to_thread(wire.write_sample, result, *counts, unscored)

    @asynccontextmanager
    async def _running(
        self, body: Sample, model: str | None, account: Account
    ) -> AsyncIterator[RequestHandle]:
        count = body.num_samples
        async with self._turn:
            while self._sequences and self._sequences + count > self._worker.max_queue // 2:
                self._freed.clear()
                await self._freed.wait()
            handle = await self._open(body, model, account)
            self._sequences += count
        try:
            yield handle
        finally:
            self._worker.close(handle)
            self._sequences -= count
            self._freed.set()

    async def _open(self, body: Sample, model: str | None, account: Account) -> RequestHandle:
        """The call has been accepted, so where another request would get a 429, it waits."""
        handle: RequestHandle | None = None
        held = account.held
        while True:
            try:
                if not handle:
                    handle = await asyncio.to_thread(self._prepare, body, model, account)
                self._worker.open(handle)
                return handle
            except ApiError as error:
                if error.status != 429:
                    raise
                if not handle:
                    account.charge(held - account.held, "replies")
            await asyncio.sleep(_RETRY_SECONDS)

    def _prepare(self, body: Sample, model: str | None, account: Account) -> RequestHandle:
        engine, adapter = self._processor.engine, self._processor.adapter_for(model)
        tokens = [token for chunk in body.prompt.chunks for token in chunk.tokens]
        request = engine.input_processor.prepare(tokens, _params(body), adapter=adapter)
        account.charge_prompt(request)
        account.charge_replies([request])
        name = model or self._processor.name
        return RequestHandle.of(name, engine, [request])


def _params(body: Sample) -> SamplingParams:
    given = body.sampling_params
    stops: list[Any] = [given.stop] if isinstance(given.stop, str) else given.stop or []
    if (kinds := set(map(type, stops))) not in ({str}, {int}, set()):
        raise InputError("stop must be a text, a list of texts, or a list of token ids.")
    scores_prompt = body.prompt_logprobs or body.topk_prompt_logprobs
    return SamplingParams(
        n=body.num_samples,
        **given.model_dump(exclude={"stop"}),
        stop=stops if kinds == {str} else None,
        stop_token_ids=stops if kinds == {int} else None,
        ignore_eos=given.stop == [],
        skip_special_tokens=False,  # A stop text may spell one.
        logprobs=body.topk_sample_logprobs,
        prompt_logprobs=body.topk_prompt_logprobs if scores_prompt else None,
    )
