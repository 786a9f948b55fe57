"""Checks of an option's value, whether it came from the command line or from Python."""

import math
from numbers import Integral, Real

from outsize.errors import InputError

MAX_COUNT = 10**12


def choose(option: str, value: str, choices: tuple[str, ...]) -> str:
    if (choice := str(value).strip().lower()) not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")
    return choice


def whole(option: str, value: object, least: int, most: int = MAX_COUNT) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(
            f"{option} must be a whole number from {least} to {most:,}, not {value!r}."
        )
    return int(value)


def number(option: str, value: object, positive: bool = False) -> float:
    real = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not 0 <= real <= MAX_COUNT or (positive and real == 0):
        least = "above 0" if positive else "of 0 or more"
        raise InputError(f"{option} must be a finite number {least}, not {value!r}.")
    return real
