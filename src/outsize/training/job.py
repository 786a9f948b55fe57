"""All that is known of a run before it starts: its model, data, schedule and plan."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

from outsize import _native
from outsize.checkpoint.export import SAVE_DTYPES, export_bytes
from outsize.checkpoint.manifest import digest
from outsize.checkpoint.packing import DISK_MARGIN
from outsize.errors import BudgetError, InputError
from outsize.files import nearest_existing
from outsize.formats.layouts import COMPRESSED, F32, Format
from outsize.gpu.interface import BLOCK_TOKENS
from outsize.memory.weight import Role
from outsize.models.families import build_model
from outsize.planning.gpu_training import make_gpu_training_plan
from outsize.planning.needs import Needs
from outsize.planning.probe import ComputeRates
from outsize.planning.training import Rates, TrainingNeeds, TrainingPlan, make_training_plan
from outsize.progress import log
from outsize.runtime.accelerator import Accelerator
from outsize.runtime.loader import Loader
from outsize.runtime.options import Options
from outsize.sizes import MIB, ceil_div, format_size
from outsize.text.tokenizer import Tokenizer
from outsize.training.data.dataset import Dataset
from outsize.training.data.masks import Marker
from outsize.training.data.sources import Data
from outsize.training.layout import Layout, master
from outsize.training.rehearsal import Measurer
from outsize.training.run_folder import RunFolder
from outsize.training.schedule import Schedule
from outsize.training.settings import Settings

# Attention's products are small, and run at about this share of the large ones' rate.
ATTENTION_EFFICIENCY = 0.5
SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Outputs:
    """What a run writes, and when. None of it changes the trained weights."""

    save_steps: int | None  # None is by the clock.
    save_dtype: str
    eval_steps: int | None
    tensorboard: Any  # The writer's class, if one is wanted.


class Job:
    """Making one reads only the model's small files. Any refusal comes before the long work."""

    def __init__(
        self, model: str, folder: RunFolder, options: Options, settings: Settings, outputs: Outputs
    ) -> None:
        self.folder, self.options, self.settings, self.outputs = folder, options, settings, outputs
        self.loader = loader = Loader(model, options)
        if loader.own_adapter:
            raise InputError(
                f"{model} is an adapter. Train its model, or `outsize merge` it first."
            )
        if loader.precision != "original" and not settings.lora_rank:
            raise InputError(
                f"Full fine-tuning needs the original weights, not {loader.precision}. Use those, "
                "or train an adapter with --lora-rank."
            )
        if loader.config.get("attention_dropout"):
            log.warning("The model's config asks for attention dropout, which is not applied.")
        self.max_length = settings.length_limit(loader.model.context)
        self.identity: dict[str, Any] = asdict(settings) | {
            "max_length": self.max_length,
            "weights": loader.precision,
            "kv_cache": options.kv_format.name,
        }
        folder.check(self.identity | {"save_dtype": outputs.save_dtype})
        self.tokenizer = Tokenizer(loader.source.folder, loader.source.side_files())
        self._lay_out()
        self.accelerator = self._find_gpu() if options.placement else None

    def read(
        self, stack: ExitStack, data: Data, eval_data: Data | None, columns: Mapping[str, str]
    ) -> None:
        marker = Marker(self.tokenizer, self.max_length, day := self.folder.first_day)
        self.identity["day"] = day.isoformat()

        def dataset(rows: Data) -> Dataset:
            result = stack.enter_context(Dataset(nearest_existing(self.folder.path)))
            result.read(rows, columns, marker, self.model.vocab_size)
            return result

        self.data = dataset(data)
        self.eval_data = None if eval_data is None else dataset(eval_data)
        self.schedule = Schedule(self.settings, self.data.rows)
        self.identity["data"] = self.data.digest
        self.folder.check(self.identity)

    def pack(self) -> None:
        self.manifest = manifest = self.loader.packed()
        self.identity["model"] = digest([manifest.contents(), self.loader.source.config()])
        self.folder.check(self.identity)
        self._lay_out()  # The formats were only a forecast.

    @property
    def checkpoints(self) -> bool:
        """Whether the state needs both of its slots."""
        return self.outputs.save_steps != 0 or self.folder.checkpoint().copies is not None

    def needs(self) -> TrainingNeeds:
        data, sets = self.data, list(filter(None, [self.data, self.eval_data]))
        batch = self.settings.batch_size
        share = 1 / self.schedule.steps_per_epoch
        sampled = range(min(self.schedule.steps, ceil_div(SAMPLED_ROWS, batch)))
        inference = Needs.of(self.model, self.options.kv_format)
        return TrainingNeeds(
            self.layout.groups(),
            len(self.model.blocks),
            2 * inference.block_bytes / inference.head_bytes,  # Here the softmax is in place.
            Measurer(self.model, self.layout, self.options.kv_format, bool(self.accelerator)),
            max(each.longest for each in sets),
            max(min(each.slots, batch * each.largest_row) for each in sets),
            [[example.slots for example in data.examples(self.schedule.rows(s))] for s in sampled],
            data.inputs * share,
            data.labels * share,
            self.checkpoints,
            BLOCK_TOKENS if self.accelerator else 1,
        )

    def plan(self) -> TrainingPlan:
        """Refuses a run that the memory or the disk cannot hold."""
        loader, place = self.loader, nearest_existing(self.folder.path)
        free = self.folder.free_disk() - DISK_MARGIN
        if nearest_existing(loader.folder).stat().st_dev == place.stat().st_dev:
            free -= loader.bytes_to_pack()
        budget = loader.budget()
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
        frozen_on_disk = self.layout.factors and plan.on_disk["weights"]
        for folder, used in (place, plan.written), (loader.folder, frozen_on_disk):
            if used and _native.is_memory_backed(os.fsencode(nearest_existing(folder))):
                raise BudgetError(
                    f"The run does not fit in {format_size(plan.ram)}, and {folder} is itself in "
                    "memory (tmpfs). Put --out and --cache-dir on a drive."
                )
        return plan

    def disk_bytes(self, plan: TrainingPlan) -> int:
        """The result is written once the scratch file is gone."""
        return plan.disk + max(0, self.export_bytes - plan.scratch)

    def rates(self) -> Rates:
        profile, model, gpu = self.loader.profile, self.model, self.accelerator

        def probe(format: Format) -> ComputeRates:
            if gpu:
                return gpu.rates(profile, format, 32 * MIB)
            return profile.compute(self.options.processor, format, 32 * MIB)

        def seconds(*roles: Role) -> tuple[float, float]:
            """For a token: forwards in the weights' formats, and for one product in fp32."""
            weights = [weight for weight in model.weights if weight.role in roles]
            rates = {
                format: probe(format).operations_per_second
                for format in {F32, *(weight.format for weight in weights)}
            }
            work = [
                (2 * model.use(weight) * weight.parameters, weight.format) for weight in weights
            ]
            return sum(n / rates[format] for n, format in work), sum(n for n, _ in work) / rates[
                F32
            ]

        inner = Role.PROJECTION, Role.LATENT, Role.EXPERT
        (blocks, plain_blocks), (head, plain_head) = seconds(*inner), seconds(Role.HEAD)
        projections = sum(model.use(w) * w.parameters for w in model.weights if w.role in inner)
        seen = len(model.blocks) * model.hidden_size * self.data.slots / self.data.sequences
        attention = plain_blocks * seen / projections / ATTENTION_EFFICIENCY
        products = 1 if self.layout.factors else 2
        drive = profile.drive(self.folder.scratch)
        return Rates(
            blocks + attention,
            products * plain_blocks + 2.5 * attention,
            head + products * plain_head,
            drive.bytes_per_second,
            profile.drive_writes(self.folder.path).bytes_per_second,
            profile.bus(gpu.device).bytes_per_second if gpu else math.inf,
        )

    @property
    def export_bytes(self) -> int:
        return export_bytes(self.layout.trained, SAVE_DTYPES[self.outputs.save_dtype])

    def _find_gpu(self) -> Accelerator:
        if any(weight.format is COMPRESSED for weight in self.model.weights):
            raise InputError(
                f"A GPU cannot train an adapter over {self.loader.source.name}, which is packed "
                "with compression. Name the model that it was packed from."
            )
        return Accelerator([*self.model.weights, *self.layout.trained], self.options, training=True)

    def _lay_out(self) -> None:
        rank, alpha = self.settings.lora_rank, self.settings.lora_alpha
        lora = (rank, alpha) if rank and alpha else None
        self.model = self.loader.model if lora else build_model(self.loader.config, master)
        self.layout = Layout(self.model, lora)
