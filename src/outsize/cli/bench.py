"""`outsize bench`."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from outsize.cli.options import GENERATING, option, repeatable, with_options
from outsize.cli.printing import notice
from outsize.errors import InputError, OutsizeError
from outsize.reporting.terminal import table
from outsize.system.sizes import format_duration, parse_duration

MOST_RUNS = 16
SPEED = {
    "prompt_tokens": option(int, "N", "The prompt to prefill. [default: 512]"),
    "context": option(int, "N", "The tokens before those decoded. [default: 128]"),
    "batch": repeatable("N,...", "Sequences that decode together. [default: 1,4,16]"),
    "rounds": option(int, "N", "Each figure is the median of these. [default: 3]"),
}
LOAD = {
    "trace": option(Path, "FILE", "With --url: requests' times and lengths, as in Azure's trace."),
    "requests": option(int, "N", "Only its first N."),
    "rate": repeatable("X,...", "Requests a second, with a run for each. [default: the trace's]"),
    "scale_lengths": option(float, "X", "Multiplies its lengths. [default: 1]"),
    "ttft": option(str, "TIME", "The aim for a first token. [default: 3s]"),
    "tpot": option(str, "TIME", "The aim for each later one, on average. [default: 100ms]"),
    "plot": option(Path, "FILE.svg", "Draws the spread of both."),
    "api_key": option(str, "KEY", "The server's. [default: $OUTSIZE_API_KEY]"),
}
LOADING = {name: kind for name, kind in GENERATING.items() if name not in ("speculation", "draft")}


@with_options(speed=SPEED, load=LOAD, loading=LOADING)
def bench(
    model: Annotated[
        str | None,
        Argument(
            metavar="[MODEL]", help="A Hugging Face id or a folder, or the server's name for it."
        ),
    ] = None,
    url: Annotated[
        str | None,
        Option("--url", metavar="URL", help="Put load on this OpenAI-compatible server instead."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with times in seconds.")] = False,
    *,
    speed: dict[str, Any],
    load: dict[str, Any],
    loading: dict[str, Any],
) -> None:
    """Time a model against this machine's limits, or replay a trace against a server."""
    if stray := list(load if url is None else speed | loading):
        raise InputError(
            f"--{stray[0].replace('_', '-')} {'needs' if url is None else 'cannot go with'} --url."
        )
    if url is not None:
        _replay(url, model, as_json, **load)
    elif model is None:
        raise InputError("Name a MODEL to time, or a server with --url.")
    else:
        _time(model, loading, as_json, **speed)


def _time(
    model: str,
    loading: dict[str, Any],
    as_json: bool,
    batch: Sequence[str] = ("1,4,16",),
    rounds: int = 3,
    **lengths: int,
) -> None:
    batches = _numbers("--batch", batch, whole=True)
    from outsize.measuring import rooflines
    from outsize.planning.forecast import Workload
    from outsize.runtime.options import Options

    if rounds < 1:
        raise InputError(f"--rounds must be 1 or more, not {rounds}.")
    workloads = [Workload.parse(**lengths, batch=int(size)) for size in batches]
    report = rooflines.measure(
        model, Options.parse(**loading, speculation="off"), workloads, rounds
    )
    print(
        json.dumps(report, indent=2)
        if as_json
        else "\n\n".join(map(table, rooflines.tables(report)))
    )


def _replay(
    url: str,
    model: str | None,
    as_json: bool,
    trace: Path | None = None,
    requests: int | None = None,
    rate: Sequence[str] = (),
    scale_lengths: float = 1,
    ttft: str = "3s",
    tpot: str = "100ms",
    plot: Path | None = None,
    api_key: str | None = None,
) -> None:
    if trace is None:
        raise InputError("--url needs a --trace to replay.")
    if plot and (
        plot.suffix.lower() != ".svg" or plot.is_dir() or not plot.absolute().parent.is_dir()
    ):
        raise InputError("--plot must name an .svg file, in a folder that exists.")
    if (requests is not None and requests < 1) or not 0 < scale_lengths < 1e6:
        raise InputError("--requests and --scale-lengths must be numbers above 0.")
    rates = _numbers("--rate", rate) if rate else []
    from outsize.measuring import latency, traces
    from outsize.measuring.load import Target
    from outsize.system.files import write_atomically

    aims = latency.Aims(parse_duration(ttft, "--ttft"), parse_duration(tpot, "--tpot"))
    arrivals = traces.read_trace(trace.expanduser(), requests, scale_lengths)
    schedules = [traces.at_rate(arrivals, each) for each in rates] or [arrivals]
    target, runs = Target(url, model, api_key or os.environ.get("OUTSIZE_API_KEY")), []
    for schedule in schedules:
        notice(f"Sending {len(schedule):,} requests over {format_duration(schedule[-1].seconds)}.")
        runs.append(target.replay(schedule))
    figures = [latency.figures(run, aims) for run in runs]
    print(
        json.dumps({"model": target.model, "runs": figures}, indent=2)
        if as_json
        else table(latency.rows(figures))
    )
    if plot:
        write_atomically(plot, latency.plot(runs, aims).encode())
    if short := sum(each["cut_short"] for each in figures):
        notice(f"{short:,} replies were shorter than the trace's.")
    if errors := [outcome.error for run in runs for outcome in run if outcome.error]:
        raise OutsizeError(
            f"{len(errors):,} requests failed, and so missed the aims. The first: {errors[0]}"
        )


def _numbers(name: str, given: Sequence[str], whole: bool = False) -> list[float]:
    text = ",".join(given)
    parts = [part.strip() for part in text.split(",")]
    pattern = r"[0-9]{1,6}" if whole else r"[0-9]{1,6}(\.[0-9]*)?|\.[0-9]+"
    if len(parts) > MOST_RUNS or not all(
        re.fullmatch(pattern, part) and float(part) for part in parts
    ):
        raise InputError(
            f"{name} must be up to {MOST_RUNS} numbers above 0, like 1,4,16, not {text!r}."
        )
    return list(map(float, parts))
