"""`/v1/completions`."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from outsize.engine.outputs import Logprob
from outsize.server.asking import Ask, Job
from outsize.server.errors import ApiError, unsupported
from outsize.server.protocols.fields import TopCount, likeliest
from outsize.server.protocols.openai import CompletionBody, CompletionReply
from outsize.server.transport import Json, Reply
from outsize.server.worker import Piece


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

    def ask(self) -> Ask:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "Ask for n choices with logprobs, and pick one.")
        if self.response_format and self.response_format.flat.description:
            raise unsupported("response_format.json_schema.description", "Put it in the prompt.")
        own = {"max_tokens": self.max_tokens, "logprobs": self.logprobs}
        own["prompt_logprobs"] = self.logprobs if self.echo else None
        sampling = self.sampling() | own
        return Ask(self.model, self.prompts, sampling, self.priority, self.add_special_tokens)

    def reply(self, job: Job) -> Reply:
        return TextReply(self, job)


class TextReply(CompletionReply):
    def __init__(self, body: TextBody, job: Job) -> None:
        super().__init__(body, job, "cmpl-", ("text_completion", "text_completion"))
        self._body = body
        self._choices: dict[int, Json] = {}
        self._offsets = [0] * body.choices

    def start(self) -> Sequence[Json]:
        return ()

    def add(self, piece: Piece) -> Iterator[Json]:
        text, tokens = piece.text, piece.token_ids
        scores: list[dict[int, Logprob] | None] = list(piece.logprobs)
        if self._body.echo and piece.choice not in self._choices:
            result = self._job.requests[piece.choice // self._body.n].result
            prompt = result.prompt_token_ids
            text = (result.prompt or self._job.tokenizer.decode(prompt)) + text
            tokens, scores = prompt + tokens, (result.prompt_logprobs or []) + scores
        logprobs = (
            None
            if self._body.logprobs is None
            else self._logprobs(piece.choice, text, tokens, scores)
        )
        choice = {"index": piece.choice, "text": text, "logprobs": logprobs}
        choice["finish_reason"] = piece.finish_reason
        if text or logprobs or piece.finish_reason:
            yield self._chunk(choice)
        if not self._body.stream or piece.choice not in self._choices:
            self._keep(choice)

    def whole(self) -> Json:
        return self._complete([self._choices[index] for index in sorted(self._choices)])

    def _keep(self, choice: Json) -> None:
        known = self._choices.setdefault(choice["index"], choice)
        if known is not choice:
            known["text"] += choice["text"]
            known["finish_reason"] = choice["finish_reason"]
            for name, values in (choice["logprobs"] or {}).items():
                known["logprobs"][name] += values

    def _logprobs(
        self, choice: int, text: str, tokens: list[int], scores: list[dict[int, Logprob] | None]
    ) -> Json:
        """The first token of a prompt has no scores."""
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, known in zip(tokens, scores, strict=True):
            data = self._job.tokenizer.token_bytes(token)
            top: Json = {}
            if known:
                for score in *likeliest(known, self._body.logprobs or 0), known[token]:
                    top.setdefault(score.decoded_token, score.logprob)
            columns["tokens"].append(data.decode(errors="backslashreplace"))
            columns["token_logprobs"].append(known and known[token].logprob)
            columns["top_logprobs"].append(top or None)
            columns["text_offset"].append(self._offsets[choice])
            if not self._job.tokenizer.is_special(token) or data.decode() in text:
                self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in data)
        return columns
