"""A figure by step, as SVG."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from outsize.reporting.charts import Chart, svg
from outsize.system.sizes import ceil_div

_MOST_POINTS = 1000


def plot(records: Iterable[Mapping[str, Any]], steps: int, figure: str) -> str:
    """In a long run, each point is the mean of several steps."""
    names = figure, f"eval_{figure}"
    sums = {name: defaultdict[int, list[float]](lambda: [0, 0, 0]) for name in names}
    for record in records:
        for name in names:
            if record.get(name) is not None:
                point = sums[name][record["step"] // ceil_div(steps, _MOST_POINTS)]
                point[:] = point[0] + 1, point[1] + record["step"], point[2] + record[name]
    lines = {name: [(x / n, y / n) for n, x, y in sums[name].values()] for name in names}
    return svg(Chart(lines, "step", steps, least_x_tick=1))
