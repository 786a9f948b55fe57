"""`/v1/responses`, without stored state: a client sends the whole conversation each time."""

import itertools
import time
from collections.abc import Iterator
from copy import deepcopy
from typing import ClassVar, Literal

from outsize.server.asking import Ask, Job
from outsize.server.conversation import Conversation, ToolMode
from outsize.server.errors import ApiError, unsupported
from outsize.server.protocols.chat import ROLES, Function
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
from outsize.server.protocols.openai import HARMLESS
from outsize.server.transport import Json, Reply
from outsize.server.worker import Piece
from outsize.text.chat import text_of, with_instructions
from outsize.text.parts import Part

# For each kind of part: its item's type, and the name of its events.
_ITEMS = {
    "reasoning": ("reasoning", "reasoning_text"),
    "text": ("message", "output_text"),
    "call": ("function_call", "function_call_arguments"),
}


class FunctionTool(Function):
    type: Literal["function"]


class ToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Items[FunctionTool] | None = None


class TextConfig(Fields):
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"verbosity": ("medium",)}
    format: SchemaFormat = SchemaFormat.model_validate({"type": "text"})


class Reasoning(Fields):
    harmless = ("summary", "generate_summary")  # The reasoning is given in full.
    effort: Effort | None = None


class ResponsesBody(Body):
    harmless = (*HARMLESS, "client_metadata", "stream_options")
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
    input: str | Items[Json]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Items[FunctionTool] | None = None
    tool_choice: ToolMode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()

    def ask(self) -> Ask:
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        messages = with_instructions(_messages(items), self.instructions, first=True)
        chat = Conversation(
            with_instructions(messages, self.text.format.description),
            [tool.as_tool() for tool in self.tools or ()],
            parallel_calls=self.parallel_tool_calls,
            variables=effort_variables(self.reasoning.effort),
        )
        if isinstance(choice := self.tool_choice, str):
            chat.tool_mode = choice
        elif choice.type == "function":
            chat.force(choice.name)
        else:
            chat.tool_mode, chat.callable_names = choice.mode, [t.name for t in choice.tools or ()]
        own = {
            "max_tokens": self.max_output_tokens,
            "structured_outputs": self.text.format.structure(),
            "thinking_token_budget": effort_budget(self.reasoning.effort),
        }
        return Ask(self.model, chat, self.sampling() | own, self.priority)

    def reply(self, job: Job) -> Reply:
        return ResponsesReply(self, job)


class ResponsesReply:
    def __init__(self, body: ResponsesBody, job: Job) -> None:
        self._job, self._splitter, self._numbers = job, job.splitter(), itertools.count()
        self._items: list[Json] = []
        self._kind, self._text = "", ""  # Of the open item.
        self._reasoning_tokens = 0
        params, choice = job.requests[0].params, body.tool_choice
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": job.model,
            "output": self._items,
            "metadata": {},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(exclude_unset=True),
            "tools": [tool.model_dump() for tool in body.tools or ()],
            **body.model_dump(include={"instructions", "max_output_tokens", "parallel_tool_calls"}),
        }

    def start(self) -> Iterator[Json]:
        for name in "created", "in_progress":
            yield self._event(name, response=self._response)

    def add(self, piece: Piece) -> Iterator[Json]:
        for part in self._splitter.add(piece.text, last=piece.finish_reason is not None):
            yield from self._add_part(part)
        self._reasoning_tokens += len(piece.token_ids) * (self._kind == "reasoning")
        if piece.finish_reason == "length":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}

    def end(self) -> Iterator[Json]:
        job, status = (
            self._job,
            "incomplete" if self._response["incomplete_details"] else "completed",
        )
        yield from self._close_item(status)
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": job.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": job.prompt_tokens + job.reply_tokens,
        }
        yield self._event(status, response=self._response)

    def fail(self, error: ApiError) -> Json:
        fault = {"code": "server_error", "message": str(error)}
        return self._event("failed", response=self._response | {"status": "failed", "error": fault})

    def whole(self) -> Json:
        return self._response

    def _add_part(self, part: Part) -> Iterator[Json]:
        kind = "call" if part.kind == "arguments" else part.kind
        if part.kind == "call" or kind != self._kind:
            yield from self._close_item("completed")
            self._kind, self._text = kind, ""
            self._items.append(_new_item(part))
            yield self._item_event("output_item.added", item=self._items[-1])
            if kind != "call":
                yield self._content_event("content_part.added", part=self._content())
        if part.kind != "call":
            self._text += part.text
            yield self._text_event("delta", delta=part.text)

    def _close_item(self, status: str) -> Iterator[Json]:
        if not self._items:
            return
        item = self._items[-1]
        if self._kind == "call":
            item["arguments"] = self._text
            yield self._text_event("done", name=item["name"], arguments=self._text)
        else:
            item["content"] = [self._content()]
            yield self._text_event("done", text=self._text)
            yield self._content_event("content_part.done", part=self._content())
        item["status"] = status
        yield self._item_event("output_item.done", item=item)

    def _content(self) -> Json:
        content = {"type": _ITEMS[self._kind][1], "text": self._text}
        return content | {"annotations": [], "logprobs": []} if self._kind == "text" else content

    def _text_event(self, stage: str, **fields: object) -> Json:
        logprobs: Json = {"logprobs": []} if self._kind == "text" else {}
        return self._content_event(f"{_ITEMS[self._kind][1]}.{stage}", **fields, **logprobs)

    def _content_event(self, event: str, /, **fields: object) -> Json:
        place = {} if self._kind == "call" else {"content_index": 0}
        return self._item_event(event, item_id=self._items[-1]["id"], **place, **fields)

    def _item_event(self, event: str, /, **fields: object) -> Json:
        return self._event(event, output_index=len(self._items) - 1, **fields)

    def _event(self, event: str, /, **fields: object) -> Json:
        head = {"type": f"response.{event}", "sequence_number": next(self._numbers)}
        return head | deepcopy(fields)


def _new_item(part: Part) -> Json:
    item: Json = {"type": _ITEMS[part.kind][0], "status": "in_progress"}
    if part.kind == "call":
        return item | {
            "id": new_id("fc_"),
            "call_id": new_id("call_"),
            "name": part.text,
            "arguments": "",
        }
    if part.kind == "text":
        return item | {"id": new_id("msg_"), "role": "assistant", "content": []}
    return item | {"id": new_id("rs_"), "summary": [], "content": []}


def _messages(items: list[Json]) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items, but one message."""
    messages: Items[Json] = []

    def assistant(lacking: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or last.get(lacking):
            messages.append({"role": "assistant", "tool_calls": []})
        return messages[-1]

    for item in items:
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                assistant("content")["content"] = item.get("content")
            case "message" if item.get("role") in ROLES:
                messages.append({"role": item["role"], "content": item.get("content")})
            case "reasoning":
                thought = text_of(item.get("content") or item.get("summary") or "")
                assistant("content")["reasoning_content"] = thought or None
            case "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                assistant("")["tool_calls"].append(
                    {"id": item.get("call_id"), "function": function}
                )
            case "function_call_output":
                result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
                messages.append({"role": "tool", **result})
            case other:
                raise unsupported(
                    f"This input item ({str(other)[:40]})", "Send messages and calls."
                )
    return messages
