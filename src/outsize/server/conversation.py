"""A chat in any protocol: its prompt, what its reply may say, and how that is read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from outsize.engine.engine import Engine
from outsize.engine.params import SamplingParams
from outsize.engine.request import Request
from outsize.errors import InputError
from outsize.text.calls.grammar import call_grammar
from outsize.text.chat import ChatTemplate, Message, Prompt
from outsize.text.grammar import Grammar, Thinking
from outsize.text.harmony import grammar as harmony
from outsize.text.harmony.parts import HarmonyParser
from outsize.text.parts import MarkerParser
from outsize.text.tools import MAX_TOOLS, Calls, Tool

Splitter = MarkerParser | HarmonyParser
ToolMode = Literal["none", "auto", "required"]


@dataclass
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_mode: ToolMode = "auto"
    callable_names: Sequence[str] | None = None  # None is all the tools.
    parallel_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    loaded_tools: Sequence[Tool] = ()  # Callable too, but described in the messages.

    def force(self, name: str) -> None:
        """Asks for just one call, of this tool."""
        self.tool_mode, self.callable_names, self.parallel_calls = "required", [name], False

    def render(self, template: ChatTemplate) -> Prompt:
        return template.prompt(
            self.messages,
            tools=[] if self.tool_mode == "none" else [tool.for_template() for tool in self.tools],
            add_generation_prompt=self.add_generation_prompt and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            variables=self.variables,
        )

    def prepare(
        self, engine: Engine, params: SamplingParams, **options: Any
    ) -> tuple[Request, Callable[[], Splitter]]:
        """The engine's request, and what makes a splitter for each of its choices."""
        calls = self._calls(engine.template, params)
        _, tokens, thinking = self.render(engine.template)
        shown = engine.template.marker_ids if calls else ()
        grammar = self._grammar(thinking, calls, params)
        request = engine.intake.prepare(
            tokens, params, thinking=thinking, grammar=grammar, shown_tokens=shown, **options
        )
        if thinking.has_channels:
            structured = params.structured_outputs is not None
            return request, partial(HarmonyParser, thinking, calls, structured)
        return request, partial(MarkerParser, thinking, calls)

    def _calls(self, template: ChatTemplate, params: SamplingParams) -> Calls | None:
        tools = {tool.name: tool for tool in self.tools}
        if len(tools) < len(self.tools) or len(tools) + len(self.loaded_tools) > MAX_TOOLS:
            raise InputError(f"There may be up to {MAX_TOOLS} tools, each with its own name.")
        tools |= {tool.name: tool for tool in self.loaded_tools}
        names = list(tools) if self.callable_names is None else self.callable_names
        if unknown := [name for name in names if name not in tools]:
            raise InputError(f"tool_choice names {unknown[0][:140]!r}, which is not in tools.")
        if self.tool_mode == "required" and not names:
            raise InputError("tool_choice requires a call, but there are no tools.")
        if self.tool_mode == "none" or not names:
            return None
        return Calls(
            template.call_format,
            [tools[name] for name in dict.fromkeys(names)],
            self.tool_mode == "required",
            self.parallel_calls,
            params.structured_outputs.as_grammar() if params.structured_outputs else None,
        )

    def _grammar(
        self, thinking: Thinking, calls: Calls | None, params: SamplingParams
    ) -> Grammar | None:
        """None leaves it to `params`."""
        if not thinking.has_channels:
            return call_grammar(calls, thinking.markers) if calls else None
        if calls:
            return harmony.call_grammar(calls)
        # Earlier calls may tempt the model to another, which would leave the reply with no answer.
        return harmony.ANY_ANSWER if self.tools and not params.structured_outputs else None


def plain_splitter() -> Splitter:
    """For a reply with neither reasoning nor calls."""
    return MarkerParser(Thinking.NEVER, None)
