"""Opens a run's state: from its checkpoint, or else from the model."""

import hashlib
from contextlib import ExitStack, closing

import numpy as np

from outsize import _native
from outsize.checkpoint.manifest import WEIGHTS_FILE
from outsize.checkpoint.rows import PackedRows
from outsize.memory import weight as weights
from outsize.memory.drive import CheckedFile
from outsize.memory.pager import Pager
from outsize.memory.pieces import Copy, Home, Piece, WrittenFile
from outsize.memory.weight import Slab, Weight
from outsize.planning.gpu_training import LINK_BUFFERS
from outsize.planning.training_plan import TrainingPlan
from outsize.reporting.progress import bar
from outsize.runtime.parallel.survey import kind_of
from outsize.training.job import Job
from outsize.training.places import CpuPlace, open_on_cpu, open_on_gpu
from outsize.training.run_folder import Checkpoint
from outsize.training.shared_trainer import DataParallelTrainer
from outsize.training.trainer import Trainer


def open_trainer(stack: ExitStack, job: Job, plan: TrainingPlan, start: Checkpoint) -> Trainer:
    pager, cpu = _open_pager(stack, job, plan, start), job.options.processor.start()
    pager.load()
    if job.accelerator:
        gpu = job.accelerator.open(LINK_BUFFERS, weights.SLAB_BYTES, cpu)
        place: CpuPlace = open_on_gpu(stack, gpu, job.layout, job.options.kv_format, plan)
    else:
        place = open_on_cpu(cpu, job.layout, job.options.kv_format, plan)
    ranks = job.options.ranks
    arguments = job.model, job.layout, plan, pager, place, job.settings, start.updates
    trainer = (
        DataParallelTrainer(ranks, _speeds(job), *arguments)
        if ranks.size > 1
        else Trainer(*arguments)
    )
    if not ranks.share(start.copies is None):
        if isinstance(trainer, DataParallelTrainer):
            trainer.resume()
    elif job.layout.factors:
        trainer.initialise(lambda weight, _: first_factor(weight, job.settings.seed))
    else:
        _widen_model(job, trainer, cpu)
    return trainer


def _speeds(job: Job) -> list[float]:
    """Ranks of one kind count as equally fast."""
    ranks = job.options.ranks
    kinds = ranks.gather(kind_of(job.options, job.accelerator.name if job.accelerator else None))
    if len(set(kinds)) == 1:
        return [1.0] * ranks.size
    rates = job.rates()
    speeds = ranks.gather(1 / (rates.forward_seconds + rates.backward_seconds + rates.head_seconds))
    return [speeds[kinds.index(kind)] for kind in kinds]


def first_factor(weight: Weight, seed: int) -> np.ndarray:
    """As PEFT starts them: B is zero, and A is uniform within 1 / sqrt(its columns)."""
    if ".lora_B." in weight.name:
        return np.zeros(weight.shape, np.float32)
    name = int.from_bytes(hashlib.sha256(weight.name.encode()).digest())
    # NumPy promises that raw bits stay the same, but not what its distributions make of them.
    bits = np.random.PCG64([seed, name]).random_raw(weight.shape) >> np.uint64(40)
    return np.asarray((bits / 2**23 - 1) / weight.shape[1] ** 0.5, np.float32)


def _widen_model(job: Job, trainer: Trainer, cpu: _native.Cpu) -> None:
    stored = {weight.name: weight for weight in job.loader.model.weights}
    size = sum(weight.size for weight in job.layout.trained)
    with closing(job.loader.open_file()) as file, bar("Loading", size) as progress:
        rows = PackedRows(cpu, file, list(stored.values()))

        def values(weight: Weight, slab: Slab) -> np.ndarray:
            progress.update(slab.size)
            return rows.read(stored[weight.name], slab.first_row, slab.rows)

        trainer.initialise(values)


def _open_pager(stack: ExitStack, job: Job, plan: TrainingPlan, start: Checkpoint) -> Pager:
    layout, folder, resident = job.layout, job.folder, set(plan.resident)
    pattern = job.loader.read_pattern(streams=bool(plan.ring))
    base = stack.enter_context(closing(CheckedFile(job.loader.folder / WEIGHTS_FILE, pattern)))
    *slots, scratch = (
        stack.enter_context(closing(WrittenFile(path, pattern)))
        for path in (*folder.slots, folder.scratch)
    )
    pieces = [piece for group in layout.groups() for piece in group.pieces]
    state = [piece for piece in pieces if piece.home is Home.STATE]
    state += job.parked()
    if not set(state) >= set(start.copies or ()):
        raise folder.damaged(f"The checkpoint in {folder.state} does not fit this model.")
    for file in slots if job.checkpoints else slots[:1]:
        file.reserve(piece[1:] for piece in state if job.checkpoints or piece not in resident)
    spill = Piece(Home.SCRATCH, layout.ends[Home.SCRATCH], plan.usage.spilled)
    scratch.reserve(
        p[1:] for p in (*pieces, spill) if p.home is Home.SCRATCH and p.size and p not in resident
    )
    copies = dict(start.copies or {})
    for weight in layout.frozen:
        for slab, extent in zip(weight.slabs, job.manifest.extents(weight), strict=True):
            copies[layout.values[slab]] = Copy(0, extent)
    held = range(spill.offset, spill.offset + plan.usage.held)
    return stack.enter_context(
        closing(Pager(plan.resident, plan.ring, base, slots, scratch, copies, held))
    )
