"""Opens a run's state: from its checkpoint, or else from the model."""

from contextlib import ExitStack, closing

import numpy as np

from outsize import _native
from outsize.checkpoint.adapters import AdapterFolder
from outsize.checkpoint.rows import PackedRows
from outsize.memory.drive import SlabSource
from outsize.memory.factors import AdapterFactors, weights_of
from outsize.memory.heap import Heap
from outsize.memory.joined_source import JoinedSource
from outsize.memory.kv import KVPages
from outsize.memory.pool import Pool
from outsize.memory.swap_files import Partition, Storage, SwapFiles
from outsize.memory.swapper import Reservation, Swapper
from outsize.memory.weight import Slab, Weight
from outsize.memory.written_file import WrittenFile
from outsize.planning.training_plan import TrainingPlan
from outsize.reporting.progress import bar
from outsize.runtime.backends import Backend, CpuBackend, GpuBackend
from outsize.runtime.parallel.survey import kind_of
from outsize.training.data_parallel import DataParallelTrainer
from outsize.training.job import Job
from outsize.training.run_folder import Checkpoint
from outsize.training.targets import first_factor
from outsize.training.trainer import Trainer, TrainingMemory


def open_trainer(stack: ExitStack, job: Job, plan: TrainingPlan, start: Checkpoint) -> Trainer:
    """It is closed with the `stack`."""
    ranks, (memory, backend) = job.options.ranks, _open_memory(stack, job, plan, start)
    arguments = job.model, job.layout, plan.policy, memory, backend, job.settings, start.updates
    trainer = (
        stack.enter_context(closing(DataParallelTrainer(ranks, _speeds(job), *arguments)))
        if ranks.size > 1
        else Trainer(*arguments)
    )
    memory.ram.load(x for x in plan.resident if job.computes or x.storage is not Storage.MODEL)
    memory.ram.wait()
    if not ranks.broadcast(start.locations is None):
        if isinstance(trainer, DataParallelTrainer):
            trainer.resume()
    elif job.trains_all:
        _widen_model(job, trainer, memory.files.model)
    elif job.start:
        _read_factors(trainer, job.start, job.layout.factors)
    else:
        trainer.initialise(lambda weight, _: first_factor(weight, job.settings.seed))
    if job.reference_adapter:
        _read_factors(trainer, job.reference_adapter, job.layout.reference_factors)
    if plan.gpu:
        memory.device.load(plan.gpu.resident)
    return trainer


def _open_memory(
    stack: ExitStack, job: Job, plan: TrainingPlan, start: Checkpoint
) -> tuple[TrainingMemory, Backend]:
    files, cpu = _open_files(stack, job, plan, start), job.options.processor.start()
    backend: Backend = CpuBackend(cpu)
    pool, top, end = Pool(plan.capacity), plan.gpu or plan, job.layout.ends[Storage.SCRATCH]
    ram = device = Swapper(pool, files, plan.resident, plan.ring, range(end, end + plan.usage.held))
    stack.enter_context(closing(ram))
    stack.enter_context(closing(files))  # First, since a checkpoint reads from RAM.
    if job.accelerator:
        # Only rollouts are replayed, and a GPU can do that only if no weight has to move.
        replays = job.accelerator.is_whole and not (top.on_disk["weights"] or job.model.moe_layers)
        backend = GpuBackend(job.accelerator.open(*plan.staging, cpu), None, False, replays)
        pool = Pool(top.capacity, stack.enter_context(closing(backend)).space)
        device = stack.enter_context(closing(Swapper(pool, ram, top.resident, top.ring)))
    heap = Heap(pool, top.usage.heap, top.usage.prepared)
    stack.callback(heap.evict, 0)
    pages = top.policy.pass_tokens // _native.PAGE_TOKENS
    kv = KVPages(job.layout.pages(job.options.kv_format), pages, pool.space)
    pool.add_client(Reservation(top.usage.kv), top.usage.kv)
    pool.settle([device, heap])
    return TrainingMemory(files, ram, device, pool, heap, kv), backend


def _speeds(job: Job) -> list[float]:
    """Ranks of one kind count as equally fast."""
    ranks = job.options.ranks
    kinds = ranks.gather(kind_of(job.options, job.accelerator.name if job.accelerator else None))
    if len(set(kinds)) == 1:
        return [1.0] * ranks.size
    rates = job.rates()
    speeds = ranks.gather(1 / (rates.forward_seconds + rates.backward_seconds + rates.head_seconds))
    return [speeds[kinds.index(kind)] for kind in kinds]


def _read_factors(trainer: Trainer, adapter: AdapterFolder, factors: AdapterFactors) -> None:
    trainer.initialise(lambda weight, _: adapter.values(weight), weights_of(factors))


def _widen_model(job: Job, trainer: Trainer, file: SlabSource) -> None:
    stored = {weight.name: weight for weight in job.loader.model.weights}
    size = sum(weight.size for weight in job.layout.trained)
    with bar("Loading", size) as progress:
        rows = PackedRows(trainer.state.cpu, file, list(stored.values()))

        def values(weight: Weight, slab: Slab) -> np.ndarray:
            progress.update(slab.size)
            return rows.read(stored[weight.name], slab.first_row, slab.rows)

        trainer.initialise(values)


def _open_files(stack: ExitStack, job: Job, plan: TrainingPlan, start: Checkpoint) -> SwapFiles:
    layout, folder, resident = job.layout, job.folder, set(plan.resident)
    pattern = job.loader.read_pattern(streams=bool(plan.ring))
    base = stack.enter_context(closing(job.loader.open_file(streams=bool(plan.ring))))
    if (teacher := job.teacher) and job.reference:
        second = stack.enter_context(closing(teacher.open_file(streams=bool(plan.ring))))
        base = JoinedSource(base, second, job.reference.weights, teacher.damaged)
        stack.enter_context(closing(base))
    *slots, scratch = (
        stack.enter_context(closing(WrittenFile(path, pattern)))
        for path in (*folder.slots, folder.scratch)
    )
    partitions = [partition for group in layout.groups() for partition in group.partitions]
    state = [partition for partition in partitions if partition.storage is Storage.STATE]
    state += job.foreign_moments()
    if not set(state) >= set(start.locations or ()):
        raise folder.damaged(f"The checkpoint in {folder.state} does not fit this model.")
    for file in slots if job.checkpoints else slots[:1]:
        file.reserve(p[1:] for p in state if job.checkpoints or p not in resident)
    spill = Partition(Storage.SCRATCH, layout.ends[Storage.SCRATCH], plan.usage.spilled)
    scratch.reserve(
        p[1:]
        for p in (*partitions, spill)
        if p.storage is Storage.SCRATCH and p.size and p not in resident
    )
    frozen = {layout.values[slab]: slab for weight in layout.frozen for slab in weight.slabs}
    return SwapFiles(base, frozen, slots, scratch, start.locations or {})
