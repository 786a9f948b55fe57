"""What each rank can do, and how fast the links between them are."""

import time
from dataclasses import replace
from statistics import median

import torch

from outsize.planning.cluster import Cluster, Member, micro_batch
from outsize.planning.forecast import Workload
from outsize.planning.hardware import Interconnect
from outsize.planning.needs import Needs
from outsize.planning.probe import PROBE_BYTES
from outsize.planning.profile import processor_name
from outsize.ranks.group import Ranks
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options
from outsize.system.sizes import MIB

USUAL_CONTEXT = 2048  # A division leaves room for this much, unless --max-model-len is given.
_PINGS = 15


def kind_of(options: Options, gpu: str | None) -> str:
    return f"{processor_name()}, {options.processor}, {gpu}"


def survey_rank(planner: ModelPlanner, workload: Workload, ranks: int) -> Member:
    """What one of so many ranks can do. The `planner` is of the whole model."""
    plan, options = planner.divide(planner.choose_compression()), planner.files.options
    room = plan.gpu.room if plan.gpu else plan.capacity - plan.workspace
    kind = kind_of(options, planner.accelerator.name if planner.accelerator else None)
    if plan.weights < PROBE_BYTES and not options.hardware:  # Timings say little about it.
        once = plan.weights / options.processor.threads / 1e10
        return Member(kind, room, 1e9, once * workload.prompt_tokens / 8, once, 2 * once, 2 * once)
    gpu = plan.gpu and replace(plan.gpu, from_disk=0)
    resident = replace(
        plan, weights=0, pinned=0, streamed=0, cached_experts=plan.experts, gpu=gpu, cpu=None
    )
    resident = replace(resident, max_model_len=planner.files.model.context)
    batches = 1, workload.batch, micro_batch(workload.batch, ranks)
    speeds = [planner.forecast(resident, workload._replace(batch=batch)) for batch in batches]
    steps = (n / each.decode.tokens_per_second for n, each in zip(batches, speeds, strict=True))
    prefill = workload.prompt_tokens / speeds[0].prefill.tokens_per_second
    return Member(kind, room, planner.overflow_rate(), prefill, *steps)


def cluster_of(
    files: ModelFiles, options: Options, members: list[Member], context: int | None
) -> Cluster:
    model = files.whole
    layout = Needs.of(model, options.kv_format).kv
    pages = layout.groups.pages_for(min(context or USUAL_CONTEXT, model.context))
    return Cluster(model, members, pages * layout.page_bytes)


def measure_link(ranks: Ranks) -> Interconnect:
    """The worst of those between rank 0 and another."""

    def one_way(peer: int, floats: int, pings: int) -> float:
        data, times = torch.zeros(floats, dtype=torch.float32), []
        for _ in range(pings):
            started = time.perf_counter()
            for post in (ranks.send, ranks.receive)[:: 1 if ranks.leads else -1]:
                ranks.wait([post(data, peer)])
            times.append((time.perf_counter() - started) / 2)
        return median(times)

    peers = ranks.peers if ranks.leads else [0]
    times = [(one_way(peer, 1, _PINGS), one_way(peer, MIB, 3)) for peer in peers]
    latency, long = map(max, zip(*times, strict=True))
    return Interconnect(*ranks.broadcast([latency, 4 * MIB / long]))
