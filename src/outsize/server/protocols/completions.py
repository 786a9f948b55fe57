"""`/v1/completions`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from outsize.engine.outputs import Logprob
from outsize.engine.scores import unpacked
from outsize.server.encoding import Json, LazyList, batches
from outsize.server.errors import ApiError, unsupported
from outsize.server.processor import GenerationRequest, PreparedRequest
from outsize.server.protocols.fields import TopCount, likeliest
from outsize.server.protocols.openai import CompletionBody, CompletionReply
from outsize.server.transport import Reply
from outsize.server.worker import OutputDelta


class TextBody(CompletionBody):
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"suffix": ("",)}
    prompt: str | list[Any]
    max_tokens: int = 16
    best_of: int | None = None
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> Sequence[str | Sequence[int]]:
        kinds = {str} if isinstance(self.prompt, str) else set(map(type, self.prompt))
        if isinstance(self.prompt, str) or kinds == {int}:
            return [self.prompt]
        if kinds not in ({str}, {list}):
            raise ApiError(
                400, "prompt must be a text, token ids, or a list of either.", param="prompt"
            )
        return self.prompt

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    def ask(self) -> GenerationRequest:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "Ask for n choices with logprobs, and pick one.")
        if self.response_format and self.response_format.flat.description:
            raise unsupported("response_format.json_schema.description", "Put it in the prompt.")
        own = {"max_tokens": self.max_tokens, "logprobs": self.logprobs}
        own["prompt_logprobs"] = self.logprobs if self.echo else None
        sampling = self.sampling() | own
        return GenerationRequest(
            self.model, self.prompts, sampling, self.priority, self.add_special_tokens, self.echo
        )

    def reply(self, job: PreparedRequest) -> Reply:
        return TextReply(self, job)


class _Passage(NamedTuple):
    """A prompt, or some of a reply. The first token of a prompt has no scores."""

    text: str
    tokens: Sequence[int]
    scores: Sequence[Mapping[int, Logprob] | None]


class TextReply(CompletionReply):
    def __init__(self, body: TextBody, job: PreparedRequest) -> None:
        super().__init__(body, job, "cmpl-", ("text_completion", "text_completion"))
        self._body = body
        self._offsets: dict[int, int] = {}  # In the text of each choice that has begun.

    def start(self) -> Sequence[Json]:
        return ()

    def add(self, piece: OutputDelta) -> Iterator[Json]:
        if self._body.stream:
            passage = _Passage(piece.text, piece.token_ids, piece.logprobs)
            choice = self._choice(piece.choice, passage, piece.finish_reason)
            if choice["text"] or choice["logprobs"] or piece.finish_reason:
                yield self._chunk(choice)

    def whole(self) -> Json:
        return self._complete(
            self._choice(index, _Passage(o.text, o.token_ids, o.logprobs or ()), o.finish_reason)
            for index, o in enumerate(self._job.outputs)
        )

    def _choice(self, index: int, passage: _Passage, finish_reason: str | None) -> Json:
        passages = [passage]
        if self._body.echo and index not in self._offsets:
            result = self._job.requests[index // self._body.n].result
            scores = result.prompt_logprobs or ()
            passages.insert(0, _Passage(result.prompt or "", result.prompt_token_ids, scores))
        self._offsets.setdefault(index, 0)
        return {
            "index": index,
            "text": "".join(each.text for each in passages),
            "logprobs": None if self._body.logprobs is None else self._logprobs(index, passages),
            "finish_reason": finish_reason,
        }

    def _logprobs(self, index: int, passages: list[_Passage]) -> Json:
        tokenizer = self._job.tokenizer
        columns: dict[str, Callable[[int, Any], object]] = {
            "tokens": lambda token, _: tokenizer.token_bytes(token).decode(
                errors="backslashreplace"
            ),
            "token_logprobs": lambda token, scores: scores and scores[token].logprob,
            "top_logprobs": lambda token, scores: scores and self._top(token, unpacked(scores)),
        }
        lazy = {name: LazyList(_column(make, passages)) for name, make in columns.items()}
        return lazy | {"text_offset": LazyList(self._text_offsets(index, passages))}

    def _top(self, token: int, scores: dict[int, Logprob]) -> Json:
        top: Json = {}
        for score in *likeliest(scores, self._body.logprobs or 0), scores[token]:
            top.setdefault(score.decoded_token, score.logprob)
        return top

    def _text_offsets(self, index: int, passages: list[_Passage]) -> Iterator[list[int]]:
        tokenizer = self._job.tokenizer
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
