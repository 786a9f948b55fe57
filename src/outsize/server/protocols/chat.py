"""`/v1/chat/completions`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar, Literal

from outsize.engine.handle import RequestHandle
from outsize.engine.outputs import CompletionOutput, Logprob
from outsize.engine.scores import unpacked
from outsize.server import conversation
from outsize.server.conversation import ROLES, Conversation, Effort, ToolMode, Verbosity
from outsize.server.encoding import Json, LazyList, batches
from outsize.server.errors import ApiError, unsupported
from outsize.server.fields import Fields, Objects
from outsize.server.protocols.openai import OpenAiReply, OpenAiRequest, TopCount, top_logprobs
from outsize.text.image_parts import MessageImages
from outsize.text.messages import tool_call
from outsize.text.parts import Part
from outsize.text.tools import Tool


class _FunctionDefinition(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class _ChatTool(Fields):
    harmless = ("cache_control",)
    type: Literal["function"] = "function"
    function: _FunctionDefinition


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Objects[_ChatTool]


class _ChatToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    function: _FunctionDefinition | None = None
    allowed_tools: _AllowedTools | None = None


class ChatFields(Fields):
    """The fields that a chat's prompt depends on, which `/tokenize` takes too."""

    model: str | None = None
    messages: Objects[Json]
    tools: Objects[_ChatTool] | None = None
    tool_choice: ToolMode | _ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None

    def inputs(self, images: MessageImages | None = None) -> Conversation:
        chat = Conversation(
            tools=[Tool(**dict(tool.function)) for tool in self.tools or ()],
            parallel_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            effort=self.reasoning_effort,
            variables=self.chat_template_kwargs or {},
            images=images,
        )
        chat.messages = [_message(chat, message) for message in self.messages]
        chat.instruct(conversation.VERBOSITY.get(self.verbosity))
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


class ChatRequest(ChatFields, OpenAiRequest):
    """The body of a chat completion."""

    harmless = (*OpenAiRequest.harmless, "prediction")
    neutral: ClassVar[Json] = {"modalities": ["text"]}
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    thinking_token_budget: int | None = None

    def inputs(self, images: MessageImages | None = None) -> Conversation:
        chat = super().inputs(images)
        chat.instruct(self.response_format.json_schema.description)
        return chat

    def sampling(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        limits = [n for n in (self.max_tokens, self.max_completion_tokens) if n is not None]
        own = {"max_tokens": min(limits, default=None)}
        own["logprobs"] = self.top_logprobs if self.logprobs else None
        if self.thinking_token_budget is None:
            own["thinking_token_budget"] = conversation.EFFORT_TOKENS.get(self.reasoning_effort)
        return super().sampling() | own


class ChatReply(OpenAiReply[ChatRequest]):
    """A chat completion: a message for each choice, and the deltas that build it."""

    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatRequest, handle: RequestHandle) -> None:
        super().__init__(body, handle)
        message = {"role": "assistant", "content": "", "refusal": None}
        self._choices: list[Json] = [{"index": n, "message": dict(message)} for n in range(body.n)]

    def start(self) -> Iterator[Json]:
        for index in range(self.body.n):
            yield self._delta(index, {"role": "assistant", "content": ""})

    def add(self, delta: CompletionOutput) -> Iterator[Json]:
        choice, parser = self._choices[delta.index], self.handle.parsers[delta.index]
        message, last = choice["message"], delta.finish_reason is not None
        changes = [_apply(part, message, self.new_id) for part in parser.add(delta.text, last)]
        scores = {"content": self._logprobs(delta), "refusal": []} if delta.logprobs else None
        for change in changes or [{}] * bool(scores):
            yield self._delta(delta.index, change, logprobs=scores)
            scores = None
        if last:
            called = "tool_calls" in message
            ended = delta.finish_reason == "stop" and parser.calls_are_whole
            choice["finish_reason"] = "tool_calls" if called and ended else delta.finish_reason
            message["content"] = message["content"] or (None if called else "")
            yield self._delta(delta.index, {}, finish_reason=choice["finish_reason"])

    def whole(self) -> Json:
        for choice, output in zip(self._choices, self.handle.outputs, strict=True):
            scores = {"content": self._logprobs(output), "refusal": None}
            choice["logprobs"] = scores if self.body.logprobs else None
        return self._complete(self._choices)

    def _delta(self, index: int, delta: Json, **fields: object) -> Json:
        blank = {"logprobs": None, "finish_reason": None}
        return self._chunk({"index": index, "delta": delta, **blank, **fields})

    def _logprobs(self, output: CompletionOutput) -> LazyList:
        entry = partial(token_entry, count=self.body.top_logprobs)
        logprobs = output.logprobs or []
        return LazyList(
            list(map(entry, output.token_ids[batch], map(unpacked, logprobs[batch])))
            for batch in batches(len(logprobs))
        )


def token_entry(token: int, scores: dict[int, Logprob], count: int) -> Json:
    """A token's log-probability, with those of the `count` likeliest."""
    return _score(scores[token]) | {"top_logprobs": list(map(_score, top_logprobs(scores, count)))}


def _score(score: Logprob) -> Json:
    return {"token": score.decoded_token, "logprob": score.logprob, "bytes": list(score.bytes)}


def _apply(part: Part, message: Json, new_id: Callable[[str], str]) -> Json:
    """Adds a part to the message, and gives it as a delta."""
    if part.kind in ("text", "reasoning"):
        # Clients are split over the name of the reasoning.
        names = ["content"] if part.kind == "text" else ["reasoning", "reasoning_content"]
        message |= {name: message.get(name, "") + part.text for name in names}
        return dict.fromkeys(names, part.text)
    calls = message.setdefault("tool_calls", [])
    if part.kind == "call":
        call_id = new_id("call_")
        calls.append(tool_call(call_id, part.text, ""))
        change = tool_call(call_id, part.text, "")
    else:
        calls[-1]["function"]["arguments"] += part.text
        change = {"function": {"arguments": part.text}}
    return {"tool_calls": [{"index": len(calls) - 1, **change}]}


def _message(chat: Conversation, message: Json) -> Json:
    if message.get("role") not in ROLES:
        roles = ", ".join(ROLES)
        raise ApiError(400, f"A message's role must be one of {roles}.", param="messages")
    for name in "audio", "function_call":
        if message.get(name):
            raise unsupported(f"messages.{name}", "Send text, and tool_calls.")
    if message["role"] == "tool":
        return message | {"content": chat.result_text(message.get("content"))}
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    content = chat.marked(message.get("content"))
    return message | {"content": content, "reasoning_content": reasoning}
