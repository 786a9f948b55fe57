"""What a reply may say, in the dialect of Lark that `llguidance` reads."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

from outsize.errors import InputError
from outsize.system.sizes import KIB, format_size
from outsize.text.patterns import escape

MAX_GRAMMAR_BYTES = 512 * KIB
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
ANY_TEXT = r"/(.|\n)*/"
BLANK = r"[ \n]{0,4}"
# With no bound on white space, a model that dislikes its schema may never write anything else.
_JSON_STYLE = {"x-guidance": {"whitespace_pattern": r"[ \n\t]{1,24}", "coerce_one_of": False}}


@dataclass(frozen=True)
class Markers:
    """What a template writes around the parts of a reply, with its own white space."""

    reasoning_open: str = f"{THINK_OPEN}\n"
    reasoning_close: str = f"\n{THINK_CLOSE}\n\n"
    answer_open: str = ""
    answer_close: str = ""
    preamble_open: str = ""  # Of text that calls follow.
    preamble_close: str = ""

    @property
    def opening(self) -> str:
        return self.reasoning_open.strip()

    @property
    def closing(self) -> str:
        return self.reasoning_close.strip()

    @property
    def framed(self) -> bool:
        """Whether each part of a reply is a message, with a header."""
        return bool(self.answer_open.strip())

    def open_reasoning(self, prompt: str) -> str:
        """The prompt with reasoning opened just once, also if it closed that to turn it off."""
        bare = prompt.rstrip()
        if bare.endswith(self.opening):
            return prompt
        if bare.endswith(self.closing):
            bare = bare.removesuffix(self.closing)
            is_empty = bare.rstrip().endswith(self.opening)
            prompt = bare.rstrip().removesuffix(self.opening) if is_empty else bare
        opening = self.reasoning_open
        return prompt + (opening.lstrip() if prompt[-1:].isspace() else opening)


class Phase(Enum):
    """Whether a reply starts with reasoning."""

    NEVER = auto()
    MAYBE = auto()  # If it opens it.
    BEGUN = auto()  # The prompt has opened it.
    # In the harmony format, that depends on where in a message the prompt ends.
    BEFORE_HEADER = auto()
    IN_HEADER = auto()
    IN_FINAL = auto()


@dataclass(frozen=True)
class Thinking:
    """How the reply to a prompt starts, and how its parts are marked."""

    phase: Phase
    markers: Markers = Markers()

    NEVER: ClassVar["Thinking"]  # For a plain prompt.

    @property
    def has_channels(self) -> bool:
        return self.phase in (Phase.BEFORE_HEADER, Phase.IN_HEADER, Phase.IN_FINAL)

    def is_marked_by(self, token: str) -> bool:
        """Whether the token is needed to tell the reply's reasoning from its answer."""
        own, reasons = self.markers, self.phase in (Phase.MAYBE, Phase.BEGUN)
        return token in own.answer_open or (reasons and token in own.opening + own.closing)


Thinking.NEVER = Thinking(Phase.NEVER)


@dataclass(frozen=True)
class Grammar:
    """Lark rules that a reply must follow after its reasoning."""

    rules: str  # They define `answer`, and `calls` if there may be any.
    reply: str = "text"  # Or "calls", or either. `text` is the answer within its markers.
    may_end_in_reasoning: bool = False
    text_before_calls: bool = False

    @classmethod
    def json(cls, schema: Mapping[str, Any]) -> "Grammar":
        return cls(f"answer: {json_rule(schema)}")

    @classmethod
    def regex(cls, pattern: str) -> "Grammar":
        return cls(f"answer: {terminal(pattern)}")

    @classmethod
    def choice(cls, options: Sequence[str]) -> "Grammar":
        return cls(f"answer: {any_of(options)}")

    def check_size(self) -> None:
        if len(self.rules) > MAX_GRAMMAR_BYTES:
            raise InputError(f"The schemas are over the limit of {format_size(MAX_GRAMMAR_BYTES)}.")

    def lark(self, thinking: Thinking) -> str:
        """The whole grammar, which binds the answer and leaves the reasoning before it free."""
        self.check_size()
        markers = thinking.markers
        reasoned = f"thought {terminal(BLANK)} reply" + f" | {ANY_TEXT}" * self.may_end_in_reasoning
        start = {
            Phase.NEVER: "reply",
            Phase.MAYBE: f"opening ({reasoned}) | reply",
            Phase.BEGUN: reasoned,
        }[thinking.phase]
        text = "answer"
        if markers.framed:
            close = any_of([markers.answer_close, ""]) if markers.answer_close else ""
            text = f"{spaced(markers.answer_open)} answer {close}"
        rules = [
            f"start: {start}",
            f"opening[lazy]: {spaced(markers.opening)}",
            f"thought[lazy]: {ANY_TEXT} {literal(markers.closing)}",
            f"reply: {self.reply}",
            f"text: {text}",
        ]
        return "\n".join(["%llguidance {}", *rules, self.rules, ""])


def terminal(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(_whole_characters(pattern))}/" if pattern else ""


def literal(text: str) -> str:
    return json.dumps(_whole_characters(text)) if text else ""


def spaced(marker: str) -> str:
    """One terminal for a marker, which white space may precede."""
    return terminal(BLANK + escape(marker.lstrip()))


def any_of(texts: Sequence[str]) -> str:
    return f"({' | '.join(literal(text) for text in texts if text)}){'?' * ('' in texts)}"


def json_rule(schema: Mapping[str, Any]) -> str:
    try:
        text = json.dumps({**schema, **_JSON_STYLE}, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The schema is not JSON: {error}.") from error
    return f"%json {_whole_characters(text)}"


def _whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The schema, pattern or choice has a lone surrogate, {text[error.start]!a}, which is "
            "not a character. Write the whole character."
        ) from error
    return text
