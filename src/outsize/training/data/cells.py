"""A cell's value as its writer meant it: missing, a flag, or a list that was written as text."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from outsize.errors import InputError

# How a table spells NaN, and a formula that failed.
NOT_A_VALUE = ("nan", "NaN", "#N/A", "#VALUE!", "#REF!", "#NAME?", "#DIV/0!", "#NUM!")
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
# One token of Python's or NumPy's `repr`. NumPy writes no commas, so none is needed.
_REPR_TOKEN = re.compile(
    r"""\s*(?:
        (?P<text>'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")
      | (?P<open>[\[{]|[\w.]*\() | (?P<close>[\]})])
      | [,:] | dtype=(?:\w+|'[^']*') | (?P<word>[\w.+-]+)
    )""",
    re.VERBOSE,
)
_REPR_WORDS = {"None": None, "nan": None, "True": True, "False": False}
_BRACKETS = {"[": "]", "{": "}", "(": ")"}
_MAX_DEPTH = 100


class TableRow(dict[str, Any]):
    """A row of a CSV file or spreadsheet, where a list is text and a missing value is blank."""


def column_key(name: object) -> str:
    return str(name).strip().lower()


def plain(value: Any) -> Any:
    """The value with lists for NumPy's arrays, and None for NaN and pandas' missing values."""
    if isinstance(value, str):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else plain(item) for item in value]
    is_nan = isinstance(value, float) and math.isnan(value)
    return None if is_nan or type(value).__name__ in ("NAType", "NaTType") else value


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {})


def as_number(value: object) -> float | None:
    """A weight, or 1 and 0 for true and false, however a table spells it. None if it is neither."""
    if not isinstance(value, str | int | float):
        return None
    word = str(value).strip().lower()
    try:
        return float(_FLAGS.get(word, word.replace(",", ".")))
    except ValueError:
        return None


def structured(value: Any, name: str) -> Any:
    """A list or object, which may be written as JSON, or as pandas and `datasets` print it."""
    for _ in range(3):  # It may have been encoded more than once.
        if not isinstance(value, str):
            return value
        if not value.strip():
            return None
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = _from_repr(value, name)
    return value


def _from_repr(text: str, name: str) -> Any:
    """`ast.literal_eval` would join the strings of NumPy's `['a' 'b']` into one."""
    opened: list[tuple[str, list[Any]]] = [("", [])]
    at, end = 0, len(text.rstrip())
    try:
        while at < end and len(opened) <= _MAX_DEPTH and (token := _REPR_TOKEN.match(text, at)):
            if token["open"]:
                opened.append((token["open"], []))
            elif token["close"]:
                value = _closed(*opened.pop(), token["close"])
                opened[-1][1].append(value)
            elif token["text"] or token["word"]:
                opened[-1][1].append(_scalar(token[0].strip(), name))
            at = token.end()
        ((_, (value,)),) = opened
    except InputError:
        raise
    except (ValueError, SyntaxError, TypeError, LookupError):
        value = None
    if at < end or not isinstance(value, list | dict):
        raise InputError(f"{name} must be written as JSON, not like {text[:40]!r}.")
    return value


def _closed(opening: str, items: list[Any], closing: str) -> Any:
    if _BRACKETS[opening[-1]] != closing:
        raise ValueError(closing)
    if opening == "{":
        return dict(zip(items[::2], items[1::2], strict=True))
    if opening in ("[", "("):
        return items
    if opening in ("array(", "list(") or opening.startswith("np."):
        return items[0]
    raise ValueError(opening)


def _scalar(token: str, name: str) -> Any:
    if token == "...":
        raise InputError(
            f"{name} was cut short with '...' when it was saved. Save it as JSON Lines or Parquet."
        )
    with warnings.catch_warnings(action="ignore"):  # Of an unknown escape.
        return _REPR_WORDS[token] if token in _REPR_WORDS else ast.literal_eval(token)
