"""Tokenizes a long text a window at a time, since that takes a hundred times a text's memory.

A window's ends may be tokenized wrongly, so each starts well within the one before. Where the two
agree on a whole stretch, neither end reaches that far, and they are joined there.
"""

from collections.abc import Callable, Iterator

from outsize.errors import InputError

WINDOW = 1 << 15  # These are in characters.
MARGIN = 1 << 10
WIDEST = 1 << 17

Span = tuple[int, int, int]  # A token, and where in the text it starts and ends.


def in_windows(text: str, tokenize: Callable[[str], list[Span]]) -> Iterator[list[Span]]:
    """What `tokenize(text)` gives, in parts."""

    def window(start: int, end: int) -> list[Span]:
        return [(token, start + a, start + b) for token, a, b in tokenize(text[start:end])]

    start, end, done = 0, WINDOW, 0
    spans = window(start, end)
    while end < len(text):
        low, high = end - 2 * MARGIN, end - MARGIN
        # Starting at a token keeps a run of one character in step.
        restart = next((at for _, at, _ in spans if low - MARGIN <= at < low), low - MARGIN)
        following = window(restart, restart + WINDOW)
        shared = _within(spans, low, high)
        # How white space is split can depend on what follows it, however far on.
        if shared and shared == _within(following, low, high) and not text[low:high].isspace():
            yield _within(spans, done, low)
            start, end, done, spans = restart, restart + WINDOW, low, following
        elif end - start < WIDEST:
            spans = window(start, end := end + WINDOW)
        else:
            raise InputError(
                f"The prompt has a run of some {WIDEST - WINDOW:,} spaces, digits or like "
                f"characters, near character {low:,}. Shorten it."
            )
    yield _within(spans, done, len(text) + 1)


def _within(spans: list[Span], start: int, end: int) -> list[Span]:
    return [span for span in spans if start <= span[1] < end]
