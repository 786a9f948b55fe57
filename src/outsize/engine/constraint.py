"""Narrows each token to those that a grammar, or a budget for reasoning, allows."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from outsize.errors import InputError, ModelError
from outsize.text.chat import ChatTemplate
from outsize.text.grammar import Grammar, Markers, Phase, Thinking
from outsize.text.harmony import grammar as harmony
from outsize.text.harmony.markers import ANALYSIS, ASSISTANT, END, FINAL, end_tokens
from outsize.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # An engine that is given no grammar runs without it.
    import llguidance

_LEXER_STATES = 20_000


@dataclass
class _TokenTable:
    """The tokenizer as `llguidance` wants it. The collector cannot see that library's reference to
    it, so it must not lead back to the Vocabulary."""

    tokenizer: Tokenizer
    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        return self.tokenizer.encode_continuation(text.decode(errors="ignore"))


class Vocabulary:
    """A model's tokens, as grammars see them. Markers count as text, even if they are special."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos: Collection[int]) -> None:
        self.tokenizer = tokenizer
        self.size = size
        self._eos = sorted(token for token in end_tokens(tokenizer, eos) if 0 <= token < size)
        self.can_end = bool(self._eos)

    @cached_property
    def compiled(self) -> "llguidance.LLTokenizer":
        if not self.can_end:
            raise ModelError("Structured output needs an eos_token_id, and the model names none.")
        markers = ChatTemplate(self.tokenizer).marker_ids
        pieces = [self.tokenizer.token_bytes(token) for token in range(self.size)]
        special = [
            token
            for token, piece in enumerate(pieces)
            if token in self._eos
            or not piece
            or (self.tokenizer.is_special(token) and token not in markers)
        ]
        for token in special:
            pieces[token] = b"\xff<[%d]>" % token  # No text can hold the first byte.
        import llguidance

        table = _TokenTable(self.tokenizer, pieces, special, self._eos[0])
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(table), eos_token=self._eos)


@dataclass
class Constraint:
    """One sequence's place in its grammar, and in its budget for reasoning."""

    vocabulary: Vocabulary
    matcher: "llguidance.LLMatcher | None"
    markers: Markers
    phase: Phase
    budget: int | None  # The tokens that reasoning may still take.
    thought: bytes = b""  # Its last few bytes.
    closing: tuple[int, ...] = ()  # Tokens that end it, once the budget is spent.

    @classmethod
    def of(
        cls, vocabulary: Vocabulary, grammar: Grammar | None, thinking: Thinking, budget: int | None
    ) -> "Constraint | None":
        kind = ChannelConstraint if thinking.has_channels else cls
        if grammar is None:
            free = budget is None or thinking.phase is Phase.NEVER
            return (
                None if free else kind(vocabulary, None, thinking.markers, thinking.phase, budget)
            )
        if thinking.has_channels:
            lark = harmony.lark(grammar, thinking, vocabulary.tokenizer)
        else:
            lark = grammar.lark(thinking)
        import llguidance

        limits = llguidance.LLParserLimits(max_lexer_states=_LEXER_STATES, verbose_errors=False)
        matcher = llguidance.LLMatcher(vocabulary.compiled, lark, log_level=0, limits=limits)
        _check(matcher)
        return kind(vocabulary, matcher, thinking.markers, thinking.phase, budget)

    def fork(self) -> "Constraint":
        return replace(self, matcher=self.matcher and self.matcher.deep_copy())

    @property
    def complete(self) -> bool:
        """Whether nothing but the end may follow."""
        return bool(self.matcher and self.matcher.is_stopped())

    def allowed(self) -> np.ndarray | None:
        """A flag for each token, or None for all."""
        size = self.vocabulary.size
        spent = self.phase is Phase.BEGUN and self.budget is not None and self.budget <= 0
        if spent or self.closing:
            encode = self.vocabulary.tokenizer.encode_continuation
            closing = self.closing or tuple(encode(self._closing_text()))
            # The grammar refuses only in the middle of a character.
            if not self.matcher or self.matcher.validate_tokens([closing[0]]):
                self.closing = closing
                return np.isin(np.arange(size), closing[0])
        if self.matcher is None:
            return None
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        _check(self.matcher)
        return np.unpackbits(bits, count=size, bitorder="little").view(bool)

    def advance(self, token: int) -> None:
        if self.matcher:
            self.matcher.consume_token(token)
            _check(self.matcher)
        if self.phase is Phase.NEVER or self.budget is None:
            return
        self.thought = self.thought[-128:] + self.vocabulary.tokenizer.token_bytes(token)
        self.closing = self.closing[1:]
        self.budget -= self.phase is Phase.BEGUN
        self._follow_reasoning()

    def _closing_text(self) -> str:
        return self.markers.closing

    def _follow_reasoning(self) -> None:
        opening = self.markers.opening.encode()
        if self.markers.closing.encode() in self.thought:
            self.phase = Phase.NEVER
        elif self.phase is Phase.BEGUN:
            return
        elif self.thought.lstrip().startswith(opening):
            self.phase = Phase.BEGUN
        elif not opening.startswith(self.thought.lstrip()):
            self.phase = Phase.NEVER


class ChannelConstraint(Constraint):
    """A constraint for harmony, where reasoning is a message on the analysis channel."""

    def _closing_text(self) -> str:
        """A grammar allows no second thought, and may want a call and not an answer."""
        return END if self.matcher else END + ASSISTANT + FINAL

    def _follow_reasoning(self) -> None:
        if self.thought.endswith(ANALYSIS.encode()):
            self.phase = Phase.BEGUN
        elif self.thought.endswith((END.encode(), FINAL.encode())):
            self.phase = Phase.BEFORE_HEADER


def _check(matcher: "llguidance.LLMatcher") -> None:
    if matcher.is_error():
        reason = " ".join(matcher.get_error().partition("\n")[0].split())[:300].rstrip(".")
        raise InputError(f"Cannot follow the schema or pattern: {reason}. Simplify or mend it.")
