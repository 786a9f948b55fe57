"""From a model's name to a Runner: check, plan, pack, open. Refusals come before any long work."""

import hashlib
import json
import os
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from outsize import _native
from outsize.checkpoint.adapters import AdapterFolder, base_model, base_precision, is_adapter
from outsize.checkpoint.cache import Cache
from outsize.checkpoint.hub import find_source
from outsize.checkpoint.manifest import (
    JOURNAL_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Manifest,
    read_packed,
)
from outsize.checkpoint.packing import Packing
from outsize.errors import BudgetError, DamagedError, InputError, ModelError
from outsize.files import check_unused, nearest_existing
from outsize.formats.layouts import BF16, F16, F32
from outsize.memory import usage
from outsize.memory.drive import ReadPattern, SlabFile
from outsize.memory.guest import guest_bytes
from outsize.memory.weight import Role, Weight
from outsize.models.families import build_model, read_config
from outsize.planning.forecast import Forecast, forecast
from outsize.planning.needs import Needs
from outsize.planning.planner import Budget, Plan, make_plan, substitute_pays
from outsize.planning.probe import PROBE_BYTES
from outsize.planning.profile import HardwareProfile
from outsize.progress import log
from outsize.runtime.drafting import Drafter, check_draft, open_substitute, options_for_draft
from outsize.runtime.options import Options
from outsize.runtime.runner import Runner
from outsize.sizes import MIB, format_size

DEFAULT_RAM_SHARE = 0.85
NUMERICS = "cpu 1"  # Change it with any bit of the arithmetic: KV pages on disk depend on it.


class Loader:
    """Making one reads only the model's small files. An adapter's folder stands for its model,
    with that adapter as `own_adapter`."""

    def __init__(self, name: str, options: Options) -> None:
        own = Path(name).expanduser().absolute() if is_adapter(Path(name).expanduser()) else None
        if own:
            name = base_model(own)
            options = replace(options, precision=options.precision or base_precision(own))
        self.source = find_source(name)
        self._options = options
        self._cache = Cache(options.cache_dir)
        self.profile = HardwareProfile(self._cache.root)
        self._packing: Packing | None = None
        self._manifest: Manifest | None = None
        if (self.source.folder / JOURNAL_FILE).exists():
            raise ModelError(f"{name} is only partly packed. Run the same `outsize pack` again.")
        self.config = read_config(self.source.config())
        if (self.source.folder / MANIFEST_FILE).exists():
            self._find_packed()
        else:
            self._find_checkpoint()
        isa = options.processor.isa
        self.adapters = {
            adapter: AdapterFolder(folder, self.model.weights, isa)
            for adapter, folder in options.adapters.items()
        }
        self.own_adapter = AdapterFolder(own, self.model.weights, isa) if own else None
        self.draft: Loader | None = None
        if options.draft is not None:
            packed = (Path(options.draft).expanduser() / MANIFEST_FILE).exists()
            self.draft = Loader(options.draft, options_for_draft(options, None if packed else "q8"))
            check_draft(self.draft)
        for folder in filter(None, [own, *options.adapters.values()]):
            if (trained_on := base_precision(folder)) not in (None, self.precision):
                log.warning(
                    "The adapter in %s was trained over %s weights, and these are %s, so results "
                    "will differ a little. --weights %s gives what was trained.",
                    *(folder, trained_on, self.precision, trained_on),
                )

    def plan(self) -> Plan:
        return self._plan(self._needs())

    def forecast(self, plan: Plan) -> Forecast:
        formats = {weight.format for weight in self.model.weights if weight.role is not Role.VECTOR}
        processor, spare = self._options.processor, plan.capacity - 4 * MIB
        compute = {format: self.profile.compute(processor, format, spare) for format in formats}
        drive = self.profile.drive(self.folder / WEIGHTS_FILE) if plan.streamed else None
        return forecast(plan, self.model, compute, drive.bytes_per_second if drive else None)

    def substitute(self, plan: Plan) -> "Loader | None":
        """The same model in `q4`, if it would pay as a draft."""
        rounded = self.precision == "q4" or self._packing is None
        if (
            not (self._options.speculation and plan.streamed)
            or rounded
            or self.draft
            or self.model.mixtures
        ):
            return None
        substitute = Loader(self.source.name, options_for_draft(self._options, "q4"))
        size = guest_bytes(substitute.model.weights)
        return substitute if substitute_pays(plan, self._needs(), size) else None

    def pack(self, out: Path | None = None) -> Path:
        """Packs into `out`, or else into the cache, and returns the folder."""
        if self._packing is None:
            raise InputError(f"{self.source.name} is already packed. Copy the folder to move it.")
        make_plan(self._needs(), self.budget())
        if out is None:
            self.packed()
            return self.folder
        if not self._packing.find(out):
            if not (out / JOURNAL_FILE).exists():
                check_unused(out)
            self._packing.run(out, self._options.processor, keep_downloads=False)
        return out

    def packed(self) -> Manifest:
        if self._manifest:
            return self._manifest
        assert self._packing
        self._cache.check_room(self.folder, self._packing.size, self._options.disk)
        manifest = self._packing.run(self.folder, self._options.processor, keep_downloads=True)
        self._use(manifest)
        return manifest

    def bytes_to_pack(self) -> int:
        return self._packing.size if self._packing and not self._manifest else 0

    def read_pattern(self, streams: bool) -> ReadPattern:
        if streams and self.packed().size >= PROBE_BYTES:
            return self.profile.drive(self.folder / WEIGHTS_FILE).pattern
        return ReadPattern()

    def open_file(self, streams: bool = False) -> SlabFile:
        manifest = self.packed()
        extents = {weight.name: manifest.extents(weight) for weight in self.model.weights}
        return SlabFile(self.folder / WEIGHTS_FILE, extents, self.read_pattern(streams))

    def budget(self) -> Budget:
        options, process = self._options, usage.process_bytes()
        free = usage.available_bytes() + process
        ram = options.ram or int(DEFAULT_RAM_SHARE * free)
        chosen = options.ram is not None and ram <= free
        if ram > free:  # A budget is a ceiling, and planning past the machine would be fatal.
            ram = int(DEFAULT_RAM_SHARE * free)
            log.warning("Only %s of memory is available: using %s.", *map(format_size, (free, ram)))
        threads = options.processor.threads
        reserve = options.reserve + (guest_bytes(self.draft.model.weights) if self.draft else 0)
        return Budget(ram, process, threads, options.max_model_len, chosen, reserve)

    def open(self) -> Runner:
        if self._manifest is None:
            self.plan()
        try:
            return self._open()
        except DamagedError as error:
            if self._packing is None:
                raise self.damaged(error) from error
            log.warning("%s Packing it again.", error)
            self.damaged(error)
        return self._open()

    def damaged(self, error: DamagedError) -> DamagedError:
        """Marks a cached copy to be packed again, and adds the mend to the error."""
        if self._packing is None:
            return DamagedError(f"{error} Copy or pack the model again.")
        (self.folder / MANIFEST_FILE).unlink(missing_ok=True)
        self._manifest = None
        return DamagedError(f"{error} Load the model again, and it will be packed afresh.")

    def _find_packed(self) -> None:
        self.folder = self.source.folder
        try:
            self._use(read_packed(self.folder))
        except DamagedError as error:
            raise self.damaged(error) from error
        if self._options.precision not in (None, self.precision):
            raise InputError(
                f"{self.source.name} is packed as {self.precision}. Leave out --weights, or use "
                "the model that it was packed from."
            )

    def _find_checkpoint(self) -> None:
        self.precision = precision = self._options.precision or "original"
        self.folder = self._cache.folder_for(self.source.name, precision)
        stated = {"float32": F32, "float16": F16}.get(str(self.config.get("dtype")), BF16)
        self.model = build_model(
            self.config,
            lambda name, shape, role: Weight.lay_out(name, shape, role, stated, precision),
        )
        self._packing = Packing(self.source, self.model.stored(), self.model.tied, precision)
        if manifest := self._packing.find(self.folder):
            self._use(manifest)

    def _use(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.precision = manifest.precision
        self.model = build_model(self.config, manifest.weight)

    def _open(self) -> Runner:
        manifest = self.packed()
        identity = self._identity(manifest)
        if self.draft:
            identity += self.draft._identity(self.draft.packed())
        needs = self._needs()
        plan = self._plan(needs)
        if plan.max_model_len < needs.context and not self._options.max_model_len:
            log.warning(
                "The context is limited to %s of the model's %s tokens, the most that fits in %s.",
                *(f"{plan.max_model_len:,}", f"{needs.context:,}", format_size(plan.ram)),
            )
        file = self.open_file(streams=bool(plan.streamed))
        cpu, scores = self._options.processor.start(), self._cache.scores_for(self.source.name)
        drafter = self._open_drafter(plan)
        runner = Runner(self.model, needs, plan, file, cpu, identity, scores, drafter)
        try:
            if self._options.prompt_cache:
                self._open_prompt_cache(runner)
            runner.load()
        except BaseException:
            runner.close()
            raise
        return runner

    def _open_drafter(self, plan: Plan) -> Drafter | None:
        if self.draft:
            return Drafter(self.draft.model, self.draft.open_file(), False, self.draft.damaged)
        substitute = self.substitute(plan)
        return open_substitute(substitute) if substitute else None

    def _open_prompt_cache(self, runner: Runner) -> None:
        asked, folder = self._options.prompt_cache, self._cache.prompts
        if _is_in_memory(folder):
            log.warning("Prompts are not kept on disk, since %s is in memory (tmpfs).", folder)
            return
        try:
            room = self._cache.room_for_prompts(
                None if asked is True else asked, self._options.disk
            )
            runner.store.keep_pages_in(folder, room)
        except OSError as error:
            log.warning("Cannot keep prompts in %s: %s.", folder, error.strerror)

    def _identity(self, manifest: Manifest) -> bytes:
        weights = manifest.contents()
        formats = NUMERICS, version("outsize"), self._options.kv_format.name
        facts = json.dumps([formats, weights, self.config.values], sort_keys=True, default=str)
        return hashlib.sha256(facts.encode()).digest()

    def _needs(self) -> Needs:
        sizes = [adapter.size for adapter in (*self.adapters.values(), self.own_adapter) if adapter]
        return Needs.of(
            self.model, self._options.kv_format, sizes, self.draft.model if self.draft else None
        )

    def _plan(self, needs: Needs) -> Plan:
        plan = make_plan(needs, self.budget())
        if plan.streamed and _is_in_memory(self.folder):
            raise BudgetError(
                f"The model does not fit in {format_size(plan.ram)}, and {self.folder} is itself "
                "in memory (tmpfs). Keep the packed model on a drive: see --cache-dir."
            )
        return plan


def _is_in_memory(folder: Path) -> bool:
    return _native.is_memory_backed(os.fsencode(nearest_existing(folder)))
