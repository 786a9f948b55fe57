"""A column of times, as programs and spreadsheets write them.

Only the gaps between them matter. So a date like 01/02/2024 is refused only where its two
readings give different gaps."""

import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise

from outsize.errors import InputError
from outsize.reporting.progress import log

Cells = Sequence[tuple[str, str]]  # Where each time is, and its text.

_DAY = 86_400
_NUMBERS = {  # By their decimal mark.
    mark: re.compile(
        rf"([0-9]{{1,19}}|[1-9][0-9]{{0,2}}([{others}][0-9]{{3}}){{1,5}})"
        rf"([{mark}][0-9]*)?([eE][-+]?[0-9]{{1,2}})?"
    )
    for mark, others in ((".", ", '"), (",", ". '"))
}
_SERIAL_DAYS = 36_526, 73_051  # A spreadsheet's numbers for the years 2000 to 2099.
_MOMENT = re.compile(
    r"(?:(?P<date>.*?)[\s,T]+)??(?P<first>\d{1,2}):(?P<second>\d\d)(?::(?P<third>\d\d))?"
    r"(?P<fraction>[.,]\d+)?\s*(?P<half>[AP]M)?(?:\s*(?:Z|UTC|GMT))?",
    re.IGNORECASE,
)
_ORDERS = "%d %m", "%m %d", "%d %b", "%b %d", "%d %B", "%B %d", "%A %B %d"
_DATE_FORMATS = ["%Y %m %d", *(f"{order} {year}" for order in _ORDERS for year in ("%Y", "%y"))]


def read_times(cells: Cells, unit: float = 1) -> list[float]:
    """The times in seconds after the earliest. `unit` is that of plain numbers."""
    if any(number.fullmatch(cells[0][1]) for number in _NUMBERS.values()):
        return _numbers(cells, unit)
    try:
        moments = [datetime.fromisoformat(text) for _, text in cells]
    except ValueError:
        return _spreadsheet_times(cells)
    return _from_first([each.replace(tzinfo=each.tzinfo or UTC).timestamp() for each in moments])


def _numbers(cells: Cells, unit: float) -> list[float]:
    marks = list(_NUMBERS)
    for place, text in cells:
        if not (marks := [mark for mark in marks if _NUMBERS[mark].fullmatch(text)]):
            raise _not_a_time(place, text)
    if marks[1:] and (comma := next((cell for cell in cells if "," in cell[1]), None)):
        raise InputError(
            f"{comma[0]}: the comma in {comma[1]} may mark decimals or thousands. Save the times "
            "with a decimal point, and nothing between thousands."
        )
    plain = str.maketrans(dict.fromkeys("., '") | {marks[0]: "."})
    numbers = [float(text.translate(plain)) for _, text in cells]
    least, span = min(numbers), max(numbers) - min(numbers)
    if least >= 1e11:  # Since 1970, as pandas writes dates. As seconds, that would be in 5138.
        unit = 1e-3 if least < 1e14 else 1e-6 if least < 1e17 else 1e-9
    elif _SERIAL_DAYS[0] <= least < _SERIAL_DAYS[1] and 0 < span < 0.002 * (len(cells) - 1):
        log.warning("The trace's times are taken for a spreadsheet's days, not for seconds.")
        unit = _DAY
    return [unit * number for number in _from_first(numbers)]


def _spreadsheet_times(cells: Cells) -> list[float]:
    dates, clocks, periods = zip(*(_parts(place, text) for place, text in cells), strict=True)
    if not any(clock % 60 for clock in clocks) and len(set(clocks)) < len(clocks):
        log.warning("The trace's times have no seconds, so each minute's requests come at once.")
    if not any(dates):
        return _from_first(_unwrapped(clocks, min(periods)))
    days = {date: _days(date) for date in dict.fromkeys(dates)}
    formats = set(_DATE_FORMATS)
    for (place, text), date in zip(cells, dates, strict=True):
        if not (formats := formats & days[date].keys()):
            raise _not_a_time(place, text)

    def reading(form: str) -> list[float]:
        starts = ((days[date][form] - days[dates[0]][form]) * _DAY for date in dates)
        return _from_first(list(map(operator.add, starts, clocks)))

    first, *others = map(reading, formats)
    if any(other != first for other in others):
        place, text = cells[dates.index(list(days)[1])]  # The first row of another date.
        raise InputError(
            f"{place}: {text!r} may have its day or its month first. Save the dates like "
            "2023-11-16 18:15:46."
        )
    return first


def _parts(place: str, text: str) -> tuple[str, float, int]:
    """The date, the seconds on the clock, and those after which the clock starts again."""
    if not (found := _MOMENT.fullmatch(text)):
        return text, 0, _DAY
    first, second = int(found["first"]), int(found["second"])
    fraction = float((found["fraction"] or "0").replace(",", "."))
    if found["fraction"] and not (found["third"] or found["date"]):
        # Excel shows a time with a fraction as 15:46.7, and saves only that much in a CSV file.
        return "", 60 * first + second + fraction, 3600
    if first > (12 if found["half"] else 23) or max(second, int(found["third"] or 0)) > 60:
        raise _not_a_time(place, text)
    hour = first % 12 + 12 * (found["half"].upper() == "PM") if found["half"] else first
    seconds = 3600 * hour + 60 * second + int(found["third"] or 0) + fraction
    return found["date"] or "", seconds, _DAY


def _days(date: str) -> dict[str, int]:
    """The day's number, by each format that fits it."""
    words, days = " ".join(re.split(r"[\s,./-]+", date)).strip(), {}
    for form in _DATE_FORMATS:
        with suppress(ValueError):
            days[form] = datetime.strptime(words, form).toordinal()
    return days


def _unwrapped(clocks: Sequence[float], period: int) -> list[float]:
    """A clock that falls back by over half its period has passed the hour, or midnight."""
    times = [clocks[0]]
    for before, now in pairwise(clocks):
        times.append(times[-1] + now - before + period * (before - now > period / 2))
    return times


def _from_first(times: Sequence[float]) -> list[float]:
    first = min(times)
    return [time - first for time in times]


def _not_a_time(place: str, text: str) -> InputError:
    return InputError(
        f"{place}: a time must be seconds like 4.5, or a date like 2023-11-16 18:15:46.68, written "
        f"as the others are, not {text[:40]!r}."
    )
