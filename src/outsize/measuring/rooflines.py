"""`outsize bench MODEL`: measured speeds, beside their predictions and the machine's limits."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from statistics import median
from typing import Any

from outsize.engine.engine import Engine
from outsize.errors import InputError
from outsize.measuring import speed
from outsize.planning.demand import Demand
from outsize.planning.forecast import Forecast, Speed, Workload, roofline
from outsize.planning.limits import probe_limits
from outsize.planning.profile import processor_name
from outsize.reporting.progress import bar
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options
from outsize.system.sizes import format_rate

DECODE_STEPS = 32
_ARITHMETIC = (
    "{float_operations:,.0f} Gop/s in fp32, {byte_operations:,.0f} with q8, "
    "{nibble_operations:,.0f} with q4"
)


def measure(
    model: str, options: Options, workloads: Sequence[Workload], rounds: int
) -> dict[str, Any]:
    """Times each workload. Probes take their memory first. A GPU has no roofline here."""
    planner = ModelPlanner.open(model, options)
    files, plan, first = planner.files, planner.plan(), workloads[0]
    options = files.options  # With the device that was chosen.
    longest = max(first.prompt_tokens + 1, first.context + 2 * DECODE_STEPS)
    if longest > plan.max_model_len:
        raise InputError(
            f"That takes {longest:,} tokens of context, and there are {plan.max_model_len:,}. "
            "Lower --prompt-tokens or --context."
        )
    files.prepare()
    limits = probe_limits(options.processor, plan.capacity)
    drive = None
    if plan.pinned < plan.weights:
        drive = files.profile.drive(files.file_to_probe).bytes_per_second
    middles = [each._replace(context=each.context + DECODE_STEPS // 2) for each in workloads]
    predicted = _speeds([planner.forecast(plan, each) for each in middles])
    with closing(Engine.open(model, options)) as engine:
        decode = partial(speed.decode, engine, steps=DECODE_STEPS)
        timers = [partial(speed.prefill, engine, first.prompt_tokens)]
        timers += [partial(decode, each.batch, each.context) for each in workloads]
        rates, plan = _medians(timers, rounds), engine.runner.plan
    demand = Demand.of(files.model, options.kv_format)
    best = _speeds([roofline(plan, demand, each, limits, drive) for each in middles])
    works = [f"Prefill of {first.prompt_tokens:,}", *(f"Decode of {w.batch:,}" for w in workloads)]
    lines = [
        {
            "work": work,
            "tokens_per_second": rate,
            "predicted": forecast.tokens_per_second,
            "roofline": None if plan.gpu else asdict(most),
        }
        for work, rate, forecast, most in zip(works, rates, predicted, best, strict=True)
    ]
    return {
        "model": files.source.name,
        "weights": files.precision,
        "processor": processor_name(),
        **asdict(options.processor),
        "limits": asdict(limits) | {"drive_bytes_per_second": drive},
        "context": first.context,
        "lines": lines,
    }


def tables(report: dict[str, Any]) -> list[list[list[str]]]:
    limits = {name: (rate or 0) / 1e9 for name, rate in report["limits"].items()}
    model = "{model}, {weights}, decoding after {context:,} tokens"
    head = [
        ["Model", model.format(**report)],
        ["Processor", "{processor}, {threads} threads, {isa}".format(**report)],
        ["  arithmetic", _ARITHMETIC.format(**limits)],
        ["  memory", f"{limits['bytes_per_second']:.1f} GB/s"],
    ]
    if drive := limits["drive_bytes_per_second"]:
        head.append(["  drive", f"{drive:.1f} GB/s"])
    rows = [["Tokens/s", "Measured", "Predicted", "Roofline", "Reached"]]
    for line in report["lines"]:
        rate, bound = line["tokens_per_second"], ["-", "-"]
        if most := line["roofline"]:
            best = most["tokens_per_second"]
            bound = [f"{format_rate(best)}, by {most['bottleneck']}", f"{rate / best:.0%}"]
        rows.append([line["work"], format_rate(rate), format_rate(line["predicted"]), *bound])
    return [head, rows]


def _speeds(forecasts: Sequence[Forecast]) -> list[Speed]:
    """In the order of the report's lines."""
    return [forecasts[0].prefill, *(each.decode for each in forecasts)]


def _medians(timers: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Each timer's median. They take turns, since a machine's speed drifts."""
    rates: list[list[float]] = [[] for _ in timers]
    with bar("Timing", rounds * len(timers), "") as progress:
        for _round in range(rounds):
            for timer, own in zip(timers, rates, strict=True):
                own.append(timer())
                progress.update()
    return list(map(median, rates))
