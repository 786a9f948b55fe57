"""Reads the form of calls off a template's rendering of probe calls."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from outsize.text.calls.arguments import ArgumentSyntax
from outsize.text.calls.form import CallFormat
from outsize.text.calls.keywords import KeywordSyntax
from outsize.text.calls.tagged import CDATA, TaggedSyntax
from outsize.text.patterns import ID, INDEX, NAME, atoms, common_end, is_tag
from outsize.text.rendering import PROBE_IDS, PROBE_KEYS, PROBE_NAMES

Arguments = Mapping[str, Any]
Write = Callable[[list[Arguments]], str]  # The text of calls with these arguments, or nothing.

_VALUES = ("probe_value_a", "probe_value_b")
_NUMBER = 7531
_CALL_INDEX = re.compile(r"(?<=[:\"=#])\d\b")
PROBE_ARGUMENTS = dict(zip(PROBE_KEYS, _VALUES, strict=True))


def derive_call_format(write: Write) -> CallFormat:
    """The format of the calls that `write` gives. Raises `ValueError` if it cannot be read."""
    text = _slotted(write([PROBE_ARGUMENTS] * 2) or write([PROBE_ARGUMENTS]))
    syntax, start, end = _syntax(text, write)
    arguments = text[start:end]
    before, *betweens, after = (_CALL_INDEX.sub(INDEX, t) for t in text.split(arguments))
    head, tail, keys = _call(before, after, syntax)
    opening, last = before.removesuffix(head), after.removeprefix(tail)
    if betweens:
        between = betweens[0].removeprefix(tail).removesuffix(head)
    else:  # The template takes one call a turn.
        between = f"{last}\n{opening}" if (last + opening).strip() else "; "
    return CallFormat(_openings(opening), head, between, last, syntax, tail, keys)


def _slotted(text: str) -> str:
    """With slots for names and ids."""
    for name, call_id in zip(PROBE_NAMES, PROBE_IDS, strict=True):
        text = text.replace(name, NAME).replace(call_id, ID)
    return text


def _syntax(text: str, write: Write) -> tuple[ArgumentSyntax, int, int]:
    """The arguments' syntax, and where the first call's start and end."""
    first_key = text.index(PROBE_KEYS[0])
    with suppress(ValueError):
        start = text.rindex("{", 0, first_key)
        value, end = json.JSONDecoder().raw_decode(text, start)
        if value == PROBE_ARGUMENTS:
            return ArgumentSyntax(), start, end
    before_text, between, end = _around(text, _VALUES[0])
    numbered = write([PROBE_ARGUMENTS | {PROBE_KEYS[0]: _NUMBER}] * (text.count(_VALUES[0])))
    before_other, other_between, _ = _around(numbered, str(_NUMBER))
    quote = before_text.removeprefix(before_other)
    if quote and between == quote + other_between:
        close = text[end + len(quote) : end + len(quote) + 1]
        escapes = "a\\\\b" in write([{PROBE_KEYS[0]: "a\\b"}] * text.count(_VALUES[0]))
        syntax = KeywordSyntax(before_other, quote, other_between, close, escapes)
        return syntax, first_key, end + len(quote + close)
    before_key = common_end(text[:first_key], between)
    after_value = between.removesuffix(before_key)
    if not (before_key.strip() and after_value.strip() and text.startswith(after_value, end)):
        raise ValueError("Nothing marks where an argument ends.")
    has_cdata = "a<b".join(CDATA) in write([{PROBE_KEYS[0]: "a<b"}] * text.count(_VALUES[0]))
    tags = TaggedSyntax(before_key, before_text, before_other, after_value, has_cdata)
    return tags, first_key - len(before_key), end + len(after_value)


def _around(text: str, value: str) -> tuple[str, str, int]:
    """What is between the first key and its value, and from there to the next key, and where the
    second value ends."""
    key, at = text.index(PROBE_KEYS[0]) + len(PROBE_KEYS[0]), text.index(value)
    following = text[at + len(value) : text.index(PROBE_KEYS[1])]
    return text[key:at], following, text.index(_VALUES[1]) + len(_VALUES[1])


def _call(before: str, after: str, syntax: ArgumentSyntax) -> tuple[str, str, tuple[str, ...]]:
    """A call's head and tail, and its keys if it is a JSON object."""
    name = before.index(NAME)
    with suppress(ValueError, StopIteration):
        start = before.rindex("{", 0, name)
        members, end = json.JSONDecoder().raw_decode(f"{before}null{after}", start)
        keys = [next(key for key in members if members[key] == own) for own in (NAME, None)]
        if type(syntax) is ArgumentSyntax:
            tail = after[: end - len(before) - len("null")]
            return before[start:], tail, tuple(dict.fromkeys([*keys, *members]))
    return before[name:], "", ()


def _openings(opening: str) -> tuple[str, ...]:
    """Models leave out the outer of two tags."""
    first = next(iter(atoms(opening.strip())), "")
    inner = opening[opening.index(first) + len(first) :].lstrip()
    return (opening, inner) if is_tag(first) and inner.startswith("<") else (opening,)
