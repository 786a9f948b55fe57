"""Line charts, as SVG. A plotting library would take a good part of a small budget."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

COLOURS = "#1f6feb", "#d1600a", "#1a7f37", "#8250df", "#cf222e", "#57606a"
_WIDTH, _HEIGHT = 730, 405
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 700, 30, 360

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """Its axes include zero. `mark` draws a dashed line at that x."""

    lines: Mapping[str, Points]
    x_label: str
    x_end: float
    mark: float | None = None
    least_x_tick: float = 0


def svg(*charts: Chart) -> str:
    """One above the other."""
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT * len(charts)}" font-family="sans-serif" font-size="13"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>']
    parts.append('<rect width="100%" height="100%" fill="white"/>')
    for place, chart in enumerate(charts):
        parts += [f'<g transform="translate(0 {_HEIGHT * place})">', *_draw(chart), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _draw(chart: Chart) -> list[str]:
    values = [0, *(y for points in chart.lines.values() for _, y in points)]
    x_tick = max(chart.least_x_tick, _tick(chart.x_end))
    y_tick = _tick(max(values) - min(values) or 1)
    lowest = math.floor(min(values) / y_tick)
    ticks = range(lowest, max(lowest + 1, math.ceil(max(values) / y_tick)) + 1)

    def x(value: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * value / chart.x_end:.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (value / y_tick - lowest) / (len(ticks) - 1):.1f}"

    def below(value: float, drop: int, text: str) -> str:
        return (
            f'<text x="{x(value)}" y="{_BOTTOM + drop}" text-anchor="middle">{escape(text)}</text>'
        )

    parts = []
    for value in (y_tick * n for n in ticks):
        parts.append(f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y(value)}" dy="4" text-anchor="end">{value:g}</text>'
        )
    parts += [
        below(x_tick * n, 18, f"{x_tick * n:.10g}") for n in range(int(chart.x_end / x_tick) + 1)
    ]
    parts.append(below(chart.x_end / 2, 36, chart.x_label))
    if chart.mark is not None:
        parts.append(
            f'<path d="M{x(chart.mark)} {_TOP}V{_BOTTOM}" stroke="#888" stroke-dasharray="4"/>'
        )
    left = _LEFT
    for place, (name, points) in enumerate(chart.lines.items()):
        if points:
            colour, path = (
                COLOURS[place % len(COLOURS)],
                " ".join(f"{x(a)},{y(b)}" for a, b in points),
            )
            parts.append(
                f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
            )
            parts.append(
                f'<circle cx="{x(points[-1][0])}" cy="{y(points[-1][1])}" r="3" fill="{colour}"/>'
            )
            parts.append(f'<text x="{left}" y="18" fill="{colour}">{escape(name)}</text>')
            left += 7 * len(name) + 20
    return parts


def _tick(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 7)
