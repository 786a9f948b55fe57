"""How a template writes tool calls, and the patterns that find them in a reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from outsize.text import patterns
from outsize.text.calls.arguments import ArgumentSyntax
from outsize.text.patterns import GAP, ID, INDEX, NAME, escape, loosely, one_of

_LIST_SIGNS = ("[", "]", ",", ";")
_USUAL_KEYS = ("name", "arguments", "parameters", "args")


@dataclass(frozen=True)
class CallFormat:
    """How a model writes tool calls.

    Calls are: opening, call, (between, call)*, last. A call is: head, arguments, tail.
    """

    openings: tuple[str, ...]  # The template's own comes first.
    head: str
    between: str
    last: str
    syntax: ArgumentSyntax = field(default_factory=ArgumentSyntax)
    tail: str = ""
    # Where a call is a JSON object, the keys of its name, its arguments, and any other members.
    keys: tuple[str, ...] = ()
    stray_head: str = ""  # What a model may write, if that is more than `head`.
    taught: bool = False  # The model may never have seen it, and is told of it in the prompt.

    @property
    def literals(self) -> tuple[str, ...]:
        head = self.stray_head or self.head
        return *self.openings, head, self.between, self.last, *self.syntax.literals

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        text = ""
        for number, (name, arguments) in enumerate(calls):
            slots = {ord(NAME): name, ord(INDEX): str(number), ord(ID): f"call{number:05}"}
            text += ((self.between if number else self.openings[0]) + self.head).translate(slots)
            text += self.syntax.write(arguments) + self.tail.translate(slots)
        return text + self.last

    def pieces(self, text: str) -> list[str]:
        """The patterns of some of this form's text. JSON calls need not be in a list."""
        return loosely(text, optional=_LIST_SIGNS if self.keys else ())

    def head_pattern(self, names: str) -> str:
        if not self.keys:
            return "".join(loosely(self.stray_head or self.head, names))
        others = f"(?:{self._other_member}{GAP},){{0,2}}"
        return rf"{GAP}\{{{others}{self.name_member(names)}{GAP},{others}{self.arguments_key}"

    @property
    def tail_pattern(self) -> str:
        return rf"(?:{GAP},{self._other_member}){{0,2}}{GAP}\}}" if self.keys else ""

    def name_member(self, names: str) -> str:
        return f'{_key([self.keys[0], _USUAL_KEYS[0]])}{GAP}"{names}"'

    @property
    def arguments_key(self) -> str:
        return _key(self.arguments_keys)

    @property
    def arguments_keys(self) -> list[str]:
        return [self.keys[1], *_USUAL_KEYS[1:]]

    def trigger(self, opening: str) -> tuple[str, list[str]]:
        """The pattern that shows calls to have begun, and those of the rest of the opening."""
        first, *rest = patterns.atoms(opening.strip())
        if patterns.is_tag(first):
            return escape(first), self.pieces("".join(rest))
        return patterns.exactly(opening.strip()), []

    @property
    def _other_member(self) -> str:
        return rf'{_key([*self.keys[2:], "type", "id"])}{GAP}"[A-Za-z0-9_.:\-]{{0,40}}"'


def _key(names: Sequence[str]) -> str:
    return f'{GAP}"{one_of([escape(name) for name in dict.fromkeys(names)])}"{GAP}:'
