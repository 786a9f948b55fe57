"""`/v1/responses`."""

import itertools
import json
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import Field, PrivateAttr

from outsize.engine.handle import RequestHandle
from outsize.engine.outputs import CompletionOutput
from outsize.server import conversation
from outsize.server.budget import Account
from outsize.server.conversation import Conversation, Effort, ToolMode, Verbosity
from outsize.server.encoding import Json
from outsize.server.errors import ApiError, unsupported
from outsize.server.fields import Fields, GenerationRequest, Items, SchemaFormat
from outsize.server.protocols.openai import HARMLESS
from outsize.server.protocols.responses_tools import BUILT_IN, INPUT, SEARCH, ToolSet, flat_name
from outsize.server.replies import BlockReply
from outsize.server.response_store import ResponseStore, StoredTurn
from outsize.text.image_parts import MessageImages
from outsize.text.messages import arguments_object, text_of, tool_call
from outsize.text.parts import Part

# What `include` may ask for that does not arise here: reasoning is given in the clear.
_NEVER_GIVEN = (*BUILT_IN, "reasoning.encrypted_content")
_ECHOED = {"instructions", "max_tokens", "parallel_tool_calls", "previous_response_id"}
_PARSED_BYTES = 3  # For each byte of a stored conversation.
# For each kind of block: its item's type, and the name of its events.
_KINDS = {
    "reasoning": ("reasoning", "reasoning_text"),
    "text": ("message", "output_text"),
    "call": ("function_call", "function_call_arguments"),
}
# For each type of item: how its ids begin, and the fields of an empty one.
_ITEMS: dict[str, tuple[str, Json]] = {
    "reasoning": ("rs_", {"summary": [], "content": []}),
    "message": ("msg_", {"role": "assistant", "content": []}),
    "function_call": ("fc_", {"arguments": ""}),
    "custom_tool_call": ("ctc_", {"input": ""}),
    "tool_search_call": ("tsc_", {"arguments": {}}),
}


class _ResponsesToolChoice(Fields):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Json] | None = None


class _TextConfig(Fields):
    format: SchemaFormat = SchemaFormat(type="text")
    verbosity: Verbosity = "medium"


class _ReasoningConfig(Fields):
    harmless = ("summary", "generate_summary")  # The reasoning is given in full.
    neutral: ClassVar[Json] = {"mode": "standard"}
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class ResponsesRequest(GenerationRequest):
    """The body of `/v1/responses`."""

    # `max_tool_calls` counts only calls of built-in tools.
    harmless = (*{*HARMLESS} - {"store"}, "client_metadata", "max_tool_calls", "stream_options")
    neutral: ClassVar[Json] = {"background": False, "top_logprobs": 0, "truncation": "disabled"}
    input: str | Annotated[Items[Json], Field(max_length=4 * conversation.MAX_MESSAGES)]
    instructions: str | None = None
    include: Items[str] | None = None
    max_tokens: int | None = Field(default=None, alias="max_output_tokens")
    tools: Items[Json] | None = None
    tool_choice: ToolMode | _ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextConfig = _TextConfig()
    reasoning: _ReasoningConfig = _ReasoningConfig()
    previous_response_id: str | None = None
    store: bool = True
    _earlier: list[StoredTurn] = PrivateAttr(default_factory=list)
    _own_items: bytes = b""
    _responses: ResponseStore | None = None

    def recall(self, account: Account) -> None:
        given, responses = self.input, account.responses
        items: list[Json] = (
            [{"role": "user", "content": given}] if isinstance(given, str) else given
        )
        self._earlier = responses.conversation(self.previous_response_id or "")
        size = sum(turn.size for turn in self._earlier)
        account.charge(_PARSED_BYTES * size, "earlier turns")
        if self.store:
            self._responses, self._own_items = responses, json.dumps(items).encode()
        earlier = (json.loads(part) for turn in self._earlier for part in turn.items)
        self.input = [*itertools.chain.from_iterable(earlier), *items]

    def remember(self, response: Json) -> None:
        if self._responses:
            items = self._own_items, json.dumps(response["output"]).encode()
            turn = StoredTurn(response["id"], self.previous_response_id or None, items)
            self._responses.add([*self._earlier, turn])

    @cached_property
    def tool_set(self) -> ToolSet:
        return ToolSet(self.tools or [])

    def inputs(self, images: MessageImages | None = None) -> Conversation:
        chat = Conversation(
            tools=self.tool_set.listed,
            parallel_calls=self.parallel_tool_calls,
            effort=self.reasoning.effort,
            images=images,
        )
        given = self.input
        for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
            _add_item(chat, item, self.tool_set)
        if self.reasoning.context == "current_turn":
            last = max((at for at, m in enumerate(chat.messages) if m["role"] == "user"), default=0)
            for message in chat.messages[:last]:
                message.pop("reasoning_content", None)
        elif self.reasoning.context == "all_turns":
            chat.variables |= conversation.KEEP_REASONING
        chat.instruct(self.instructions, first=True)
        chat.instruct(conversation.VERBOSITY.get(self.text.verbosity))
        chat.instruct(self.text.format.description)
        if isinstance(choice := self.tool_choice, str):
            chat.tool_mode = choice
        elif choice.type == "allowed_tools":
            named = [tool for tool in choice.tools or () if "name" in tool]
            chat.tool_mode = choice.mode
            chat.callable_names = [str(flat_name(t["name"], t.get("namespace"))) for t in named]
        else:
            chat.force(str(flat_name(choice.name, choice.namespace)))
        return chat

    def sampling(self) -> Json:
        if not all(name.startswith(_NEVER_GIVEN) for name in self.include or ()):
            raise unsupported("include", "For logprobs, use chat completions.")
        return super().sampling() | {
            "structured_outputs": self.text.format.structure(),
            "thinking_token_budget": conversation.EFFORT_TOKENS.get(self.reasoning.effort),
        }


def _add_item(chat: Conversation, item: Json, tools: ToolSet) -> None:
    """An assistant's reasoning, text and calls are separate items, but one message."""
    messages, call_id = chat.messages, item.get("call_id")

    def assistant(lacking: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or last.get(lacking):
            messages.append({"role": "assistant", "tool_calls": []})
        return messages[-1]

    def call(name: object, arguments: object) -> None:
        name = flat_name(name, item.get("namespace"))
        assistant("")["tool_calls"].append(tool_call(call_id, name, arguments))

    match item.get("type") or "message":
        case "message" if item.get("role") == "assistant":
            assistant("content")["content"] = chat.marked(item.get("content"))
        case "message" if messages and messages[-1]["role"] == "tool" and _shows_media(item):
            messages[-1]["content"] += "\n" + chat.result_text(item["content"])
        case "message" if item.get("role") in conversation.ROLES:
            messages.append({"role": item["role"], "content": chat.marked(item.get("content"))})
        case "reasoning":
            thought = text_of(item.get("content") or item.get("summary") or "")
            assistant("content")["reasoning_content"] = thought or None
        case "function_call":
            call(item.get("name"), item.get("arguments"))
        case "custom_tool_call":
            call(item.get("name"), {INPUT: item.get("input")})
        case "tool_search_call":
            call(SEARCH, item.get("arguments"))
        case "function_call_output" | "custom_tool_call_output":
            chat.add_result(call_id, chat.result_text(item.get("output")))
        case "tool_search_output":
            chat.add_result(call_id, chat.load(tools.read(item.get("tools"))))
        case "additional_tools" if any(m["role"] == "assistant" for m in messages):
            text = chat.load(tools.read(item.get("tools")))
            messages.append({"role": "developer", "content": text})
        case "additional_tools":
            tools.add(item.get("tools") or [])
        case "web_search_call" | "image_generation_call":
            pass  # Another server ran them, and the text that follows has what came of it.
        case other:
            raise unsupported(f"This input item ({str(other)[:40]})", "Send messages and calls.")


def _shows_media(item: Json) -> bool:
    """Some agents hand over a tool's image in a message after its result."""
    content = item.get("content")
    return isinstance(content, list) and any(map(conversation.media_kind, content))


class ResponsesReply(BlockReply[ResponsesRequest]):
    """A response of output items, which also repeats some of the request's fields."""

    def __init__(self, body: ResponsesRequest, handle: RequestHandle) -> None:
        super().__init__(body, handle)
        self._numbers, self._reasoning_tokens = itertools.count(), 0
        params = handle.requests[0].params
        choice = body.model_dump(include={"tool_choice"}, exclude_unset=True)
        self._response: Json = {
            "id": self.new_id("resp_"),
            "object": "response",
            "created_at": handle.stamp.created,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": handle.model,
            "output": self._blocks,
            "metadata": {},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tool_choice": choice.get("tool_choice", "auto"),
            "tools": body.tool_set.echoed,
            **body.model_dump(include=_ECHOED, by_alias=True),
        }

    def start(self) -> Iterator[Json]:
        for name in "created", "in_progress":
            yield self._event(name, response=self._response)

    def add(self, delta: CompletionOutput) -> Iterator[Json]:
        yield from super().add(delta)
        self._reasoning_tokens += len(delta.token_ids) * (self._kind == "reasoning")

    def end(self) -> Iterator[Json]:
        status = "completed"
        if self.handle.outputs[0].finish_reason == "length":
            status = "incomplete"
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield from self._close(status) if self._blocks else ()
        prompt, cached, reply = self.handle.usage()
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": reply,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + reply,
        }
        self.body.remember(self._response)
        yield self._event(status, response=self._response)

    def fail(self, error: ApiError) -> Json:
        fault = {"code": "server_error", "message": str(error)}
        return self._event("failed", response=self._response | {"status": "failed", "error": fault})

    def whole(self) -> Json:
        return self._response

    def _open(self, part: Part) -> Iterator[Json]:
        item: Json = {"type": _KINDS[part.kind][0], "status": "in_progress"}
        if part.kind == "call":
            item |= self.body.tool_set.calls[part.text] | {"call_id": self.new_id("call_")}
        prefix, empty = _ITEMS[item["type"]]
        self._blocks.append(item | empty | {"id": self.new_id(prefix)})
        yield self._item_event("output_item.added", item=self._blocks[-1])
        if part.kind != "call":
            yield self._content_event("content_part.added", part=self._content())

    def _grow(self, text: str) -> Iterator[Json]:
        # The other kinds of call are taken out of their JSON once that is whole.
        if self._blocks[-1]["type"] == _KINDS[self._kind][0]:
            yield self._text_event("delta", delta=text)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        item = self._blocks[-1]
        if item["type"] == "custom_tool_call":
            item["input"] = text = str(arguments_object(self._text).get(INPUT, ""))
            yield self._content_event("custom_tool_call_input.delta", delta=text)
            yield self._content_event("custom_tool_call_input.done", input=text)
        elif item["type"] == "tool_search_call":
            item["arguments"] = arguments_object(self._text)
        elif self._kind == "call":
            item["arguments"] = self._text
            yield self._text_event("done", name=item["name"], arguments=self._text)
        else:
            item["content"] = [self._content()]
            yield self._text_event("done", text=self._text)
            yield self._content_event("content_part.done", part=self._content())
        item["status"] = status
        yield self._item_event("output_item.done", item=item)

    def _content(self) -> Json:
        content = {"type": _KINDS[self._kind][1], "text": self._text}
        return content | {"annotations": [], "logprobs": []} if self._kind == "text" else content

    def _text_event(self, stage: str, **fields: object) -> Json:
        logprobs: Json = {"logprobs": []} if self._kind == "text" else {}
        return self._content_event(f"{_KINDS[self._kind][1]}.{stage}", **fields, **logprobs)

    def _content_event(self, event: str, /, **fields: object) -> Json:
        place = {} if self._kind == "call" else {"content_index": 0}
        return self._item_event(event, item_id=self._blocks[-1]["id"], **place, **fields)

    def _item_event(self, event: str, /, **fields: object) -> Json:
        return self._event(event, output_index=len(self._blocks) - 1, **fields)

    def _event(self, event: str, /, **fields: object) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}
