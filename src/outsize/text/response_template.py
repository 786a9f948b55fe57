"""Reads a model's markers from the `response_template` that `transformers` parses its replies by.

It is for what the chat template does not show, and serves where its patterns are plain text.
"""

import re
from collections.abc import Mapping
from typing import Any

from outsize.text.calls.form import CallFormat
from outsize.text.calls.known import json_calls
from outsize.text.messages import REASONING_FIELDS
from outsize.text.patterns import NAME

_NAME_GROUP = re.compile(r"\(\?P<name>[^()]*\)")
_OPTIONAL = re.compile(r"\\[sn][*?+]|\(\?:[^()]*\)\?")


def reasoning_markers(backend: Any) -> tuple[str, str] | None:
    return next(filter(None, (_anchors(backend, name) for name in REASONING_FIELDS)), None)


def call_format(backend: Any) -> CallFormat | None:
    field, anchors = _field(backend, "tool_calls"), _anchors(backend, "tool_calls")
    if not anchors or field.get("content") != "json" or field.get("content_args"):
        return None
    (opening, named, middle), closing = anchors[0].partition(NAME), anchors[1]
    if named:
        return CallFormat((opening,), NAME + middle, closing + opening, closing)
    if field.get("repeats"):
        return json_calls((opening,), closing + opening, closing)
    return json_calls((f"{opening}[",), ", ", f"]{closing}")


def _field(backend: Any, name: str) -> Mapping[str, Any]:
    found: Any = getattr(backend, "response_template", None)
    for key in "fields", name:
        found = found.get(key) if isinstance(found, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def _anchors(backend: Any, name: str) -> tuple[str, str] | None:
    opening, closing = (_anchor(_field(backend, name), side) for side in ("open", "close"))
    return (opening, closing) if opening.strip() and closing.strip() else None


def _anchor(field: Mapping[str, Any], side: str) -> str:
    if given := field.get(side):
        return str(given[0] if isinstance(given, list) else given)
    pattern = _OPTIONAL.sub("", _NAME_GROUP.sub(NAME, str(field.get(f"{side}_pattern", ""))))
    if re.search(r"[.*+?()\[\]{}|^$]|\\\w", re.sub(r"\\[\Wn]", "", pattern)):
        return ""
    return re.sub(r"\\(.)", r"\1", pattern.replace(r"\n", "\n"))
