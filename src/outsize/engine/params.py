"""How a request's tokens are chosen."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from outsize.errors import InputError
from outsize.options.declaring import Default, OptionGroup, option
from outsize.options.keywords import OF_SAMPLING, OF_STRUCTURE, advising
from outsize.options.kinds import integer, number, optional
from outsize.options.rl import MAX_CHOICES
from outsize.text.grammar import Grammar

MAX_LOGPROBS = 1024
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128
_TOKEN_ID, _BIAS = integer(0, 2**31), number(-100, 100)


@advising(OF_STRUCTURE)
@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The structure that a reply must have, named as in vLLM. Set one field."""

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


@advising(OF_SAMPLING)
class SamplingParams(OptionGroup, frozen=False, eq=True, repr=True):
    """How a request's tokens are chosen, named as in vLLM. docs/python.md describes each field.

    Those with help are also flags of `run` and `chat`, where the model's own defaults come first.
    """

    n: int = option(1, integer(1, MAX_CHOICES))
    temperature: float = option(
        Default("the model's, or 0", 1.0), number(0, 10**6, "T"), "0 takes the likeliest token."
    )
    top_k: int = option(
        Default("", 0), integer(-1, 2**31, "K"), "Sample from the K likeliest tokens."
    )
    top_p: float = option(
        Default("", 1.0), number(1e-30, 1, "P"), "Sample from the likeliest that add up to P."
    )
    min_p: float = option(
        Default("", 0.0), number(0, 1, "P"), "Sample from those P times as likely as the best."
    )
    presence_penalty: float = option(0.0, number(-2, 2))
    frequency_penalty: float = option(0.0, number(-2, 2))
    repetition_penalty: float = option(
        Default("", 1.0), number(1e-6, 10**6), "Above 1, discourages tokens already seen."
    )
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    seed: int | None = option(None, integer(-(2**63), 2**64 - 1), "Makes sampling repeatable.")
    max_tokens: int | None = option(
        Default("the rest of the context", 16), optional(integer(0, math.inf)), "The longest reply."
    )
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = option(None, integer(0, MAX_LOGPROBS))
    prompt_logprobs: int | None = option(None, integer(0, MAX_LOGPROBS))
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = option(None, integer(0, math.inf))

    def __init_subclass__(cls) -> None:
        """A user's subclass stays as it was written."""

    def _label(self, name: str) -> str:
        return name  # Most of its callers have no flags.

    def _check(self) -> None:
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise InputError("structured_outputs must be a StructuredOutputsParams.")
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError("logit_bias must map token ids to numbers.")
        for token, bias in (self.logit_bias or {}).items():
            _TOKEN_ID.parse(token, "A key of logit_bias")
            _BIAS.parse(bias, "A value of logit_bias")
        most = math.inf if self.max_tokens is None else self.max_tokens
        integer(0, most).parse(self.min_tokens, "min_tokens")
        for name in "stop_token_ids", "allowed_token_ids":
            if not isinstance(getattr(self, name), Sequence | None):
                raise InputError(f"{name} must be a list of token ids.")
            for token in getattr(self, name) or ():
                _TOKEN_ID.parse(token, f"Each of {name}")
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
