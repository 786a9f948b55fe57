"""A large quantised mixture in a GGUF file, against llama.cpp: in memory, and beyond it."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import chart, mixture_file, setting
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.resident import Comparison, Line, decode, prefill
from benchmarks.server import COMMAND
from outsize.engine.engine import Engine
from outsize.engine.params import SamplingParams
from outsize.formats.layouts import FLOAT
from outsize.measuring import speed
from outsize.memory.arena import Arena
from outsize.memory.drive import ReadPattern, open_reader
from outsize.planning.limits import READ_BYTES, probe_bandwidth
from outsize.planning.probe import probe_drive
from outsize.runtime.options import Options
from outsize.system.processor import Processor

FITTING_LAYERS, OVERSIZED_LAYERS, LONG_CONTEXT = 16, 56, 8192
FITTING = prefill(2.5), decode(1.6, 0.7), Line("Decode of 8", "decode", (8, 16, 16), 1.6)
OVERSIZED = prefill(2.5), Line("Decode", "decode", (1, 1, 16), 2.5)
SETTLING_SECONDS = 5  # For a virtual machine to hand freed memory back, so that all start alike.
Rates = dict[str, dict[str, float]]


def opened(path: Path, ram: str | None = None) -> closing[Engine]:
    return closing(Engine.open(str(path), Options.parse(speculation="off", ram=ram)))


def planned(path: Path, *options: object) -> dict:
    command = [*COMMAND, "plan", path, "--json", *options]
    return json.loads(subprocess.check_output(list(map(str, command))))


def predicted(path: Path, line: Line, *options: object) -> float:
    batch, context = line.sizes[:2] if line.method == "decode" else (1, 1)
    plan = planned(path, "--batch", batch, "--context", context, *options)
    return plan[line.method]["tokens_per_second"]


def report_prediction(name: str, forecast: float, measured: float) -> None:
    error = forecast / measured - 1
    print(
        f"  {name}: predicted {forecast:.1f} against {measured:.1f}, {error:+.0%}; target 20%: "
        f"{setting.verdict(abs(error) <= 0.2)}",
        flush=True,
    )


def fitting(path: Path, llama: LlamaCpp, rounds: int) -> Rates:
    """Outsize is closed for the peer's turns, since two copies would leave little of the RAM."""
    found, size, comparisons = {}, mixture_file.token_bytes(FITTING_LAYERS), []
    forecasts = [predicted(path, line) for line in FITTING]
    for line in FITTING:
        peer = [partial(getattr(each, line.method), *line.sizes) for each in llama.every(path)]
        comparisons.append(Comparison(line, {"llama.cpp": peer}, size))
    for _ in range(rounds):
        with opened(path) as engine:
            speed.prefill(engine, 512)
            for each in comparisons:
                each.time_outsize(engine)
        for each in comparisons:
            each.time_peers()
    for line, each, forecast in zip(FITTING, comparisons, forecasts, strict=True):
        found[line.name] = each.report()
        report_prediction(line.name, forecast, found[line.name]["Outsize"])
    return found


def long_context(path: Path, llama: LlamaCpp, rounds: int) -> Rates:
    """One round, in which one prompt serves both figures."""
    with opened(path) as engine:
        speed.prefill(engine, 512)
        tokens, ends = list(range(100, 100 + LONG_CONTEXT)), [time.perf_counter()]
        engine.submit(tokens, SamplingParams(temperature=0, max_tokens=33, ignore_eos=True))
        while engine.busy:
            ends += [time.perf_counter() for _ in engine.step()]
    ours = LONG_CONTEXT / (ends[1] - ends[0]), 32 / (ends[-1] - ends[1])
    theirs = [llama.on(path, each).both(LONG_CONTEXT, 32) for each in ("on", "off")]
    names, found = (f"Prefill of {LONG_CONTEXT:,}", f"Decode after {LONG_CONTEXT:,}"), {}
    for name, own, other in zip(names, ours, map(max, *theirs), strict=True):
        found[name] = {"Outsize": own, "llama.cpp": other}
        report_ratio(name, own, other, 1)
    return found


def report_ratio(name: str, ours: float, theirs: float, target: float) -> None:
    print(
        f"  {name}, tokens/s: Outsize {ours:.2f}, llama.cpp {theirs:.2f}: {ours / theirs:.2f}x; "
        f"target {target}x: {setting.verdict(ours >= target * theirs)}",
        flush=True,
    )


def oversized(path: Path, llama: LlamaCpp, rounds: int) -> Rates:
    """Each has the whole machine in turn. The peer's page cache warms as it goes."""
    forecasts, found = [predicted(path, line) for line in OVERSIZED], {}
    with opened(path) as engine:
        timers = [partial(getattr(speed, each.method), engine, *each.sizes) for each in OVERSIZED]
        ours = [median(timer() for _ in range(rounds)) for timer in timers]
    for line, own, forecast in zip(OVERSIZED, ours, forecasts, strict=True):
        peers = (getattr(llama.on(path, each, repack=False), line.method) for each in ("on", "off"))
        other = max(peer(*line.sizes) for peer in peers)
        found[line.name] = {"Outsize": own, "llama.cpp": other}
        report_ratio(line.name, own, other, line.target)
        report_prediction(line.name, forecast, own)
    return found


def small_budget(path: Path, llama: LlamaCpp, rounds: int) -> Rates:
    """The arithmetic is taken to run at the speed of memory, which can only lower the floor."""
    forecast = predicted(path, OVERSIZED[1], "--ram", "6GiB")
    bandwidth = probe_bandwidth(Processor.detect(), READ_BYTES)
    arithmetic, ratios, rates = mixture_file.token_bytes(OVERSIZED_LAYERS) / bandwidth, [], []
    with opened(path, "6GiB") as engine:
        cache, plan = engine.runner.store.experts, engine.runner.plan
        expert_bytes = (plan.weights - plan.pinned) / (plan.experts - plan.cached_experts)
        for _ in range(rounds):
            with busy_cores():
                drive = probe_drive(path).bytes_per_second
            before = cache.misses + cache.prefetched
            rates.append(speed.decode(engine, 1, 1, 16))
            missed = (cache.misses + cache.prefetched - before) * expert_bytes / 17
            ratios.append(1 / rates[-1] / max(arithmetic, missed / drive))
            print(
                f"  A token takes {1 / rates[-1]:.3f} s, with {arithmetic:.3f} s of arithmetic and "
                f"{missed / 1e6:.0f} MB missed at {drive / 1e9:.2f} GB/s",
                flush=True,
            )
    ratio = median(ratios)
    print(f"  {ratio:.2f} times the floor; target 1.25: {setting.verdict(ratio <= 1.25)}")
    report_prediction("Decode", forecast, median(rates))
    return {}


@contextmanager
def busy_cores() -> Iterator[None]:
    def spin() -> None:
        cpu = Processor.detect(1).start()
        while not done:
            cpu.spin(FLOAT, 1_000_000)

    done, threads = False, Processor.detect().threads
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(threads):
            pool.submit(spin)
        try:
            yield
        finally:
            done = True


def read_seconds(path: Path, size: int) -> float:
    """A plain read into new memory, whose page faults can take longer than the drive does."""
    arena, reader, piece = Arena(size), open_reader(path, ReadPattern()), 8 << 20
    offsets, start = range(0, size - piece, piece), time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: reader.read(arena.address + at, piece, at), offsets))
    return time.perf_counter() - start


def first_token(path: Path, llama: LlamaCpp, rounds: int) -> Rates:
    """From the command to its first output, with an empty cache and none of the file in memory."""
    resident, times = min(planned(path)["bytes"]["pinned"], path.stat().st_size), []
    reads: dict[str, list[float]] = {"into new memory": [], "at the drive's best rate": []}
    for _ in range(rounds):
        time.sleep(SETTLING_SECONDS)
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        reads["into new memory"].append(read_seconds(path, resident))
        reads["at the drive's best rate"].append(resident / probe_drive(path).bytes_per_second)
        time.sleep(SETTLING_SECONDS)
        with tempfile.TemporaryDirectory(dir=path.parent) as cache:
            command = [*COMMAND, "run", path, "Hello", "--max-tokens", "1", "--cache-dir", cache]
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                process.stdout.read(1)
                times.append(time.perf_counter() - start)
                process.stdout.read()
            assert process.returncode == 0
            growth = sum(each.stat().st_size for each in Path(cache).rglob("*"))
    seconds, share = median(times), growth / path.stat().st_size
    for name, each in reads.items():
        most = 1.3 * median(each) + 5
        print(
            f"  {seconds:.1f} s, and a read {name} takes {median(each):.1f}; "
            f"target {most:.1f}: {setting.verdict(seconds <= most)}"
        )
    print(f"  The cache grew by {share:.2%}; target 1%: {setting.verdict(share < 0.01)}")
    return {}


CASES = {
    "fitting": (fitting, FITTING_LAYERS),
    "long": (long_context, FITTING_LAYERS),
    "first-token": (first_token, FITTING_LAYERS),
    "oversized": (oversized, OVERSIZED_LAYERS),
    "small-budget": (small_budget, OVERSIZED_LAYERS),
}


def run(arguments: argparse.Namespace) -> dict[str, Rates]:
    """Gives the latest figures for each size of model."""
    llama, saved = LlamaCpp(arguments.work), arguments.work / "mixture.json"
    latest = json.loads(saved.read_text()) if saved.exists() else {}
    for name in arguments.case or CASES:
        measure, layers = CASES[name]
        path = mixture_file.write(arguments.work / f"mixture-{layers}.gguf", layers)
        print(f"{name}: {layers} layers in {path.stat().st_size / 1e9:.1f} GB", flush=True)
        rates = latest.setdefault(f"{path.stat().st_size / 1e9:.0f} GB", {})
        rates |= measure(path, llama, arguments.rounds)
        saved.write_text(json.dumps(latest))
    return latest


def main() -> None:
    parser = setting.parser(__doc__, with_model=False)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all of them")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file, for each case's latest figures")
    arguments = parser.parse_args()
    setting.print_machine()
    latest = run(arguments)
    if arguments.chart:
        arguments.chart.write_text(chart.bars(latest))


if __name__ == "__main__":
    main()
