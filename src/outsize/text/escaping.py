"""Keeps text that spells a special token from becoming that token.

Before a message is rendered, a noncharacter is put into each such spelling. The prompt is then
tokenized in the pieces between those, so only what the template itself wrote can be a token.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from outsize.text.tokenizer import Tokenizer
from outsize.text.windows import Offsets

BREAK = "\ufdd0"  # Unicode sets it aside for a program's own use.
_LEAD = "\x02"  # Takes the space that some tokenizers put before a whole text.


class Escaper:
    """A set of tokens, and the means to break any spelling of them in a text."""

    def __init__(self, tokens: Iterable[str]) -> None:
        spellings = sorted(token for token in tokens if len(token) > 1)
        # Only the first letter is taken, so a spelling within another is found too.
        starts = [f"{letter}(?={rest})" for letter, rest in _branches(spellings)]
        self._starts = re.compile("|".join(starts) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Breaks the spellings in a text, or in all the texts and keys of a list or object."""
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
    if BREAK not in text:
        return whole
    pieces = _pieces(tokenizer, text)
    return [token for piece, _, skip in pieces for token in tokenizer.encode(piece, False)[skip:]]


def encode_with_offsets(tokenizer: Tokenizer, text: str) -> tuple[list[int], Offsets]:
    """An escaped text's tokens, and the characters that each covers."""
    ids: list[int] = []
    offsets: Offsets = []
    for piece, start, skip in _pieces(tokenizer, text):
        own, spans = tokenizer.encode_with_offsets(piece, False)
        ids += own[skip:]
        offsets += [(start + first, start + end) for first, end in spans[skip:]]
    return ids, offsets


def _pieces(tokenizer: Tokenizer, text: str) -> Iterator[tuple[str, int, int]]:
    """Each text to tokenize, where it starts, and how many of its first tokens to drop."""
    first, *others = text.split(BREAK)
    yield first, 0, 0
    if not others:
        return
    adds_space = b"".join(map(tokenizer.token_bytes, tokenizer.encode("|", False))) != b"|"
    lead, end = _LEAD * adds_space, len(first)
    skip = len(tokenizer.encode(lead, False))
    for piece in others:
        yield lead + piece, end + len(BREAK) - len(lead), skip
        end += len(BREAK) + len(piece)


def _branches(words: list[str]) -> Iterator[tuple[str, str]]:
    """Patterns for each first letter of some sorted words, and for what may follow it. A tree of
    them does not try thousands of words in turn."""
    for letter, group in groupby(words, lambda word: word[0]):
        rests = [word[1:] for word in group]
        each = [] if "" in rests else [*map("".join, _branches(rests))]
        yield re.escape(letter), f"(?:{'|'.join(each)})" if len(each) > 1 else "".join(each)
