"""The one request type that every protocol is turned into, and its way to the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from outsize.engine.engine import Engine
from outsize.engine.params import SamplingParams
from outsize.engine.request import Request
from outsize.errors import InputError
from outsize.server.errors import ApiError
from outsize.text.chat import Message, Prompt
from outsize.text.grammar import THINK_CLOSE, THINK_OPEN, Grammar, Thinking
from outsize.text.harmony.grammar import ANY_ANSWER, call_grammar
from outsize.text.harmony.parts import ChannelSplitter
from outsize.text.parts import PartSplitter
from outsize.text.tokenizer import Tokenizer
from outsize.text.tools import MARKERS, MAX_TOOLS, Calls, Tool

ToolMode = Literal["none", "auto", "required"]


@dataclass
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_mode: ToolMode = "auto"
    callable_names: Sequence[str] | None = None  # None is all the tools.
    parallel_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)

    def force(self, name: str) -> None:
        """Asks for just one call, of this tool."""
        self.tool_mode, self.callable_names, self.parallel_calls = "required", [name], False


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
    thinking: Thinking = Thinking.NEVER
    calls: Calls | None = None

    def splitter(self) -> PartSplitter | ChannelSplitter:
        if self.thinking.has_channels:
            structured = self.requests[0].params.structured_outputs is not None
            return ChannelSplitter(self.thinking, self.calls, structured)
        return PartSplitter(self.thinking, self.calls)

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
        tools = [] if chat.tool_mode == "none" else [tool.for_template() for tool in chat.tools]
        return self.engine.template.prompt(
            chat.messages,
            tools=tools,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            continue_final_message=chat.continue_final_message,
            variables=chat.variables,
        )

    def prepare(self, ask: Ask) -> Job:
        engine, job = self.engine, Job(ask.model or self.name, self.engine.tokenizer, [])
        given = {name: value for name, value in ask.sampling.items() if value is not None}
        params = SamplingParams(**{"max_tokens": None, **engine.defaults.sampling, **given})
        options: dict[str, Any] = {"adapter": self.adapter_for(ask.model), "priority": ask.priority}
        if isinstance(ask.subject, Conversation):
            job.calls = self._calls(ask.subject, params)
            _, tokens, job.thinking = self.render(ask.subject)
            shown = [*MARKERS * bool(job.calls), THINK_OPEN, THINK_CLOSE]
            options["shown_tokens"] = engine.tokenizer.ids_of(shown)
            options["grammar"] = _grammar(job, ask.subject, params)
            job.requests = [engine.intake.prepare(tokens, params, thinking=job.thinking, **options)]
            return job
        for prompt in ask.subject:
            if isinstance(prompt, str):
                options["text"] = prompt
                prompt = engine.tokenizer.encode(prompt, ask.add_special_tokens)
            job.requests.append(engine.intake.prepare(prompt, params, **options))
        return job

    def _calls(self, chat: Conversation, params: SamplingParams) -> Calls | None:
        tools = {tool.name: tool for tool in chat.tools}
        if len(tools) < len(chat.tools) or len(tools) > MAX_TOOLS:
            raise InputError(f"There may be up to {MAX_TOOLS} tools, each with its own name.")
        names = list(tools) if chat.callable_names is None else chat.callable_names
        if unknown := [name for name in names if name not in tools]:
            raise InputError(f"tool_choice names {unknown[0][:140]!r}, which is not in tools.")
        if chat.tool_mode == "required" and not names:
            raise InputError("tool_choice requires a call, but there are no tools.")
        if chat.tool_mode == "none" or not names:
            return None
        return Calls(
            self.engine.template.call_format,
            [tools[name] for name in dict.fromkeys(names)],
            chat.tool_mode == "required",
            chat.parallel_calls,
            params.structured_outputs.as_grammar() if params.structured_outputs else None,
        )


def _grammar(job: Job, chat: Conversation, params: SamplingParams) -> Grammar | None:
    """None leaves it to `params`."""
    if not job.thinking.has_channels:
        return job.calls.grammar() if job.calls else None
    if job.calls:
        return call_grammar(job.calls)
    # Earlier calls may tempt the model to another, which would leave the reply without an answer.
    return ANY_ANSWER if chat.tools and not params.structured_outputs else None
