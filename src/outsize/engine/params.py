"""How a request's tokens are chosen."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeVar

from outsize.engine.keywords import OF_SAMPLING, OF_STRUCTURE, Foreign, advising
from outsize.errors import InputError
from outsize.text.grammar import Grammar

MAX_CHOICES = 1024
MAX_LOGPROBS = 1024
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128
_Class = TypeVar("_Class", bound=type[Any])


def _advising(foreign: Mapping[str, Foreign]) -> Callable[[_Class], _Class]:
    def decorate(cls: _Class) -> _Class:
        cls.__init__ = advising(foreign)(cls.__init__)
        return cls

    return decorate


@_advising(OF_STRUCTURE)
@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Set one field. Named as in vLLM."""

    json: str | Mapping[str, Any] | None = None
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None

    def as_grammar(self) -> Grammar:
        given = [self.json, self.json_object or None, self.regex, self.choice]
        if given.count(None) != len(given) - 1:
            raise InputError(
                "structured_outputs needs just one of json, json_object, regex, choice."
            )
        if isinstance(self.regex, str):
            return Grammar.regex(self.regex)
        if isinstance(self.choice, list | tuple) and {*map(type, self.choice)} == {str}:
            return Grammar.choice(self.choice)
        schema: object = {"type": "object"} if self.json_object else self.json
        if isinstance(schema, str):
            with suppress(ValueError, RecursionError):
                schema = json.loads(schema)
        if not isinstance(schema, Mapping):
            raise InputError(
                "json must be a JSON Schema, regex a string, and choice a list of them."
            )
        return Grammar.json(schema)


@_advising(OF_SAMPLING)
@dataclass(kw_only=True)
class SamplingParams:
    """Named as in vLLM. docs/python.md describes each field."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None

    def __post_init__(self) -> None:
        _check("n", self.n, Integral, 1, MAX_CHOICES)
        _check("temperature", self.temperature, Real, 0, 1e6)
        _check("top_k", self.top_k, Integral, -1, 2**31)
        _check("top_p", self.top_p, Real, 1e-30, 1)
        _check("min_p", self.min_p, Real, 0, 1)
        _check("presence_penalty", self.presence_penalty, Real, -2, 2)
        _check("frequency_penalty", self.frequency_penalty, Real, -2, 2)
        _check("repetition_penalty", self.repetition_penalty, Real, 1e-6, 1e6)
        for name, least, most in (
            ("seed", -(2**63), 2**64 - 1),
            ("max_tokens", 0, math.inf),
            ("thinking_token_budget", 0, math.inf),
            ("logprobs", 0, MAX_LOGPROBS),
            ("prompt_logprobs", 0, MAX_LOGPROBS),
        ):
            if getattr(self, name) is not None:
                _check(name, getattr(self, name), Integral, least, most)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise InputError("structured_outputs must be a StructuredOutputsParams.")
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError("logit_bias must map token ids to numbers.")
        for token, bias in (self.logit_bias or {}).items():
            _check("A key of logit_bias", token, Integral, 0, 2**31)
            _check("A value of logit_bias", bias, Real, -100, 100)
        most = math.inf if self.max_tokens is None else self.max_tokens
        _check("min_tokens", self.min_tokens, Integral, 0, most)
        for name in "stop_token_ids", "allowed_token_ids":
            if not isinstance(getattr(self, name), Sequence | None):
                raise InputError(f"{name} must be a list of token ids.")
            for token in getattr(self, name) or ():
                _check(f"Each of {name}", token, Integral, 0, 2**31)
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise InputError("allowed_token_ids is empty. Give some ids, or None for all.")
        if not isinstance(self.stop, Sequence | None) or len(self.stops) > MAX_STOPS:
            raise InputError(f"stop must be a string, or a list of up to {MAX_STOPS}.")
        if not all(
            isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stops
        ):
            raise InputError(f"Each stop must be a string of 1 to {MAX_STOP_LENGTH:,} characters.")
        words = self.bad_words or []
        if not isinstance(words, list | tuple) or len(words) > MAX_BAD_WORDS:
            raise InputError(f"bad_words must be a list of up to {MAX_BAD_WORDS:,} strings.")
        if not all(
            isinstance(word, str) and word.strip() and len(word) <= MAX_BAD_WORD_LENGTH
            for word in words
        ):
            raise InputError(
                f"Each of bad_words must be 1 to {MAX_BAD_WORD_LENGTH} characters, and not blank."
            )

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def _check(name: str, value: object, kind: type, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
        noun = "a whole number" if kind is Integral else "a number"
        limit = "up" if most == math.inf else f"to {most:g}"
        raise InputError(f"{name} must be {noun} from {least:g} {limit}, not {repr(value)[:40]}.")
