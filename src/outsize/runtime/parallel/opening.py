"""From a launch to every rank's Runner: agree, divide, plan, load."""

import signal
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from outsize._native import PAGE_TOKENS
from outsize.checkpoint.records import digest
from outsize.errors import BudgetError, InputError
from outsize.memory.weight import LOSSLESS
from outsize.options.declaring import agreed
from outsize.planning.cluster import CHUNK_TOKENS, LOADED, Cluster, Member, fastest
from outsize.planning.plan import Plan
from outsize.ranks.joining import joined
from outsize.reporting.progress import log
from outsize.runtime.loader import Loader
from outsize.runtime.loaders import find_loader
from outsize.runtime.options import Options
from outsize.runtime.parallel.experts import ExpertShard
from outsize.runtime.parallel.pipeline import PipelineStage
from outsize.runtime.parallel.shard_runner import LockstepRunner, ShardRunner
from outsize.runtime.parallel.survey import cluster_of, describe, measure_link
from outsize.runtime.parallel.tensor import TensorShard
from outsize.runtime.runner import Runner
from outsize.system.sizes import format_size


def lead_or_follow(model: str, options: Options, lead: Callable[[Options], None]) -> None:
    """Rank 0, or a process alone, does `lead`, which is to open an Engine."""
    work = f"inference, --parallel {options.parallel}"
    with joined(options.launch, options.processor.threads, work) as ranks:
        options = replace(options, ranks=ranks)
        if ranks.leads:
            lead(options)
            ranks.share(None)
        else:
            follow(model, options)


def follow(model: str, options: Options) -> None:
    options = replace(options, draft=None, prompt_cache=False)
    with closing(open_share(find_loader(model, options), options)) as runner:
        assert isinstance(runner, ShardRunner)
        # A launcher signals every rank, and rank 0 may first want to finish its open requests.
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda number, _: signal.signal(number, signal.SIG_DFL))
        while (message := options.ranks.hear(0)) is not None:
            runner.execute(message)


def open_share(loader: Loader, options: Options) -> Runner:
    ranks = options.ranks
    folders = [*loader.adapters.values(), *filter(None, [loader.own_adapter])]
    ranks.agree(
        {
            "the model's config.json": digest(loader.source.config()),
            "--weights": loader.precision,
            **agreed(options),
            "--lora": digest(sorted(folder.size for folder in folders)),
        }
    )
    survey = replace(options, compression=loader.packed_as == LOSSLESS, max_model_len=2)
    own = describe(find_loader(loader.source, survey), options, LOADED, ranks.size)
    members = [Member(*each) for each in ranks.gather(own)]
    cluster = cluster_of(loader, options, members, options.max_model_len)
    mode = _choose(loader, options, cluster)
    loader.pack_with_others(mode != "tensor" and not cluster.fits(mode))
    ranks.agree({"the model's weights": digest(loader.packed().contents())})

    counts = cluster.counts(mode)
    if mode == "pipeline":
        loader.keep_only(PipelineStage(ranks, counts))
    else:
        kind = TensorShard if mode == "tensor" else ExpertShard
        loader.keep_only(kind(mode, ranks, counts, loader.whole, loader.scores_file()))
    runner = loader.open(_agree_on_plan(loader.plan(), options, mode))
    if mode != "pipeline" and isinstance(runner, ShardRunner):
        runner.connect()
    if isinstance(runner, LockstepRunner):
        runner.synchronize(folders, [mode, counts])
    ranks.gather(None)  # No request is to wait for a rank that is still loading.
    return runner


def possible_modes(
    loader: Loader, cluster: Cluster, placements: Sequence[str | None]
) -> dict[str, str | None]:
    """For each, why it cannot be used, if so."""
    reasons = {mode: cluster.refusal(mode) for mode in ("pipeline", "tensor", "expert")}
    if loader.packed_as == LOSSLESS:
        reasons["tensor"] = "this model is packed with compression, and its rows cannot be cut"
    if set(placements) not in ({None}, {"gpu"}):  # Each would round its share in its own way.
        reasons["tensor"] = reasons["expert"] = "it needs CPUs alone, or --placement gpu everywhere"
    return reasons


def _choose(loader: Loader, options: Options, cluster: Cluster) -> str:
    ranks, mode = options.ranks, str(options.parallel)
    reasons = possible_modes(loader, cluster, ranks.gather(options.placement))
    if mode == "auto":
        link = measure_link(ranks)
        speeds = {m: cluster.speeds(m, link, LOADED) for m in reasons if not reasons[m]}
        mode = ranks.share(fastest(speeds) if speeds else "pipeline")
    if reasons[mode]:
        raise InputError(
            f"--parallel {mode} is not possible, since {reasons[mode]}. Choose another."
        )
    if options.prompt_cache not in (True, False) and mode != "expert":
        raise InputError(
            f"--parallel {mode} keeps no prompts on disk. Leave out --prompt-cache-size."
        )
    return mode


def _agree_on_plan(plan: Plan, options: Options, mode: str) -> Plan:
    names = ["step_tokens"]
    names += ["max_model_len", "kv_pages", "adapters"] * (mode != "expert")
    known = options.ranks.gather(
        {n: getattr(plan, n) for n in (*names, "weights", "pinned", "state_pages")}
    )
    least = {name: min(each[name] for each in known) for name in names}
    if mode != "expert" and (pages := max(each["state_pages"] for each in known)):
        longest = min(least["max_model_len"], (least["kv_pages"] - pages) * PAGE_TOKENS)
        if longest < (options.max_model_len or 2):
            raise BudgetError("The ranks lack room for a recurrent state. Raise --ram or --vram.")
        least |= {"max_model_len": longest}
    if mode == "pipeline" and all(each["pinned"] == each["weights"] for each in known):
        least["step_tokens"] = min(least["step_tokens"], CHUNK_TOKENS * (4 if plan.gpu else 1))
    for rank, each in enumerate(known):
        absent = each["weights"] - each["pinned"]
        rest = f", and {format_size(absent)} of them stream" * bool(absent)
        log.info(
            "Rank %s (%s) has %s of weights%s.", rank, mode, format_size(each["weights"]), rest
        )
    return replace(plan, **least)
