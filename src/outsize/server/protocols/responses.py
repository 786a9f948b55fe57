"""`/v1/responses`, without stored state: a client sends the whole conversation each time."""

from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from outsize.server.conversation import Conversation, ToolMode
from outsize.server.costs import MAX_MESSAGES
from outsize.server.encoding import Json
from outsize.server.errors import unsupported
from outsize.server.processor import GenerationRequest, PreparedRequest
from outsize.server.protocols.agents import (
    KEEP_REASONING,
    VERBOSITY,
    Verbosity,
    definitions,
    placeholder,
    result_text,
)
from outsize.server.protocols.chat import ROLES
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
from outsize.server.protocols.openai import HARMLESS
from outsize.server.protocols.responses_reply import ResponsesReply
from outsize.server.protocols.responses_tools import BUILT_IN, INPUT, SEARCH, Toolbox, flat_name
from outsize.server.transport import Reply
from outsize.text.chat import text_of, with_instructions

# What `include` may ask for that does not arise here: reasoning is given in the clear.
_NEVER_GIVEN = (*BUILT_IN, "reasoning.encrypted_content")


class ToolChoice(Fields):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Json] | None = None


class TextConfig(Fields):
    format: SchemaFormat = SchemaFormat.model_validate({"type": "text"})
    verbosity: Verbosity = "medium"


class Reasoning(Fields):
    harmless = ("summary", "generate_summary")  # The reasoning is given in full.
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"mode": ("standard",)}
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class ResponsesBody(Body):
    # `max_tool_calls` counts only calls of built-in tools.
    harmless = (*HARMLESS, "client_metadata", "max_tool_calls", "stream_options")
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {
        "background": (False,),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
    input: str | Annotated[Items[Json], Field(max_length=4 * MAX_MESSAGES)]
    instructions: str | None = None
    include: Items[str] | None = None
    max_output_tokens: int | None = None
    tools: Objects[Json] | None = None
    tool_choice: ToolMode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools or [])

    def ask(self) -> GenerationRequest:
        if not all(name.startswith(_NEVER_GIVEN) for name in self.include or ()):
            raise unsupported("include", "For logprobs, use chat completions.")
        own = {
            "max_tokens": self.max_output_tokens,
            "structured_outputs": self.text.format.structure(),
            "thinking_token_budget": effort_budget(self.reasoning.effort),
        }
        return GenerationRequest(
            self.model, self._conversation(), self.sampling() | own, self.priority
        )

    def reply(self, job: PreparedRequest) -> Reply:
        choice, functions = self.tool_choice, {"parameters": None, "strict": False}
        echoed = self.model_dump(
            include={"instructions", "max_output_tokens", "parallel_tool_calls"}
        )
        echoed["tool_choice"] = (
            choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True)
        )
        echoed["tools"] = [
            functions | tool if tool["type"] == "function" else tool
            for tool in self.toolbox.declared
        ]
        return ResponsesReply(job, self.toolbox, echoed)

    def _conversation(self) -> Conversation:
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        messages = _messages(items, self.toolbox)
        if self.reasoning.context == "current_turn":
            last = max((at for at, m in enumerate(messages) if m["role"] == "user"), default=0)
            for message in messages[:last]:
                message.pop("reasoning_content", None)
        messages = with_instructions(messages, self.instructions, first=True)
        for text in VERBOSITY.get(self.text.verbosity), self.text.format.description:
            messages = with_instructions(messages, text)
        kept = KEEP_REASONING if self.reasoning.context == "all_turns" else {}
        chat = Conversation(
            messages,
            self.toolbox.listed,
            parallel_calls=self.parallel_tool_calls,
            variables=effort_variables(self.reasoning.effort) | kept,
            loaded_tools=list(self.toolbox.loaded.values()),
        )
        if isinstance(choice := self.tool_choice, str):
            chat.tool_mode = choice
        elif choice.type == "allowed_tools":
            named = [tool for tool in choice.tools or () if "name" in tool]
            chat.tool_mode = choice.mode
            chat.callable_names = [str(flat_name(t["name"], t.get("namespace"))) for t in named]
        else:
            chat.force(str(flat_name(choice.name, choice.namespace)))
        return chat


def _messages(items: list[Json], toolbox: Toolbox) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items, but one message."""
    messages: list[Json] = []

    def assistant(lacking: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or last.get(lacking):
            messages.append({"role": "assistant", "tool_calls": []})
        return messages[-1]

    def call(item: Json, name: object, arguments: object) -> None:
        function = {"name": flat_name(name, item.get("namespace")), "arguments": arguments}
        assistant("")["tool_calls"].append({"id": item.get("call_id"), "function": function})

    def result(item: Json, text: str) -> None:
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": text})

    for item in items:
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                assistant("content")["content"] = item.get("content")
            case "message" if messages and messages[-1]["role"] == "tool" and _shows_media(item):
                messages[-1]["content"] += "\n" + result_text(item["content"])
            case "message" if item.get("role") in ROLES:
                messages.append({"role": item["role"], "content": item.get("content")})
            case "reasoning":
                thought = text_of(item.get("content") or item.get("summary") or "")
                assistant("content")["reasoning_content"] = thought or None
            case "function_call":
                call(item, item.get("name"), item.get("arguments"))
            case "custom_tool_call":
                call(item, item.get("name"), {INPUT: item.get("input")})
            case "tool_search_call":
                call(item, SEARCH, item.get("arguments"))
            case "function_call_output" | "custom_tool_call_output":
                result(item, result_text(item.get("output")))
            case "tool_search_output":
                result(item, definitions(toolbox.load(item.get("tools"))))
            case "additional_tools" if any(m["role"] == "assistant" for m in messages):
                text = definitions(toolbox.load(item.get("tools")))
                messages.append({"role": "developer", "content": text})
            case "additional_tools":
                toolbox.add(item.get("tools") or [])
            case "web_search_call" | "image_generation_call":
                pass  # Another server ran them, and the text that follows has what came of it.
            case other:
                raise unsupported(
                    f"This input item ({str(other)[:40]})", "Send messages and calls."
                )
    return messages


def _shows_media(item: Json) -> bool:
    """Some agents hand over a tool's image in a message after its result."""
    return isinstance(item.get("content"), list) and any(map(placeholder, item["content"]))
