"""The kinds of value that options take, each with its check."""

import math
import re
from collections.abc import Callable
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from outsize.errors import InputError
from outsize.system.sizes import parse_duration, parse_size

MAX_COUNT = 10**12
ABOVE_0 = math.ulp(0)


class Kind(NamedTuple):
    """A kind of value: how the command line shows and reads it, and how it is checked."""

    metavar: str | None = None
    type: Any = str  # What Typer makes of the argument. A list makes the flag repeatable.
    # Takes the value and the option's name. It must accept its own result, since copying a group
    # checks it again.
    parse: Callable[[Any, str], Any] = lambda value, _: value


def integer(least: int, most: float = MAX_COUNT, metavar: str = "N") -> Kind:
    return _bounded(Kind(metavar, int), Integral, "a whole number", least, most)


def number(least: float = 0, most: float = MAX_COUNT, metavar: str = "X") -> Kind:
    return _bounded(Kind(metavar, float), Real, "a finite number", least, most)


def _bounded(kind: Kind, accepted: type, noun: str, least: float, most: float) -> Kind:
    start = "above 0 and up" if least == ABOVE_0 else f"from {least:,}"
    span = f"{start} up" if most == math.inf else f"{start} to {most:,}"

    def parse(value: Any, name: str) -> Any:
        is_number = isinstance(value, accepted) and not isinstance(value, bool)
        if not (is_number and least <= value <= most):
            raise InputError(f"{name} must be {noun} {span}, not {repr(value)[:40]}.")
        return kind.type(value)

    return kind._replace(parse=parse)


def choice(*choices: str) -> Kind:
    def parse(value: object, name: str) -> str:
        if (chosen := str(value).strip().lower()) not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
        return chosen

    return Kind("|".join(choices), str, parse)


def repeated(metavar: str) -> Kind:
    return Kind(metavar, list[str])


def comma_separated(metavar: str) -> Kind:
    """A text of parts, to which repeating the flag adds. Python may give something else."""

    def parse(value: object, _: str) -> object:
        are_texts = isinstance(value, list) and {*map(type, value)} == {str}
        return ",".join(value) if are_texts else value  # type: ignore[arg-type]

    return Kind(metavar, list[str], parse)


def names(metavar: str, *known: str, only: bool = False) -> Kind:
    """A set of names, as one sorted text with commas, to which repeating the flag adds.

    The `known` ones may be in any letter case. With `only`, no others are taken.
    """

    def parse(value: Any, name: str) -> str:
        texts = value if isinstance(value, list | tuple | set | frozenset) else [value]
        parts = {part.strip() for text in texts for part in str(text).split(",")} - {""}
        if not parts or not all(isinstance(text, str) for text in texts):
            raise InputError(f"{name} must be names, like {known[0]}, not {repr(value)[:40]}.")
        if only:
            parts = {choice(*known).parse(part, name) for part in parts}
        return ",".join(sorted({x.lower() if x.lower() in known else x for x in parts}))

    return Kind(metavar, list[str], parse)


def series(each: Kind, most: int) -> Kind:
    """Up to `most` numbers above 0, like `1,4,16`, to which repeating the flag adds."""
    pattern = r"[0-9]{1,6}" if each.type is int else r"[0-9]{1,6}(\.[0-9]*)?|\.[0-9]+"

    def parse(value: Any, name: str) -> list[float]:
        text = value if isinstance(value, str) else ",".join(map(str, value))
        parts = [part.strip() for part in text.split(",")]
        if len(parts) > most or not all(re.fullmatch(pattern, x) and float(x) for x in parts):
            raise InputError(
                f"{name} must be up to {most} numbers above 0, like 1,4,16, not {text!r}."
            )
        return list(map(each.type, parts))

    return Kind(f"{each.metavar},...", list[str], parse)


def optional(kind: Kind) -> Kind:
    """Also takes None, for an option whose default is something else."""
    return kind._replace(parse=lambda x, name: None if x is None else kind.parse(x, name))


def _switch(value: object, name: str) -> bool:
    return value if isinstance(value, bool) else choice("auto", "off").parse(value, name) == "auto"


def _seconds(value: Any, name: str) -> float:
    return value if isinstance(value, float) and value > 0 else parse_duration(str(value), name)


FLAG = Kind(None, bool, lambda value, _: bool(value))
SWITCH = Kind("auto|off", str, _switch)
SIZE = Kind("SIZE", str, parse_size)
DURATION = Kind("TIME", str, _seconds)
FILE = Kind("FILE", Path, lambda path, _: Path(path).expanduser())
SEED = integer(0, 2**64 - 1)
