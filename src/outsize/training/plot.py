"""A figure by step, as SVG. A plotting library would take a good part of a small budget."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from outsize.sizes import ceil_div

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 700, 30, 360
_MOST_POINTS = 1000


def plot(records: Iterable[Mapping[str, Any]], steps: int, figure: str) -> str:
    """In a long run, each point is the mean of several steps."""
    colours = {figure: "#1f6feb", f"eval_{figure}": "#d1600a"}
    sums = {name: defaultdict[int, list[float]](lambda: [0, 0, 0]) for name in colours}
    for record in records:
        for name in colours:
            if record.get(name) is not None:
                point = sums[name][record["step"] // ceil_div(steps, _MOST_POINTS)]
                point[:] = point[0] + 1, point[1] + record["step"], point[2] + record[name]
    lines = {name: [(x / n, y / n) for n, x, y in sums[name].values()] for name in colours}
    values = [0, *(y for points in lines.values() for _, y in points)]
    x_tick, y_tick = max(1, _tick(steps)), _tick(max(values) - min(values) or 1)
    lowest = math.floor(min(values) / y_tick)
    ticks = range(lowest, max(lowest + 1, math.ceil(max(values) / y_tick)) + 1)

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / steps:.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (value / y_tick - lowest) / (len(ticks) - 1):.1f}"

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for value in (y_tick * n for n in ticks):
        parts.append(f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y(value)}" dy="4" text-anchor="end">{value:g}</text>'
        )
    for step in range(0, steps + 1, round(x_tick)):
        parts.append(f'<text x="{x(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step}</text>')
    parts.append(f'<text x="{x(steps / 2)}" y="{_BOTTOM + 36}" text-anchor="middle">step</text>')
    for place, (name, points) in enumerate(line for line in lines.items() if line[1]):
        colour, path = colours[name], " ".join(f"{x(a)},{y(b)}" for a, b in points)
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        )
        parts.append(
            f'<circle cx="{x(points[-1][0])}" cy="{y(points[-1][1])}" r="3" fill="{colour}"/>'
        )
        parts.append(f'<text x="{_LEFT + 60 * place}" y="18" fill="{colour}">{name}</text>')
    size = 'viewBox="0 0 730 405" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def _tick(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 7)
