"""The request of `/v1/responses`. Nothing is stored, so a client sends the whole conversation."""

from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from outsize.server import conversation
from outsize.server.conversation import Conversation, Effort, ToolMode, Verbosity, result_text
from outsize.server.encoding import Json
from outsize.server.errors import unsupported
from outsize.server.fields import MAX_MESSAGES, Fields, GenerationRequest, Items, SchemaFormat
from outsize.server.protocols.openai import HARMLESS
from outsize.server.protocols.responses_tools import BUILT_IN, INPUT, SEARCH, ToolSet, flat_name
from outsize.text.messages import text_of, tool_call

# What `include` may ask for that does not arise here: reasoning is given in the clear.
_NEVER_GIVEN = (*BUILT_IN, "reasoning.encrypted_content")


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
    harmless = (*HARMLESS, "client_metadata", "max_tool_calls", "stream_options")
    neutral: ClassVar[Json] = {"background": False, "top_logprobs": 0, "truncation": "disabled"}
    input: str | Annotated[Items[Json], Field(max_length=4 * MAX_MESSAGES)]
    instructions: str | None = None
    include: Items[str] | None = None
    max_tokens: int | None = Field(default=None, alias="max_output_tokens")
    tools: Items[Json] | None = None
    tool_choice: ToolMode | _ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextConfig = _TextConfig()
    reasoning: _ReasoningConfig = _ReasoningConfig()

    @cached_property
    def tool_set(self) -> ToolSet:
        return ToolSet(self.tools or [])

    def inputs(self) -> Conversation:
        chat = Conversation(
            tools=self.tool_set.listed,
            parallel_calls=self.parallel_tool_calls,
            effort=self.reasoning.effort,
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
            assistant("content")["content"] = item.get("content")
        case "message" if messages and messages[-1]["role"] == "tool" and _shows_media(item):
            messages[-1]["content"] += "\n" + result_text(item["content"])
        case "message" if item.get("role") in conversation.ROLES:
            messages.append({"role": item["role"], "content": item.get("content")})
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
            chat.add_result(call_id, result_text(item.get("output")))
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
    return isinstance(content, list) and any(map(conversation.placeholder, content))
