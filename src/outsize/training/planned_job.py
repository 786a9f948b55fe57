"""A run's plan: how it divides memory and the disk, on which device, and how fast it goes."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from typing import Any

from outsize.checkpoint.export import SAVE_DTYPES, export_bytes
from outsize.checkpoint.packing import DISK_MARGIN
from outsize.errors import BudgetError, InputError
from outsize.formats.layouts import COMPRESSED, F32, Format
from outsize.kernels.types import BLOCK_TOKENS
from outsize.memory.swap_files import Partition
from outsize.planning.needs import Needs
from outsize.planning.probe import ComputeRates
from outsize.planning.training import make_training_plan, step_seconds
from outsize.planning.training_plan import Rates, StepSizes, TrainingNeeds, TrainingPlan
from outsize.planning.training_rates import arithmetic_seconds
from outsize.runtime.accelerator import Accelerator, find_accelerator
from outsize.runtime.device_choice import choose_gpu
from outsize.system.files import is_in_memory, nearest_existing
from outsize.system.sizes import MIB, format_size
from outsize.training.activation_meter import ActivationMeter
from outsize.training.distillation import HEAD_COPIES, Distillation
from outsize.training.images import ImageNeeds
from outsize.training.job_setup import JobSetup


class PlannedJob(JobSetup, ABC):
    """A run that can be planned."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.image_needs = ImageNeeds()  # Those of the last plan.
        self.accelerator = self._find_gpu() if self.options.placement else None

    @abstractmethod
    def describe(self) -> list[list[str]]:
        """Its data and steps, as rows of a table."""

    def distillation(self) -> Distillation | None:
        return None

    @property
    def checkpoints(self) -> bool:
        """Whether the state needs both of its slots."""
        wanted = self.outputs.save_steps != 0 and self.options.ranks.leads
        return wanted or self.folder.checkpoint().locations is not None

    def foreign_moments(self) -> list[Partition]:
        """The other ranks' moments, in the checkpoints of rank 0."""
        return [each for each, _ in self.layout.foreign_moments()] if self.checkpoints else []

    def needs(self) -> TrainingNeeds:
        model, kv_format, on_gpu = self.model, self.options.kv_format, bool(self.accelerator)
        distillation, balances = self.distillation(), bool(self.settings.router_aux_loss_coef)
        inference = Needs.of(model, kv_format, draft=distillation.teacher if distillation else None)
        logits = inference.head_bytes / 2  # Here the softmax is in place.
        return TrainingNeeds(
            self.layout.groups(),
            len(model.blocks),
            inference.block_bytes / (logits * (HEAD_COPIES if distillation else 1)),
            BLOCK_TOKENS if on_gpu else 1,
            ActivationMeter(model, self.layout, kv_format, on_gpu, distillation, balances),
            self._step_sizes().shared_by(self.options.ranks.size),
            self.checkpoints,
            self.layout.inbox_bytes,
        )

    def plan(self) -> TrainingPlan:
        """Refuses a run that the memory or the disk cannot hold."""
        loader, place = self.loader, nearest_existing(self.folder.path)
        free = loader.profile.free_disk(place) + self.folder.bytes_held() - DISK_MARGIN
        free -= sum(each.bytes_to_store(place) for each in self.loaders)
        plan = self._divide(free - self.export_bytes)
        if self.disk_bytes(plan) > free:
            mend = "another --out, or need less with --save-steps 0, --lora-rank or more --ram"
            raise BudgetError(
                f"This run needs {format_size(self.disk_bytes(plan))} of disk in {place}, and "
                f"{format_size(max(0, free))} is free. Free some, "
                + (f"choose {mend}." if self.trains else "or choose another --cache-dir.")
            )
        is_frozen = not self.trains_all or (self.reference and not self.teacher)
        frozen = self.loaders if is_frozen else self.loaders[1:]
        streamed = frozen if plan.on_disk["weights"] else []
        if any(each.copy_to_stream() for each in streamed):
            return self.plan()
        for folder, used in (place, plan.written), *((x.weights_place, True) for x in streamed):
            if used and is_in_memory(folder):
                raise BudgetError(
                    f"The run does not fit in {format_size(plan.ram)}, and {folder} is itself in "
                    f"memory (tmpfs). Put {'--out and ' * self.trains}--cache-dir on a drive."
                )
        return plan

    def choose_device(self) -> None:
        """For `--device auto`, once the sizes of steps are known. A run resumes on the device that
        it was on, whichever is the faster by now, since the two round differently."""

        def seconds(accelerator: Accelerator | None) -> float:
            self._use(accelerator)
            return self.step_seconds(self.plan())

        begun = self.folder.identity
        if self.options.chooses_device and (not begun or begun.get("device") == "cuda"):
            self._use(choose_gpu(self.loader, self._find_gpu, seconds, compares=not begun))
        placement = self.loader.options.placement
        self.options = replace(self.options, placement=placement, chooses_device=False)

    def step_seconds(self, plan: TrainingPlan) -> float:
        return step_seconds(plan, self.needs(), self.rates())

    def disk_bytes(self, plan: TrainingPlan) -> int:
        """The result is written once the scratch file is gone."""
        foreign = 2 * sum(partition.size for partition in self.foreign_moments())
        return plan.disk + foreign + max(0, self.export_bytes - plan.scratch)

    def rates(self) -> Rates:
        profile, gpu, processor = self.loader.profile, self.accelerator, self.options.processor

        def probe(format: Format) -> ComputeRates:
            if gpu:
                return gpu.rates(profile, format, 32 * MIB)
            return profile.compute(processor, format, 32 * MIB)

        floats, overheads = probe(F32), None if gpu else profile.overheads(processor)
        attention = overheads.attention_operations_per_second if overheads else None
        length = self._step_sizes().sequence_tokens
        reads, writes = profile.drive(self.folder.scratch), profile.drive_writes(self.folder.path)
        forward, backward, head = arithmetic_seconds(
            self.model, probe, attention, self.trains_all, length
        )
        backward *= self.trains
        if self.teacher:  # It runs once for each token, as the backward pass does.
            blocks, _, both_ways = arithmetic_seconds(
                self.teacher.model, probe, attention, False, length
            )
            backward, head = backward + blocks, head + both_ways / 2
        return Rates(
            forward,
            backward,
            head,
            reads.bytes_per_second,
            writes.bytes_per_second,
            gpu.bus_rate(profile) if gpu else math.inf,
            (reads.cpu_seconds_per_byte + writes.cpu_seconds_per_byte) / 2 / processor.threads,
            2 * floats.operations_per_second / floats.bytes_per_second,  # 4 bytes, 2 operations.
        )

    @property
    def export_bytes(self) -> int:
        size = export_bytes(self.layout.trained, SAVE_DTYPES[self.outputs.save_dtype])
        return size * self.options.ranks.leads

    @abstractmethod
    def _step_sizes(self) -> StepSizes: ...

    def _divide(self, disk: int) -> TrainingPlan:
        """A vision tower stays in memory if it takes little of it, and the run still fits."""
        budget, vram = self.loader.budget(), self.accelerator.vram if self.accelerator else None
        if self.teacher:
            budget = replace(budget, reserve=budget.reserve + self.teacher.budget().reserve)

        def beside(images: ImageNeeds) -> TrainingPlan:
            self.image_needs = images
            own = replace(budget, reserve=budget.reserve + self.layout.queue_bytes + images.ram)
            return make_training_plan(self.needs(), own, vram, disk, self.rates, images.vram)

        least, roomy = map(self._image_needs, (0, (vram or budget.ram) // 8))
        if roomy != least:
            with suppress(BudgetError):
                return beside(roomy)
        return beside(least)

    def _image_needs(self, spare: int) -> ImageNeeds:
        return ImageNeeds()

    def _use(self, accelerator: Accelerator | None) -> None:
        self.accelerator = accelerator

    def _find_gpu(self) -> Accelerator:
        if compressed := {weight for weight in self.layout.frozen if weight.format is COMPRESSED}:
            files = self.loaders[compressed.isdisjoint(self.loader.model.weights)]
            raise InputError(
                f"A GPU cannot train over {files.source.name}, which is packed "
                "with compression. Name the model that it was packed from."
            )
        models = [each for each in (self.model, self.reference) if each]
        return find_accelerator(models, self.options, training=True)
