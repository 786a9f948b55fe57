"""The one request type that every protocol is turned into, and its way to the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outsize.engine.engine import Engine
from outsize.engine.params import SamplingParams
from outsize.engine.request import Request
from outsize.errors import InputError
from outsize.server.conversation import Conversation, Splitter, plain_splitter
from outsize.server.errors import ApiError
from outsize.text.chat import Prompt
from outsize.text.tokenizer import Tokenizer


@dataclass
class Ask:
    model: str | None
    subject: Conversation | Sequence[str | Sequence[int]]
    sampling: Mapping[str, Any]  # Fields of SamplingParams. None leaves the model's default.
    priority: int = 0
    add_special_tokens: bool = True


@dataclass
class Job:
    """An Ask, ready for the engine."""

    model: str
    tokenizer: Tokenizer
    requests: list[Request]
    splitter: Callable[[], Splitter] = plain_splitter  # Makes one for each choice.

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.result.prompt_token_ids) for request in self.requests)

    @property
    def cached_tokens(self) -> int:
        return sum(request.result.num_cached_tokens for request in self.requests)

    @property
    def reply_tokens(self) -> int:
        outputs = (output for request in self.requests for output in request.result.outputs)
        return sum(len(output.token_ids) for output in outputs)


class Desk:
    """Does the slow parts of taking a request. Only one thread may use it at a time."""

    def __init__(self, engine: Engine, name: str) -> None:
        self.name = name
        self.engine = engine
        if name in engine.intake.adapters:
            raise InputError(f"The model and an adapter are both named {name}. Rename one.")

    @property
    def names(self) -> list[str]:
        return [self.name, *self.engine.intake.adapters]

    def adapter_for(self, model: str | None) -> str | None:
        if model and model not in self.names:
            message = (
                f"There is no model {model[:200]!r} here. Use {self.name!r}, or see /v1/models."
            )
            raise ApiError(404, message, "model_not_found", "model")
        return model if model and model != self.name else None

    def render(self, chat: Conversation) -> Prompt:
        return chat.render(self.engine.template)

    def prepare(self, ask: Ask) -> Job:
        engine, job = self.engine, Job(ask.model or self.name, self.engine.tokenizer, [])
        given = {name: value for name, value in ask.sampling.items() if value is not None}
        params = SamplingParams(**{"max_tokens": None, **engine.defaults.sampling, **given})
        options: dict[str, Any] = {"adapter": self.adapter_for(ask.model), "priority": ask.priority}
        if isinstance(ask.subject, Conversation):
            request, job.splitter = ask.subject.prepare(engine, params, **options)
            job.requests.append(request)
            return job
        for prompt in ask.subject:
            if isinstance(prompt, str):
                options["text"] = prompt
                prompt = engine.tokenizer.encode(prompt, ask.add_special_tokens)
            job.requests.append(engine.intake.prepare(prompt, params, **options))
        return job
