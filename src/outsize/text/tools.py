"""The tools that a request offers, and the calls that its reply may make."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from outsize.errors import InputError
from outsize.text.calls.form import CallFormat
from outsize.text.grammar import Grammar, Markers
from outsize.text.patterns import atoms, escape, is_tag, one_of

MAX_TOOLS = 512
NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. With `strict`, its arguments must follow the schema."""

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
        function = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": {**function, "parameters": parameters}}


@dataclass(frozen=True)
class AllowedCalls:
    """The calls that one reply may make."""

    format: CallFormat
    tools: Sequence[Tool]
    required: bool
    parallel: bool
    otherwise: Grammar | None  # For an answer that makes no call. None is any text.
    any_name: bool = False  # Whether a call of a tool that was not offered is read as a call too.

    def tool(self, name: object) -> Tool | None:
        """The one that a call names, if it may."""
        if not isinstance(name, str):
            return None
        if name not in self._by_name and self.any_name and NAME.fullmatch(name):
            return Tool(name, None, None)
        return self._by_name.get(name)

    @cached_property
    def _by_name(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.tools}

    @property
    def leading(self) -> bool:
        """Whether calls cannot follow text."""
        return self.required or self.otherwise is not None

    @property
    def unchecked(self) -> bool:
        """Whether any well-formed calls will do, and so they may be taken from anywhere."""
        return self.parallel and not self.leading and not any(tool.strict for tool in self.tools)

    def openings(self, markers: Markers) -> tuple[list[str], list[str]]:
        """Those that mark calls wherever they stand, and those that are ordinary text unless they
        start the answer and a tool's name follows. A JSON call needs no opening at all."""
        marked = [
            opening
            for opening in self.format.openings
            if any(map(is_tag, atoms(opening)))
            or (re.search(r"\w", opening) and not markers.framed)
        ]
        bare = [opening for opening in self.format.openings if opening not in marked]
        if self.format.keys:  # Beside an answer in JSON, they would be ambiguous.
            bare = [] if self.otherwise and marked else sorted({*bare, ""})
        return marked, bare

    def enforced_schema(self, tool: Tool) -> Mapping[str, Any] | None:
        """The schema that a tool's arguments are held to: its own, if it is strict or forced."""
        if not (tool.strict or self.required):
            return None
        schema = tool.parameters or {"properties": {}, "additionalProperties": False}
        return {**schema, "type": "object"}

    def argument_rules(self) -> tuple[dict[str, list[Tool]], list[str]]:
        """The tools by the name of the rule for their arguments, and the rules."""
        groups: dict[str, list[Tool]] = {}
        rules = self.format.syntax.shared_rules()
        for number, tool in enumerate(self.tools):
            name = "any_arguments"
            if schema := self.enforced_schema(tool):
                rules += self.format.syntax.rules(name := f"arguments_{number}", schema)
            groups.setdefault(name, []).append(tool)
        return groups, rules


def names_pattern(tools: Sequence[Tool]) -> str:
    return one_of([escape(tool.name) for tool in tools])
