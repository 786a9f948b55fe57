"""The README's chart: each engine's speed, as a share of the fastest on its line."""

import io
from collections.abc import Mapping

COLOURS = {"Outsize": "#1f6feb", "llama.cpp": "#8c959f", "OpenVINO": "#d4a72c"}


def bars(cases: Mapping[str, Mapping[str, Mapping[str, float]]]) -> str:
    import matplotlib.figure  # Here, so that it is not in the memory of what is measured.

    lines = {
        f"{case.partition(',')[0]}: {line.lower()}": rates
        for case, own in cases.items()
        for line, rates in own.items()
    }
    figure = matplotlib.figure.Figure((8, 0.6 + 0.5 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for place, (name, colour) in enumerate(COLOURS.items()):
        rows = {row: rates for row, rates in enumerate(lines.values()) if name in rates}
        shares = [rates[name] / max(rates.values()) for rates in rows.values()]
        drawn = axes.barh([row + (place - 1) / 4 for row in rows], shares, 0.23, color=colour)
        shown = [f"{rates[name]:.{int(rates[name] < 100)}f}" for rates in rows.values()]
        axes.bar_label(drawn, shown, padding=3, fontsize=8)
        drawn.set_label(name if rows else "")
    axes.set_yticks(range(len(lines)), lines, parse_math=False)
    axes.set(xticks=[], xlim=(0, 1.1), ylim=(len(lines) - 0.5, -0.5), frame_on=False)
    figure.legend(title="Tokens a second", loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "outsize"}):
        figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None})
    return text.getvalue()
