"""Reads a trace of requests: when each came, and how long its prompt and reply were."""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from outsize.errors import InputError
from outsize.measuring.times import read_times
from outsize.training.data.header import squashed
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

_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}([, '][0-9]{3})+(\.0{1,2})?")
_LENGTH = re.compile(r"[0-9]{1,9}(\.0{1,2})?|[0-9](\.[0-9]*)?[eE]\+?[0-9]{1,2}")


class Arrival(NamedTuple):
    """One request of a trace."""

    seconds: float  # After the first.
    prompt_tokens: int
    reply_tokens: int


def read_trace(path: Path, limit: int | None, scale: float) -> list[Arrival]:
    """A trace's first `limit` rows in order of time, with their lengths times `scale`."""
    if not (path.exists() or Path(str(path).rpartition(":")[0]).is_file()):  # FILE:SHEET
        raise InputError(f"There is no file {path}. Check its name.")
    rows = read_rows(path, chain(*_COLUMNS.values()))
    times, lengths, unit = [], [], 1.0
    for place, row in islice(rows, min(limit or MOST_REQUESTS + 1, MOST_REQUESTS + 1)):
        time, *counts = _cells(place, row)
        lengths.append([_length(place, count, scale) for count in counts])
        times.append((place, time))
        unit = 1e-3 if "hash_ids" in row else unit  # Mooncake's traces count milliseconds.
    if not 0 < len(times) <= MOST_REQUESTS:
        raise InputError(f"{path} must have from 1 to {MOST_REQUESTS:,} requests. See --requests.")
    seconds = read_times(times, unit)
    arrivals = (Arrival(time, *own) for time, own in zip(seconds, lengths, strict=True))
    return sorted(arrivals, key=lambda arrival: arrival.seconds)


def at_rate(arrivals: Sequence[Arrival], rate: float) -> list[Arrival]:
    """The trace with every gap stretched alike, to a mean of `rate` requests a second."""
    if len(arrivals) > 1 and not arrivals[-1].seconds:
        raise InputError("The trace's requests all come at once, so it has no --rate to change.")
    stretch = (len(arrivals) - 1) / rate / (arrivals[-1].seconds or 1)
    return [each._replace(seconds=each.seconds * stretch) for each in arrivals]


def _cells(place: str, row: Any) -> list[str]:
    """The text of its time, and of its two lengths."""
    cells = [(squashed(name), x) for name, x in row.items()] if isinstance(row, dict) else []
    found = []
    for role, names in _COLUMNS.items():
        if len(values := [value for name, value in cells if name in names]) != 1:
            raise InputError(
                f"{place}: a request needs one column for its {role}, and has {len(values)}. Name "
                "them TIMESTAMP, ContextTokens and GeneratedTokens."
            )
        found.append(unicodedata.normalize("NFKC", str(values[0])[:100]).strip())
    return found


def _length(place: str, text: str, scale: float) -> int:
    """1.400 may be either of two numbers, and so is refused."""
    digits = re.sub(r"[, ']", "", text) if _THOUSANDS.fullmatch(text) else text.replace(",", ".")
    length = float(digits) if _LENGTH.fullmatch(digits) else math.nan
    if not length.is_integer() or length * scale > MOST_TOKENS:
        raise InputError(
            f"{place}: a length must be a whole number of tokens up to {MOST_TOKENS:,}, "
            f"in plain digits, not {text[:40]!r}."
        )
    return max(1, round(length * scale))
