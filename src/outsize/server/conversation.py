"""The one form that every chat protocol's messages and tools are put into."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from outsize.errors import ContextError, InputError
from outsize.reporting.progress import log
from outsize.server.encoding import Json
from outsize.text.chat import ChatTemplate, Prompt
from outsize.text.grammar import Grammar
from outsize.text.image_parts import MessageImages, is_image
from outsize.text.messages import text_of, with_instructions
from outsize.text.tools import MAX_TOOLS, AllowedCalls, Tool

MAX_MESSAGES = 8192
ROLES = ("system", "developer", "user", "assistant", "tool")
ToolMode = Literal["none", "auto", "required"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
EFFORT_TOKENS: dict[Effort | None, int] = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
VERBOSITY = {"low": "Keep your answers short.", "high": "Give full and detailed answers."}
# Templates drop the reasoning of earlier turns. Those that can keep it have these switches.
KEEP_REASONING = {
    **dict.fromkeys(("preserve_thinking", "keep_past_thinking"), True),
    **dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), False),
}
_NO_TOOL = "No tool found."
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("document", "file", "input_file"), "file"),
    **dict.fromkeys(("audio", "input_audio"), "audio"),
}


@dataclass(kw_only=True)
class Conversation:
    """Messages in OpenAI's form, the tools that may be called, and options for the template."""

    messages: list[Json] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)  # Described at the start of the prompt.
    loaded_tools: dict[str, Tool] = field(default_factory=dict)  # Described in the messages.
    tool_mode: ToolMode = "auto"
    callable_names: Sequence[str] | None = None  # None is all the tools.
    parallel_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    effort: Effort | None = None
    variables: Json = field(default_factory=dict)
    images: MessageImages | None = None  # If the model takes them. Messages have their marks.

    def instruct(self, text: str | None, first: bool = False) -> None:
        """Adds to the system message."""
        self.messages = with_instructions(self.messages, text, first)

    def add_result(self, call_id: object, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def marked(self, content: object) -> object:
        """A message's content, with marks for its images if the model takes them."""
        return content if self.images is None else self.images.marked(content)

    def stand_in(self, part: object) -> str | None:
        """The text for an image or a file in a tool's result: a mark, or else a placeholder.

        A tool returns one unasked, so refusing it would end the agent's task.
        """
        if self.images is not None and isinstance(part, Mapping) and is_image(part):
            return self.images.mark(part)
        reads = "only text" if self.images is None else "only text and images"
        return (kind := media_kind(part)) and f"[{kind} left out: this model reads {reads}]"

    def result_text(self, content: object) -> str:
        """The text of a tool's result."""
        if isinstance(content, list):
            seen = self.images is not None
            content = [x if seen and is_image(x) else self.stand_in(x) or x for x in content]
        return text_of(self.marked(content) or "")

    def load(self, tools: Sequence[Tool]) -> str:
        """Makes deferred tools callable, and gives the text that describes them.

        That goes where they are loaded, so the prompt before it stays the same.
        """
        self.loaded_tools |= {tool.name: tool for tool in tools}
        lines = [json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools]
        return "\n".join(["You can now call these tools too:", *lines]) if lines else _NO_TOOL

    def force(self, name: str) -> None:
        """Asks for just one call, of this tool."""
        self.tool_mode, self.callable_names, self.parallel_calls = "required", [name], False

    def render(self, template: ChatTemplate, longest_text: int, context: int) -> Prompt:
        """The prompt. One that is too long is refused first, as rendering cannot be stopped."""
        if len(self.messages) > MAX_MESSAGES:
            raise InputError(f"There may be up to {MAX_MESSAGES:,} messages.")
        tools = [tool.for_template() for tool in self.tools]
        if (chars := sum(_lengths([self.messages, tools, self.variables], 0))) > longest_text:
            raise ContextError(
                f"The prompt has about {chars:,} characters, over the limit of {longest_text:,}. "
                "Shorten it, or raise --request-memory.",
                *(max(chars // 4, context + 1), context),
            )
        effort = {"enable_thinking": self.effort != "none", "reasoning_effort": self.effort}
        return template.prompt(
            self.messages,
            self.images,
            tools=[] if self.tool_mode == "none" else tools,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            variables=(effort if self.effort else {}) | self.variables,
        )

    def allowed_calls(self, template: ChatTemplate, answer: Grammar | None) -> AllowedCalls | None:
        """The calls that the reply may make. `answer` is the grammar of one that makes none."""
        tools = {tool.name: tool for tool in self.tools}
        if len(tools) < len(self.tools) or len(tools) + len(self.loaded_tools) > MAX_TOOLS:
            raise InputError(f"There may be up to {MAX_TOOLS} tools, each with its own name.")
        tools |= self.loaded_tools
        names = list(tools) if self.callable_names is None else self.callable_names
        if unknown := [name for name in names if name not in tools]:
            raise InputError(f"tool_choice names {unknown[0][:140]!r}, which is not in tools.")
        required = self.tool_mode == "required"
        if required and not names:
            raise InputError("tool_choice requires a call, but there are no tools.")
        if self.tool_mode == "none" or not names:
            return None
        chosen = [tools[name] for name in dict.fromkeys(names)]
        return AllowedCalls(template.format.calls, chosen, required, self.parallel_calls, answer)


def media_kind(part: object) -> str | None:
    """Whether a part is an image, a file or audio."""
    return _MEDIA.get(str(part.get("type"))) if isinstance(part, Mapping) else None


@functools.lru_cache(64)  # An agent sends the same tools with every request.
def warn_left_out(kind: str) -> None:
    log.warning("A tool of type %a is left out of requests: Outsize cannot run it.", kind)


def _lengths(value: object, depth: int) -> Iterator[int]:
    """The lengths of a value's parts as a template may write them, with indents."""
    yield 4 * depth + (len(value) if isinstance(value, str) else 4)
    if isinstance(value, Mapping):
        yield sum(map(len, value))
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield sum(_lengths(item, depth + 1))
