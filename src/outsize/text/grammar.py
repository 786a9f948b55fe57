"""What a reply may say, in the dialect of Lark that `llguidance` reads."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from outsize.errors import InputError
from outsize.sizes import KIB, format_size

MAX_GRAMMAR_BYTES = 512 * KIB
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
ANY_TEXT = r"/(.|\n)*/"
_BLANK = r"/[ \n]{1,4}/?"
# With no bound on white space, a model that dislikes its schema may never write anything else.
_JSON_STYLE = {"whitespace_pattern": r"[ \n\t]{1,24}", "coerce_one_of": False}


class Thinking(Enum):
    """Whether a reply starts with reasoning."""

    NEVER = auto()
    MAYBE = auto()  # If it opens with THINK_OPEN.
    BEGUN = auto()  # The prompt has opened it.
    # In the harmony format, that depends on where in a message the prompt ends.
    BEFORE_HEADER = auto()
    IN_HEADER = auto()
    IN_FINAL = auto()

    @property
    def has_channels(self) -> bool:
        return self in (Thinking.BEFORE_HEADER, Thinking.IN_HEADER, Thinking.IN_FINAL)


@dataclass(frozen=True)
class Grammar:
    rules: str  # They define `answer`.

    @classmethod
    def json(cls, schema: Mapping[str, Any]) -> "Grammar":
        return cls(f"answer: {json_rule(schema)}")

    @classmethod
    def regex(cls, pattern: str) -> "Grammar":
        from llguidance import regex_to_lark

        return cls(f"answer: /{regex_to_lark(pattern)}/" if pattern else "answer:")

    @classmethod
    def choice(cls, options: Sequence[str]) -> "Grammar":
        return cls(f"answer: {any_of(options)}")

    def check_size(self) -> None:
        if len(self.rules) > MAX_GRAMMAR_BYTES:
            raise InputError(f"The schemas are over the limit of {format_size(MAX_GRAMMAR_BYTES)}.")

    def lark(self, thinking: Thinking) -> str:
        """The rules bind the answer, and leave the reasoning before it free."""
        self.check_size()
        lead = {
            Thinking.NEVER: "",
            Thinking.MAYBE: f"({literal(THINK_OPEN)} thought {_BLANK})?",
            Thinking.BEGUN: f"thought {_BLANK}",
        }[thinking]
        thought = f"thought[lazy]: {ANY_TEXT} {literal(THINK_CLOSE)}"
        return f"%llguidance {{}}\nstart: {lead} answer\n{thought}\n{self.rules}\n"


def literal(text: str) -> str:
    return json.dumps(text) if text else ""


def any_of(texts: Sequence[str]) -> str:
    return f"({' | '.join(literal(text) for text in texts if text)}){'?' * ('' in texts)}"


def json_rule(schema: Mapping[str, Any]) -> str:
    try:
        return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The schema is not JSON: {error}.") from error
