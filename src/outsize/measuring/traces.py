"""Reads a trace of requests: when each came, and how long its prompt and reply were."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from outsize.errors import InputError
from outsize.training.data.sources import read_rows

MOST_REQUESTS = 1_000_000
MOST_TOKENS = 2_000_000
# Azure's names, BurstGPT's, and plain ones.
_COLUMNS = {
    "time": ("timestamp", "arrival", "time"),
    "prompt": ("contexttokens", "requesttokens", "prompttokens", "inputtokens", "inputlength"),
    "reply": (
        "generatedtokens",
        "responsetokens",
        "completiontokens",
        "outputtokens",
        "outputlength",
    ),
}


class Arrival(NamedTuple):
    seconds: float  # After the first.
    prompt_tokens: int
    reply_tokens: int


def read_trace(path: Path, limit: int | None, scale: float) -> list[Arrival]:
    """Its first `limit` rows in order of time, with their lengths times `scale`."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check its name.")
    rows = islice(read_rows(path), min(limit or math.inf, MOST_REQUESTS + 1))  # type: ignore[arg-type]
    arrivals = sorted((_arrival(place, row, scale) for place, row in rows), key=lambda a: a.seconds)
    if not 0 < len(arrivals) <= MOST_REQUESTS:
        raise InputError(f"{path} must have from 1 to {MOST_REQUESTS:,} requests. See --requests.")
    return [each._replace(seconds=each.seconds - arrivals[0].seconds) for each in arrivals]


def at_rate(arrivals: Sequence[Arrival], rate: float) -> list[Arrival]:
    """With every gap stretched alike, to a mean of `rate` requests a second."""
    if len(arrivals) > 1 and not arrivals[-1].seconds:
        raise InputError("The trace's requests all come at once, so it has no --rate to change.")
    stretch = (len(arrivals) - 1) / rate / (arrivals[-1].seconds or 1)
    return [each._replace(seconds=each.seconds * stretch) for each in arrivals]


def _arrival(place: str, row: Any, scale: float) -> Arrival:
    cells = (
        [(re.sub(r"[\W_]", "", name.lower()), value) for name, value in row.items()]
        if isinstance(row, dict)
        else []
    )
    found = {}
    for role, names in _COLUMNS.items():
        if len(values := [value for name, value in cells if name in names]) != 1:
            raise InputError(
                f"{place}: a request needs one column for its {role}, and has {len(values)}. Name "
                "them TIMESTAMP, ContextTokens and GeneratedTokens."
            )
        found[role] = str(values[0]).strip()
    lengths = (_length(place, found[role], scale) for role in ("prompt", "reply"))
    return Arrival(_seconds(place, found["time"]), *lengths)


def _length(place: str, text: str, scale: float) -> int:
    if not re.fullmatch(r"[0-9]{1,9}(\.0{1,2})?", text) or float(text) * scale > MOST_TOKENS:
        raise InputError(
            f"{place}: a length must be a whole number of tokens up to {MOST_TOKENS:,}, "
            f"in plain digits, not {text[:40]!r}."
        )
    return max(1, round(float(text) * scale))


def _seconds(place: str, text: str) -> float:
    if re.fullmatch(r"[0-9]{1,15}(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?", text):
        return float(text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(
            f"{place}: a time must be seconds like 4.5, or a date like 2023-11-16 18:15:46.68, "
            f"not {text[:40]!r}."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
