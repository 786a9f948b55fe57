"""Arguments that a model writes as `key=value` with literals for values: like Python's, as in OLMo
and LFM2, or with a token for a quotation mark, as in Gemma."""

import codecs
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
from outsize.text.calls.schemas import ParameterSchema, Schema, choices, is_any_text
from outsize.text.grammar import ANY_TEXT, any_of, json_rule, literal, terminal
from outsize.text.patterns import GAP, escape, first_marker, one_of

_WORD = r"[\w$@.+\-]{1,128}"  # A key, a number, or a word such as True.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = regex.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPE = regex.compile(
    r"\\(?:u[dD][89abAB]\w\w\\u[0-9a-fA-F]{4}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|.)",
    regex.DOTALL,
)
_CLOSERS = {"{": "}", "[": "]", "(": "]"}


@dataclass(frozen=True)
class KeywordSyntax(ArgumentSyntax):
    """Arguments like `a=1, b="x")`."""

    assign: str
    quote: str
    separator: str
    close: str
    escapes: bool  # Whether an argument's text has backslashes before its own quotation marks.

    @property
    def literals(self) -> tuple[str, ...]:
        return (self.quote,)

    @property
    def is_ambiguous(self) -> bool:
        """Whether only what follows a quotation mark tells if it ends the text."""
        return not self.escapes and len(self.quote) == 1

    def write(self, arguments: Mapping[str, Any]) -> str:
        each = (key + self.assign + self._value(value) for key, value in arguments.items())
        return self.separator.join(each) + self.close

    def shared_rules(self) -> list[str]:
        comma, word = _sign(","), terminal(GAP + _WORD)
        quoted = [rf"{GAP}{q}(?:[^{q}\\]|\\(?:.|\n))*{q}" for q in "\"'"]
        own, key = "string", f"({word} | string) {terminal(GAP + '[=:]')}"
        rules = [f"string: {terminal(one_of(quoted))}"]
        if len(self.quote) > 1:
            rules[0] += f" | {_sign(self.quote)} string_rest"
            rules.append(f"string_rest[lazy]: {ANY_TEXT} {literal(self.quote)}")
        elif self.is_ambiguous:
            q, close, key = self.quote, escape(self.close), f"{word} {_sign('=')}"
            own = terminal(rf"{q}(?:[^{q}]|{q}[{q}\s]*[^{q},{close}\s])*{q}(?:[{q}\s]*{q})?")
        return [
            *rules,
            f"any_text: {own}",
            f"any_arguments: (argument ({comma} argument)* {comma}?)? {_sign(self.close)}",
            f"argument: {key} (any_text | other)",
            f"other: {word} | {_sign('[')} (value ({comma} value)*)? {_sign(']')}"
            f" | {_sign('{')} (member ({comma} member)*)? {_sign('}')}",
            f"member: ({word} | string) {_sign(':')} value",
            "value: string | other",
        ]

    def rules(self, name: str, schema: Schema) -> list[str]:
        parameters = ParameterSchema(schema)
        rule_of = partial(self._rule, parameters)
        each = in_any_order(f"{name}_all", parameters, rule_of, literal(self.separator))
        return [f"{name}: {name}_all {literal(self.close)}", *each]

    def reader(self, schema: Schema | None, enforced: bool) -> ArgumentReader:
        return _KeywordReader(self)

    def _value(self, value: object) -> str:
        if isinstance(value, str) and not self.escapes:
            return self.quote + value + self.quote
        if isinstance(value, str) and self.quote == "'":
            return repr(value)
        if isinstance(value, list) and len(self.quote) > 1:
            return f"[{self.separator.join(map(self._value, value))}]"
        return to_json(value)

    def _rule(self, parameters: ParameterSchema, key: str) -> str:
        """Values may be JSON, which alone can be held to any schema, or in the model's own way."""
        ways = []
        for own in parameters.alternatives(key):
            if is_any_text(own):
                ways.append("any_text" if own else "any_text | other")
            elif words := choices(own):
                ways.append(any_of([self._value(word) for word in words]))
            elif own.get("type") in ("boolean", "null"):
                json_words = ["null"] if own["type"] == "null" else ["true", "false"]
                python_words = [word for word in _PYTHON_WORDS if _PYTHON_WORDS[word] in json_words]
                ways.append(any_of(json_words + python_words))
            elif own.keys() == {"type", "items"} and own["items"] == {"type": "string"}:
                ways.append(f'"[" (string ({_sign(",")} string)*)? "]"')
            else:
                ways = [json_rule(parameters.schema(key))]
                break
        return f"{literal(key + self.assign)} ({' | '.join(ways)})"


class _KeywordReader:
    """Translates the arguments into JSON, sign by sign."""

    def __init__(self, syntax: KeywordSyntax) -> None:
        self._syntax = syntax
        self._sign = regex.compile(rf"\s*({escape(syntax.quote)}|{_WORD}|\S)")
        next_key = rf",\s*{_WORD}\s*="
        next_call = rf",?\s*{escape(syntax.close)}\s*(?:[\]<]|,\s*{_WORD}\()"
        after = rf"\s*(?:{next_key}|{next_call})"
        self._true_end = regex.compile(f"{escape(syntax.quote)}(?={after})")
        self._closers = ["}"]  # Of the arguments, and of the lists and objects that are open.
        self._owed = "{"  # Written once something follows it.
        self._is_key = True
        self._quote = ""  # Of the open string.

    def read(self, text: str, last: bool) -> ReadResult:
        out: list[str] = []
        while self._closers:
            written, used = self._string(text, last) if self._quote else self._next(text, last)
            out.append(written)
            text = text[used:]
            if not used:
                break
        return ReadResult("".join(out), text, not self._closers)

    def _next(self, text: str, last: bool) -> tuple[str, int]:
        found = self._sign.match(text)
        if not found:
            return "", 0
        sign, rest = found[1], text[found.start(1) :]
        unsure = self._syntax.quote.startswith(rest) and rest != self._syntax.quote
        if not last and (unsure or regex.fullmatch(_WORD, rest)):
            return "", 0
        if sign == ",":
            self._owed, self._is_key = ", ", self._closers[-1] == "}"
            return "", found.end()
        if sign in "=:":
            self._owed, self._is_key = ": ", False
            return "", found.end()
        owed, self._owed = self._owed, ""
        if sign in ")]}":
            return owed.replace(", ", "") + self._closers.pop(), found.end()
        if sign in _CLOSERS:
            self._closers.append(_CLOSERS[sign])
            self._is_key = sign == "{"
            return owed + ("{" if sign == "{" else "["), found.end()
        if sign in (self._syntax.quote, '"', "'"):
            self._quote = sign
            return owed + '"', found.end()
        word = _PYTHON_WORDS.get(sign, sign)
        is_scalar = not self._is_key and _SCALAR.fullmatch(word)
        return owed + (word if is_scalar else to_json(sign)), found.end()

    def _string(self, text: str, last: bool) -> tuple[str, int]:
        quote, syntax = self._quote, self._syntax
        if quote == syntax.quote and syntax.is_ambiguous and len(self._closers) == 1:
            found = self._true_end.search(text, partial=True)
            end, ends = (found.start(), last or not found.partial) if found else (len(text), False)
        elif len(quote) > 1:
            end, ends = first_marker(text, [quote])
        elif text.startswith("\\"):
            # No escape is longer than twelve characters, or holds the closing quotation mark.
            found = _ESCAPE.match(text)
            if not found or (text[1] in "uxU" and len(text) < 12 and quote not in text):
                return "", 0
            return to_json(_unescaped(found[0]))[1:-1], found.end()
        else:
            end = len(regex.split(rf"[\\{quote}]", text, maxsplit=1)[0])
            ends = text[end : end + 1] == quote
        self._quote = "" if ends else quote
        return to_json(text[:end])[1:-1] + '"' * ends, end + len(quote) * ends


def _sign(text: str) -> str:
    return terminal(GAP + escape(text))


def _unescaped(text: str) -> str:
    """One of JSON's escapes or of Python's. An unknown one stays as it is."""
    with suppress(ValueError):
        if text[1] in "xU'":
            return codecs.decode(text, "unicode_escape").encode().decode()
        return str(json.loads(f'"{text}"')).encode().decode()
    return text
