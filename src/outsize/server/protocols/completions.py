"""`/v1/completions`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

from outsize.engine.handle import RequestHandle
from outsize.engine.outputs import CompletionOutput, Logprob
from outsize.engine.scores import unpacked
from outsize.server.encoding import Json, LazyList, batches
from outsize.server.errors import ApiError, unsupported
from outsize.server.fields import TextPrompts
from outsize.server.protocols.openai import OpenAiReply, OpenAiRequest, TopCount, top_logprobs


class CompletionRequest(OpenAiRequest):
    """The body of a text completion."""

    prompt: str | list[Any]
    suffix: str = ""
    max_tokens: int = 16
    best_of: int | None = None
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True

    @property
    def choices(self) -> int:
        return self.n * len(self.inputs().prompts)

    def inputs(self, images: object = None) -> TextPrompts:
        prompts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        if (kinds := set(map(type, prompts))) == {int}:
            prompts = [prompts]
        elif kinds not in ({str}, {list}):
            message = "prompt must be a text, token ids, or a list of either."
            raise ApiError(400, message, param="prompt")
        if self.suffix and (self.echo or kinds != {str}):
            raise unsupported("suffix", "It needs a prompt of text, and no echo.")
        return TextPrompts(prompts, self.add_special_tokens, self.echo, self.suffix)

    def sampling(self) -> Json:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "Ask for n choices with logprobs, and pick one.")
        if self.response_format.json_schema.description:
            raise unsupported("response_format.json_schema.description", "Put it in the prompt.")
        return super().sampling() | {"prompt_logprobs": self.logprobs if self.echo else None}


class _Passage(NamedTuple):
    """A prompt, or some of a reply. The first token of a prompt has no scores."""

    text: str
    tokens: Sequence[int]
    scores: Sequence[Mapping[int, Logprob] | None]


class CompletionReply(OpenAiReply[CompletionRequest]):
    """A text completion, with its log-probabilities in columns."""

    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, handle: RequestHandle) -> None:
        super().__init__(body, handle)
        self._offsets: dict[int, int] = {}  # In the text of each choice that has begun.

    def add(self, delta: CompletionOutput) -> Iterator[Json]:
        if self.body.stream:
            choice = self._choice(delta.index, delta)
            if choice["text"] or choice["logprobs"] or delta.finish_reason:
                yield self._chunk(choice)

    def whole(self) -> Json:
        return self._complete(starmap(self._choice, enumerate(self.handle.outputs)))

    def _choice(self, index: int, output: CompletionOutput) -> Json:
        passages = [_Passage(output.text, output.token_ids, output.logprobs or ())]
        if self.body.echo and index not in self._offsets:
            result = self.handle.requests[index // self.body.n].result
            scores = result.prompt_logprobs or ()
            passages.insert(0, _Passage(result.prompt or "", result.prompt_token_ids, scores))
        self._offsets.setdefault(index, 0)
        return {
            "index": index,
            "text": "".join(each.text for each in passages),
            "logprobs": None if self.body.logprobs is None else self._logprobs(index, passages),
            "finish_reason": output.finish_reason,
        }

    def _logprobs(self, index: int, passages: list[_Passage]) -> Json:
        spell = self.handle.tokenizer.token_bytes
        columns: dict[str, Callable[[int, Any], object]] = {
            "tokens": lambda token, _: spell(token).decode(errors="backslashreplace"),
            "token_logprobs": lambda token, scores: scores and scores[token].logprob,
            "top_logprobs": lambda token, scores: scores and self._top(token, unpacked(scores)),
        }
        lazy = {name: LazyList(_column(make, passages)) for name, make in columns.items()}
        return lazy | {"text_offset": LazyList(self._text_offsets(index, passages))}

    def _top(self, token: int, scores: dict[int, Logprob]) -> Json:
        top: Json = {}
        for score in *top_logprobs(scores, self.body.logprobs or 0), scores[token]:
            top.setdefault(score.decoded_token, score.logprob)
        return top

    def _text_offsets(self, index: int, passages: list[_Passage]) -> Iterator[list[int]]:
        tokenizer = self.handle.tokenizer
        for text, tokens, _ in passages:
            special = filter(tokenizer.is_special, set(tokens))
            hidden = {token for token in special if tokenizer.decode([token]) not in text}
            for batch in batches(len(tokens)):
                offsets = []
                for token in tokens[batch]:
                    offsets.append(self._offsets[index])
                    data = b"" if token in hidden else tokenizer.token_bytes(token)
                    self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in data)
                yield offsets


def _column(make: Callable[[int, Any], object], passages: list[_Passage]) -> Iterator[list[object]]:
    for _, tokens, scores in passages:
        for batch in batches(len(tokens)):
            yield list(map(make, tokens[batch], scores[batch]))
