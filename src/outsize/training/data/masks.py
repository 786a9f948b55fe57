"""Tokenizes a row, and marks what is trained: replies and their end tokens."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from outsize.errors import InputError
from outsize.text.chat import ChatTemplate
from outsize.text.harmony.history import one_call_a_turn
from outsize.text.harmony.markers import ASSISTANT
from outsize.text.tokenizer import Tokenizer
from outsize.training.data.example import Example
from outsize.training.data.shapes import Conversation, Text

# No vocabulary averages this many letters a token, so text beyond is cut before it is tokenized.
_LETTERS_PER_TOKEN = 32
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_MARKER = "\ue000reply\ue000"
_NO_INSTRUCTIONS = {"role": "system", "content": ""}

Span = tuple[int, int]


class Marked(NamedTuple):
    examples: list[Example]  # Empty if nothing is trained.
    truncated: bool


class Marker:
    def __init__(self, tokenizer: Tokenizer, max_length: int, day: date | None = None) -> None:
        self.template = dated_template(tokenizer, day)
        self._tokenizer = tokenizer
        self.max_length = max_length
        self._max_letters = _LETTERS_PER_TOKEN * max_length

    def mark(self, row: Conversation | Text) -> Marked:
        if isinstance(row, Text):
            parts = [self._plain(row)] if row.completion.strip() else []
        else:
            parts = [self._tokens(text, spans, False) for text, spans in self._renderings(row)]
        examples, limit = [], self.max_length
        for tokens, trained in parts:
            trained[:1] = False
            if trained[:limit].any():
                examples.append(Example(tokens[:limit], trained[:limit]))
        return Marked(examples, any(len(tokens) > limit for tokens, _ in parts))

    def _plain(self, row: Text) -> tuple[np.ndarray, np.ndarray]:
        text, eos = row.prompt + row.completion, self._tokenizer.eos_token_id
        tokens, trained = self._tokens(text, [(len(row.prompt), len(text))], True)
        if eos is None:
            return tokens, trained
        kept = len(tokens) - (tokens[-1] == eos)
        return np.append(tokens[:kept], eos), np.append(trained[:kept], True)

    def _tokens(
        self, text: str, spans: Sequence[Span], add_special_tokens: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("this row is not UTF-8 text. Save the file as UTF-8.") from error
        ids, offsets = self._tokenizer.encode_with_offsets(
            text[: self._max_letters], add_special_tokens
        )
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
        trained = np.zeros(len(ids), bool)
        for start, end in spans:
            trained |= (ends > start) & (starts < end)
        return np.array(ids, np.int32), trained

    def _renderings(self, row: Conversation) -> Iterator[tuple[str, list[Span]]]:
        """Each reply is trained after the very text that it would be generated from. That is one
        sequence, unless the template rewrites a reply once another follows it."""
        text, spans = "", list[Span]()
        replies = self._harmony_replies if self.template.is_harmony else self._replies
        for longer, start in replies(row):
            if spans and not longer.startswith(text[: spans[-1][1]]):
                yield text, spans
                spans = []
            text = longer
            spans.append((start, len(text.removesuffix(self._after_end_token))))
            if start > self._max_letters:
                break
        if spans:
            yield text, spans

    def _replies(self, row: Conversation) -> Iterator[tuple[str, int]]:
        """The text up to the end of each trained reply, and where in it that reply starts."""
        for place in row.trained:
            text = self._render(row.turns[: place + 1], row.tools)
            yield text, self._reply_start(row.turns[:place], row.tools, text)

    def _harmony_replies(self, row: Conversation) -> Iterator[tuple[str, int]]:
        """Each call is a reply. Replies are rendered apart from their prompts, because an answer
        makes the template drop the reasoning of the calls that led to it."""
        before: list[dict[str, Any]] = []
        for place, turn in one_call_a_turn(row.turns):
            if place in row.trained:
                prompt = self._render(before or [_NO_INSTRUCTIONS], row.tools, reply_follows=True)
                reply = self._render([turn], None).partition(ASSISTANT)[2]
                yield prompt + reply, len(prompt)
            before.append(turn)

    def _reply_start(self, before: Sequence[Mapping[str, Any]], tools: Any, text: str) -> int:
        if before and text.startswith(prompt := self._render(before, tools, reply_follows=True)):
            return len(prompt)
        # Such as a template that opens a reasoning block only when it asks for a reply.
        marked = self._render([*before, {"role": "assistant", "content": _MARKER}], tools)
        opening = marked.partition(_MARKER)[0]
        return next((at for at, c in enumerate(opening) if text[at : at + 1] != c), len(opening))

    @cached_property
    def _after_end_token(self) -> str:
        """What the template writes once a reply has ended, such as a line break."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}]
        tail = self._render(turns, None).rpartition(_MARKER)[2]
        ids, offsets = self._tokenizer.encode_with_offsets(tail, False)
        for token, (_, end) in zip(ids, offsets, strict=True):
            if self._tokenizer.is_special(token):
                return tail[end:]
        return ""

    def _render(
        self, turns: Sequence[Mapping[str, Any]], tools: Any, reply_follows: bool = False
    ) -> str:
        return self.template.text(turns, tools=tools, add_generation_prompt=reply_follows)


def dated_template(tokenizer: Tokenizer, day: date | None) -> ChatTemplate:
    """`day` is what a template that prints the date takes it to be."""
    return ChatTemplate(tokenizer, _dated(tokenizer.backend.chat_template, day) if day else None)


def _dated(template: object, day: date) -> str | None:
    """The template with each reading of the clock replaced by its result, if it has any."""
    if not isinstance(template, str) or not _CLOCK.search(template):
        return None
    return _CLOCK.sub(lambda call: json.dumps(day.strftime(call[2])), template)
