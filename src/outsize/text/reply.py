"""Builds a reply's text token by token, releasing only what can no longer change."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from outsize.text.grammar import Phase, Thinking
from outsize.text.harmony.markers import CHANNEL, MESSAGE
from outsize.text.patterns import possible_start


class IncrementalDetokenizer:
    """A reply's text, made as its tokens come.

    It holds back half-finished characters, and text that may be the start of a stop string.
    """

    def __init__(
        self,
        stops: Sequence[str],
        include_stop: bool,
        preceding: bytes = b"",
        thinking: Thinking = Thinking.NEVER,
    ) -> None:
        self.stopped_by: str | None = None
        self._stops = sorted(stops)
        self._include_stop = include_stop
        self._held = ""
        self._lead = _AnswerFinder(thinking)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(preceding)  # A prompt of token ids may end inside a character.

    def add(self, data: bytes, may_stop: bool = True) -> str:
        text = self._decoder.decode(data)
        if not self._stops:
            return text
        lead, answer = self._lead.split(text)
        text, self._held = self._held + answer, ""
        return lead + (self._before_stop(text) if may_stop else text)

    def finish(self) -> str:
        """Releases a near match. A character that was cut short is dropped."""
        held, self._held, self._lead.held = self._lead.held + self._held, "", ""
        return held

    def _before_stop(self, text: str) -> str:
        # The stop that ends first wins, so the result is the same however tokens cut the text.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start, self.stopped_by = min(found)
            return text[: end if self._include_stop else start]
        ends = range(max(0, len(text) - max(map(len, self._stops)) + 1), len(text))
        safe = next((start for start in ends if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def _begins_a_stop(self, text: str) -> bool:
        """One search, since trying each of many long stops would hold up the engine."""
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)


class _AnswerFinder:
    """Finds where a reply's answer starts: after its reasoning, and the markers around that."""

    def __init__(self, thinking: Thinking) -> None:
        markers, phase = thinking.markers, thinking.phase
        self.held = ""
        self._markers = markers
        self._undecided = phase is Phase.MAYBE
        self._skips_space = phase is Phase.BEGUN
        self._awaited = [markers.closing] * (phase is Phase.BEGUN)
        self._awaited += [markers.answer_open.lstrip()] * markers.framed
        if phase in (Phase.BEFORE_HEADER, Phase.IN_HEADER):
            self._awaited = [f"{CHANNEL}final", MESSAGE]

    def split(self, more: str) -> tuple[str, str]:
        """The next text that is before the answer, and the next that is in it."""
        text, self.held, start = self.held + more, "", 0
        if self._undecided:
            if text.lstrip().startswith(self._markers.opening):
                self._awaited.insert(0, self._markers.closing)
                self._skips_space = True
            elif self._markers.opening.startswith(text.lstrip()):
                self.held = text
                return "", ""
            self._undecided = False
        while self._awaited:
            if (at := text.find(self._awaited[0], start)) < 0:
                end = max(start, possible_start(text, self._awaited[0]))
                self.held = text[end:]
                return text[:end], ""
            start = at + len(self._awaited.pop(0))
        if self._skips_space:
            start = len(text) - len(text[start:].lstrip())
            self._skips_space = start == len(text)
        return text[:start], text[start:]
