"""`AsyncLLM`, whose engine has a thread of its own."""

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from outsize.engine.group import EngineGroup
from outsize.engine.handle import RequestHandle
from outsize.engine.outputs import CompletionOutput, RequestOutput
from outsize.engine.params import SamplingParams
from outsize.engine.pooler import PoolingOptions
from outsize.engine.request import Request
from outsize.engine.worker import Worker
from outsize.llm import results
from outsize.llm.base import (
    Adapters,
    BaseLLM,
    Conversations,
    LlmArguments,
    LoRARequests,
    Params,
    Prompt,
    Texts,
    Tools,
)
from outsize.options.declaring import method_of
from outsize.options.keywords import OF_GENERATE, OF_LLM, advising
from outsize.text.messages import Message


class AsyncLLM(BaseLLM):
    """`LLM` for asyncio, with the same options. Calls that are under way together share batches,
    and each gives the bits that it would alone. Cancelling one frees its memory."""

    @advising(OF_LLM)
    @method_of(LlmArguments)
    def __init__(self, given: LlmArguments) -> None:
        super().__init__(given)
        self._worker = Worker(EngineGroup(self._engine))
        self._worker.start()
        # It may be collected in the worker's own thread, which cannot wait for itself.
        self._closing = threading.Thread(target=partial(_shut_down, self._worker))
        self._close_engine = weakref.finalize(self, self._closing.start)
        self._close_engine.atexit = False

    @advising(OF_GENERATE)
    async def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        adapter: Adapters = None,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """As `LLM.generate`."""
        arguments = prompts, sampling_params, adapter, lora_request, priority
        return results.replies(await self._run(partial(self._completions, *arguments)))

    @advising(OF_GENERATE)
    async def chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        *,
        adapter: Adapters = None,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `LLM.chat`."""
        make = partial(
            self._chats,
            *(messages, sampling_params, adapter, lora_request, chat_template),
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=chat_template_kwargs,
        )
        return results.replies(await self._run(make))

    async def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        adapter: str | None = None,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncIterator[CompletionOutput]:
        """As `LLM.stream`."""
        arguments = prompt, sampling_params, adapter, tools, chat_template_kwargs
        handle = await self._handle(lambda: [self._streamed(*arguments)])
        with self._opened(handle):
            while not handle.finished:
                yield results.with_plain_scores(await handle.next())

    async def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool | int = True,
        adapter: str | None = None,
    ) -> list[results.EmbeddingRequestOutput]:
        """As `LLM.embed`."""
        options = PoolingOptions(prompt_name, prompt, dimensions, truncate)
        requests = await self._run(partial(self._embeddings, prompts, options, adapter))
        return results.embeddings(requests)

    async def score(
        self,
        queries: Texts,
        documents: Texts,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool | int = True,
        adapter: str | None = None,
    ) -> list[results.ScoringRequestOutput]:
        """As `LLM.score`."""
        arguments = queries, documents, PoolingOptions(prompt_name, prompt, None, truncate), adapter
        scoring, requests = await asyncio.to_thread(self._scores, *arguments)
        return results.scores(scoring, await self._run(lambda: requests))

    def close(self) -> None:
        """Gives all memory back. Calls that are under way raise an error."""
        with self._lock:
            if self._close_engine.alive:
                self._close_engine()
                self._closing.join()
            self._open_engine = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _handle(self, make: Callable[[], list[Request]]) -> RequestHandle:
        """Templates, tokenizing and grammars stay off the event loop."""
        return await asyncio.to_thread(lambda: RequestHandle.of("", self._engine, make()))

    @contextmanager
    def _opened(self, handle: RequestHandle) -> Iterator[None]:
        self._worker.open(handle)
        try:
            yield
        finally:
            self._worker.close(handle)

    async def _run(self, make: Callable[[], list[Request]]) -> list[Request]:
        with self._opened(handle := await self._handle(make)):
            while not handle.finished:
                await handle.next()
        return handle.requests


def _shut_down(worker: Worker) -> None:
    worker.stop()
    worker.group.close()
