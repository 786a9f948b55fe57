"""Keeps text that spells a special token from becoming that token.

Before a message is rendered, a noncharacter is put into each such spelling. The prompt is then
tokenized in the pieces between those, so only what the template itself wrote can be a token.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from outsize.text.tokenizer import Tokenizer

BREAK = "\ufdd0"  # Unicode sets it aside for a program's own use.
_LEAD = "\x02"  # Takes the space that some tokenizers put before a whole text.

Offsets = list[tuple[int, int]]


class Escaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        spellings = sorted(token for token in tokens if len(token) > 1)
        # Only the first letter is taken, so a spelling within another is found too.
        starts = [f"{letter}(?={rest})" for letter, rest in _branches(spellings)]
        self._starts = re.compile("|".join(starts) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Reaches all the text in lists and objects, keys included."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(own) for key, own in value.items()}
        return [*map(self.escape, value)] if isinstance(value, list | tuple) else value


def unescaped(text: str) -> str:
    return text.replace(BREAK, "")


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """An escaped text's tokens."""
    whole = tokenizer.encode(text.replace(BREAK, " "), False)  # This refuses a huge one, unread.
    return encode_with_offsets(tokenizer, text)[0] if BREAK in text else whole


def encode_with_offsets(tokenizer: Tokenizer, text: str) -> tuple[list[int], Offsets]:
    """Also gives the letters of the escaped text that each token covers."""
    ids: list[int] = []
    offsets: Offsets = []
    start = 0
    for own, spans, length in _pieces(tokenizer, text):
        ids += own
        offsets += [(start + first, start + end) for first, end in spans]
        start += length + len(BREAK)
    return ids, offsets


def _pieces(tokenizer: Tokenizer, text: str) -> Iterator[tuple[list[int], Offsets, int]]:
    first, *others = text.split(BREAK)
    yield *tokenizer.encode_with_offsets(first, False), len(first)
    if not others:
        return
    adds_space = b"".join(map(tokenizer.token_bytes, tokenizer.encode("|", False))) != b"|"
    lead = _LEAD * adds_space
    skipped = len(tokenizer.encode(lead, False))
    for piece in others:
        ids, spans = tokenizer.encode_with_offsets(lead + piece, False)
        yield (
            ids[skipped:],
            [(a - len(lead), b - len(lead)) for a, b in spans[skipped:]],
            len(piece),
        )


def _branches(words: list[str]) -> Iterator[tuple[str, str]]:
    """Patterns for each first letter of some sorted words, and for what may follow it. A tree of
    them does not try thousands of words in turn."""
    for letter, group in groupby(words, lambda word: word[0]):
        rests = [word[1:] for word in group]
        each = [] if "" in rests else [*map("".join, _branches(rests))]
        yield re.escape(letter), f"(?:{'|'.join(each)})" if len(each) > 1 else "".join(each)
