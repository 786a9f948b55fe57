"""Tokenizes a long text a window at a time, since that takes a hundred times a text's memory.

A window's ends may be tokenized wrongly, so each starts well within the one before. Where the two
agree on a whole stretch, neither end reaches that far, and they are joined there.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import NamedTuple

from outsize.errors import InputError

WINDOW = 1 << 15  # These are in characters.
MARGIN = 1 << 10
WIDEST = 1 << 17

Offsets = list[tuple[int, int]]


class TokenWindow(NamedTuple):
    """The tokens of a stretch of a text."""

    start: int
    ids: list[int]
    offsets: Offsets  # The characters that each token covers, counted from `start`.

    def between(self, low: int, high: int) -> "TokenWindow":
        """The tokens that begin there."""
        first, last = (
            bisect_left(self.offsets, at - self.start, key=itemgetter(0)) for at in (low, high)
        )
        return TokenWindow(self.start, self.ids[first:last], self.offsets[first:last])

    def text_offsets(self) -> Offsets:
        return [(self.start + first, self.start + last) for first, last in self.offsets]


def in_windows(
    text: str, tokenize: Callable[[str], tuple[list[int], Offsets]]
) -> Iterator[TokenWindow]:
    """What `tokenize(text)` gives, in parts."""

    def window(start: int, end: int) -> TokenWindow:
        return TokenWindow(start, *tokenize(text[start:end]))

    current, end, done = window(0, WINDOW), WINDOW, 0
    while end < len(text):
        low, high = end - 2 * MARGIN, end - MARGIN
        # Starting at a token keeps a run of one character in step.
        lead = current.between(low - MARGIN, low).text_offsets()
        start = lead[0][0] if lead else low - MARGIN
        following = window(start, start + WINDOW)
        own, theirs = current.between(low, high), following.between(low, high)
        agree = own.ids and (own.ids, own.text_offsets()) == (theirs.ids, theirs.text_offsets())
        # How white space is split can depend on what follows it, however far on.
        if agree and not text[low:high].isspace():
            yield current.between(done, low)
            current, end, done = following, start + WINDOW, low
        elif end - current.start < WIDEST:
            current = window(current.start, end := end + WINDOW)
        else:
            raise InputError(
                f"The prompt has a run of some {WIDEST - WINDOW:,} spaces, digits or like "
                f"characters, near character {low:,}. Shorten it."
            )
    yield current.between(done, len(text) + 1)
