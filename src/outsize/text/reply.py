"""Builds a reply's text token by token, releasing only what can no longer change."""

import codecs
from collections.abc import Sequence


class ReplyText:
    """Holds back half-finished characters, and text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool, preceding: bytes = b"") -> None:
        self.stopped_by: str | None = None
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(preceding)  # A prompt of token ids may end inside a character.

    def add(self, data: bytes) -> str:
        text = self._held + self._decoder.decode(data)
        if not self._stops:
            return text
        # The stop that ends first wins, so the result is the same however tokens cut the text.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start, self.stopped_by = min(found)
            self._held = ""
            return text[: end if self._include_stop else start]
        safe = min((possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """Releases a near match. A character that was cut short is dropped."""
        held, self._held = self._held, ""
        return held


def possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` begins with starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
