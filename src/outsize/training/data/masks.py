"""Tokenizes a row, and marks what is trained: replies and their end tokens."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from outsize.errors import InputError
from outsize.reporting.progress import log
from outsize.text import escaping
from outsize.text.chat import ChatTemplate
from outsize.text.harmony.format import one_call_a_turn
from outsize.text.harmony.markers import ASSISTANT
from outsize.text.image_tokens import ImageTokens, PromptImage
from outsize.text.messages import reasoning_of
from outsize.text.patterns import common_start
from outsize.text.tokenizer import Tokenizer
from outsize.training.data.example import Example
from outsize.training.data.shapes import ChatRow, TextRow
from outsize.training.data.token_rows import TokenRow

# No vocabulary averages this many characters a token, so text beyond is cut before it is tokenized.
_CHARS_PER_TOKEN = 32
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_MARKER = "\ue000reply\ue000"
_NO_INSTRUCTIONS = {"role": "system", "content": ""}

Span = tuple[int, int]
Masked = tuple[np.ndarray, np.ndarray]  # A sequence's tokens, and whether each is trained.
Turns = Sequence[Mapping[str, Any]]


class TokenizedRow(NamedTuple):
    """The sequences that a row gives, and whether any was cut at the longest length."""

    examples: list[Example]  # Empty if nothing is trained.
    truncated: bool


class RowTokenizer:
    """Turns a row into tokens and their loss mask, with the model's chat template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int,
        day: date | None = None,
        images: ImageTokens | None = None,
    ) -> None:
        self.template = ChatTemplate(tokenizer, dated_source(tokenizer, day), images)
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._max_chars = _CHARS_PER_TOKEN * max_length
        self._warned = False

    def tokenize(self, row: ChatRow | TextRow | TokenRow) -> TokenizedRow:
        parts: list[Masked]
        if isinstance(row, TokenRow):
            ids, masks = np.split(row.ids, row.starts), np.split(row.trained, row.starts)
            parts = list(zip(ids, masks, strict=True))
        elif isinstance(row, TextRow):
            parts = [self._plain(row)] if row.completion.strip() else []
        else:
            parts = [self._tokens(*each, is_chat=True) for each in self._renderings(row)]
        examples, limit = [], self._max_length
        whole = [self._with_images(row, *part) for part in parts]
        for tokens, trained, images in whole:
            trained[:1] = False
            if (labels := np.flatnonzero(trained[:limit])).size:
                read = [image for image in images if image.start < labels[-1]]
                examples.append(Example(tokens[:limit], trained[:limit], read))
        return TokenizedRow(examples, any(len(tokens) > limit for tokens, *_ in whole))

    def _with_images(
        self, row: object, tokens: np.ndarray, trained: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[PromptImage]]:
        """With a token for each row of its images."""
        if not (isinstance(row, ChatRow) and row.images and self.template.image_tokens):
            return tokens, trained, []
        images = row.images.found_in(row.turns)
        repeats, placed = self.template.image_tokens.place(tokens.tolist(), images)
        return tokens.repeat(repeats), trained.repeat(repeats), placed

    def _plain(self, row: TextRow) -> Masked:
        text, eos = row.prompt + row.completion, self._tokenizer.eos_token_id
        tokens, trained = self._tokens(text, [(len(row.prompt), len(text))], is_chat=False)
        if eos is None:
            return tokens, trained
        kept = len(tokens) - (tokens[-1] == eos)
        return np.append(tokens[:kept], eos), np.append(trained[:kept], True)

    def _tokens(self, text: str, spans: Sequence[Span], is_chat: bool) -> Masked:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("this row is not UTF-8 text. Save the file as UTF-8.") from error
        text = text[: self._max_chars]
        if is_chat:
            ids, offsets = escaping.encode_with_offsets(self._tokenizer, text)
        else:
            ids, offsets = self._tokenizer.encode_with_offsets(text, add_special_tokens=True)
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
        trained = np.zeros(len(ids), bool)
        for start, end in spans:
            trained |= (ends > start) & (starts < end)
        return np.array(ids, np.int32), trained

    def _renderings(self, row: ChatRow) -> Iterator[tuple[str, list[Span]]]:
        """Each reply is trained after the very text that it would be generated from. That is one
        sequence, unless the template rewrites a reply once another follows it."""
        text, spans = "", list[Span]()
        replies = self._harmony_replies if self.template.is_harmony else self._replies
        for longer, span in replies(row):
            if spans and not longer.startswith(text[: spans[-1][1]]):
                yield text, spans
                spans = []
            text = longer
            spans.append(span)
            if span[0] > self._max_chars:
                break
        if spans:
            yield text, spans

    def _replies(self, row: ChatRow) -> Iterator[tuple[str, Span]]:
        """The text up to the end of each trained reply, and where in it that reply is."""
        for place in row.trained:
            before, turn = row.turns[:place], row.turns[place]
            prompt = self._render(before, row, reply_follows=True) if before else ""
            text = self._render([*before, turn], row)
            start = self._reply_start(before, row, prompt, text)
            reasoning = self._reasoning(turn)
            if reasoning and not self._shows(reasoning, text[start:]):
                text, start = self._with_reasoning(reasoning, prompt, text, start)
            yield self._with_end(text, start, bool(turn.get("tool_calls")))

    def _harmony_replies(self, row: ChatRow) -> Iterator[tuple[str, Span]]:
        """Each call is a reply. Replies are rendered apart from their prompts, because an answer
        makes the template drop the reasoning of the calls that led to it."""
        before: list[dict[str, Any]] = []
        for place, turn in one_call_a_turn(row.turns):
            if place in row.trained:
                prompt = self._render(before or [_NO_INSTRUCTIONS], row, reply_follows=True)
                reply = self._render([turn], row._replace(tools=None)).partition(ASSISTANT)[2]
                yield prompt + reply, (len(prompt), len(prompt + reply.rstrip()))
            before.append(turn)

    def _reply_start(self, before: Turns, row: ChatRow, prompt: str, text: str) -> int:
        if prompt and text.startswith(prompt):
            return len(prompt)
        # Such as a template that opens a reasoning block only when it asks for a reply.
        marked = self._render([*before, {"role": "assistant", "content": _MARKER}], row)
        return len(common_start(marked.partition(_MARKER)[0], text))

    def _reasoning(self, turn: Mapping[str, Any]) -> str:
        if not self.template.format.reasons:
            if reasoning_of(turn).strip() and not self._warned:
                self._warned = True
                log.warning(
                    "This model's chat template has no place for reasoning, so the rows' reasoning "
                    "is not trained. To train it, put it in the content."
                )
            return ""
        (plain,) = self.template.turns([turn])
        parts = self.template.format.split_reasoning(plain["content"])
        return reasoning_of(plain).strip() or (parts[0] if parts else "")

    def _shows(self, reasoning: str, reply: str) -> bool:
        shown, closed, _ = reply.partition(self.template.format.markers.closing)
        return bool(closed) and reasoning in shown

    def _with_reasoning(
        self, reasoning: str, prompt: str, text: str, start: int
    ) -> tuple[str, int]:
        """Puts back what the template stripped, in place of any empty reasoning that it wrote."""
        markers = self.template.format.markers
        empty, closed, answer = text[start:].partition(markers.closing)
        if not closed or empty.strip() not in ("", markers.opening):
            answer = text[start:]
        opened = markers.open_reasoning(prompt or text[:start])
        start = len(prompt)
        if not (prompt and opened.startswith(prompt)):
            start = len(common_start(opened, prompt or text))
        return opened + reasoning + markers.reasoning_close + answer.lstrip(), start

    def _with_end(self, text: str, start: int, has_calls: bool) -> tuple[str, Span]:
        """A template may leave a reply's end to the next turn, or write more after it."""
        end = self.template.format.end_marker(has_calls)
        if (at := text.rfind(end, start)) >= 0:
            return text, (start, at + len(end))
        return text + end, (start, len(text + end))

    def _render(self, turns: Turns, row: ChatRow, reply_follows: bool = False) -> str:
        return self.template.escaped(
            turns,
            tools=row.tools,
            add_generation_prompt=reply_follows,
            variables=row.variables,
            images=row.images,
        )


def dated_source(tokenizer: Tokenizer, day: date | None) -> str | None:
    """The model's template, with each reading of the clock replaced by what it gives on `day`.

    `transformers` hands a template only plain data, so no other clock can be given to it.
    """
    source = tokenizer.backend.chat_template
    if not (day and isinstance(source, str)):
        return None
    return _CLOCK.sub(lambda call: json.dumps(day.strftime(call[2])), source)


def dated_template(tokenizer: Tokenizer, day: date | None) -> ChatTemplate:
    return ChatTemplate(tokenizer, dated_source(tokenizer, day))
