"""The README's chart: each engine's speed, as a share of the fastest on its line."""

from collections.abc import Mapping

COLOURS = {"Outsize": "#1f6feb", "llama.cpp": "#8c959f", "OpenVINO": "#d4a72c"}
LABELS, BARS, BAR, GAP = 270, 400, 13, 10


def bars(cases: Mapping[str, Mapping[str, Mapping[str, float]]]) -> str:
    parts, y = ['<text x="10" y="20">Tokens a second</text>'], 36
    for place, (name, colour) in enumerate(COLOURS.items()):
        parts.append(
            f'<rect x="{LABELS + 100 * place}" y="10" width="12" height="12" fill="{colour}"/>'
        )
        parts.append(f'<text x="{LABELS + 100 * place + 17}" y="20">{name}</text>')
    for case, lines in cases.items():
        for line, rates in lines.items():
            label, middle = (
                f"{case.partition(',')[0]}: {line.lower()}",
                y + BAR * len(rates) / 2 + 4,
            )
            parts.append(f'<text x="{LABELS - 8}" y="{middle}" text-anchor="end">{label}</text>')
            for name, rate in rates.items():
                width, shown = (
                    round(BARS * rate / max(rates.values())),
                    f"{rate:.{int(rate < 100)}f}",
                )
                bar = f'x="{LABELS}" y="{y}" width="{width}" height="{BAR - 1}"'
                parts.append(f'<rect {bar} fill="{COLOURS[name]}"/>')
                parts.append(f'<text x="{LABELS + width + 5}" y="{y + 11}">{shown}</text>')
                y += BAR
            y += GAP
    size = f'viewBox="0 0 730 {y}" font-family="sans-serif" font-size="13"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}>',
        '<rect width="100%" height="100%" fill="white"/>',
    )
    return "\n".join([*head, *parts, "</svg>\n"])
