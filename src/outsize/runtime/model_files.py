"""A model's files, with those of its adapters and its draft, and the room that they can have."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from outsize.checkpoint import in_place
from outsize.checkpoint.adapters import AdapterFolder, base_model, base_precision, is_adapter
from outsize.checkpoint.manifest import MANIFEST_FILE
from outsize.checkpoint.namings import naming_of
from outsize.checkpoint.source import Source
from outsize.errors import InputError
from outsize.memory import usage
from outsize.planning.plan import Budget
from outsize.planning.planner import STEP_TOKENS, handle_bytes
from outsize.reporting.progress import log
from outsize.runtime.options import Options
from outsize.runtime.packed_model import PackedModel
from outsize.runtime.vision import Vision
from outsize.system.files import is_in_memory, nearest_existing
from outsize.system.sizes import format_size

DEFAULT_RAM_SHARE = 0.85


class ModelFiles(PackedModel):
    """A model with the adapters and the draft that `options` name. Only small files are read.

    An adapter's folder stands for its model, with that adapter as `own_adapter`.
    """

    def __init__(self, model: str | Source, options: Options) -> None:
        path = Path(model if isinstance(model, str) else model.name).expanduser()
        if own := path.absolute() if is_adapter(path) else None:
            model = base_model(own)
            options = replace(options, weights=options.weights or base_precision(own))
        super().__init__(model, options)
        if not self.model.generates:
            if options.draft:
                raise InputError(f"{self.source.name} generates no text. Leave out --draft.")
            # An encoder's keys and values last for one block, so they are never rounded.
            kv_cache = "f32" if self.model.bidirectional else options.kv_cache
            self.options = replace(self.options, speculation=False, kv_cache=kv_cache)
        if options.activations == "fp32" and self.precision != "original":
            raise InputError(
                f"Weights in {self.precision} are made for int8. Leave out --activations fp32."
            )
        self.adapters = {name: self.find_adapter(path) for name, path in options.adapters.items()}
        self.own_adapter = self.find_adapter(own) if own else None
        self.draft = None if options.draft is None else _find_draft(options.draft, options)
        for folder in filter(None, [own, *options.adapters.values()]):
            if (trained_on := base_precision(folder)) not in (None, self.precision):
                log.warning(
                    "The adapter in %s was trained over %s weights, and these are %s, so results "
                    "will differ a little. --weights %s gives what was trained.",
                    *(folder, trained_on, self.precision, trained_on),
                )

    @property
    def image_memory(self) -> int:
        """What the user has set aside. Of several ranks, only the first encodes."""
        return (self.options.image_memory or 0) * self.options.ranks.leads

    @property
    def adapter_folders(self) -> list[AdapterFolder]:
        return [*self.adapters.values(), *filter(None, [self.own_adapter])]

    @cached_property
    def vision(self) -> Vision | None:
        return Vision.find(self)

    def check_generates(self) -> None:
        if not self.model.generates:
            raise InputError(
                f"{self.source.name} makes embeddings or scores, and does not generate text. See "
                "docs/embeddings.md."
            )

    def find_adapter(self, folder: Path) -> AdapterFolder:
        isa, naming = self.options.processor.isa, naming_of(self.config.values)
        return AdapterFolder(folder, self.model.weights, isa, naming, self.cache.root)

    def scores_file(self, shard: str = "") -> Path:
        return self.cache.scores_for(self.source.name + shard)

    def budget(self) -> Budget:
        """Measures the process as it is now."""
        options, process = self.options, usage.process_bytes()
        free = self.profile.free_memory()
        if options.launch:  # Each of the others on this machine holds about as much already.
            free = process + (free - process) // options.launch.local_size
        ram = options.ram or int(DEFAULT_RAM_SHARE * free)
        chosen = options.ram is not None and ram <= free
        if ram > free:  # A budget is a ceiling, and planning past the machine would be fatal.
            ram = int(DEFAULT_RAM_SHARE * free)
            log.warning("Only %s of memory is available: using %s.", *map(format_size, (free, ram)))
        reserve = options.reserve + self.shard.buffer_bytes(self.model, STEP_TOKENS[0])
        reserve += handle_bytes(self.model, self.is_ready)
        reserve += sum(table.buffer_bytes for table in self.model.tables)
        reserve += self.image_memory
        if self.is_in_place:  # With a GPU, the CPU may read its own weights beside it.
            reserve += in_place.BOUNCE_BYTES * (2 if options.placement else 1)
        threads, context = options.processor.threads, options.max_model_len
        return Budget(ram, process, threads, context, chosen, reserve, self._spill_disk())

    def _spill_disk(self) -> int:
        """Half is left for prompts, and for everything else on the drive."""
        folder = nearest_existing(self.cache.root)
        usable = os.access(folder, os.W_OK)
        return max(0, self.disk_left() // 2) if usable and not is_in_memory(folder) else 0


def _find_draft(name: str, options: Options) -> PackedModel:
    packed = (Path(name).expanduser() / MANIFEST_FILE).exists()
    return PackedModel(name, replace(options, weights=None if packed else "q8"))
