"""All that is known of a run before it starts: its model, data, schedule and plan."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import date
from typing import Any, NamedTuple, Protocol

from outsize.checkpoint.export import SAVE_DTYPES, export_bytes
from outsize.checkpoint.packing import DISK_MARGIN
from outsize.checkpoint.records import digest
from outsize.checkpoint.side_files import SideFiles
from outsize.checkpoint.source import Source
from outsize.errors import BudgetError, InputError
from outsize.formats.layouts import COMPRESSED, Format
from outsize.gpu.interface import BLOCK_TOKENS
from outsize.memory.drive import checksum
from outsize.memory.pieces import Piece
from outsize.models.families import build_model
from outsize.models.model import Model
from outsize.planning.gpu_training import gpu_step_seconds, make_gpu_training_plan
from outsize.planning.needs import Needs
from outsize.planning.probe import ComputeRates
from outsize.planning.sampling import Sampling
from outsize.planning.training import make_training_plan, step_seconds
from outsize.planning.training_plan import Rates, TrainingNeeds, TrainingPlan
from outsize.planning.training_rates import arithmetic_seconds
from outsize.reporting.progress import log
from outsize.runtime.accelerator import Accelerator, find_accelerator
from outsize.runtime.loader import Loader
from outsize.runtime.options import Options
from outsize.system.files import is_in_memory, nearest_existing
from outsize.system.sizes import MIB, format_size
from outsize.text.tokenizer import Tokenizer
from outsize.training import version_1
from outsize.training.data.sources import Data
from outsize.training.dry_run import Measurer
from outsize.training.layout import Layout, master
from outsize.training.outputs import Outputs
from outsize.training.run_folder import RunFolder
from outsize.training.schedule import Schedule
from outsize.training.settings import Settings
from outsize.training.trainer import Progress, Trainer


class Load(NamedTuple):
    """What the steps hold. `TrainingNeeds` explains the first five."""

    longest: int
    largest_step: int
    first_steps: Sequence[Sequence[int]]
    step_tokens: float
    step_labels: float
    sequence_tokens: float  # A mean.
    sampling: Sampling | None = None
    updates: int = 1

    def shared_by(self, ranks: int) -> "Load":
        return self._replace(
            first_steps=[step[::ranks] for step in self.first_steps],
            step_tokens=self.step_tokens / ranks,
            step_labels=self.step_labels / ranks,
        )


class RowSource(Protocol):
    dropped: int
    drops: list[str]

    @property
    def digest(self) -> str:
        """Of the tokens and their labels."""

    @property
    def source_digest(self) -> str:
        """Of the rows as they were read."""


class Learner(Protocol):
    def step(self, step: int, lr: float, progress: Progress) -> dict[str, Any]:
        """Gives its metrics. Steps count from 0."""

    def evaluate(self, step: int) -> dict[str, float]: ...


class PlannedJob(ABC):
    """Making one reads only the model's small files. Any refusal comes before the long work."""

    def __init__(
        self,
        model: str | Source,
        folder: RunFolder,
        options: Options,
        settings: Settings,
        outputs: Outputs,
    ) -> None:
        self.folder, self.options, self.settings, self.outputs = folder, options, settings, outputs
        self.loader = loader = Loader(model, replace(options, max_model_len=settings.max_length))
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
        self.max_length = self._length_limit(loader.model.context)
        self.identity: dict[str, Any] = asdict(settings) | {
            "max_length": self.max_length,
            "weights": loader.precision,
            "kv_cache": options.kv_format.name,
        }
        folder.check(self.identity | {"save_dtype": outputs.save_dtype})
        self.day = date.fromisoformat(options.ranks.share(folder.first_day.isoformat()))
        self.identity["day"] = self.day.isoformat()
        self._open_tokenizer()
        self._lay_out()
        self.accelerator = self._find_gpu() if options.placement else None

    @abstractmethod
    def describe(self) -> list[list[str]]:
        """Its data and steps, as rows of a table."""

    @property
    def checkpoints(self) -> bool:
        """Whether the state needs both of its slots."""
        wanted = self.outputs.save_steps != 0 and self.options.ranks.leads
        return wanted or self.folder.checkpoint().copies is not None

    def parked(self) -> list[Piece]:
        """The other ranks' moments, in the checkpoints of rank 0."""
        return [piece for piece, _ in self.layout.foreign_moments()] if self.checkpoints else []

    def needs(self) -> TrainingNeeds:
        load, inference = (
            self._load().shared_by(self.options.ranks.size),
            Needs.of(self.model, self.options.kv_format),
        )
        return TrainingNeeds(
            self.layout.groups(),
            len(self.model.blocks),
            2 * inference.block_bytes / inference.head_bytes,  # Here the softmax is in place.
            Measurer(self.model, self.layout, self.options.kv_format, bool(self.accelerator)),
            *load[:5],
            self.checkpoints,
            BLOCK_TOKENS if self.accelerator else 1,
            load.sampling,
            load.updates,
        )

    def plan(self) -> TrainingPlan:
        """Refuses a run that the memory or the disk cannot hold."""
        loader, place = self.loader, nearest_existing(self.folder.path)
        free = loader.profile.free_disk(place) + self.folder.bytes_held() - DISK_MARGIN
        if nearest_existing(loader.folder).stat().st_dev == place.stat().st_dev:
            free -= loader.bytes_to_pack()
        budget = loader.budget()
        budget = replace(budget, reserve=budget.reserve + self.layout.window_bytes)
        if self.accelerator:
            plan = make_gpu_training_plan(self.needs(), budget, self.accelerator.vram, self.rates)
        else:
            plan = make_training_plan(self.needs(), budget, free - self.export_bytes, self.rates)
        if self.disk_bytes(plan) > free:
            raise BudgetError(
                f"This run needs {format_size(self.disk_bytes(plan))} of disk in {place}, and "
                f"{format_size(max(0, free))} is free. Free some, choose another --out, or need "
                "less with --save-steps 0, --lora-rank or more --ram."
            )
        frozen_on_disk = (self.layout.factors or self.reference) and plan.on_disk["weights"]
        for folder, used in (place, plan.written), (loader.folder, frozen_on_disk):
            if used and is_in_memory(folder):
                raise BudgetError(
                    f"The run does not fit in {format_size(plan.ram)}, and {folder} is itself in "
                    "memory (tmpfs). Put --out and --cache-dir on a drive."
                )
        return plan

    def step_seconds(self, plan: TrainingPlan) -> float:
        return (gpu_step_seconds if plan.gpu else step_seconds)(plan, self.needs(), self.rates())

    def disk_bytes(self, plan: TrainingPlan) -> int:
        """The result is written once the scratch file is gone."""
        parked = 2 * sum(piece.size for piece in self.parked())
        return plan.disk + parked + max(0, self.export_bytes - plan.scratch)

    def rates(self) -> Rates:
        profile, gpu = self.loader.profile, self.accelerator

        def probe(format: Format) -> ComputeRates:
            if gpu:
                return gpu.rates(profile, format, 32 * MIB)
            return profile.compute(self.options.processor, format, 32 * MIB)

        trains_weights, length = not self.layout.factors, self._load().sequence_tokens
        seconds = arithmetic_seconds(self.model, probe, trains_weights, length)
        drive = profile.drive(self.folder.scratch)
        return Rates(
            *seconds,
            drive.bytes_per_second,
            profile.drive_writes(self.folder.path).bytes_per_second,
            gpu.bus_rate(profile) if gpu else math.inf,
        )

    @property
    def export_bytes(self) -> int:
        size = export_bytes(self.layout.trained, SAVE_DTYPES[self.outputs.save_dtype])
        return size * self.options.ranks.leads

    @abstractmethod
    def _load(self) -> Load: ...

    def _open_tokenizer(self) -> None:
        self.tokenizer = Tokenizer(self.loader.source.folder, self.loader.source.side_files())

    def _length_limit(self, context: int) -> int:
        return self.settings.length_limit(context)

    def _wants_reference(self) -> bool:
        return False

    def _adapt(self, model: Model) -> Model:
        return model

    def _find_gpu(self) -> Accelerator:
        if any(weight.format is COMPRESSED for weight in self.layout.frozen):
            raise InputError(
                f"A GPU cannot train over {self.loader.source.name}, which is packed "
                "with compression. Name the model that it was packed from."
            )
        models = [each for each in (self.model, self.reference) if each]
        return find_accelerator(models, self.options, training=True)

    def _lay_out(self) -> None:
        rank, alpha = self.settings.lora_rank, self.settings.lora_alpha
        lora = (rank, alpha) if rank and alpha else None
        packed = self._adapt(self.loader.model)
        self.model = packed if lora else self._adapt(build_model(self.loader.config, master))
        self.reference = packed if self._wants_reference() else None  # Without any adapter.
        self.layout = Layout(self.model, lora, None if lora else self.reference, self.options.ranks)


class Job(PlannedJob):
    """One that can run."""

    plotted: str  # The metric that matters most.
    variables: Mapping[str, Any] = {}  # For the chat template.
    data: RowSource  # These three are set by `read`.
    eval_data: RowSource | None
    schedule: Schedule

    @abstractmethod
    def read(
        self, stack: ExitStack, data: Data, eval_data: Data | None, columns: Mapping[str, str]
    ) -> None:
        """Checks and tokenizes the rows."""

    @abstractmethod
    def learner(self, stack: ExitStack, trainer: Trainer, done: int) -> Learner: ...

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

    def pack(self) -> None:
        self.manifest = manifest = self.loader.packed()
        self.identity["model"] = digest([manifest.contents(), self.loader.source.config()])
        self.folder.check(self.identity)
        timing = {"save_steps": self.outputs.save_steps, "eval_steps": self.outputs.eval_steps}
        scored = {"eval_data": self.eval_data and self.eval_data.digest}
        self.options.ranks.agree(self.identity | timing | scored | {"rows": None})
        self._lay_out()  # The formats were only a forecast.

    def _warn_of_labels(self, sure: bool) -> None:
        doubt = ", or else the data has changed, which cannot be told for such rows" * (not sure)
        rest = "The remaining steps use the new ones. " * (not self.folder.finished)
        log.warning(
            "This release gives the run's data other tokens or labels than the one that began "
            "it%s. %sTo train on them throughout, choose another --out.",
            *(doubt, rest),
        )
