"""The one request type that every protocol is turned into, and its way to the engine."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from outsize.engine.engine import Engine
from outsize.engine.outputs import CompletionOutput
from outsize.engine.params import SamplingParams
from outsize.engine.request import Request, SequenceState
from outsize.errors import InputError
from outsize.server import costs
from outsize.server.budget import Account, RequestBudget
from outsize.server.conversation import Conversation, Splitter, plain_splitter
from outsize.server.errors import ApiError
from outsize.text.chat import Prompt
from outsize.text.tokenizer import Tokenizer


@dataclass
class GenerationRequest:
    model: str | None
    subject: Conversation | Sequence[str | Sequence[int]]
    sampling: Mapping[str, Any]  # Fields of SamplingParams. None leaves the model's default.
    priority: int = 0
    add_special_tokens: bool = True
    echo: bool = False  # Whether the reply needs the text of its prompts.


@dataclass
class PreparedRequest:
    """An Ask, ready for the engine."""

    model: str
    tokenizer: Tokenizer
    requests: list[Request]
    splitter: Callable[[], Splitter] = plain_splitter  # Makes one for each choice.
    choices: list[SequenceState] = field(default_factory=list)

    @property
    def outputs(self) -> list[CompletionOutput]:
        return [choice.output for choice in self.choices]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.result.prompt_token_ids) for request in self.requests)

    @property
    def cached_tokens(self) -> int:
        return sum(request.result.num_cached_tokens for request in self.requests)

    @property
    def reply_tokens(self) -> int:
        return sum(len(output.token_ids) for output in self.outputs)


class RequestProcessor:
    """Does the slow parts of taking a request. It keeps no state, so several threads may."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        aliases: Sequence[str] = (),
        budget: RequestBudget | None = None,
    ) -> None:
        self.engine, self.budget = engine, budget or RequestBudget()
        self.name, self.own_names = name, list(dict.fromkeys([name, *aliases]))
        if both := [name for name in self.own_names if name in engine.intake.adapters]:
            raise InputError(f"The model and an adapter are both named {both[0]}. Rename one.")

    @property
    def names(self) -> list[str]:
        return [*self.own_names, *self.engine.intake.adapters]

    @property
    def context(self) -> int:
        return self.engine.runner.plan.max_model_len

    def adapter_for(self, model: str | None) -> str | None:
        if model and model not in self.names:
            message = (
                f"There is no model {model[:200]!r} here. Use {self.name!r}, or see /v1/models."
            )
            raise ApiError(404, message, "model_not_found", "model")
        return model if model and model not in self.own_names else None

    def render(self, chat: Conversation) -> Prompt:
        costs.check_conversation(chat, self.budget.longest_text, self.context)
        return chat.render(self.engine.template)

    def decode(self, tokens: Sequence[int]) -> str:
        tokenizer, longest = self.engine.tokenizer, self.budget.longest_text
        if sum(len(tokenizer.token_bytes(token)) for token in tokens) > longest:
            raise InputError(f"The tokens spell over {longest:,} bytes. Send fewer.")
        return tokenizer.decode(tokens)

    def prepare(self, ask: GenerationRequest, account: Account) -> PreparedRequest:
        """Each part is charged before more is made of it."""
        engine, job = (
            self.engine,
            PreparedRequest(ask.model or self.name, self.engine.tokenizer, []),
        )
        given = {name: value for name, value in ask.sampling.items() if value is not None}
        params = SamplingParams(**{"max_tokens": None, **engine.defaults.sampling, **given})
        options: dict[str, Any] = {"adapter": self.adapter_for(ask.model), "priority": ask.priority}
        options["on_grammar"] = partial(costs.charge_grammar, account)
        costs.charge_bad_words(account, params.bad_words or ())
        requests: Iterable[Request]
        if isinstance(ask.subject, Conversation):
            costs.check_conversation(ask.subject, self.budget.longest_text, self.context)
            request, job.splitter = ask.subject.prepare(engine, params, **options)
            requests = [request]
        else:
            requests = self._group(ask.subject, params, ask.add_special_tokens, options)
        for request in requests:
            costs.charge_prompt(account, request)
            if ask.echo and not request.result.prompt:
                request.result.prompt = self.decode(request.result.prompt_token_ids)
                account.charge(sys.getsizeof(request.result.prompt), "echoed prompts")
            job.requests.append(request)
        costs.charge_replies(account, job.requests)
        job.choices = [choice for request in job.requests for choice in engine.choices(request)]
        return job

    def _group(
        self,
        prompts: Sequence[str | Sequence[int]],
        params: SamplingParams,
        add_special_tokens: bool,
        options: Mapping[str, Any],
    ) -> Iterator[Request]:
        intake, first = self.engine.intake, None
        for prompt in prompts:
            text = None
            if isinstance(prompt, str):
                text, prompt = prompt, self.engine.tokenizer.encode(prompt, add_special_tokens)
            if first is None:
                yield (first := intake.prepare(prompt, params, text, **options))
            else:
                yield intake.prepare_like(first, prompt, text, reseed=params.seed is None)
