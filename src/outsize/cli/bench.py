"""`outsize bench`."""

from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from outsize.cli.options import Given, refuse
from outsize.cli.printing import notice, print_report
from outsize.errors import InputError, OutsizeError
from outsize.options.measuring import SpeedOptions, TraceOptions
from outsize.system.sizes import format_duration


def bench(
    speed: Given[SpeedOptions],
    load: Given[TraceOptions],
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
) -> None:
    """Time a model against this machine's limits, or replay a trace against a server."""
    if url is not None:
        refuse(speed, "cannot go with --url")
        return _replay(url, model, load.parsed, as_json)
    refuse(load, "needs --url")
    if model is None:
        raise InputError("Name a MODEL to time, or a server with --url.")
    return _time(model, speed.parsed, as_json)


def _time(model: str, given: SpeedOptions, as_json: bool) -> None:
    from outsize.measuring import rooflines
    from outsize.planning.forecast import Workload
    from outsize.runtime.options import Options

    workloads = [Workload(given.prompt_tokens, batch, given.context) for batch in given.batch]
    options = replace(Options.of(given), speculation=False)
    report = rooflines.measure(model, options, workloads, given.rounds)
    print_report(report, rooflines.tables(report), as_json)


def _replay(url: str, model: str | None, given: TraceOptions, as_json: bool) -> None:
    if given.trace is None:
        raise InputError("--url needs a --trace to replay.")
    from outsize.measuring import latency, traces
    from outsize.measuring.load import LoadGenerator
    from outsize.system.files import write_atomically

    arrivals = traces.read_trace(given.trace, given.requests, given.scale_lengths)
    schedules = [traces.at_rate(arrivals, rate) for rate in given.rate or ()] or [arrivals]
    client, runs = LoadGenerator(url, model, given.api_key), []
    for schedule in schedules:
        notice(f"Sending {len(schedule):,} requests over {format_duration(schedule[-1].seconds)}.")
        runs.append(client.replay(schedule))
    slo = latency.Slo(given.ttft, given.tpot)
    figures = [latency.figures(run, slo) for run in runs]
    print_report({"model": client.model, "runs": figures}, [latency.rows(figures)], as_json)
    if given.plot:
        write_atomically(given.plot, latency.plot(runs, slo).encode())
    if short := sum(each["cut_short"] for each in figures):
        notice(f"{short:,} replies were shorter than the trace's.")
    if errors := [outcome.error for run in runs for outcome in run if outcome.error]:
        raise OutsizeError(
            f"{len(errors):,} requests failed, and so missed the SLO. The first: {errors[0]}"
        )
