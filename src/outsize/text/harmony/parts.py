"""Splits a reply's messages, as they stream, into reasoning, text and tool calls."""

import re

from outsize.text.grammar import Phase
from outsize.text.harmony import markers
from outsize.text.parts import Kind, ReplyParser
from outsize.text.patterns import first_marker

_RECIPIENT = re.compile(rf"\bto=({re.escape(markers.FUNCTIONS)})?([^\s<]+)")
_CHANNEL = re.compile(rf"{re.escape(markers.CHANNEL)}\s*(analysis|final)")


class HarmonyParser(ReplyParser):
    """The parser for harmony's channels.

    Headers may be malformed, but arguments and a structured answer follow their grammar.
    """

    def _start(self, phase: Phase) -> None:
        self._state = self._header
        if phase is Phase.IN_FINAL:
            self._structured &= not self._calls
            self._open("text")

    def _header(self) -> None:
        header, found, rest = self._held.partition(markers.MESSAGE)
        if not found:
            return
        self._held, header = rest, header.rpartition(markers.START)[2]
        recipient, channel = _RECIPIENT.search(header), _CHANNEL.search(header)
        if recipient and recipient[1] and self._may_call(recipient[2]):
            self._open_arguments(recipient[2])
        elif channel:
            self._open("text" if channel[1] == "final" else "reasoning")
        else:  # A call of a tool that was not offered is no answer.
            self._open("reasoning" if recipient else "text")

    def _after_call(self) -> None:
        self._state = self._header

    def _open(self, kind: Kind) -> None:
        self._kind, self._gap = kind, "\n\n" * (kind in self._seen)
        self._state = self._answer if self._structured and kind == "text" else self._body

    def _body(self) -> None:
        end, found = first_marker(self._held, markers.ALL)
        # Any more than this at the very end is a marker that a stop string cut.
        self._emit(self._kind, 1 if self._last and self._held == "<" else end)
        if found and self._held.startswith((markers.MESSAGE, markers.CONSTRAIN)):  # A stray one.
            self._held = self._held.partition("|>")[2]
        elif found:
            self._state = self._header

    def _answer(self) -> None:
        """Its grammar ends the reply with it, so what looks like a marker is part of a string."""
        self._emit("text", len(self._held))
