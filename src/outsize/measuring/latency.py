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
class Aims:
    ttft: float
    tpot: float

    def met_by(self, outcome: RequestTiming) -> bool:
        return not outcome.error and outcome.ttft <= self.ttft and (outcome.tpot or 0) <= self.tpot


def figures(outcomes: Sequence[RequestTiming], aims: Aims) -> dict[str, Any]:
    """Times are in seconds, and rates are for a second, until the last reply ended."""
    answered = [outcome for outcome in outcomes if not outcome.error]
    seconds, good = max(each.last for each in outcomes), sum(map(aims.met_by, outcomes))
    return {
        "rate": _offered(outcomes),
        "requests": len(outcomes),
        "errors": dict(Counter(each.error for each in outcomes if each.error).most_common()),
        "cut_short": sum(each.reply_tokens < each.wanted_tokens for each in answered),
        "seconds": seconds,
        "prompt_tokens": sum(each.prompt_tokens for each in answered),
        "reply_tokens": sum(each.reply_tokens for each in answered),
        **{
            name: {f"p{p}": float(np.percentile(times, p)) if times else None for p in PERCENTILES}
            for name, times in _times(outcomes).items()
        },
        "within_aims": good / len(outcomes),
        "goodput": good / seconds,
    }


def rows(runs: Sequence[dict[str, Any]]) -> list[list[str]]:
    def times(percentiles: dict[str, float | None]) -> str:
        return " / ".join("-" if t is None else f"{1000 * t:.0f}" for t in percentiles.values())

    named = " / ".join(f"p{p}" for p in PERCENTILES)
    header = [
        "Requests/s",
        f"TTFT ms, {named}",
        f"TPOT ms, {named}",
        "Tokens/s",
        "Within aims",
        "Goodput/s",
    ]
    return [header] + [
        [
            f"{run['rate']:.3g}" if run["rate"] else "at once",
            times(run["ttft"]),
            times(run["tpot"]),
            f"{run['reply_tokens'] / run['seconds']:.1f}",
            f"{run['within_aims']:.0%}",
            f"{run['goodput']:.3g}",
        ]
        for run in runs
    ]


def plot(runs: Sequence[Sequence[RequestTiming]], aims: Aims) -> str:
    """For each run, the share of its replies within each time."""
    charts = []
    for name, label in ("ttft", "to the first token"), ("tpot", "for each later token"):
        lines, aim = {}, 1000 * getattr(aims, name)
        for number, outcomes in enumerate(runs, 1):
            times = _times(outcomes)[name]
            shares = np.linspace(0, 100, min(len(times) + 1, _MOST_POINTS) if times else 0)
            offered = f"{rate:.3g}/s" if (rate := _offered(outcomes)) else "at once"
            lines[f"{number}: {offered}"] = [
                (1000 * float(np.percentile(times, s)), s) for s in shares
            ]
        end = 1.05 * max([aim, *(points[-1][0] for points in lines.values() if points)])
        charts.append(Chart(lines, f"Percent of replies within so many ms {label}", end, aim))
    return svg(*charts)


def _offered(outcomes: Sequence[RequestTiming]) -> float | None:
    return (len(outcomes) - 1) / outcomes[-1].due if outcomes[-1].due else None


def _times(outcomes: Sequence[RequestTiming]) -> dict[str, list[float]]:
    answered = [outcome for outcome in outcomes if not outcome.error]
    tpots = [tpot for each in answered if (tpot := each.tpot) is not None]
    return {"ttft": [each.ttft for each in answered], "tpot": tpots}
