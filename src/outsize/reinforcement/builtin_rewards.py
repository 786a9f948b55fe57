"""The rewards that need no code."""

import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from outsize.errors import InputError
from outsize.training.data.cells import NOT_A_VALUE

# A minus that follows a letter, digit or bracket is a hyphen or a subtraction.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\.)\.\d+)")

# Whole cells, as a spreadsheet saves a number.
_EXPONENT = re.compile(r"-?\d+(?:[.,]\d+)?[eE][-+]\d{1,3}")
_SPACED = re.compile(r"-?\d{1,3}(?:[\xa0\u202f]\d{3})+(?:[.,]\d+)?")
_DECIMAL_COMMA = re.compile(r"-?(?:\d{1,3}(?:\.\d{3})+,\d+|\d+,(?!\d{3}$)\d+|0,\d+)")


def final_number(text: object) -> Decimal | None:
    if isinstance(text, float):
        return Decimal(repr(text)) if math.isfinite(text) else None
    numbers = _NUMBER.findall(str(text).replace("\N{MINUS SIGN}", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def number_reward(column: str) -> Callable[..., list[float | None]]:
    """1 if the completion's last number is that of `column`. None where that has no number."""

    def number(completions: Sequence[Any], **columns: Any) -> list[float | None]:
        named = {name.lower(): values for name, values in columns.items()}
        if (answers := named.get(column.lower())) is None:
            raise InputError(
                f"there is no column {column}. Name another like --reward number:NAME."
            )
        return [
            _same_number(_text(completion), answer)
            for completion, answer in zip(completions, answers, strict=True)
        ]

    return number


def _same_number(completion: str, answer: object) -> float | None:
    cell = str(answer).strip().replace("\N{FULLWIDTH FULL STOP}", ".")
    if cell in NOT_A_VALUE:
        return None
    answer = cell if isinstance(answer, str) else answer
    if _EXPONENT.fullmatch(cell):
        answer = f"{Decimal(cell.replace(',', '.')):f}"
    elif _SPACED.fullmatch(cell):
        answer = cell = "".join(cell.split())
    if _DECIMAL_COMMA.fullmatch(cell):  # The completion may then have one too.
        answer = cell.replace(".", "").replace(",", ".")
        completion = re.sub(r"(?<=\d),(?=\d)", ".", completion)
    expected = final_number(answer)
    return None if expected is None else float(final_number(completion) == expected)


def regex_reward(pattern: str) -> Callable[..., list[float]]:
    """1 if the whole completion matches, but for space at its ends."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"The pattern of --reward regex: is not valid: {error}.") from error

    def regex(completions: Sequence[Any], **_: Any) -> list[float]:
        return [float(bool(compiled.fullmatch(_text(each).strip()))) for each in completions]

    return regex


def _text(completion: Any) -> str:
    """Of a conversation, the last reply."""
    return completion if isinstance(completion, str) else str(completion[-1]["content"])
