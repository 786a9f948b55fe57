"""What `outsize plan --cluster` prints."""

from dataclasses import replace
from typing import Any

from outsize.checkpoint.source import Source
from outsize.cli.plan_report import with_tokenizer
from outsize.cli.training_report import synthetic_job
from outsize.planning.cluster import LOADED, fastest
from outsize.planning.hardware import Interconnect
from outsize.ranks.group import Ranks
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options
from outsize.runtime.parallel.opening import possible_modes
from outsize.runtime.parallel.survey import cluster_of, survey_rank
from outsize.system.sizes import format_duration, format_rate, format_size


class _AbsentRanks(Ranks):
    """A rank whose peers do not exist."""

    def broadcast(self, value: Any) -> Any:
        return value


def serving(
    source: Source, ranks: list[Options], link: Interconnect, given: dict[str, int]
) -> dict[str, Any]:
    workload, files = LOADED._replace(**given), ModelFiles(source, ranks[0])
    members = []
    for rank, options in enumerate(ranks):
        own = replace(options, compression=False, max_model_len=2)
        own = own if rank else with_tokenizer(own, files.model.vocab_size)
        member = survey_rank(ModelPlanner.open(source, own), workload, len(ranks))
        members.append(member._replace(kind=str(rank)))
    cluster = cluster_of(files, ranks[0], members, ranks[0].max_model_len)
    reasons = possible_modes(files, cluster, [options.placement for options in ranks])
    speeds = {mode: cluster.speeds(mode, link, workload) for mode in reasons if not reasons[mode]}
    modes = {
        mode: own._asdict() | {"fits": cluster.fits(mode), "bytes": cluster.held(mode)}
        for mode, own in speeds.items()
    }
    return {
        "model": source.name,
        "ranks": len(ranks),
        "workload": workload._asdict(),
        "modes": modes,
        "impossible": {mode: reason for mode, reason in reasons.items() if reason},
        "fastest": fastest(speeds) if speeds else None,
    }


def training(
    source: Source, ranks: list[Options], link: Interconnect, given: dict[str, Any]
) -> dict[str, Any]:
    """Rows go by speed. Each trained weight crosses a link as a gradient, and then updated."""
    size = len(ranks)
    jobs = [
        synthetic_job(source, replace(options, ranks=_AbsentRanks(rank, size)), given)
        for rank, options in enumerate(ranks)
    ]
    plans = [job.plan() for job in jobs]
    seconds = size / sum(1 / job.step_seconds(plan) for job, plan in zip(jobs, plans, strict=True))
    seconds += 2 * sum(w.size for w in jobs[0].layout.trained) * (size - 1) / size / link.rate
    return {
        "model": source.name,
        "ranks": size,
        "step_seconds": seconds,
        "tokens_per_second": jobs[0].step_tokens / seconds,
        "bytes": {"memory": [plan.memory for plan in plans]},
    }


def tables(report: dict[str, Any]) -> list[list[list[str]]]:
    def sizes(each: list[int]) -> str:
        return ", ".join(map(format_size, each))

    rows = [["Model", report["model"]], ["Ranks", str(report["ranks"])]]
    if "modes" not in report:
        rate = format_rate(report["tokens_per_second"])
        step = format_duration(report["step_seconds"])
        rows += [["Memory", sizes(report["bytes"]["memory"])]]
        return [[*rows, ["Speed", f"{rate} tokens/s, {step} a step, with --parallel data"]]]
    rows += [["Fastest", f"--parallel {report['fastest']}"]] * bool(report["fastest"])
    rows += [[f"No {mode}", reason] for mode, reason in report["impossible"].items()]
    batch = f"Decode of {report['workload']['batch']:,}"
    speeds = [["Tokens/s", "Prefill", "Decode", batch, "Each rank's weights"]]
    for mode, own in report["modes"].items():
        rates = (format_rate(own[work]) for work in ("prefill", "decode", "batch"))
        speeds.append([mode, *rates, sizes(own["bytes"]) + "; some stream" * (not own["fits"])])
    return [rows, speeds]
