"""Line charts, as SVG. `leather` takes 2.5 MiB of a run's budget, and matplotlib would take 40."""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import leather

COLOURS = "#1f6feb", "#d1600a", "#1a7f37", "#8250df", "#cf222e", "#57606a"
_FARTHEST = 1e20  # It cannot find an axis's ticks much beyond this.


class Chart(NamedTuple):
    """Named lines over axes that include zero. `mark` draws a dashed line at that x."""

    lines: Mapping[str, Sequence[tuple[float, float]]]
    x_label: str
    x_end: float
    mark: float | None = None
    title: str | None = None


def svg(*charts: Chart) -> str:
    """Side by side."""
    grid, text = leather.Grid(), io.StringIO()
    grid.add_many(map(_draw, charts))
    grid.to_svg(text)
    return text.getvalue().replace('font-family="Monaco"', 'font-family="monospace"')


def _draw(chart: Chart) -> leather.Chart:
    lines = {
        name: [(x, max(-_FARTHEST, min(y, _FARTHEST))) for x, y in points]
        for name, points in chart.lines.items()
        if points
    }
    values = [0, *(y for points in lines.values() for _, y in points)]
    drawn = leather.Chart(chart.title)
    drawn.add_x_axis(name=chart.x_label)
    drawn.add_x_scale(0, chart.x_end)
    drawn.add_y_scale(min(values), max(values))
    for (name, points), colour in zip(lines.items(), cycle(COLOURS), strict=False):
        if len(points) > 1:
            drawn.add_line(points, name=name, stroke_color=colour)
        else:
            drawn.add_dots(points, name=name, fill_color=colour)
    if chart.mark is not None or not lines:  # It refuses to draw nothing.
        ends = [(chart.mark or 0, y) for y in (min(values), max(values))]
        drawn.add_line(ends, name="limit", stroke_color="#888", stroke_dasharray="4")
    return drawn
