"""How each family of templates writes tool calls, and the grammar that holds a reply to it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from outsize.errors import InputError
from outsize.text.grammar import ANY_TEXT, Grammar, any_of, json_rule, literal
from outsize.text.tagged import Tags

MAX_TOOLS = 512
NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
MARKERS = (
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|tool_call|>",
    "<|python_tag|>",
    *(f"<{end}arg_{name}>" for name in ("key", "value") for end in ("", "/")),
)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: Mapping[str, Any] | None
    strict: bool = False

    def __post_init__(self) -> None:
        if not NAME.fullmatch(self.name):
            raise InputError(
                f"The tool name {self.name[:140]!r} must be 1 to 128 letters, digits, or _ . -"
            )

    def for_template(self) -> dict[str, Any]:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {
            "name": self.name,
            "description": self.description or "",
            "parameters": parameters,
        }
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class CallFormat:
    """Calls are: marker, first, name, middle, arguments, (between, name, ...)*, last."""

    markers: tuple[str, ...]
    first: str
    middle: str
    between: str
    last: str
    alone: bool = False  # The markers are ordinary text too, so calls must be the whole answer.
    tags: Tags | None = None  # Without them, arguments are a JSON object.

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        spell = self.tags.write if self.tags else partial(json.dumps, ensure_ascii=False)
        each = [name + self.middle + spell(given) for name, given in calls]
        return self.markers[0] + self.first + self.between.join(each) + self.last


_NAME_KEY, _ARGUMENTS_KEY = '{"name": "', '", "arguments": '
_JSON_LIST = ("[" + _NAME_KEY, _ARGUMENTS_KEY, "}, " + _NAME_KEY, "}]")
HERMES = CallFormat(
    ("<tool_call>",),
    "\n" + _NAME_KEY,
    _ARGUMENTS_KEY,
    "}\n</tool_call>\n<tool_call>\n" + _NAME_KEY,
    "}\n</tool_call>",
)
LLAMA3 = CallFormat(
    ('{"', '{"type": "function", "', '<|python_tag|>{"', '<|python_tag|>{"type": "function", "'),
    'name": "',
    '", "parameters": ',
    "}; " + _NAME_KEY,
    "}",
    alone=True,
)
MISTRAL = CallFormat(("[TOOL_CALLS]",), *_JSON_LIST)
MISTRAL_ARGS = CallFormat(("[TOOL_CALLS]",), "", "[ARGS]", "[TOOL_CALLS]", "")
GRANITE = CallFormat(("<|tool_call|>", "<tool_call>"), *_JSON_LIST)
FUNCTIONS = CallFormat(
    ("<tool_call>",),
    "\n<function=",
    ">\n",
    "</function>\n</tool_call>\n<tool_call>\n<function=",
    "</function>\n</tool_call>",
    tags=Tags("<parameter=", ">\n", "\n</parameter>\n"),
)


def _glm(gap: str) -> CallFormat:
    tags = Tags("<arg_key>", f"</arg_key>{gap}<arg_value>", f"</arg_value>{gap}")
    return CallFormat(
        ("<tool_call>",), "", gap, f"</tool_call>{gap}<tool_call>", "</tool_call>", tags=tags
    )


def call_format(template: str) -> CallFormat:
    """A template that knows nothing of tools is taught the Hermes form."""
    if "<function=" in template:
        return FUNCTIONS
    if "<arg_key>" in template:
        return _glm("" if "</arg_key><arg_value>" in template else "\n")
    if "[TOOL_CALLS]" in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if "<tool_call>" not in template:
        if "<|start_of_role|>" in template:
            return GRANITE
        if "<|start_header_id|>" in template and "ipython" in template:
            return LLAMA3
    return HERMES


@dataclass(frozen=True)
class Calls:
    """The calls that one reply may make."""

    format: CallFormat
    tools: Sequence[Tool]
    required: bool
    parallel: bool
    otherwise: Grammar | None  # For an answer that makes no call. None is any text.

    @property
    def leading(self) -> bool:
        """Whether calls cannot follow text."""
        return self.format.alone or self.required or self.otherwise is not None

    @property
    def markers(self) -> Sequence[str]:
        """Beside an answer in JSON, those that begin like JSON would be ambiguous."""
        return [m for m in self.format.markers if not (self.otherwise and m.startswith("{"))]

    @property
    def openings(self) -> Sequence[str]:
        """Text that can only be the start of calls."""
        if not self.format.alone:
            return self.markers
        return [opening for tool in self.tools for opening in self._openings_of(tool)]

    def enforced_schema(self, tool: Tool) -> Mapping[str, Any] | None:
        """Arguments follow their schema if it is strict or forced."""
        if not (tool.strict or self.required):
            return None
        schema = tool.parameters or {"properties": {}, "additionalProperties": False}
        return {**schema, "type": "object"}

    def argument_rules(self) -> list[str]:
        tags, schemas = self.format.tags, map(self.enforced_schema, self.tools)
        rules = tags.shared_rules() if tags else [f"any_object: {json_rule({'type': 'object'})}"]
        for number, schema in enumerate(schemas):
            rule = tags.rule(schema) if tags else json_rule(schema) if schema else "any_object"
            rules.append(f"arguments_{number}: {rule}")
        return rules

    def grammar(self) -> Grammar:
        """Calls are always well formed."""
        form, rules = self.format, self.argument_rules()
        named = [f"{literal(t.name + form.middle)} arguments_{n}" for n, t in enumerate(self.tools)]
        more = f"({literal(form.between)} call)*" * self.parallel
        space = '" "?' * form.first.startswith("[")
        rules += [
            f"call: {' | '.join(named)}",
            f"rest: {more} {literal(form.last)}",
            f"calls: {space} {literal(form.first)} call rest",
        ]
        return Grammar("\n".join([*self._answer_rules(), *rules]))

    def _answer_rules(self) -> list[str]:
        markers = any_of(self.markers)
        if self.required:
            return [f"answer: {markers} calls"]
        if self.otherwise:
            other = self.otherwise.rules.replace("answer:", "other:", 1)
            return [f"answer: {markers} calls | other", other]
        if not self.format.alone:
            return [f"answer: {ANY_TEXT} | lead calls", f"lead[lazy]: {ANY_TEXT} {markers}"]
        # The lexer never goes back, so an opening must end just where it stops being text.
        numbers = range(len(self.tools))
        return [
            "answer: TEXT | " + " | ".join(f"OPEN_{n} arguments_{n} rest" for n in numbers),
            *(f"OPEN_{n}: /\\s*/ {any_of(self._openings_of(self.tools[n]))}" for n in numbers),
            f"TEXT: {ANY_TEXT} & ~(({' | '.join(f'OPEN_{n}' for n in numbers)}) {ANY_TEXT})",
        ]

    def _openings_of(self, tool: Tool) -> list[str]:
        return [m + self.format.first + tool.name + self.format.middle for m in self.markers]
