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
        self._starts = re.compile(
            f"(?={_trie(spellings)})(.)" if spellings else "(?!)(.)", re.DOTALL
        )

    def escape(self, value: Any) -> Any:
        """Reaches all the text in lists and objects, keys included."""
        if isinstance(value, str):
            return self._starts.sub(rf"\1{BREAK}", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(own) for key, own in value.items()}
        return [*map(self.escape, value)] if isinstance(value, list | tuple) else value


def unescaped(text: str) -> str:
    return text.replace(BREAK, "")


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """An escaped text's tokens."""
    whole = tokenizer.encode(unescaped(text), add_special_tokens=False)  # This refuses a huge one.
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


def _trie(words: list[str]) -> str:
    """A pattern for any of some sorted words, which does not try thousands of them in turn."""
    if "" in words:
        return ""
    branches = [
        re.escape(letter) + _trie([word[1:] for word in group])
        for letter, group in groupby(words, lambda word: word[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
