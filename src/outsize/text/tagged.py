"""Arguments that a model writes one by one between tags, as Qwen3.5 and GLM do. Text stands there
as it is, and any other value as JSON. Clients get one JSON object."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from outsize.text.grammar import ANY_TEXT, any_of, json_rule, literal
from outsize.text.reply import possible_start

_NOTES = {"type", "enum", "description", "title", "default", "examples"}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # As templates print earlier calls.


class Tags(NamedTuple):
    before_key: str
    before_value: str
    after_value: str

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            f"{self.before_key}{key}{self.before_value}"
            f"{value if isinstance(value, str) else json.dumps(value)}{self.after_value}"
            for key, value in arguments.items()
        )

    def shared_rules(self) -> list[str]:
        key = f"{literal(self.before_key)} /[^<>\\n]{{1,128}}/ {literal(self.before_value)}"
        return [
            f"any_argument: {key} any_value",
            f"any_value[lazy]: {ANY_TEXT} {literal(self.after_value)}",
        ]

    def rule(self, schema: Mapping[str, Any] | None) -> str:
        """For arguments that follow a `schema`, in its order, or else for any."""
        if schema is None:
            return "any_argument*"
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        required, parts = schema.get("required"), []
        for key, own in _properties(schema).items():
            if not _is_text(own, enforced=True):
                value = f"{json_rule(shared | own)} {literal(self.after_value)}"
            elif choices := own.get("enum"):
                value = any_of([choice + self.after_value for choice in choices])
            else:
                value = "any_value"
            optional = not (isinstance(required, list) and key in required)
            lead = literal(self.before_key + key + self.before_value)
            parts.append(f"({lead} {value}){'?' * optional}")
        return " ".join(parts)


class TaggedReader:
    """Turns one call's arguments into JSON as they come."""

    def __init__(self, tags: Tags, schema: Mapping[str, Any] | None, enforced: bool) -> None:
        self._tags, self._properties, self._enforced = tags, _properties(schema or {}), enforced
        self._is_text: bool | None = None  # Of the open value.
        self._begun = False

    def read(self, text: str) -> tuple[str, str, bool]:
        """Gives more JSON, what is left of the `text`, and whether the arguments have ended."""
        (opening, middle, closing), out = self._tags, ""
        while True:
            if self._is_text is None:
                if not (text.startswith(opening) or opening.startswith(text)):
                    return out + "{" * (not self._begun) + "}", text, True
                key, found, rest = text[len(opening) :].partition(middle)
                if not found:
                    return out, text, False
                self._is_text = _is_text(self._properties.get(key, {}), self._enforced)
                out += (", " if self._begun else "{") + _json(key) + ": " + '"' * self._is_text
                text, self._begun = rest, True
            value, found, rest = text.partition(closing)
            if not found:
                end = possible_start(text, closing) * self._is_text
                return out + _json(text[:end])[1:-1], text[end:], False
            out += _json(value)[1:] if self._is_text else _as_json(value)
            text, self._is_text = rest, None


def _properties(schema: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    given = schema.get("properties")
    pairs = given.items() if isinstance(given, dict) else ()
    return {key: own if isinstance(own, dict) else {} for key, own in pairs}


def _is_text(schema: Mapping[str, Any], enforced: bool) -> bool:
    """A string with a pattern or a length can be held to that only as JSON."""
    choices = schema.get("enum", [])
    plain = schema.keys() <= _NOTES and isinstance(choices, list)
    plain = plain and all(isinstance(choice, str) for choice in choices)
    return schema.get("type") == "string" and (plain or not enforced)


def _as_json(value: str) -> str:
    try:
        return _json(_PYTHON_WORDS[value] if value in _PYTHON_WORDS else json.loads(value))
    except (ValueError, RecursionError):
        return _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
