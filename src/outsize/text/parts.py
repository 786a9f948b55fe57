"""Splits a reply, as it streams, into reasoning, text and tool calls."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from outsize.text.grammar import THINK_CLOSE, THINK_OPEN, Thinking
from outsize.text.reply import possible_start
from outsize.text.tagged import TaggedReader
from outsize.text.tools import NAME, Calls

Kind = Literal["reasoning", "text", "call", "arguments"]


class Part(NamedTuple):
    kind: Kind
    text: str  # A call's is the tool's name. The others continue the part before, if alike.


class ObjectScanner:
    """Follows JSON objects that come in pieces."""

    def __init__(self) -> None:
        self._depth, self._quoted, self._escaped = 0, False, False

    def end_in(self, piece: str) -> int | None:
        """Where in this next piece the object ends, if it does."""
        for place, letter in enumerate(piece):
            if self._escaped:
                self._escaped = False
            elif self._quoted:
                self._escaped, self._quoted = letter == "\\", letter != '"'
            else:
                self._quoted = letter == '"'
                self._depth += (letter == "{") - (letter == "}")
                if not self._depth:
                    return place + 1
        return None


def first_marker(text: str, markers: Sequence[str]) -> tuple[int, bool]:
    """Where the first marker starts, or else where one may be starting."""
    if starts := [at for marker in markers if (at := text.find(marker)) >= 0]:
        return min(starts), True
    return min(possible_start(text, marker) for marker in markers), False


class PartSplitter:
    """The parts are the same however the text is cut. Calls are taken to follow their grammar."""

    def __init__(self, thinking: Thinking, calls: Calls | None) -> None:
        self._calls = calls
        self._openings = calls.openings if calls else ()
        self._held = ""
        self._parts: list[Part] = []
        self._scanner = ObjectScanner()
        self._reader: TaggedReader | None = None
        # Each state takes what it can of the held text, and may name the next state.
        starts = {
            Thinking.NEVER: self._answer_start,
            Thinking.MAYBE: self._maybe_reasoning,
            Thinking.BEGUN: self._reasoning_start,
        }
        self._state: Callable[[], None] = starts[thinking]

    @property
    def calls_are_whole(self) -> bool:
        return self._state != self._arguments

    def add(self, text: str, last: bool = False) -> list[Part]:
        self._held += text
        state = None
        while state != self._state:
            (state := self._state)()
        if last and state == self._reasoning:  # Reasoning that is cut off is still reasoning.
            self._emit("reasoning", len(self._held.rstrip()))
        elif last and state not in (self._name, self._arguments) and self._held:
            self._emit("text", len(self._held))
        parts, self._parts = self._parts, []
        return parts

    def _maybe_reasoning(self) -> None:
        text = self._held.lstrip()
        if text.startswith(THINK_OPEN):
            self._held, self._state = text.removeprefix(THINK_OPEN), self._reasoning_start
        elif not THINK_OPEN.startswith(text):
            self._state = self._answer_start

    def _reasoning_start(self) -> None:
        self._skip_space(self._reasoning)

    def _reasoning(self) -> None:
        end, found = first_marker(self._held, [THINK_CLOSE])
        self._emit("reasoning", len(self._held[:end].rstrip()))
        if found:
            self._held = self._held.lstrip().removeprefix(THINK_CLOSE)
            self._state = self._after_reasoning

    def _after_reasoning(self) -> None:
        self._skip_space(self._answer_start)

    def _answer_start(self) -> None:
        text = self._held.lstrip()
        if text.startswith(tuple(self._openings)):
            self._state = self._name
        elif not any(opening.startswith(text) for opening in self._openings):
            self._state = self._text

    def _text(self) -> None:
        if not self._calls or self._calls.leading:
            self._emit("text", len(self._held))
            return
        end, found = first_marker(self._held, self._openings)
        self._emit("text", len(self._held[:end].rstrip()))
        if found:
            self._state = self._name

    def _name(self) -> None:
        assert self._calls
        form = self._calls.format
        lead, follows = (form.markers[0] + form.first, "(?=<)") if form.tags else ("", r"\s*(?={)")
        pattern = f"{re.escape(lead)}({NAME.pattern}){re.escape(form.middle)}{follows}"
        if match := re.search(pattern, self._held):
            self._parts.append(Part("call", match[1]))
            self._held, self._state = self._held[match.end() :], self._arguments
            if form.tags:
                tool = next(tool for tool in self._calls.tools if tool.name == match[1])
                enforced = self._calls.enforced_schema(tool) is not None
                self._reader = TaggedReader(form.tags, tool.parameters, enforced)

    def _arguments(self) -> None:
        if self._reader:
            written, self._held, ended = self._reader.read(self._held)
            self._parts += [Part("arguments", written)] * bool(written)
            self._state = self._name if ended else self._state
            return
        end = self._scanner.end_in(self._held)
        self._emit("arguments", end or len(self._held))
        if end:
            self._state = self._name

    def _skip_space(self, then: Callable[[], None]) -> None:
        self._held = self._held.lstrip()
        if self._held:
            self._state = then

    def _emit(self, kind: Kind, length: int) -> None:
        if length:
            self._parts.append(Part(kind, self._held[:length]))
            self._held = self._held[length:]
