"""Byte counts and durations, as people write and read them."""

import re
from decimal import Decimal

from outsize.errors import InputError

KIB, MIB, GIB, TIB = (1 << shift for shift in (10, 20, 30, 40))

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*(?:([kmgt])(ib|i|b)?|b)", re.IGNORECASE)


def parse_size(size: str | int, option: str) -> int:
    """Reads `1.5GiB` or `800MB`. `G` alone means GiB, and an integer means bytes."""
    if type(size) is int and size > 0:
        return size
    match = _SIZE.fullmatch(size.strip()) if isinstance(size, str) else None
    if match is None or Decimal(match[1]) == 0:
        raise InputError(
            f"{option} must be a size with a unit, like 1.5GiB or 800MB, not {size!r}."
        )
    base = 1000 if (match[3] or "").lower() == "b" else 1024
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(Decimal(match[1]) * base**power)


def parse_duration(text: str, option: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+)\s*(ms|s)", text.strip().lower())
    if match is None or float(match[1]) == 0:
        raise InputError(f"{option} must be a time with a unit, like 300ms, not {text!r}.")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


def format_rate(rate: float) -> str:
    return f"{rate:,.{2 if rate < 10 else 1 if rate < 100 else 0}f}"


def format_size(size: float) -> str:
    for unit, name, digits in (TIB, "TiB", 2), (GIB, "GiB", 2), (MIB, "MiB", 0), (KIB, "KiB", 0):
        if size >= unit:
            return f"{size / unit:.{digits}f} {name}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    for unit, name in (86400, "days"), (3600, "hours"), (60, "minutes"):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.1f} {name}"
    return f"{seconds:.1f} s"


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit
