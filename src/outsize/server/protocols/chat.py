"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from outsize.server.conversation import Conversation, ToolMode
from outsize.server.encoding import Json
from outsize.server.errors import ApiError, unsupported
from outsize.server.processor import GenerationRequest, PreparedRequest
from outsize.server.protocols.agents import VERBOSITY, Verbosity, result_text
from outsize.server.protocols.fields import (
    Effort,
    Fields,
    Objects,
    TopCount,
    effort_budget,
    effort_variables,
    new_id,
    token_logprobs,
)
from outsize.server.protocols.openai import CompletionBody, CompletionReply
from outsize.server.transport import Reply
from outsize.server.worker import OutputDelta
from outsize.text.chat import with_instructions
from outsize.text.parts import Part
from outsize.text.tools import Tool

ROLES = ("system", "developer", "user", "assistant", "tool")


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def as_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Fields):
    harmless = ("cache_control",)
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Objects[FunctionTool]


class ToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ChatFields(Fields):
    """All that the prompt depends on."""

    messages: Objects[Json]
    tools: Objects[FunctionTool] | None = None
    tool_choice: ToolMode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None

    def conversation(self) -> Conversation:
        messages = [_message(message) for message in self.messages]
        chat = Conversation(
            with_instructions(messages, VERBOSITY.get(self.verbosity)),
            [tool.function.as_tool() for tool in self.tools or ()],
            parallel_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            variables=effort_variables(self.reasoning_effort) | (self.chat_template_kwargs or {}),
        )
        if isinstance(choice := self.tool_choice, str):
            chat.tool_mode = choice
        elif choice.type == "function" and choice.function:
            chat.force(choice.function.name)
        elif choice.type == "allowed_tools" and choice.allowed_tools:
            chat.tool_mode = choice.allowed_tools.mode
            chat.callable_names = [tool.function.name for tool in choice.allowed_tools.tools]
        else:
            raise ApiError(400, f"tool_choice lacks its {choice.type}.", param="tool_choice")
        return chat


class ChatBody(CompletionBody, ChatFields):
    harmless = (*CompletionBody.harmless, "prediction")
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"modalities": (["text"],)}
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    thinking_token_budget: int | None = None

    def ask(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        limits = [n for n in (self.max_tokens, self.max_completion_tokens) if n is not None]
        budgets = [self.thinking_token_budget, effort_budget(self.reasoning_effort)]
        own = {
            "max_tokens": min(limits, default=None),
            "logprobs": self.top_logprobs if self.logprobs else None,
            "thinking_token_budget": next((b for b in budgets if b is not None), None),
        }
        chat = self.conversation()
        if self.response_format:
            chat.messages = with_instructions(chat.messages, self.response_format.flat.description)
        return GenerationRequest(self.model, chat, self.sampling() | own, self.priority)

    def reply(self, job: PreparedRequest) -> Reply:
        return ChatReply(self, job)


class ChatReply(CompletionReply):
    def __init__(self, body: ChatBody, job: PreparedRequest) -> None:
        super().__init__(body, job, "chatcmpl-", ("chat.completion", "chat.completion.chunk"))
        self._body = body
        self._splitters = [job.splitter() for _ in range(body.n)]
        self._choices: list[Json] = [
            {
                "index": index,
                "message": {"role": "assistant", "content": "", "refusal": None},
                "logprobs": None,
            }
            for index in range(body.n)
        ]

    def start(self) -> Iterator[Json]:
        for index in range(self._body.n):
            yield self._delta(index, {"role": "assistant", "content": ""})

    def add(self, piece: OutputDelta) -> Iterator[Json]:
        choice, last = self._choices[piece.choice], piece.finish_reason is not None
        message = choice["message"]
        parts = self._splitters[piece.choice].add(piece.text, last)
        deltas = [_apply(part, message) for part in parts]
        scores = None
        if piece.logprobs:
            content = token_logprobs(piece.token_ids, piece.logprobs, self._body.top_logprobs)
            scores = {"content": content, "refusal": []}
        for delta in deltas or [{}] * bool(scores):
            yield self._delta(piece.choice, delta, logprobs=scores)
            scores = None
        if last:
            called = "tool_calls" in message
            ended = piece.finish_reason == "stop" and self._splitters[piece.choice].calls_are_whole
            choice["finish_reason"] = "tool_calls" if called and ended else piece.finish_reason
            message["content"] = message["content"] or (None if called else "")
            yield self._delta(piece.choice, {}, finish_reason=choice["finish_reason"])

    def whole(self) -> Json:
        for choice, output in zip(self._choices, self._job.outputs, strict=True):
            if output.logprobs is not None:
                content = token_logprobs(output.token_ids, output.logprobs, self._body.top_logprobs)
                choice["logprobs"] = {"content": content, "refusal": None}
        return self._complete(self._choices)

    def _delta(self, index: int, delta: Json, **fields: object) -> Json:
        blank = {"logprobs": None, "finish_reason": None}
        return self._chunk({"index": index, "delta": delta, **blank, **fields})


def _apply(part: Part, message: Json) -> Json:
    """Adds a part to the message, and gives it as a delta."""
    if part.kind in ("text", "reasoning"):
        # Clients are split over the name of the reasoning.
        names = ["content"] if part.kind == "text" else ["reasoning", "reasoning_content"]
        message |= {name: message.get(name, "") + part.text for name in names}
        return dict.fromkeys(names, part.text)
    calls = message.setdefault("tool_calls", [])
    if part.kind == "call":
        head, function = (
            {"id": new_id("call_"), "type": "function"},
            {"name": part.text, "arguments": ""},
        )
        calls.append(head | {"function": dict(function)})
    else:
        head, function = {}, {"arguments": part.text}
        calls[-1]["function"]["arguments"] += part.text
    return {"tool_calls": [{"index": len(calls) - 1, **head, "function": function}]}


def _message(message: Json) -> Json:
    if message.get("role") not in ROLES:
        raise ApiError(
            400, f"A message's role must be one of {', '.join(ROLES)}.", param="messages"
        )
    for name in "audio", "function_call":
        if message.get(name):
            raise unsupported(f"messages.{name}", "Send text, and tool_calls.")
    if message["role"] == "tool":
        return message | {"content": result_text(message.get("content"))}
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return message | {"reasoning_content": reasoning}
