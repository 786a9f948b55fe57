"""Anthropic's `/v1/messages`."""

import json
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from outsize.server.asking import Ask, Job
from outsize.server.conversation import Conversation
from outsize.server.errors import ApiError, unsupported
from outsize.server.protocols.fields import (
    Body,
    Effort,
    Fields,
    Items,
    SchemaFormat,
    effort_budget,
    effort_variables,
    new_id,
)
from outsize.server.transport import Json, Reply
from outsize.server.worker import Piece
from outsize.text.chat import text_of, with_instructions
from outsize.text.parts import Part
from outsize.text.tools import Tool

# For each kind of part: its block's type, its delta's type, and the field that grows.
_BLOCKS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "text": ("text", "text_delta", "text"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}
_KEEP_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json]


class ClientTool(Fields):
    harmless = ("cache_control", "eager_input_streaming")
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"defer_loading": (False,)}
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool = False


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thought(Fields):
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"display": ("summarized",)}
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class OutputConfig(Fields):
    effort: Effort | None = None
    format: SchemaFormat | None = None


class MessagesBody(Body):
    harmless = ("cache_control", "metadata", "service_tier")
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {
        "context_management": (_KEEP_THINKING, {"edits": []}),
        "speed": ("standard",),
    }
    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: str | Items[Json] = ""
    max_tokens: int | None = None
    stop_sequences: Items[str] | None = None
    tools: Items[ClientTool] | None = None
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thought | None = None
    output_config: OutputConfig = OutputConfig.model_validate({})

    def conversation(self) -> Conversation:
        messages = [message for turn in self.messages for message in _messages(turn)]
        messages = with_instructions(messages, text_of(self.system), first=True)
        if self.output_config.format:
            messages = with_instructions(messages, self.output_config.format.description)
        choice, variables = self.tool_choice, effort_variables(self.output_config.effort)
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        chat = Conversation(
            messages,
            [Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools or ()],
            "required"
            if choice.type in ("any", "tool")
            else "none"
            if choice.type == "none"
            else "auto",
            parallel_calls=not choice.disable_parallel_tool_use,
            continue_final_message=self.messages[-1].role == "assistant",
            variables=variables,
        )
        if choice.type == "tool":
            chat.force(choice.name)
        return chat

    def ask(self) -> Ask:
        config, budget = self.output_config, effort_budget(self.output_config.effort)
        if self.thinking and self.thinking.type != "adaptive":
            budget = self.thinking.budget_tokens if self.thinking.type == "enabled" else 0
        own = {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "structured_outputs": config.format and config.format.structure(),
            "thinking_token_budget": budget,
        }
        return Ask(self.model, self.conversation(), self.sampling() | own, self.priority)

    def reply(self, job: Job) -> Reply:
        return MessagesReply(job)


class MessagesReply:
    def __init__(self, job: Job) -> None:
        self._job, self._id, self._splitter = job, new_id("msg_"), job.splitter()
        self._blocks: list[Json] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def add(self, piece: Piece) -> Iterator[Json]:
        for part in self._splitter.add(piece.text, last=piece.finish_reason is not None):
            yield from self._add_part(part)
        if piece.finish_reason == "length":
            self._ending["stop_reason"] = "max_tokens"
        elif isinstance(piece.stop_reason, str):
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": piece.stop_reason}
        elif piece.finish_reason:
            called = any(block["type"] == "tool_use" for block in self._blocks)
            self._ending["stop_reason"] = "tool_use" if called else "end_turn"

    def end(self) -> Iterator[Json]:
        yield from self._close_block()
        yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Json:
        return error.body()

    def whole(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._job.model}
        content = [_finished(block) for block in self._blocks]
        return {**head, "content": content, **self._ending, "usage": self._usage()}

    def _add_part(self, part: Part) -> Iterator[Json]:
        kind, delta, field = _BLOCKS["arguments" if part.kind == "call" else part.kind]
        if part.kind == "call" or not self._blocks or self._blocks[-1]["type"] != kind:
            yield from self._close_block()
            block = {"type": kind, field: ""}
            if part.kind == "call":
                block |= {"id": new_id("toolu_"), "name": part.text}
            self._blocks.append(block)
            yield self._event("start", content_block=_finished(block))
        if part.kind != "call":
            self._blocks[-1][field] += part.text
            yield self._event("delta", delta={"type": delta, field: part.text})

    def _close_block(self) -> list[Json]:
        return [self._event("stop")] if self._blocks else []

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _usage(self) -> Json:
        job = self._job
        return {
            "input_tokens": job.prompt_tokens - job.cached_tokens,
            "cache_read_input_tokens": job.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": job.reply_tokens,
        }


def _finished(block: Json) -> Json:
    if block["type"] != "tool_use":
        return block | {"signature": ""} if block["type"] == "thinking" else dict(block)
    try:
        given = json.loads(block["partial_json"])
    except (ValueError, RecursionError):  # Not begun, or cut off.
        given = {}
    return {"type": "tool_use", "id": block["id"], "name": block["name"], "input": given}


def _messages(turn: Turn) -> Iterator[Json]:
    """In OpenAI's form, where each tool result is a message."""
    blocks = (
        [{"type": "text", "text": turn.content}] if isinstance(turn.content, str) else turn.content
    )
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block.get("type"):
            case "text":
                texts.append(block)
            case "thinking":
                thoughts.append(block.get("thinking"))
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "function": function})
            case "tool_result":
                content = "Error: " * bool(block.get("is_error")) + text_of(
                    block.get("content") or ""
                )
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
            case other:
                raise unsupported(f"Content of type {str(other)[:40]}", "Send text only.")
    if texts or thoughts or calls:
        reasoning = text_of(thoughts) or None
        yield {
            "role": turn.role,
            "content": text_of(texts),
            "reasoning_content": reasoning,
            "tool_calls": calls,
        }
