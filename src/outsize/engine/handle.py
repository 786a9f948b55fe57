"""An accepted request, and the queue by which its output reaches the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from outsize.engine.engine import Engine
from outsize.engine.outputs import CompletionOutput
from outsize.engine.request import Request, SequenceState
from outsize.engine.stamp import Stamp
from outsize.text.parts import ReplyParser
from outsize.text.tokenizer import Tokenizer

# A client that is this many deltas behind gets its tokens several at a time, which saves memory.
BACKLOG = 1024


@dataclass(eq=False)
class RequestHandle:
    """A client's request, ready for the engine. `put` and `next` belong to the event loop.

    Its output comes as deltas: what a choice has gained, with an index that counts the choices of
    all the request's prompts.
    """

    model: str
    engine: Engine
    requests: list[Request]  # One for each prompt.
    sequences: list[SequenceState]  # One for each choice.
    parsers: list[ReplyParser]  # One for each choice of a chat.
    stamp: Stamp = field(default_factory=Stamp)
    # As `next` is called, it gets the last delta, which the caller has finished with by then.
    on_next: Callable[[CompletionOutput | None], None] = lambda delta: None
    loop: asyncio.AbstractEventLoop = field(init=False)  # The one that opened it.
    ended: int = 0  # How many choices have had their last delta.
    _last: CompletionOutput | None = None
    _queue: asyncio.Queue[CompletionOutput | BaseException] = field(default_factory=asyncio.Queue)
    _newest: dict[int, CompletionOutput] = field(default_factory=dict)  # Queued, by choice.

    @classmethod
    def of(
        cls,
        model: str,
        engine: Engine,
        requests: list[Request],
        parsers: Sequence[ReplyParser] = (),
    ) -> Self:
        sequences = [seq for request in requests for seq in engine.sequences(request)]
        return cls(model, engine, requests, sequences, list(parsers))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.engine.tokenizer

    @property
    def is_pooled(self) -> bool:
        return bool(self.requests and self.requests[0].pooling)

    @property
    def outputs(self) -> list[CompletionOutput]:
        return [seq.output for seq in self.sequences]

    @property
    def finished(self) -> bool:
        return self.ended == len(self.sequences)

    def usage(self) -> tuple[int, int, int]:
        """The tokens of the prompts, those of them that were cached, and those of the replies."""
        prompt = sum(len(request.result.prompt_token_ids) for request in self.requests)
        cached = sum(request.result.num_cached_tokens for request in self.requests)
        return prompt, cached, sum(len(output.token_ids) for output in self.outputs)

    def put(self, item: CompletionOutput | BaseException) -> None:
        if isinstance(item, CompletionOutput):
            if self._queue.qsize() >= BACKLOG and (waiting := self._newest.get(item.index)):
                waiting.text += item.text
                waiting.token_ids += item.token_ids
                if waiting.logprobs and item.logprobs:
                    waiting.logprobs += item.logprobs
                waiting.finish_reason, waiting.stop_reason = item.finish_reason, item.stop_reason
                waiting.cumulative_logprob = item.cumulative_logprob
                return
            self._newest[item.index] = item
        self._queue.put_nowait(item)

    async def next(self) -> CompletionOutput:
        last, self._last = self._last, None
        self.on_next(last)
        if not self._queue.empty():
            await asyncio.sleep(0)  # A backlog must not keep other clients waiting.
        delta = await self._queue.get()
        if isinstance(delta, BaseException):
            raise delta
        if self._newest.get(delta.index) is delta:
            del self._newest[delta.index]
        self.ended += delta.finish_reason is not None
        self._last = delta
        return delta
