"""From a launch to every rank's Runner: agree, divide, plan, load."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from outsize.checkpoint.records import digest
from outsize.errors import BudgetError, InputError
from outsize.memory.kv import KVGroups
from outsize.memory.kv_spill import SpillPlan, spill_memory, spilled_page_bytes
from outsize.memory.weight import LOSSLESS
from outsize.ops.context_parallel import Tiling
from outsize.options.declaring import agreed
from outsize.options.loading import MEETING_IN_BLOCKS
from outsize.planning.cluster import CHUNK_TOKENS, LOADED, Cluster, Member, fastest
from outsize.planning.plan import Plan
from outsize.planning.planner import whole_granules
from outsize.ranks.group import Ranks
from outsize.ranks.joining import joined
from outsize.reporting.progress import log
from outsize.runtime.loading import load
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options
from outsize.runtime.parallel.context import ContextShard
from outsize.runtime.parallel.experts import ExpertShard
from outsize.runtime.parallel.pipeline import PipelineStage
from outsize.runtime.parallel.shard_runner import ShardRunner
from outsize.runtime.parallel.survey import cluster_of, measure_link, survey_rank
from outsize.runtime.parallel.tensor import TensorShard
from outsize.system.sizes import format_size


def lead_or_follow(model: str, options: Options, lead: Callable[[Options], None]) -> None:
    """Rank 0, or a process alone, does `lead`, which is to open an Engine."""
    with among_ranks(options) as own:
        lead(own) if own.ranks.leads else follow(model, own)


@contextmanager
def among_ranks(options: Options) -> Iterator[Options]:
    """Meets any other ranks. At the end, rank 0 lets them go."""
    work = f"inference, --parallel {options.parallel}"
    with joined(options.launch, options.processor.threads, work) as ranks:
        yield replace(options, ranks=ranks)
        if ranks.leads:
            ranks.broadcast(None)


def follow(model: str, options: Options) -> None:
    """What a rank other than 0 does. Only rank 0 has a `--draft`, which then replaces any other."""
    options = replace(options, draft=None, speculation=options.speculation and not options.draft)
    with closing(load_shard(ModelPlanner.open(model, options))) as runner:
        # A launcher signals every rank, and rank 0 may first want to finish its open requests.
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda number, _: signal.signal(number, signal.SIG_DFL))
        while (message := options.ranks.receive_object(0)) is not None:
            runner.execute(message)


def load_shard(planner: ModelPlanner) -> ShardRunner:
    """Every rank must call this."""
    files, options = planner.files, planner.files.options
    ranks, folders = options.ranks, files.adapter_folders
    ranks.agree(
        {
            "the model's config.json": digest(files.source.config()),
            "--weights": files.precision,
            **agreed(options),
            "--lora": digest(sorted(folder.size for folder in folders)),
        }
    )
    survey = replace(options, compression=files.packed_as == LOSSLESS, max_model_len=2)
    own = survey_rank(ModelPlanner.open(files.source, survey), LOADED, ranks.size)
    members = [Member(*each) for each in ranks.gather(own)]
    cluster = cluster_of(files, options, members, options.max_model_len)
    mode = _choose(files, options, cluster)
    planner.choose_compression(wanted=mode != "tensor" and not cluster.fits(mode))
    # Ranks know each other's weights by their checksums, so all compress or none does.
    if not all(ranks.gather(files.packed_as == LOSSLESS)) and files.can_pack:
        files.select(files.precision)
    if len(set(ranks.gather(files.version()))) > 1:  # Or else they have the very same files.
        ranks.agree({"the model's weights": digest(files.contents())})

    counts = cluster.counts(mode)
    if mode == "pipeline":
        files.keep_only(PipelineStage(ranks, counts))
    elif mode == "context":
        files.keep_only(ContextShard(ranks, counts, _choose_tiling(files, cluster)))
    else:
        kind = TensorShard if mode == "tensor" else ExpertShard
        files.keep_only(kind(mode, ranks, counts, files.whole, files.scores_file()))
    plan = _agree_on_steps(planner.plan(), ranks, mode, _image_span(files))
    runner = load(planner, plan if mode == "expert" else _agree_on_pages(planner, plan))
    assert isinstance(runner, ShardRunner)
    runner.synchronize(folders)
    ranks.gather(None)  # No request is to wait for a rank that is still loading.
    return runner


def possible_modes(
    files: ModelFiles, cluster: Cluster, placements: Sequence[str | None]
) -> dict[str, str | None]:
    """For each, why it cannot be used, if so."""
    reasons = {mode: cluster.refusal(mode) for mode in ("pipeline", *MEETING_IN_BLOCKS)}
    if files.packed_as == LOSSLESS:
        reasons["tensor"] = "this model is packed with compression, and its rows cannot be cut"
    if set(placements) not in ({None}, {"gpu"}):  # Each would round its share in its own way.
        reason = "it needs CPUs alone, or --placement gpu everywhere"
        reasons |= dict.fromkeys(MEETING_IN_BLOCKS, reason)
    return reasons


def _choose(files: ModelFiles, options: Options, cluster: Cluster) -> str:
    ranks, mode = options.ranks, str(options.parallel)
    reasons = possible_modes(files, cluster, ranks.gather(options.placement))
    if mode == "auto":
        link = measure_link(ranks)
        speeds = {m: cluster.speeds(m, link, LOADED) for m in reasons if not reasons[m]}
        mode = ranks.broadcast(fastest(speeds) if speeds else "pipeline")
    if reasons[mode]:
        raise InputError(
            f"--parallel {mode} is not possible, since {reasons[mode]}. Choose another."
        )
    return mode


def _choose_tiling(files: ModelFiles, cluster: Cluster) -> Tiling:
    """GPUs keep to one column. NCCL's sends would wait for their peers, and so stall a row."""
    options, ranks = files.options, files.options.ranks
    if options.placement:
        return Tiling(ranks.size)
    tiling = cluster.tiling(
        measure_link(ranks), options.max_model_len or files.whole.context, LOADED
    )
    return Tiling(*ranks.broadcast(tiling))


def _image_span(files: ModelFiles) -> int:
    """The most tokens that have to be read in one step. Only rank 0 has a tower."""
    vision = files.vision if (ranks := files.options.ranks).leads else None
    whole = vision.processor.largest_tile.tokens if vision and vision.processor.bidirectional else 0
    return int(ranks.broadcast(whole))


def _agree_on_steps(plan: Plan, ranks: Ranks, mode: str, span: int) -> Plan:
    known = ranks.gather([plan.step_tokens, plan.weights, plan.weights - plan.pinned])
    for rank, (_, weights, absent) in enumerate(known):
        rest = f", and {format_size(absent)} of them stream" * bool(absent)
        log.info("Rank %s (%s) has %s of weights%s.", rank, mode, format_size(weights), rest)
    step_tokens = min(tokens for tokens, _, _ in known)
    if mode == "pipeline" and not any(absent for _, _, absent in known):
        step_tokens = min(step_tokens, max(span, CHUNK_TOKENS * (4 if plan.gpu else 1)))
    return replace(plan, step_tokens=step_tokens)


def _agree_on_pages(planner: ModelPlanner, plan: Plan) -> Plan:
    """A page is in the same tier on every rank, so each tier has what the poorest rank allows."""
    files, needs, ranks = planner.files, planner.needs(), planner.files.options.ranks
    spill, asked = plan.spill or SpillPlan(0, 0, 1), files.options.max_model_len
    room = plan.kv_pages * plan.kv_page
    if not plan.gpu:  # More than that may be left, if its weights stream.
        room = plan.capacity - needs.least_bytes(plan.step_tokens, plan.ring_slots) - plan.adapters
    room = whole_granules(room - spill_memory(needs.kv, spill.ring_slots))
    own = {
        "memory": plan.kv_pages,
        "beside spill": plan.kv_pages if plan.spill else min(plan.kv_pages, room // plan.kv_page),
        "spilled": spill.ram_pages + files.budget().spill_disk // spilled_page_bytes(needs.kv),
        "host": plan.cpu.kv_pages if plan.cpu else 0,
        "adapters": plan.adapters,
    }
    known = ranks.gather(own)
    least = {name: min(each[name] for each in known) for name in own}
    windows, state_pages = zip(*ranks.gather(plan.kv_groups), strict=True)
    groups, context = KVGroups(tuple(windows[0]), max(state_pages)), asked or needs.context

    kv_pages, chosen = least["memory"], None
    longest = groups.tokens_in(max(kv_pages, least["host"]))
    if longest < context and least["beside spill"] >= groups.state_pages:
        shared = SpillPlan.of(groups, context, least["beside spill"] * 3 // 4, spill.ring_slots)
        pages = min(shared.pages, least["spilled"])
        shared = shared._replace(pages=pages, ram_pages=min(pages, spill.ram_pages))
        if shared.longest(groups) > longest:
            kv_pages, chosen, longest = least["beside spill"], shared, shared.longest(groups)
    if longest < (asked or 2):
        raise BudgetError(
            f"The ranks together have room for only {longest:,} tokens of context. Lower "
            "--max-model-len, or raise --ram, --vram or --disk."
        )
    # A lane's steps would pass the other ranks out of turn.
    cpu = plan.cpu and replace(plan.cpu, kv_pages=least["host"], lane_tokens=0)
    plan = replace(plan, kv_pages=kv_pages, kv_groups=groups, spill=chosen, cpu=cpu)
    return replace(plan, max_model_len=min(longest, context), adapters=least["adapters"])
