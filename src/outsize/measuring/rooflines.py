"""`outsize bench MODEL`: measured speeds, beside their predictions and the machine's limits."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from statistics import median
from typing import Any

from outsize.checkpoint.manifest import WEIGHTS_FILE
from outsize.engine.engine import Engine
from outsize.errors import InputError
from outsize.measuring import speed
from outsize.planning.forecast import Speed, Workload, roofline
from outsize.planning.limits import probe_limits
from outsize.planning.profile import processor_name
from outsize.reporting.progress import bar
from outsize.runtime.loaders import find_loader
from outsize.runtime.options import Options
from outsize.system.sizes import format_rate

DECODE_STEPS = 32


def measure(
    model: str, options: Options, workloads: Sequence[Workload], rounds: int
) -> dict[str, Any]:
    """The probes take their memory while the model is not loaded. A GPU has no roofline here."""
    loader = find_loader(model, options)
    plan, first = loader.plan(), workloads[0]
    if (
        longest := max(first.prompt_tokens + 1, first.context + 2 * DECODE_STEPS)
    ) > plan.max_model_len:
        raise InputError(
            f"That takes {longest:,} tokens of context, and there are {plan.max_model_len:,}. "
            "Lower --prompt-tokens or --context."
        )
    loader.packed()
    limits = probe_limits(options.processor, plan.capacity)
    drive = (
        loader.profile.drive(loader.folder / WEIGHTS_FILE).bytes_per_second
        if plan.pinned < plan.weights
        else None
    )
    middles = [each._replace(context=each.context + DECODE_STEPS // 2) for each in workloads]
    predicted = [loader.forecast(plan, each) for each in middles]
    with closing(Engine.open(model, options)) as engine:
        timers = [partial(speed.prefill, engine, first.prompt_tokens)]
        timers += [
            partial(speed.decode, engine, w.batch, w.context, DECODE_STEPS) for w in workloads
        ]
        rates, plan = _medians(timers, rounds), engine.runner.plan
    best = [roofline(plan, loader.demand(), each, limits, drive) for each in middles]

    def line(work: str, rate: float, forecast: Speed, most: Speed) -> dict[str, Any]:
        bound = None if plan.gpu else asdict(most)
        return {
            "work": work,
            "tokens_per_second": rate,
            "predicted": forecast.tokens_per_second,
            "roofline": bound,
        }

    lines = [
        line(f"Prefill of {first.prompt_tokens:,}", rates[0], predicted[0].prefill, best[0].prefill)
    ]
    lines += [
        line(f"Decode of {each.batch:,}", rate, forecast.decode, most.decode)
        for each, rate, forecast, most in zip(workloads, rates[1:], predicted, best, strict=True)
    ]
    return {
        "model": loader.source.name,
        "weights": loader.precision,
        "processor": processor_name(),
        **asdict(options.processor),
        "limits": asdict(limits) | {"drive_bytes_per_second": drive},
        "context": first.context,
        "lines": lines,
    }


def tables(report: dict[str, Any]) -> list[list[list[str]]]:
    limits = {name: (rate or 0) / 1e9 for name, rate in report["limits"].items()}
    head = [
        [
            "Model",
            f"{report['model']}, {report['weights']}, decoding after {report['context']:,} tokens",
        ],
        ["Processor", f"{report['processor']}, {report['threads']} threads, {report['isa']}"],
        [
            "  arithmetic",
            "{float_operations:,.0f} Gop/s in fp32, {byte_operations:,.0f} with q8, "
            "{nibble_operations:,.0f} with q4".format(**limits),
        ],
        ["  memory", f"{limits['bytes_per_second']:.1f} GB/s"],
        *[["  drive", f"{limits['drive_bytes_per_second']:.1f} GB/s"]]
        * bool(limits["drive_bytes_per_second"]),
    ]
    rows = [["Tokens/s", "Measured", "Predicted", "Roofline", "Reached"]]
    for line in report["lines"]:
        rate, bound = line["tokens_per_second"], ["-", "-"]
        if most := line["roofline"]:
            best = most["tokens_per_second"]
            bound = [f"{format_rate(best)}, by {most['bottleneck']}", f"{rate / best:.0%}"]
        rows.append([line["work"], format_rate(rate), format_rate(line["predicted"]), *bound])
    return [head, rows]


def _medians(timers: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """In turns, since a machine's speed drifts."""
    rates: list[list[float]] = [[] for _ in timers]
    with bar("Timing", rounds * len(timers), "") as progress:
        for _round in range(rounds):
            for timer, own in zip(timers, rates, strict=True):
                own.append(timer())
                progress.update()
    return list(map(median, rates))
