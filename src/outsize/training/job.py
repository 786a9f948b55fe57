"""All that is known of a run before it starts: its model, data, schedule and plan."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from datetime import date
from typing import Any, Protocol

from outsize.checkpoint.export import SAVE_DTYPES, export_bytes
from outsize.checkpoint.packing import DISK_MARGIN
from outsize.checkpoint.records import digest
from outsize.checkpoint.side_files import SideFiles
from outsize.checkpoint.source import Source
from outsize.errors import BudgetError, InputError
from outsize.formats.layouts import COMPRESSED, F32, Format
from outsize.kernels.types import BLOCK_TOKENS
from outsize.memory.drive import checksum
from outsize.memory.swap_files import Partition
from outsize.models.families import build_model
from outsize.models.model import Model
from outsize.options.declaring import agreed
from outsize.options.training import Outputs, Settings
from outsize.planning.needs import Needs
from outsize.planning.probe import ComputeRates
from outsize.planning.training import make_training_plan, step_seconds
from outsize.planning.training_plan import Rates, StepSizes, TrainingNeeds, TrainingPlan
from outsize.planning.training_rates import arithmetic_seconds
from outsize.reporting.progress import log
from outsize.runtime.accelerator import Accelerator, find_accelerator
from outsize.runtime.device_choice import choose_gpu
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.runtime.vision import Vision
from outsize.system.files import is_in_memory, nearest_existing
from outsize.system.sizes import MIB, format_size
from outsize.text.tokenizer import Tokenizer
from outsize.training import version_1
from outsize.training.activation_meter import ActivationMeter
from outsize.training.data.disk_dataset import DiskDataset
from outsize.training.data.sources import Data
from outsize.training.distillation import HEAD_COPIES, Distillation
from outsize.training.images import ImageNeeds
from outsize.training.layout import Layout, master
from outsize.training.load_balancing import check_balancing
from outsize.training.run_folder import RunFolder
from outsize.training.schedule import Schedule
from outsize.training.step import Progress
from outsize.training.trainer import Trainer


class TrainingMethod(Protocol):
    """What a step learns from, such as SFT or GRPO. It gives the Trainer examples and a loss."""

    def step(self, step: int, lr: float, progress: Progress) -> dict[str, Any]:
        """Gives its metrics. Steps count from 0."""

    def evaluate(self, step: int) -> dict[str, float]: ...


class PlannedJob(ABC):
    """A run that can be planned. It reads only small files, so refusals come before long work."""

    def __init__(
        self,
        model: str | Source,
        folder: RunFolder,
        options: Options,
        settings: Settings,
        outputs: Outputs,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self.variables = dict(variables or {})  # For the chat template.
        self.image_needs = ImageNeeds()  # Those of the last plan.
        self.folder, self.options, self.settings, self.outputs = folder, options, settings, outputs
        # Weights that train are floats, and a run that began in fp32 goes on in it.
        begun_in_fp32 = folder.identity and folder.identity.get("activations") != "auto"
        int8 = options.int8 and bool(settings.lora_rank) and not begun_in_fp32
        limited = replace(
            options, max_model_len=settings.max_length, int8=options.ranks.broadcast(int8)
        )
        self.loader = loader = ModelFiles(model, limited)
        if loader.own_adapter:
            raise InputError(
                f"{getattr(model, 'name', model)} is an adapter. "
                "Train its model, or `outsize merge` it first."
            )
        if loader.precision != "original" and not settings.lora_rank:
            raise InputError(
                f"Full fine-tuning needs the original weights, not {loader.precision}. Use those, "
                "or train an adapter with --lora-rank."
            )
        if loader.config.get("attention_dropout"):
            log.warning("The model's config asks for attention dropout, which is not applied.")
        check_balancing(loader.model, settings)
        self.teacher = self._open_teacher()  # The files of a reference that is another model.
        self.max_length = self._length_limit(loader.model.context)
        self.identity: dict[str, Any] = asdict(settings) | {
            "max_length": self.max_length,
            "weights": loader.precision,
            "activations": loader.activations,
            "kv_cache": options.kv_format.name,
        }
        folder.check(self.identity | {"save_dtype": outputs.save_dtype})
        self.day = date.fromisoformat(options.ranks.broadcast(folder.first_day.isoformat()))
        self.identity["day"] = self.day.isoformat()
        self._open_tokenizer()
        self._lay_out()
        self.accelerator = self._find_gpu() if options.placement else None

    @abstractmethod
    def describe(self) -> list[list[str]]:
        """Its data and steps, as rows of a table."""

    @property
    def loaders(self) -> list[ModelFiles]:
        """The model's files, and any teacher's."""
        return [self.loader, *filter(None, [self.teacher])]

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
            raise BudgetError(
                f"This run needs {format_size(self.disk_bytes(plan))} of disk in {place}, and "
                f"{format_size(max(0, free))} is free. Free some, choose another --out, or need "
                "less with --save-steps 0, --lora-rank or more --ram."
            )
        is_frozen = self.layout.factors or (self.reference and not self.teacher)
        frozen = self.loaders if is_frozen else self.loaders[1:]
        streamed = frozen if plan.on_disk["weights"] else []
        if any(each.copy_to_stream() for each in streamed):
            return self.plan()
        for folder, used in (place, plan.written), *((x.weights_place, True) for x in streamed):
            if used and is_in_memory(folder):
                raise BudgetError(
                    f"The run does not fit in {format_size(plan.ram)}, and {folder} is itself in "
                    "memory (tmpfs). Put --out and --cache-dir on a drive."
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
        trains_weights, length = not self.layout.factors, self._step_sizes().sequence_tokens
        reads, writes = profile.drive(self.folder.scratch), profile.drive_writes(self.folder.path)
        forward, backward, head = arithmetic_seconds(
            self.model, probe, attention, trains_weights, length
        )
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

    def _open_teacher(self) -> ModelFiles | None:
        return None

    def _open_tokenizer(self) -> None:
        self.tokenizer = Tokenizer(self.loader.source.folder, self.loader.source.side_files())

    def _length_limit(self, context: int) -> int:
        return self.settings.length_limit(context)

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

    def _wants_reference(self) -> bool:
        return False

    def _adapt(self, model: Model) -> Model:
        return model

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

    def _lay_out(self) -> None:
        lora, packed = self.settings.lora_rank, self._adapt(self.loader.model)
        self.model = packed if lora else self._adapt(build_model(self.loader.config, master))
        self.reference = packed if self._wants_reference() else None  # Without any adapter.
        beside = None if lora else self.reference
        if self.teacher:
            self.reference = beside = self.teacher.model
        self.layout = Layout(self.model, self.settings, beside, self.options.ranks)


class Job(PlannedJob):
    """A run with its data, which can be carried out. Each training method has a subclass."""

    plotted: str  # The metric that matters most.
    data: DiskDataset  # These three are set by `read`.
    eval_data: DiskDataset | None
    schedule: Schedule
    vision: Vision | None = None  # If any row has an image.

    @abstractmethod
    def read(
        self, stack: ExitStack, data: Data, eval_data: Data | None, columns: Mapping[str, str]
    ) -> None:
        """Checks and tokenizes the rows."""

    @abstractmethod
    def method(self, stack: ExitStack, trainer: Trainer, done: int) -> TrainingMethod: ...

    @abstractmethod
    def examples(self) -> list[str]:
        """Lines that show the first rows as the model gets them."""

    def side_files(self) -> SideFiles:
        """Those of the result."""
        return SideFiles(self.loader.source)

    def check_data(self, data: Data, columns: Mapping[str, str]) -> None:
        """Refuses to resume on other data. A later release may label the same rows otherwise."""
        files = [checksum(path.read_bytes()) for path in self.loader.source.side_files()]
        self.identity |= {
            "data": self.data.digest,
            "rows": digest([self.data.source_digest, files]),
        }
        given = json.dumps(self.variables, sort_keys=True, default=str)
        self.identity["chat_template_kwargs"] = given if self.variables else None
        stored = self.folder.identity
        if stored and stored["data"] != self.data.digest:
            self.folder.check(self.identity | {"data": stored["data"]})
            same: bool | None = stored.get("rows") == self.identity["rows"]
            if "rows" not in stored:
                same = version_1.same_rows(stored, data, columns, self.tokenizer)
            if same is not False:
                self.folder.allow_other_labels()
                self._warn_of_labels(sure=bool(same))
        self.folder.check(self.identity)

    def prepare_model(self) -> None:
        self.identity["model"] = digest([self.loader.contents(), self.loader.source.config()])
        self.folder.check(self.identity)
        scored = {"eval_data": self.eval_data and self.eval_data.digest}
        self.options.ranks.agree(self.identity | agreed(self.outputs) | scored | {"rows": None})
        self.identity["device"] = "cuda" if self.accelerator else "cpu"
        self._lay_out()  # The formats were only a forecast.

    def _warn_of_labels(self, sure: bool) -> None:
        doubt = ", or else the data has changed, which cannot be told for such rows" * (not sure)
        rest = "The remaining steps use the new ones. " * (not self.folder.finished)
        log.warning(
            "This release gives the run's data other tokens or labels than the one that began "
            "it%s. %sTo train on them throughout, choose another --out.",
            *(doubt, rest),
        )
