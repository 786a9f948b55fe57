"""Splits a reply's messages, as they stream, into reasoning, text and tool calls."""

import re
from collections.abc import Callable

from outsize.text.calls.arguments import ObjectScanner
from outsize.text.grammar import Phase, Thinking
from outsize.text.harmony import markers
from outsize.text.parts import Kind, Part, first_marker
from outsize.text.tools import Calls

_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_CHANNEL = re.compile(rf"{re.escape(markers.CHANNEL)}\s*(analysis|final)")


class HarmonyParser:
    """The parts are the same however the text is cut. Headers may be malformed, but arguments
    are taken to follow their grammar, and so is an answer that is `structured`."""

    def __init__(self, thinking: Thinking, calls: Calls | None, structured: bool = False) -> None:
        self._callable = {markers.FUNCTIONS + t.name: t.name for t in calls.tools} if calls else {}
        self._structured = structured and not (calls and thinking.phase is Phase.IN_FINAL)
        self._held = ""
        self._parts: list[Part] = []
        self._scanner = ObjectScanner()
        self._kind: Kind = "text"  # Of the open message.
        self._seen: set[Kind] = set()
        self._gap = ""  # Keeps a message apart from an earlier one of its kind.
        self._state: Callable[[], None] = self._header
        if thinking.phase is Phase.IN_FINAL:
            self._open("text")

    @property
    def calls_are_whole(self) -> bool:
        return self._state not in (self._before_arguments, self._arguments)

    def add(self, text: str, last: bool = False) -> list[Part]:
        self._held += text
        before = None
        while before != (self._state, len(self._held)):
            before = self._state, len(self._held)
            self._state()
        # Any more than this is a marker that a stop string cut.
        if last and self._state == self._body and self._held == "<":
            self._emit(1)
        parts, self._parts = self._parts, []
        return parts

    def _header(self) -> None:
        header, found, rest = self._held.partition(markers.MESSAGE)
        if not found:
            return
        self._held, header = rest, header.rpartition(markers.START)[2]
        recipient, channel = _RECIPIENT.search(header), _CHANNEL.search(header)
        if recipient and recipient[1] in self._callable:
            self._parts.append(Part("call", self._callable[recipient[1]]))
            self._kind, self._gap, self._state = "arguments", "", self._before_arguments
        elif channel:
            self._open("text" if channel[1] == "final" else "reasoning")
        else:  # A call of a tool that was not offered is no answer.
            self._open("reasoning" if recipient else "text")

    def _open(self, kind: Kind) -> None:
        self._kind, self._gap = kind, "\n\n" * (kind in self._seen)
        self._state = self._answer if self._structured and kind == "text" else self._body

    def _body(self) -> None:
        end, found = first_marker(self._held, markers.ALL)
        self._emit(end)
        if found and self._held.startswith((markers.MESSAGE, markers.CONSTRAIN)):  # A stray one.
            self._held = self._held.partition("|>")[2]
        elif found:
            self._state = self._header

    def _answer(self) -> None:
        """Its grammar ends the reply with it, so what looks like a marker is part of a string."""
        self._emit(len(self._held))

    def _before_arguments(self) -> None:
        self._held = self._held.lstrip()
        if self._held:
            self._state = self._arguments

    def _arguments(self) -> None:
        end = self._scanner.end_in(self._held)
        self._emit(end or len(self._held))
        if end:
            self._state = self._header

    def _emit(self, length: int) -> None:
        if length:
            self._parts.append(Part(self._kind, self._gap + self._held[:length]))
            self._held, self._gap = self._held[length:], ""
            self._seen.add(self._kind)


ChannelSplitter = HarmonyParser
