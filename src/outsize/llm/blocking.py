"""`LLM`, whose calls take the engine's steps in the caller's own thread."""

import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from outsize.engine.outputs import CompletionOutput, RequestOutput
from outsize.engine.params import SamplingParams
from outsize.engine.pooler import PoolingOptions
from outsize.engine.request import Request
from outsize.engine.writer import TokenUpdate
from outsize.errors import OutsizeError
from outsize.gpu.cuda import default_context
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
from outsize.reporting.progress import bar
from outsize.text.messages import Message


class LLM(BaseLLM):
    """A model, ready to generate. `model` is a Hugging Face id, a folder or a GGUF file.

    The options are those of the command line: see docs/commands.md and docs/python.md.
    """

    @advising(OF_LLM)
    @method_of(LlmArguments)
    def __init__(self, given: LlmArguments) -> None:
        super().__init__(given)
        self._close_engine = weakref.finalize(self, self._engine.close)
        self._close_engine.atexit = False
        self._streams: dict[Request, deque[CompletionOutput]] = {}  # What each is yet to give.
        self._left: list[Request] = []  # Streams may be collected in the middle of a step.

    @advising(OF_GENERATE)
    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        adapter: Adapters = None,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt: a text, `{"prompt": text}` or `{"prompt_token_ids": ids}`.

        Beside a text with placeholders, `"multi_modal_data": {"image": ...}` has images.
        """
        with self._lock:
            requests = self._completions(prompts, sampling_params, adapter, lora_request, priority)
            return results.replies(self._run(requests, use_tqdm))

    @advising(OF_GENERATE)
    def chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        adapter: Adapters = None,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each of a list of them."""
        with self._lock:
            requests = self._chats(
                *(messages, sampling_params, adapter, lora_request, chat_template),
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=chat_template_kwargs,
            )
            return results.replies(self._run(requests, use_tqdm))

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        adapter: str | None = None,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[CompletionOutput]:
        """Continues a prompt, or replies to a list of messages. Each item has what one of the
        replies has gained. Other calls may be made meanwhile, and leaving the loop ends it."""
        with self._lock:
            request = self._streamed(prompt, sampling_params, adapter, tools, chat_template_kwargs)
        return self._deltas(request)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool | int = True,
        adapter: str | None = None,
        use_tqdm: bool = True,
    ) -> list[results.EmbeddingRequestOutput]:
        """Each text's embedding, as `sentence-transformers` makes it. See docs/embeddings.md."""
        options = PoolingOptions(prompt_name, prompt, dimensions, truncate)
        with self._lock:
            requests = self._embeddings(prompts, options, adapter)
            return results.embeddings(self._run(requests, use_tqdm, "Embedding", " texts"))

    def score(
        self,
        queries: Texts,
        documents: Texts,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool | int = True,
        adapter: str | None = None,
        use_tqdm: bool = True,
    ) -> list[results.ScoringRequestOutput]:
        """Each document's score for one query, or for its own. See docs/embeddings.md."""
        options = PoolingOptions(prompt_name, prompt, None, truncate)
        with self._lock:
            scoring, requests = self._scores(queries, documents, options, adapter)
            return results.scores(scoring, self._run(requests, use_tqdm, "Scoring", " texts"))

    def close(self) -> None:
        """Gives all memory back."""
        with self._lock:
            self._close_engine()
            self._open_engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @default_context()
    def _run(
        self,
        requests: list[Request],
        shown: bool,
        title: str = "Generating",
        unit: str = " replies",
    ) -> list[Request]:
        engine, left = self._engine, sum(request.params.n for request in requests)
        try:
            for request in requests:
                engine.add(request)
            with bar(title, left, unit, shown=shown) as progress:
                while engine.busy and (left or not self._streams):
                    for update in self._step():
                        if update.request.error:
                            raise update.request.error
                        left -= update.is_last
                        progress.update(update.is_last)
        finally:
            engine.cancel(*requests)
        return requests

    def _step(self) -> list[TokenUpdate]:
        """Gives the updates that are no stream's."""
        while self._left:
            self._engine.cancel(request := self._left.pop())
            del self._streams[request]
        updates = self._engine.step() if self._engine.busy else []
        for update in updates:
            if update.request in self._streams and not update.request.error:
                self._streams[update.request].append(update.delta())
        return [update for update in updates if update.request not in self._streams]

    def _deltas(self, request: Request) -> Iterator[CompletionOutput]:
        with self._lock:
            self._engine.add(request)
            self._streams[request] = waiting = deque[CompletionOutput]()
        try:
            while waiting or not request.result.finished:
                if waiting:
                    yield results.with_plain_scores(waiting.popleft())
                else:
                    with self._lock, default_context():
                        self._step()
        finally:
            self._left.append(request)
        if any(output.finish_reason == "abort" for output in request.result.outputs):
            raise request.error or OutsizeError("The stream ended, since another call was cut off.")
