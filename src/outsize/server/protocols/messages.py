"""Anthropic's `/v1/messages`."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from outsize.errors import InputError
from outsize.server.conversation import Conversation, ToolMode
from outsize.server.encoding import Json
from outsize.server.errors import unsupported
from outsize.server.processor import GenerationRequest, PreparedRequest
from outsize.server.protocols.agents import (
    KEEP_REASONING,
    definitions,
    placeholder,
    result_text,
    warn_left_out,
)
from outsize.server.protocols.fields import (
    Body,
    Effort,
    Fields,
    Items,
    Objects,
    SchemaFormat,
    effort_budget,
    effort_variables,
)
from outsize.server.protocols.messages_reply import MessagesReply, reasoning_in
from outsize.server.transport import Reply
from outsize.text.chat import text_of, with_instructions
from outsize.text.tools import Tool

# Claude Code's note to Anthropic's servers. It changes with every request, ahead of all the rest.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
# The tools that Anthropic runs, or whose use only its own models know, have dated types.
_BUILT_IN = re.compile(r"\w{1,40}_\d{8}|tool_search_tool_\w{1,20}|mcp_toolset")
_REMINDER = "<system-reminder>"
_MODES: dict[str, ToolMode] = {"any": "required", "tool": "required", "none": "none"}


class OutputConfig(Fields):
    effort: Effort | None = None
    format: SchemaFormat | None = None


class TurnConfig(Fields):
    effort: Effort | None = None


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Objects[Json] = ""
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()

    @property
    def blocks(self) -> list[Json]:
        content = self.content
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ClientTool(Fields):
    harmless = ("cache_control", "eager_input_streaming")
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"allowed_callers": (["direct"],)}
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


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thought(Fields):
    harmless = ("block_binding",)  # A thinking block is valid after any prefix.
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class KeepThinking(Fields):
    """The one edit that drops nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Fields):
    edits: Objects[KeepThinking] | None = None


class MessagesBody(Body):
    harmless = ("cache_control", "diagnostics", "inference_geo", "metadata", "service_tier")
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"speed": ("standard",)}
    messages: Annotated[Objects[Turn], Field(min_length=1)]
    system: str | Objects[Json] = ""
    max_tokens: int | None = None
    stop_sequences: Items[str] | None = None
    tools: Objects[Json] | None = None
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thought | None = None
    output_config: OutputConfig = OutputConfig.model_validate({})
    context_management: ContextManagement = ContextManagement()

    @property
    def effort(self) -> Effort | None:
        """A system message may change it."""
        changes = (turn.output_config.effort for turn in reversed(self.messages))
        return next(filter(None, changes), self.output_config.effort)

    def conversation(self) -> Conversation:
        tools, choice = _Tools(self.tools or [], self.tool_choice.name), self.tool_choice
        messages = [message for turn in self._shown_turns() for message in _messages(turn, tools)]
        system = _BILLING_LINE.sub("", text_of(self.system))
        messages = with_instructions(messages, system, first=True)
        if self.output_config.format:
            messages = with_instructions(messages, self.output_config.format.description)
        variables = effort_variables(self.effort)
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        chat = Conversation(
            messages,
            tools.listed,
            _MODES.get(choice.type, "auto"),
            parallel_calls=not choice.disable_parallel_tool_use,
            continue_final_message=self.messages[-1].role == "assistant",
            variables=variables | (KEEP_REASONING if self.context_management.edits else {}),
            loaded_tools=list(tools.loaded.values()),
        )
        if choice.type == "tool":
            chat.force(choice.name)
        return chat

    def ask(self) -> GenerationRequest:
        config, budget = self.output_config, effort_budget(self.effort)
        if self.thinking and self.thinking.type != "adaptive":
            budget = self.thinking.budget_tokens if self.thinking.type == "enabled" else 0
        own = {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "structured_outputs": config.format and config.format.structure(),
            "thinking_token_budget": budget,
        }
        return GenerationRequest(
            self.model, self.conversation(), self.sampling() | own, self.priority
        )

    def reply(self, job: PreparedRequest) -> Reply:
        return MessagesReply(job, not self.thinking or self.thinking.display == "summarized")

    def _shown_turns(self) -> list[Turn]:
        turns = list(enumerate(self.messages))
        last = max((place for place, turn in turns if turn.role == "user"), default=0)
        return [turn for place, turn in turns if turn.clear_at == "never" or place > last]


class _Tools:
    """A deferred tool is left out of the prompt until a result refers to it."""

    def __init__(self, declared: list[Json], forced: str) -> None:
        kinds = [str(tool.get("type")) for tool in declared]
        for kind in filter(_BUILT_IN.fullmatch, kinds):
            warn_left_out(kind)
        own = [
            ClientTool.model_validate(tool)
            for tool, kind in zip(declared, kinds, strict=True)
            if not _BUILT_IN.fullmatch(kind)
        ]
        # If Anthropic was to search for them, nothing here would load them.
        findable = not any(kind.startswith("tool_search_tool") for kind in kinds)
        self.listed = [
            tool.as_tool()
            for tool in own
            if not (tool.defer_loading and findable) or tool.name == forced
        ]
        self.loaded: dict[str, Tool] = {}
        self._known = {tool.name: tool for tool in own}

    def load(self, name: object) -> str:
        """Gives the text that tells the model of it. A client may since have lost the tool."""
        if not isinstance(name, str):
            raise InputError("A tool_reference needs the tool's name.")
        if name not in self._known:
            return definitions([])
        if name in self.loaded:
            return f"You can call {name}."
        self.loaded[name] = self._known[name].as_tool()
        return definitions([self.loaded[name]])


def _messages(turn: Turn, tools: _Tools) -> Iterator[Json]:
    """In OpenAI's form, where each tool result is a message."""
    results: list[Json] = []
    texts, thoughts, calls = [], [], []
    for block in turn.blocks:
        match block:
            case {"type": "tool_result"}:
                result = {"role": "tool", "tool_call_id": block.get("tool_use_id")}
                results.append(result | {"content": _result_text(block, tools)})
            # As a turn of the user's, these would make templates drop the reasoning before them.
            case {"type": "text", "text": str(text)} if results and text.startswith(_REMINDER):
                results[-1]["content"] += "\n\n" + text
            case _ if results and (text := placeholder(block) or ""):
                results[-1]["content"] += "\n" + text
            case {"type": "text"}:
                texts += [block] * (turn.role != "system" or block.get("text") != "")
            case {"type": "thinking"}:
                thoughts.append(reasoning_in(block))
            case {"type": "redacted_thinking"}:
                pass  # Only the server that made it can read it.
            case {"type": "tool_use"}:
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "function": function})
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": name}}:
                texts.append({"text": tools.load(name)})
            case _:
                kind = str(block.get("type"))[:40]
                raise unsupported(f"Content of type {kind}", "Send text only.")
    yield from results
    if texts or thoughts or calls:
        yield {
            "role": turn.role,
            "content": text_of(texts),
            "reasoning_content": text_of(thoughts) or None,
            "tool_calls": calls,
        }


def _result_text(block: Json, tools: _Tools) -> str:
    if isinstance(content := block.get("content"), list):
        content = [
            tools.load(part.get("tool_name"))
            if isinstance(part, dict) and part.get("type") == "tool_reference"
            else part
            for part in content
        ]
    return "Error: " * bool(block.get("is_error")) + result_text(content)
