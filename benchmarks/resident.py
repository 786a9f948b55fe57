"""Models that fit, against llama.cpp and OpenVINO GenAI: speed, size and quality."""

import argparse
import json
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import chart, quality, setting
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.openvino_peer import GROUP_SIZES, OpenVino
from outsize.engine.engine import Engine
from outsize.measuring import speed
from outsize.planning.limits import READ_BYTES, probe_bandwidth
from outsize.runtime.options import Options
from outsize.system.processor import Processor

SMALL, MIXTURE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
Rate = Callable[[], float]


@dataclass(frozen=True)
class Line:
    name: str
    method: str  # Of each engine, which takes the `sizes`.
    sizes: tuple[int, ...]
    target: float | None = None  # Times the best peer.
    of_bandwidth: float | None = None


@dataclass(frozen=True)
class Case:
    model: str
    weights: str
    kinds: Sequence[str]  # Of llama.cpp's files. Quality is compared with the last.
    openvino: bool
    lines: Sequence[Line]


def prefill(target: float, tokens: int = 512) -> Line:
    return Line(f"Prefill of {tokens:,}", "prefill", (tokens,), target)


def decode(target: float | None = None, of_bandwidth: float | None = None) -> Line:
    return Line("Decode", "decode", (1, 1, 32), target, of_bandwidth)


BATCH = Line("Decode of 16", "decode", (16, 128, 16), 1.4)
LONG = prefill(1, 4096), Line("Decode after 4,096", "decode", (1, 4096, 32), 1)
CASES = {
    "1.7B q8": Case(setting.MODEL, "q8", ["Q8_0"], True, [prefill(1.6), decode(None, 0.85), BATCH]),
    "1.7B q4": Case(
        setting.MODEL, "q4", ["Q4_0", "Q4_K_M"], True, [prefill(1.3), decode(None, 0.8)]
    ),
    "1.7B original": Case(
        setting.MODEL, "original", ["BF16"], False, [prefill(1.7), decode(None, 0.8)]
    ),
    "135M q8": Case(SMALL, "q8", ["Q8_0"], False, [prefill(2.5), decode(1.5), *LONG]),
    "MoE q8": Case(MIXTURE, "q8", ["Q8_0"], False, [prefill(3.5), decode(1.3)]),
    "1.7B q8, long": Case(setting.MODEL, "q8", ["Q8_0"], False, LONG),
}


class Comparison:
    """One line's rates. The sides take turns, so that a machine whose speed drifts treats all
    alike. After the first round, each peer keeps to its fastest setting."""

    def __init__(self, line: Line, peers: dict[str, list[Rate]], token_bytes: float) -> None:
        self._line, self._peers, self._token_bytes = line, peers, token_bytes
        self._rates: dict[str, list[float]] = {name: [] for name in ("Outsize", *peers)}
        self._shares: list[tuple[float, float]] = []

    def time_outsize(self, engine: Engine) -> None:
        line = self._line
        rate = setting.undisturbed(partial(getattr(speed, line.method), engine, *line.sizes))
        self._rates["Outsize"].append(rate)
        if line.of_bandwidth:
            bandwidth = probe_bandwidth(Processor.detect(), READ_BYTES)
            self._shares.append((rate * self._token_bytes / bandwidth, bandwidth))

    def time_peers(self) -> None:
        for name, settings in self._peers.items():
            rate, best = max(
                (setting.undisturbed(rate), place) for place, rate in enumerate(settings)
            )
            self._peers[name] = [settings[best]]
            self._rates[name].append(rate)

    def report(self) -> dict[str, float]:
        line, rates = self._line, self._rates
        medians = {name: median(each) for name, each in rates.items()}
        best_peer = max(self._peers, key=medians.__getitem__)
        ratio = medians["Outsize"] / medians[best_peer]
        ratios = [a / b for a, b in zip(rates["Outsize"], rates[best_peer], strict=True)]
        text = ", ".join(f"{name} {rate:.1f}" for name, rate in medians.items())
        text += f": {ratio:.2f}x (rounds {min(ratios):.2f} to {max(ratios):.2f})"
        if line.target:
            text += f"; target {line.target}x: {setting.verdict(ratio >= line.target)}"
        if wanted := line.of_bandwidth:
            share, bandwidth = map(median, zip(*self._shares, strict=True))
            text += f"; {share:.1%} of {bandwidth / 1e9:.1f} GB/s"
            text += f"; target {wanted:.0%}: {setting.verdict(share >= wanted)}"
        print(f"  {line.name}, tokens/s: {text}", flush=True)
        return medians


def compare(
    line: Line, engine: Engine, peers: dict[str, list[Rate]], rounds: int
) -> dict[str, float]:
    comparison = Comparison(line, peers, engine.runner.plan.weights)
    for _ in range(rounds):
        comparison.time_outsize(engine)
        comparison.time_peers()
    return comparison.report()


def run(case: Case, llama: LlamaCpp, arguments: argparse.Namespace) -> dict[str, dict[str, float]]:
    files, found = [llama.gguf(case.model, kind) for kind in case.kinds], {}
    options = Options.parse(weights=case.weights, speculation="off")
    with closing(Engine.open(case.model, options)) as engine:
        if arguments.rounds:
            settings = {"llama.cpp": [each for file in files for each in llama.every(file)]}
            if case.openvino:
                settings["OpenVINO"] = [OpenVino(files[0], size) for size in GROUP_SIZES]
            speed.prefill(engine, 512)  # The peers warm up too.
            for line in case.lines:
                peers = {
                    name: [partial(getattr(peer, line.method), *line.sizes) for peer in each]
                    for name, each in settings.items()
                }
                found[line.name] = compare(line, engine, peers, arguments.rounds)
            del settings, peers
        if arguments.text and case.weights != "original" and case.lines is not LONG:
            quality.compare(engine, llama, files[-1], case.model, arguments.text, arguments.windows)
    return found


def main() -> None:
    parser = setting.parser(__doc__, with_model=False)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all of them")
    parser.add_argument("--text", type=Path, help="WikiText-2's test split, to measure KL on")
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens each, for KL")
    parser.add_argument("--rounds", type=int, default=3, help="0 measures KL alone")
    parser.add_argument("--chart", type=Path, help="an SVG file, for each case's latest figures")
    arguments = parser.parse_args()
    if arguments.text and not arguments.text.is_file():
        parser.error(f"{arguments.text} is not a file")
    setting.print_machine()
    llama, saved = LlamaCpp(arguments.work), arguments.work / "resident.json"
    latest = json.loads(saved.read_text()) if saved.exists() else {}
    for name in arguments.case or CASES:
        print(name, flush=True)
        latest[name] = run(CASES[name], llama, arguments) or latest.get(name, {})
        saved.write_text(json.dumps(latest))
    if arguments.chart:
        arguments.chart.write_text(
            chart.bars({name: latest[name] for name in CASES if name in latest})
        )


if __name__ == "__main__":
    main()
