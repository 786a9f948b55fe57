"""Anthropic's `/v1/messages`."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from outsize.engine.handle import RequestHandle
from outsize.errors import InputError
from outsize.server import conversation
from outsize.server.conversation import Conversation, Effort, ToolMode
from outsize.server.encoding import Json
from outsize.server.errors import unsupported
from outsize.server.fields import Fields, GenerationRequest, Items, Objects, SchemaFormat
from outsize.server.replies import BlockReply
from outsize.text.image_parts import MessageImages
from outsize.text.messages import text_of, tool_call
from outsize.text.parts import Part
from outsize.text.tools import Tool

_SIGNATURE_PREFIX = "outsize:"  # Of a thinking block whose signature holds its hidden text.
# Claude Code's note to Anthropic's servers. It changes with every request, ahead of all the rest.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
# The tools that Anthropic runs, or whose use only its own models know, have dated types.
_BUILT_IN = re.compile(r"\w{1,40}_\d{8}|tool_search_tool_\w{1,20}|mcp_toolset")
_REMINDER = "<system-reminder>"
_MODES: dict[str, ToolMode] = {"any": "required", "tool": "required", "none": "none"}
# For each kind of block: an empty one, the type of its deltas, and their field.
_BLOCKS: dict[str, tuple[Json, str, str]] = {
    "reasoning": ({"type": "thinking", "thinking": "", "signature": ""}, "thinking", "thinking"),
    "text": ({"type": "text", "text": ""}, "text", "text"),
    "call": ({"type": "tool_use", "input": {}}, "input_json", "partial_json"),
}


class _EffortConfig(Fields):
    effort: Effort | None = None


class _OutputConfig(_EffortConfig):
    format: SchemaFormat = SchemaFormat(type="text")


class _InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Objects[Json] = ""
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _EffortConfig = _EffortConfig()


class _ClientTool(Fields):
    harmless = ("cache_control", "eager_input_streaming")
    neutral: ClassVar[Json] = {"allowed_callers": ["direct"]}
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    input_examples: Objects[Json] | None = None
    strict: bool = False
    defer_loading: bool = False

    def as_tool(self) -> Tool:
        examples = [json.dumps(each, ensure_ascii=False) for each in self.input_examples or ()]
        description = "\nFor example: ".join([self.description, *examples])
        return Tool(self.name, description, self.input_schema, self.strict)


class _MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Fields):
    harmless = ("block_binding",)  # A thinking block is valid after any prefix.
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class _KeepThinking(Fields):
    """The one edit that drops nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class _ContextManagement(Fields):
    edits: Objects[_KeepThinking] | None = None


class MessagesRequest(GenerationRequest):
    """The body of `/v1/messages`, and of its `count_tokens`."""

    harmless = ("cache_control", "diagnostics", "inference_geo", "metadata", "service_tier")
    neutral: ClassVar[Json] = {"speed": "standard"}
    messages: Annotated[Objects[_InputMessage], Field(min_length=1)]
    system: str | Objects[Json] = ""
    max_tokens: int | None = None
    stop: Items[str] | None = Field(default=None, alias="stop_sequences")
    tools: Objects[Json] | None = None
    tool_choice: _MessagesToolChoice = _MessagesToolChoice(type="auto")
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    context_management: _ContextManagement = _ContextManagement()

    @property
    def effort(self) -> Effort | None:
        """The last that is given, since a system message may change it."""
        changes = (message.output_config.effort for message in reversed(self.messages))
        return next(filter(None, changes), self.output_config.effort)

    def inputs(self, images: MessageImages | None = None) -> Conversation:
        chat = Conversation(
            tool_mode=_MODES.get(self.tool_choice.type, "auto"),
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            continue_final_message=self.messages[-1].role == "assistant",
            effort=self.effort,
            variables=dict(conversation.KEEP_REASONING) if self.context_management.edits else {},
            images=images,
        )
        if self.thinking:
            chat.variables["enable_thinking"] = self.thinking.type != "disabled"
        if self.tool_choice.type == "tool":
            chat.force(self.tool_choice.name)
        reader = _BlockReader(chat, self.tools or [], self.tool_choice.name)
        last = max((at for at, each in enumerate(self.messages) if each.role == "user"), default=0)
        for at, message in enumerate(self.messages):
            if message.clear_at == "never" or at > last:
                reader.add(message.role, message.content)
        chat.instruct(_BILLING_LINE.sub("", text_of(self.system)), first=True)
        chat.instruct(self.output_config.format.description)
        return chat

    def sampling(self) -> Json:
        budget = conversation.EFFORT_TOKENS.get(self.effort)
        if self.thinking and self.thinking.type != "adaptive":
            budget = self.thinking.budget_tokens if self.thinking.type == "enabled" else 0
        own = {"structured_outputs": self.output_config.format.structure()}
        return super().sampling() | own | {"thinking_token_budget": budget}


class _BlockReader:
    """Puts tools and content blocks into a conversation.

    A deferred tool is left out of the prompt until a block refers to it.
    """

    def __init__(self, chat: Conversation, declared: list[Json], forced: str) -> None:
        self._chat = chat
        self._tools: dict[str, _ClientTool] = {}
        # If Anthropic was to search for them, nothing here would load them.
        findable = not any(str(t.get("type")).startswith("tool_search_tool") for t in declared)
        for given in declared:
            if _BUILT_IN.fullmatch(kind := str(given.get("type"))):
                conversation.warn_left_out(kind)
                continue
            tool = _ClientTool.model_validate(given)
            self._tools[tool.name] = tool
            if not (tool.defer_loading and findable) or tool.name == forced:
                chat.tools.append(tool.as_tool())

    def add(self, role: str, content: str | list[Json]) -> None:
        """Each tool result becomes a message, and the other blocks become one after them."""
        messages, has_result = self._chat.messages, False
        texts, thoughts, calls = [], [], []
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            match block:
                case {"type": "tool_result"}:
                    self._chat.add_result(block.get("tool_use_id"), self._result_text(block))
                    has_result = True
                # As a user's turn, these would make templates drop the reasoning before them.
                case {"type": "text", "text": str(t)} if has_result and t.startswith(_REMINDER):
                    messages[-1]["content"] += "\n\n" + t
                case _ if has_result and (text := self._chat.stand_in(block)):
                    messages[-1]["content"] += "\n" + text
                case {"type": "text"}:
                    texts += [block] * (role != "system" or block.get("text") != "")
                case {"type": "image"} if self._chat.images is not None:
                    texts.append(block)
                case {"type": "thinking"}:
                    thoughts.append(_reasoning(block))
                case {"type": "redacted_thinking"}:
                    pass  # Only the server that made it can read it.
                case {"type": "tool_use"}:
                    calls.append(tool_call(block.get("id"), block.get("name"), block.get("input")))
                case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": name}}:
                    texts.append({"text": self._load(name)})
                case _:
                    kind = str(block.get("type"))[:40]
                    taken = "text only" if self._chat.images is None else "text and images"
                    raise unsupported(f"Content of type {kind}", f"Send {taken}.")
        if texts or thoughts or calls:
            text = text_of(self._chat.marked(texts))
            message = {"role": role, "content": text, "tool_calls": calls}
            messages.append(message | {"reasoning_content": text_of(thoughts) or None})

    def _result_text(self, block: Json) -> str:
        if isinstance(content := block.get("content"), list):
            content = [
                self._load(part.get("tool_name"))
                if isinstance(part, dict) and part.get("type") == "tool_reference"
                else part
                for part in content
            ]
        return "Error: " * bool(block.get("is_error")) + self._chat.result_text(content)

    def _load(self, name: object) -> str:
        """Gives the text that tells the model of a tool. The client may since have lost it."""
        if not isinstance(name, str):
            raise InputError("A tool_reference needs the tool's name.")
        if name in self._chat.loaded_tools:
            return f"You can call {name}."
        return self._chat.load([self._tools[name].as_tool()] if name in self._tools else [])


def _reasoning(block: Json) -> object:
    """The text of a thinking block that comes back. Another server's signature says nothing."""
    if (signature := str(block.get("signature"))).startswith(_SIGNATURE_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_SIGNATURE_PREFIX)).decode()
    return block.get("thinking")


class MessagesReply(BlockReply[MessagesRequest]):
    """A message of content blocks. Hidden reasoning travels in its block's signature."""

    def __init__(self, body: MessagesRequest, handle: RequestHandle) -> None:
        super().__init__(body, handle)
        is_shown = not body.thinking or body.thinking.display == "summarized"
        self._hidden = None if is_shown else "reasoning"  # The kind of block.
        self._head = {"id": self.new_id("msg_"), "type": "message", "role": "assistant"}
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def end(self) -> Iterator[Json]:
        yield from self._close() if self._blocks else ()
        (output,) = self.handle.outputs
        if output.finish_reason == "length":
            self._ending["stop_reason"] = "max_tokens"
        elif isinstance(output.stop_reason, str):
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        else:
            called = any(block["type"] == "tool_use" for block in self._blocks)
            self._ending["stop_reason"] = "tool_use" if called else "end_turn"
        yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        message = {**self._head, "model": self.handle.model, "content": self._blocks}
        return message | self._ending | {"usage": self._usage()}

    def _open(self, part: Part) -> Iterator[Json]:
        call = {"id": self.new_id("toolu_"), "name": part.text} if part.kind == "call" else {}
        self._blocks.append(_BLOCKS[part.kind][0] | call)
        yield self._event("start", content_block=self._blocks[-1])

    def _grow(self, text: str) -> Iterator[Json]:
        if self._kind != self._hidden:
            _, kind, field = _BLOCKS[self._kind]
            yield self._event("delta", delta={"type": f"{kind}_delta", field: text})

    def _close(self) -> Iterator[Json]:
        block = self._blocks[-1]
        if self._kind == "call":
            with suppress(ValueError, RecursionError):  # It may have been cut off.
                block["input"] = json.loads(self._text)
        elif self._kind == self._hidden:
            signature = _SIGNATURE_PREFIX + base64.b64encode(self._text.encode()).decode()
            block["signature"] = signature
            yield self._event("delta", delta={"type": "signature_delta", "signature": signature})
        else:
            block[block["type"]] = self._text
        yield self._event("stop")

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _usage(self) -> Json:
        prompt, cached, reply = self.handle.usage()
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply,
        }
