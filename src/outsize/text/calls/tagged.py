"""Arguments that a model writes one by one between tags, as Qwen3.5 and GLM do. Text stands there
as it is, and any other value as JSON, so only the tool's schema tells "12" from 12."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import regex

from outsize.text.calls.arguments import (
    ArgumentReader,
    ArgumentSyntax,
    ReadResult,
    in_any_order,
    to_json,
)
from outsize.text.calls.schemas import ParameterSchema, Schema, choices, is_any_text, type_of
from outsize.text.grammar import ANY_TEXT, any_of, json_rule, literal, terminal
from outsize.text.patterns import GAP, escape, loosely, one_of, possible_start

_KEY = r'[^<>"\n]{1,128}'
CDATA = "<![CDATA[", "]]>"
_LONGEST_LITERAL = 1 << 16  # Python's parser takes a hundred times a text's memory.


@dataclass(frozen=True)
class TaggedSyntax(ArgumentSyntax):
    """Arguments like `<parameter=a>1</parameter>`."""

    before_key: str
    before_text: str
    before_other: str  # DeepSeek's tag says whether a value is text.
    after_value: str
    has_cdata: bool = False  # Whether text that XML would misread is wrapped, as MiniCPM's is.

    @property
    def literals(self) -> tuple[str, ...]:
        return self.before_key, self.before_text, self.before_other, self.after_value

    @property
    def closing(self) -> str:
        return self.after_value.lstrip()

    @property
    def padding(self) -> tuple[str, str]:
        """The white space before and after a value that is no part of it."""
        before = self.before_text.removeprefix(self.before_text.rstrip())
        return before, self.after_value.removesuffix(self.closing)

    @property
    def patterns(self) -> list[str]:
        """The patterns before a key, before text and before another value, less the padding."""
        return ["".join(loosely(text)) for text in self.literals[:3]]

    def head_pattern(self, text_key: str, other_key: str) -> str:
        before, text, other = self.patterns
        return before + one_of([text_key + text, other_key + other])

    def write(self, arguments: Mapping[str, Any]) -> str:
        def written(value: object) -> str:
            if not isinstance(value, str):
                return self.before_other + to_json(value)
            is_wrapped = self.has_cdata and any(mark in value for mark in "<&\n")
            return self.before_text + (value.join(CDATA) if is_wrapped else value)

        each = (key + written(value) + self.after_value for key, value in arguments.items())
        return "".join(self.before_key + text for text in each)

    def shared_rules(self) -> list[str]:
        names = "BEFORE_KEY", "BEFORE_TEXT", "BEFORE_OTHER"
        return [
            *(f"{name}: {terminal(own)}" for name, own in zip(names, self.patterns, strict=True)),
            f"AFTER_OTHER: {terminal(GAP + escape(self.closing))}",
            f"any_arguments: ({terminal(self.head_pattern(_KEY, _KEY))} any_value)*",
            f"any_value[lazy]: {ANY_TEXT} {literal(self.closing)}",
        ]

    def rules(self, name: str, schema: Schema) -> list[str]:
        parameters = ParameterSchema(schema)
        return in_any_order(name, parameters, partial(self._rule, parameters))

    def reader(self, schema: Schema | None, enforced: bool) -> ArgumentReader:
        return _TaggedReader(self, ParameterSchema(schema), enforced)

    def _rule(self, parameters: ParameterSchema, key: str) -> str:
        text, other = (f"BEFORE_KEY {literal(key)} BEFORE_{kind}" for kind in ("TEXT", "OTHER"))
        options, (before, after) = parameters.alternatives(key), self.padding
        if any(map(is_any_text, options)):
            is_text = parameters.types(key) == {"string"}
            return f"{text if is_text else f'({text} | {other})'} any_value"
        if words := _words(options):
            texts = [before + w + after + self.closing for w in words if isinstance(w, str)]
            others = [to_json(word) for word in words if not isinstance(word, str)]
            rest = [before + word + after + self.closing for word in others]
            return f"{text} {any_of(texts)}" + (f" | {other} {any_of(rest)}" if rest else "")
        value = json_rule(parameters.schema(key))
        if parameters.types(key) <= {"boolean", "null"} and not any(map(choices, options)):
            value = f"({value} | {any_of(['True', 'False'])})"  # As templates print them.
        return f"{other} {literal(before)} {value} AFTER_OTHER"


class _TaggedReader:
    def __init__(self, syntax: TaggedSyntax, parameters: ParameterSchema, enforced: bool) -> None:
        self._syntax, self._parameters, self._enforced = syntax, parameters, enforced
        head = syntax.head_pattern(f"(?P<text>{_KEY})", f"(?P<other>{_KEY})")
        cdata = f"(?P<cdata>{escape(CDATA[0])})?" * syntax.has_cdata
        self._head = regex.compile(f"{head}(?:{escape(syntax.padding[0])})?{cdata}")
        self._padding = ""  # After the open value.
        self._types: set[str] | None = None  # That the open value may have.
        self._begun = False

    def read(self, text: str, last: bool) -> ReadResult:
        closing, out = self._syntax.closing, ""
        while True:
            if self._types is None:
                if not last and self._head.fullmatch(text, partial=True):
                    return ReadResult(out, text, False)
                if not (head := self._head.match(text)):
                    if text.strip() and self._head.fullmatch(text, partial=True):
                        return ReadResult(out, "", False)  # It was cut off.
                    return ReadResult(out + "{" * (not self._begun) + "}", text, True)
                key = (head["text"] or head["other"]).strip()
                self._types = self._types_of(key, bool(head["text"]))
                self._padding = (
                    CDATA[1] if head.groupdict().get("cdata") else self._syntax.padding[1]
                )
                out += (", " if self._begun else "{") + to_json(key) + ": "
                out += '"' * (self._types == {"string"})
                text, self._begun = text[head.end() :], True
            value, found, rest = text.partition(closing)
            is_text = self._types == {"string"}
            if not found:
                end = min(possible_start(text, x) for x in (closing, self._padding + closing))
                sure = text[:end] * is_text
                return ReadResult(out + to_json(sure)[1:-1], text[len(sure) :], False)
            value = value.removesuffix(self._padding)
            out += to_json(value)[1:] if is_text else _typed(value, self._types)
            text, self._types = rest, None

    def _types_of(self, key: str, said_text: bool) -> set[str]:
        """The JSON types that a value may stand for. With none, it is JSON."""
        if self._syntax.before_text != self._syntax.before_other:
            return {"string"} if said_text else set()
        options = self._parameters.alternatives(key)
        # Text with a pattern or a length can be held to that only as JSON.
        if self._enforced and not (any(map(is_any_text, options)) or _words(options)):
            return set()
        return self._parameters.types(key)


def _words(options: list[Schema]) -> list[Any]:
    """All the values that are allowed, if they are few and include text."""
    each = [[None] if own == {"type": "null"} else choices(own) for own in options]
    words = [word for own in each for word in own or ()]
    return words if all(each) and any(isinstance(word, str) for word in words) else []


def _typed(text: str, types: set[str]) -> str:
    """Templates print earlier calls' values as JSON or as Python, and models follow them."""
    for parse in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if parse is json.loads or len(text) <= _LONGEST_LITERAL:
                written = json.dumps(parse(text.strip()), ensure_ascii=False, allow_nan=False)
                written.encode()  # An escape may stand for half a character.
                if "string" not in types or type_of(json.loads(written)) in types - {"string"}:
                    return written
    return to_json(text)
