"""Recognises the data of a run of version 1, after the way that rows are labelled has changed.

Such a run holds only a digest of its tokens and their marks. This makes that digest again for rows
that went to the chat template as they were. Nothing is ever trained from it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from outsize.errors import InputError
from outsize.text.harmony.markers import is_harmony
from outsize.text.tokenizer import Tokenizer
from outsize.training.data.masks import RowTokenizer, dated_source
from outsize.training.data.shapes import ChatRow, TextRow, header_names, read_prompt, read_row
from outsize.training.data.sources import Data, describe, read_rows
from outsize.training.data.token_rows import TokenRow

_COLUMNS = {"messages", "conversations", "user", "assistant", "instruction", "output", "prompt"}
_COLUMNS |= {"completion", "text", "input", "system", "tools"}
_FIELDS = {"role", "content", "from", "value"}
_REPLY = "\ue000"


class _UnknownError(Exception):
    """Version 1 may have reshaped this row, in a way that is not kept."""


def same_rows(
    identity: Mapping[str, Any], data: Data, columns: Mapping[str, str], tokenizer: Tokenizer
) -> bool | None:
    """Whether `data` is what the run with that identity began on. None if there is no telling."""
    name = describe(data)
    is_folder = Path(name.partition(":")[0]).expanduser().is_dir()  # Then `datasets` read it.
    if is_folder or isinstance(data, Iterator) or is_harmony(str(tokenizer.backend.chat_template)):
        return None
    rows = _Rows(identity, columns, tokenizer)
    try:
        for _, row in read_rows(data, header_names(columns)):
            if ".tsv" in name.lower() and any(str(x).startswith('"') for x in row.values()):
                return None  # Such quotes were taken off.
            rows.add(row)
    except (_UnknownError, InputError):
        return None
    return bool(rows.digest.hexdigest() == identity["data"])


class _Rows:
    def __init__(
        self, identity: Mapping[str, Any], columns: Mapping[str, str], tokenizer: Tokenizer
    ) -> None:
        self.digest, self._tokens = xxhash.xxh3_128(), 0
        self._columns, self._tokenizer = columns, tokenizer
        self._day = date.fromisoformat(identity.get("day") or date.today().isoformat())
        self._template = dated_source(tokenizer, self._day)
        self._length: int = identity["max_length"]
        self._completion: int | None = identity.get("max_completion_length")  # Only in RL.
        self._row_tokenizer = RowTokenizer(tokenizer, self._length, self._day)
        # That leaves out one from chat_template.json, which was not read.
        self._had_template = bool(tokenizer.backend.init_kwargs.get("chat_template"))

    def add(self, row: Mapping[Any, Any]) -> None:
        read = _COLUMNS | {*self._columns.values()}
        cells = {name: _plain(x) for name, x in row.items() if str(name).strip().lower() in read}
        given = cells, self._columns, self._had_template
        if self._completion:
            if (prompt := read_prompt(*given)).dropped:
                raise _UnknownError
            self._add_prompt(prompt.content, row, self._length - self._completion)
            return
        content = read_row(*given)[1]
        if isinstance(content, TokenRow) or (isinstance(content, TextRow) and content.dropped):
            raise _UnknownError
        if isinstance(cells.get("completion"), list) and cells["completion"][1:]:
            raise _UnknownError  # It may repeat the prompt, which is now left out.
        self._add_example(content)

    def _add_example(self, row: ChatRow | TextRow) -> None:
        stored = b""
        for tokens, trained in self._sequences(row):
            values = (tokens | trained * (1 << 30)).astype("<i4")
            values[0] |= 1 << 29
            stored, self._tokens = stored + values.tobytes(), self._tokens + len(values)
        self.digest.update(stored and stored + np.int64(4 * self._tokens).tobytes())

    def _add_prompt(self, content: Any, row: Mapping[Any, Any], longest: int) -> None:
        is_text = isinstance(content, str)
        text = (content if is_text else self._render(content, True))[: 32 * self._length]
        tokens = self._tokenizer.encode_with_offsets(text, is_text)[0]
        others = {
            str(name).strip(): x if isinstance(x, str) else _json(x) for name, x in row.items()
        }
        named = sorted(pair for pair in others.items() if pair[0].lower() != "prompt")
        if len(tokens) <= longest:
            self.digest.update(_json([tokens, named]).encode())

    def _sequences(self, row: ChatRow | TextRow) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if isinstance(row, TextRow):
            yield from (
                (each.tokens, each.trained) for each in self._row_tokenizer.tokenize(row).examples
            )
            return
        for text, spans in self._renderings(row):
            ids, offsets = self._tokenizer.encode_with_offsets(text[: 32 * self._length], False)
            trained = [any(b > start and a < end for start, end in spans) for a, b in offsets]
            if any(trained[1 : self._length]):
                yield np.array(ids[: self._length]), np.array([False, *trained[1 : self._length]])

    def _renderings(self, row: ChatRow) -> list[tuple[str, list[tuple[int, int]]]]:
        """One text, and another wherever the template rewrites a reply."""
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        tail = self._render(probe).rpartition(_REPLY)[2]
        pieces = zip(*self._tokenizer.encode_with_offsets(tail, False), strict=True)
        tail = next((tail[end:] for id, (_, end) in pieces if self._tokenizer.is_special(id)), "")
        texts: list[tuple[str, list[tuple[int, int]]]] = []
        for place in row.trained:
            before, text = row.turns[:place], self._render(row.turns[: place + 1])
            if not (before and text.startswith(opening := self._render(before, True))):
                opening = self._render([*before, probe[1]]).partition(_REPLY)[0]
            start = next(
                (at for at, c in enumerate(opening) if text[at : at + 1] != c), len(opening)
            )
            follows = texts and text.startswith(texts[-1][0][: texts[-1][1][-1][1]])
            spans = texts.pop()[1] if follows else []
            texts.append((text, [*spans, (start, len(text.removesuffix(tail)))]))
        return texts

    def _render(self, turns: list[dict[str, Any]], reply_follows: bool = False) -> str:
        if any(turn["role"] not in ("system", "user", "assistant") for turn in turns):
            raise _UnknownError
        options = {"add_generation_prompt": reply_follows, "chat_template": self._template}
        try:
            return str(
                self._tokenizer.backend.apply_chat_template(turns, tokenize=False, **options)
            )
        except Exception as error:  # A template may raise anything.
            raise _UnknownError from error


def _plain(cell: Any) -> Any:
    """Lets through text, and messages that have only a role and text. NaN was read as text."""
    if isinstance(cell, list):
        for message in cell:
            fields = message.items() if isinstance(message, Mapping) else [("", "")]
            if any(x is not None and (k not in _FIELDS or type(x) is not str) for k, x in fields):
                raise _UnknownError
    elif isinstance(cell, str) and re.match(r"\s*\[\s*\{", cell):
        raise _UnknownError
    return str(cell) if isinstance(cell, float) else cell


def _json(value: object) -> str:
    return json.dumps(value, default=lambda other: type(other).__name__, skipkeys=True)
