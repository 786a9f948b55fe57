"""The percentiles, goodput and plot of a replayed trace."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from outsize.measuring.load import RequestTiming
from outsize.reporting.charts import Chart, svg

PERCENTILES = 50, 90, 99
_MOST_POINTS = 500


@dataclass(frozen=True)
class Slo:
    """The service-level objective: the most seconds to the first token, and for each later one."""

    ttft: float
    tpot: float

    def met_by(self, timing: RequestTiming) -> bool:
        return not timing.error and timing.ttft <= self.ttft and (timing.tpot or 0) <= self.tpot


def figures(timings: Sequence[RequestTiming], slo: Slo) -> dict[str, Any]:
    """A run's figures. Times are in seconds, and rates are until the last reply ended."""
    answered = [timing for timing in timings if not timing.error]
    seconds, good = max(each.last for each in timings), sum(map(slo.met_by, timings))
    return {
        "rate": _offered(timings),
        "requests": len(timings),
        "errors": dict(Counter(each.error for each in timings if each.error).most_common()),
        "cut_short": sum(each.reply_tokens < each.wanted_tokens for each in answered),
        "seconds": seconds,
        "prompt_tokens": sum(each.prompt_tokens for each in answered),
        "reply_tokens": sum(each.reply_tokens for each in answered),
        **{name: _percentiles(times) for name, times in _times(timings).items()},
        "within_aims": good / len(timings),
        "goodput": good / seconds,
    }


def rows(runs: Sequence[dict[str, Any]]) -> list[list[str]]:
    """A table of several runs' `figures`."""
    named = " / ".join(f"p{p}" for p in PERCENTILES)
    columns = {
        "Requests/s": [f"{run['rate']:.3g}" if run["rate"] else "at once" for run in runs],
        f"TTFT ms, {named}": [_milliseconds(run["ttft"]) for run in runs],
        f"TPOT ms, {named}": [_milliseconds(run["tpot"]) for run in runs],
        "Tokens/s": [f"{run['reply_tokens'] / run['seconds']:.1f}" for run in runs],
        "Within SLO": [f"{run['within_aims']:.0%}" for run in runs],
        "Goodput/s": [f"{run['goodput']:.3g}" for run in runs],
    }
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def plot(runs: Sequence[Sequence[RequestTiming]], slo: Slo) -> str:
    """For each run, the share of its replies within each time."""
    charts = []
    for name, label in ("ttft", "to the first token"), ("tpot", "for each later token"):
        lines, limit = {}, 1000 * getattr(slo, name)
        for number, timings in enumerate(runs, 1):
            times = _times(timings)[name]
            shares = np.linspace(0, 100, min(len(times) + 1, _MOST_POINTS) if times else 0)
            points = [(1000 * float(np.percentile(times, share)), share) for share in shares]
            offered = f"{rate:.3g}/s" if (rate := _offered(timings)) else "at once"
            lines[f"{number}: {offered}"] = points
        end = 1.05 * max([limit, *(points[-1][0] for points in lines.values() if points)])
        charts.append(Chart(lines, f"Percent of replies within so many ms {label}", end, limit))
    return svg(*charts)


def _percentiles(times: list[float]) -> dict[str, float | None]:
    return {f"p{p}": float(np.percentile(times, p)) if times else None for p in PERCENTILES}


def _milliseconds(percentiles: dict[str, float | None]) -> str:
    return " / ".join("-" if t is None else f"{1000 * t:.0f}" for t in percentiles.values())


def _offered(timings: Sequence[RequestTiming]) -> float | None:
    return (len(timings) - 1) / timings[-1].due if timings[-1].due else None


def _times(timings: Sequence[RequestTiming]) -> dict[str, list[float]]:
    answered = [timing for timing in timings if not timing.error]
    tpots = [tpot for each in answered if (tpot := each.tpot) is not None]
    return {"ttft": [each.ttft for each in answered], "tpot": tpots}
