"""Cuts a text, or a pair, to so many tokens, as the tokenizers of `transformers` do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from outsize.errors import InputError
from outsize.text.tokenizer import Tokenizer, check_unicode

_CHARS_PER_TOKEN = 8, 64  # How much of a text is read at first, and at most.
_UNSURE_TOKENS = 64  # Those at the end of a part may not be the whole text's.


class Truncated(NamedTuple):
    """The tokens, with the special ones."""

    tokens: list[int]
    second_text: int | None  # Where tokens begin to have the second type.
    is_cut: bool


def truncated(tokenizer: Tokenizer, texts: Sequence[str], limit: int) -> Truncated:
    """Of a pair, the longer is cut first."""
    backend = tokenizer.backend.backend_tokenizer
    if (room := limit - backend.num_special_tokens_to_add(len(texts) > 1)) < len(texts):
        raise InputError(f"{limit} tokens leave no room for the text. Allow more.")
    parts = [_beginning(backend, text, room) for text in texts]
    if is_cut := sum(map(len, parts)) > room:
        lengths = [_length(part, text, room) for part, text in zip(parts, texts, strict=True)]
        shorter, *others = parts[::-1] if lengths[0] > lengths[-1] else parts
        shorter.truncate(min(len(shorter), room // len(parts)))
        for part in others:
            part.truncate(room - len(shorter))
    whole = backend.post_process(*parts)
    types = whole.type_ids if "token_type_ids" in tokenizer.backend.model_input_names else []
    return Truncated(whole.ids, types.index(1) if 1 in types else None, is_cut)


def _length(part: Any, text: str, room: int) -> float:
    """In tokens. That of a text which was not read to its end is estimated."""
    is_whole = len(text) <= (room + _UNSURE_TOKENS) * _CHARS_PER_TOKEN[0] or len(part) <= room
    return float(len(part) if is_whole else len(part) * len(text) / part.offsets[-1][1])


def _beginning(backend: Any, text: str, tokens: int) -> Any:
    """Only as much is tokenized as is needed, since that takes a hundred times a text's memory."""
    chars, most = ((tokens + _UNSURE_TOKENS) * each for each in _CHARS_PER_TOKEN)
    while True:
        check_unicode(text[:chars])
        part = backend.encode(text[:chars], add_special_tokens=False)
        if chars >= min(most, len(text)) or len(part) > tokens + _UNSURE_TOKENS:
            return part
        chars *= 2
