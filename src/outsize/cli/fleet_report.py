"""What `outsize plan --fleet` prints."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from outsize.checkpoint.source import Source
from outsize.cli.plan_report import with_tokenizer
from outsize.errors import BudgetError, InputError
from outsize.fleet.mixes import cheapest_mix
from outsize.fleet.simulated_replica import StepCosts
from outsize.fleet.simulation import Limits, Simulation
from outsize.measuring import latency, traces
from outsize.measuring.traces import Arrival
from outsize.options.loading import GenerationOptions
from outsize.options.measuring import SimulationOptions
from outsize.planning.cluster import LOADED
from outsize.planning.forecast import Workload
from outsize.planning.hardware import FleetMachine
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.what_if import options_on
from outsize.server.budget import RESERVE_BYTES
from outsize.system.files import write_atomically


def report(
    source: Source,
    machines: Sequence[FleetMachine],
    loading: GenerationOptions,
    given: SimulationOptions,
) -> dict[str, Any]:
    """It also draws any plot."""
    if given.trace is None:
        raise InputError("--fleet needs a --trace to replay.")
    arrivals = traces.read_trace(given.trace, given.requests, given.scale_lengths)
    schedules = [traces.at_rate(arrivals, rate) for rate in given.rate or ()] or [arrivals]
    prompt, reply = (round(fmean(each[part] for each in arrivals)) for part in (1, 2))
    workload = LOADED._replace(prompt_tokens=prompt, context=prompt + reply // 2)
    costs = [_costs(source, each, loading, workload) for each in machines]
    fleet = _Fleet(machines, costs, given, [_capacity(each, workload, reply) for each in costs])
    runs, timings = [], []
    for schedule in schedules:
        simulation = fleet.simulation([each.count for each in machines])
        timings.append(simulation.run(schedule))
        figures = latency.figures(timings[-1], fleet.slo)
        runs.append(figures | fleet.spent(simulation, figures) | fleet.cheapest(schedule, figures))
    if given.plot:
        write_atomically(given.plot, latency.plot(timings, fleet.slo).encode())
    kinds = [{"name": each.hardware.name, "count": each.count} for each in machines]
    target = {"ttft": given.ttft, "tpot": given.tpot, "attainment": given.attainment}
    return {"model": source.name, "machines": kinds, "target": target, "runs": runs}


class _Fleet:
    def __init__(
        self,
        machines: Sequence[FleetMachine],
        costs: Sequence[StepCosts],
        given: SimulationOptions,
        capacities: Sequence[float],
    ) -> None:
        self._machines, self._costs, self._given, self._capacities = (
            machines,
            costs,
            given,
            capacities,
        )
        self.slo = latency.Slo(given.ttft, given.tpot)
        prices = [each.price_per_hour for each in machines if each.price_per_hour is not None]
        self._prices = prices if len(prices) == len(machines) else []

    def simulation(self, counts: Sequence[int]) -> Simulation:
        costs = [own for own, count in zip(self._costs, counts, strict=True) for _ in range(count)]
        return Simulation(costs, Limits(self._given.target_tpot, self._given.max_queue))

    def spent(self, simulation: Simulation, figures: dict[str, Any]) -> dict[str, Any]:
        """For a million tokens, of prompts and replies. All machines run for the whole trace."""
        millions, seconds = (
            (figures["prompt_tokens"] + figures["reply_tokens"]) / 1e6,
            figures["seconds"],
        )
        each = [machine for machine in self._machines for _ in range(machine.count)]
        joules = [
            machine.idle_watts * seconds + (machine.watts - machine.idle_watts) * own.busy_seconds
            for machine, own in zip(each, simulation.replicas, strict=True)
            if machine.watts is not None and machine.idle_watts is not None
        ]
        hourly = self._hourly([machine.count for machine in self._machines])
        return {
            "cost_per_million_tokens": hourly * seconds / 3600 / millions
            if self._prices and millions
            else None,
            "kwh_per_million_tokens": sum(joules) / 3.6e6 / millions
            if len(joules) == len(each) and millions
            else None,
        }

    def cheapest(self, schedule: Sequence[Arrival], whole: dict[str, Any]) -> dict[str, Any]:
        """Only if all machines have a price. It is None if no mix meets the target."""
        most, share = [each.count for each in self._machines], self._given.attainment

        def meets(counts: Sequence[int]) -> bool:
            if counts == most:
                return bool(whole["within_aims"] >= share)
            return self.simulation(counts).meets(schedule, self.slo, share)

        if not self._prices:
            return {}
        mix = cheapest_mix(most, self._prices, self._capacities, meets)
        return {"cheapest": mix and mix._asdict() | {"price_per_hour": self._hourly(mix.counts)}}

    def _hourly(self, counts: Sequence[int]) -> float:
        return sum(price * count for price, count in zip(self._prices, counts, strict=False))


def _costs(
    source: Source, machine: FleetMachine, loading: GenerationOptions, workload: Workload
) -> StepCosts:
    options = replace(options_on(machine.hardware, loading), speculation=False)
    (files := ModelFiles(source, options)).check_generates()
    options = replace(options, reserve=options.reserve + RESERVE_BYTES)
    try:
        planner = ModelPlanner.open(source, with_tokenizer(options, files.model.vocab_size))
        plan = planner.plan()
    except BudgetError as error:
        raise BudgetError(f"{machine.hardware.name}: {error}") from error
    return StepCosts(plan, planner.timing(plan, workload))


def _capacity(costs: StepCosts, workload: Workload, reply: int) -> float:
    """Roughly, the requests a second of one replica."""
    prompt, batch, context = workload
    chunk = min(prompt, costs.plan.step_tokens)
    reading = costs.of([((prompt - chunk) // 2, (prompt + chunk) // 2)])[0] * prompt / chunk
    return 1 / (reading + reply * costs.of([(context, context + 1)] * batch)[0] / batch)


def tables(report: dict[str, Any]) -> list[list[list[str]]]:
    def listed(counts: Sequence[int]) -> str:
        pairs = zip(counts, report["machines"], strict=True)
        return ", ".join(f"{count} x {each['name']}" for count, each in pairs if count)

    def cheapest(run: dict[str, Any]) -> str:
        if not (mix := run.get("cheapest")):
            return "none meets it" if "cheapest" in run else "needs each price_per_hour"
        found = " (the cheapest found)" * (not mix["is_cheapest"])
        return f"{listed(mix['counts'])}, at {mix['price_per_hour']:,.2f} an hour{found}"

    target, runs, speeds = report["target"], report["runs"], latency.rows(report["runs"])
    ttft, tpot = (f"{1000 * target[name]:,.0f} ms" for name in ("ttft", "tpot"))
    aim = f"{ttft} to the first token, and {tpot} for each later one"
    rows = [["Model", report["model"]], ["Fleet", listed([x["count"] for x in report["machines"]])]]
    rows.append(["Target", f"{100 * target['attainment']:g}% of requests within {aim}"])
    errors = [(run, reason, n) for run in runs for reason, n in run["errors"].items()]
    rows += [["Refused", f"{n:,} of {run['requests']:,}: {reason}"] for run, reason, n in errors]
    spent = [["Requests/s", "Cost/M tokens", "kWh/M tokens", "The cheapest mix for the target"]]
    for run, (rate, *_) in zip(runs, speeds[1:], strict=True):
        figures = (run[f"{name}_per_million_tokens"] for name in ("cost", "kwh"))
        spent.append([rate, *("-" if x is None else f"{x:.3g}" for x in figures), cheapest(run)])
    return [rows, speeds, spent]
