"""An accepted request, and the queue by which its output reaches the event loop."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from outsize.engine.outputs import CompletionOutput, Logprob
from outsize.engine.request import Request, SequenceState
from outsize.text.parts import ReplyParser
from outsize.text.tokenizer import Tokenizer

# A client that is this many deltas behind gets its tokens several at a time, which saves memory.
BACKLOG = 1024


@dataclass(slots=True)
class OutputDelta:
    """What one choice has gained. Choices are numbered across all of a request's prompts."""

    choice: int
    text: str
    token_ids: list[int]
    logprobs: list[Mapping[int, Logprob]]
    finish_reason: str | None


@dataclass(eq=False)
class RequestHandle:
    """A client's request, ready for the engine. `put` and `next` belong to the event loop."""

    model: str
    tokenizer: Tokenizer
    requests: list[Request]  # One for each prompt.
    sequences: list[SequenceState]  # One for each choice.
    new_parser: Callable[[], ReplyParser]  # Makes one for each choice.
    _ended: int = 0
    _queue: asyncio.Queue[OutputDelta | BaseException] = field(default_factory=asyncio.Queue)
    _newest: dict[int, OutputDelta] = field(default_factory=dict)  # Of each choice, while queued.

    @property
    def outputs(self) -> list[CompletionOutput]:
        return [seq.output for seq in self.sequences]

    @property
    def finished(self) -> bool:
        return self._ended == len(self.sequences)

    def usage(self) -> tuple[int, int, int]:
        """The tokens of the prompts, those of them that were cached, and those of the replies."""
        prompt = sum(len(request.result.prompt_token_ids) for request in self.requests)
        cached = sum(request.result.num_cached_tokens for request in self.requests)
        return prompt, cached, sum(len(output.token_ids) for output in self.outputs)

    def put(self, item: OutputDelta | BaseException) -> None:
        if isinstance(item, OutputDelta):
            if self._queue.qsize() >= BACKLOG and (waiting := self._newest.get(item.choice)):
                waiting.text += item.text
                waiting.token_ids += item.token_ids
                waiting.logprobs += item.logprobs
                waiting.finish_reason = item.finish_reason
                return
            self._newest[item.choice] = item
        self._queue.put_nowait(item)

    async def next(self) -> OutputDelta:
        if not self._queue.empty():
            await asyncio.sleep(0)  # A backlog must not keep other clients waiting.
        delta = await self._queue.get()
        if isinstance(delta, BaseException):
            raise delta
        if self._newest.get(delta.choice) is delta:
            del self._newest[delta.choice]
        self._ended += delta.finish_reason is not None
        return delta
