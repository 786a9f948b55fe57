"""From a model's name to a Runner: check, plan, pack, open. Refusals come before any long work."""

import os
from dataclasses import replace
from pathlib import Path

from outsize import _native
from outsize._native import PAGE_TOKENS
from outsize.checkpoint.adapters import AdapterFolder, base_model, base_precision, is_adapter
from outsize.checkpoint.export import check_out
from outsize.checkpoint.manifest import WEIGHTS_FILE
from outsize.checkpoint.packing import DISK_MARGIN
from outsize.checkpoint.records import digest
from outsize.checkpoint.source import Source
from outsize.errors import BudgetError, DamagedError, InputError, OutsizeError
from outsize.formats.layouts import BF16, F32
from outsize.memory import usage
from outsize.memory.drive import Slabs
from outsize.memory.kv_spill import SpilledPages, spilled_page_bytes
from outsize.memory.pin_order import PinOrder
from outsize.memory.pool import Pool
from outsize.memory.weight import LOSSLESS
from outsize.memory.weight_cache import WeightCache
from outsize.models.model import Model
from outsize.planning.demand import Demand
from outsize.planning.forecast import USUAL, Forecast, Workload, forecast
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget, Plan
from outsize.planning.planner import STEP_TOKENS, handle_bytes, make_plan, substitute_pays
from outsize.planning.probe import PROBE_BYTES
from outsize.reporting.progress import log
from outsize.runtime.backends import Backend, CpuBackend
from outsize.runtime.drafting import find_draft
from outsize.runtime.options import Options
from outsize.runtime.packed_model import PackedModel
from outsize.runtime.runner import DraftModel, Runner
from outsize.system.files import is_in_memory, nearest_existing
from outsize.system.sizes import MIB, format_size

DEFAULT_RAM_SHARE = 0.85
LEAST_COMPRESSIBLE = 0.15  # The share of a model that must be bf16, to be worth compressing.
LEAST_COMPRESSION_GAIN = 1.05


class Loader(PackedModel):
    """Adds adapters, a draft and a plan. An adapter's folder stands for its model, with that
    adapter as `own_adapter`."""

    def __init__(self, model: str | Source, options: Options) -> None:
        path = Path(model if isinstance(model, str) else model.name).expanduser()
        if own := path.absolute() if is_adapter(path) else None:
            model = base_model(own)
            options = replace(options, precision=options.precision or base_precision(own))
        super().__init__(model, options)
        self._may_compress = options.compression
        isa = options.processor.isa
        self.adapters = {
            adapter: AdapterFolder(folder, self.model.weights, isa)
            for adapter, folder in options.adapters.items()
        }
        self.own_adapter = AdapterFolder(own, self.model.weights, isa) if own else None
        self.draft = None if options.draft is None else find_draft(options.draft, options)
        for folder in filter(None, [own, *options.adapters.values()]):
            if (trained_on := base_precision(folder)) not in (None, self.precision):
                log.warning(
                    "The adapter in %s was trained over %s weights, and these are %s, so results "
                    "will differ a little. --weights %s gives what was trained.",
                    *(folder, trained_on, self.precision, trained_on),
                )

    def plan(self) -> Plan:
        self._choose_compression()
        return self._plan(self._needs())

    def demand(self) -> Demand:
        return Demand.of(self.model, self._options.kv_format)

    def forecast(self, plan: Plan, workload: Workload = USUAL) -> Forecast:
        formats = {weight.format for weight, _ in self.model.kinds if self.model.use(weight)}
        processor, spare = self._options.processor, plan.capacity - 4 * MIB
        compute = {format: self.profile.compute(processor, format, spare) for format in formats}
        floats = next((rates for format, rates in compute.items() if not format.quantised), None)
        floats = floats or self.profile.compute(processor, F32, min(spare, 32 * MIB))
        held = plan.weights + plan.workspace + workload.kv_tokens * plan.kv_page // PAGE_TOKENS
        drive = self.profile.drive(self.folder / WEIGHTS_FILE) if held > plan.capacity else None
        return forecast(
            plan, self.demand(), workload, compute, floats.operations_per_second,
            drive.bytes_per_second if drive else None,
        )  # fmt: skip

    def substitute(self, plan: Plan) -> PackedModel | None:
        """The same model in `q4`, if it would pay as a draft."""
        wanted = self._options.speculation and plan.streamed and not (self.draft or self.share.name)
        if not wanted or self.precision == "q4" or not self._can_pack or self.model.moe_layers:
            return None
        substitute = PackedModel(self.source, replace(self._options, precision="q4"))
        size = substitute.model.pins.total_bytes
        return substitute if substitute_pays(plan, self._needs(), size) else None

    def pack(self, out: Path | None = None) -> Path:
        """Packs into `out`, or else into the cache, and returns the folder."""
        if not self._can_pack:
            raise InputError(f"{self.source.name} is already packed. Copy the folder to move it.")
        if out:
            check_out(out)
        self._choose_compression(in_cache=out is None)
        make_plan(self._needs(), self.budget())
        if out is None:
            self.packed()
            return self.folder
        self.pack_into(out)
        return out

    def pack_with_others(self, may_compress: bool) -> None:
        """Ranks know each other's weights by their checksums, so all compress or none does."""
        self._may_compress &= may_compress
        self._choose_compression()
        if not all(self._options.ranks.gather(self.packed_as == LOSSLESS)) and self._can_pack:
            self._find_checkpoint(self.precision)
        self.packed()

    def budget(self) -> Budget:
        options, process = self._options, usage.process_bytes()
        free = self.profile.free_memory()
        if options.launch:  # Each of the others on this machine holds about as much already.
            free = process + (free - process) // options.launch.local_size
        ram = options.ram or int(DEFAULT_RAM_SHARE * free)
        chosen = options.ram is not None and ram <= free
        if ram > free:  # A budget is a ceiling, and planning past the machine would be fatal.
            ram = int(DEFAULT_RAM_SHARE * free)
            log.warning("Only %s of memory is available: using %s.", *map(format_size, (free, ram)))
        threads = options.processor.threads
        reserve = self._reserve() + (self.draft.model.pins.total_bytes if self.draft else 0)
        return Budget(
            ram, process, threads, options.max_model_len, chosen, reserve, self._spill_disk()
        )

    def overflow_rate(self) -> float:
        """Of the weights that do not stay."""
        return self.profile.drive(self.folder / WEIGHTS_FILE).bytes_per_second

    def open(self, plan: Plan | None = None) -> Runner:
        self._choose_compression()
        if self._manifest is None:
            self.plan()
        try:
            return self._open(plan)
        except DamagedError as error:
            if not self._can_pack:
                raise self.damaged(error) from error
            log.warning("%s Packing it again.", error)
            self.damaged(error)
        return self._open(plan)

    def _open(self, agreed: Plan | None) -> Runner:
        identity = self.identity() + (self.draft.identity() if self.draft else b"")
        needs = self._needs()
        plan = agreed or self._plan(needs)
        if plan.cpu:  # The two processors round differently.
            identity += digest(sorted(plan.cpu.names)).encode()
        if plan.max_model_len < needs.context and not self._options.max_model_len:
            log.warning(
                "The context is limited to %s of the model's %s tokens, the most that fits in %s "
                "and the cache folder.",
                *(f"{plan.max_model_len:,}", f"{needs.context:,}", format_size(plan.ram)),
            )
        cpu, scores = self._options.processor.start(), self.scores_file(self.share.name)
        backend, spilled = self._backend(needs, plan, cpu), None
        try:
            model, file = self._supply(self, plan, backend)
            pool = Pool(plan.capacity, backend.space)
            drafter = self._open_drafter(plan, backend, pool)
            # Pages are laid out by the caches of the very models that will run.
            needs = needs.for_models(model, drafter.model if drafter and self.draft else None)
            names = plan.cpu.names if plan.cpu else ()
            needs = replace(needs, pins=PinOrder([w for w in model.weights if w.name not in names]))
            if backend.host:
                backend.host.store.kv.layout = needs.kv
            if plan.spill:
                pattern = self.read_pattern(streams=bool(plan.from_disk))
                spilled = SpilledPages(
                    needs.kv, plan.spill, plan.kv_pages, self._cache.root, pattern, backend.space
                )
            runner = self.share.runner(
                model, needs, plan, pool, file, cpu, backend, spilled, drafter, identity, scores
            )
            runner.resources.callback(backend.close)
        except BaseException:
            backend.close()
            raise
        try:
            if self._options.prompt_cache and self.share.has_whole_pages and needs.spills:
                self._open_prompt_cache(runner)
            runner.load()
        except BaseException:
            runner.close()
            raise
        return runner

    def scores_file(self, share: str = "") -> Path:
        return self._cache.scores_for(self.source.name + share)

    def _reserve(self) -> int:
        buffers = self.share.buffer_bytes(self.model, STEP_TOKENS[0])
        return self._options.reserve + buffers + handle_bytes(self.model, bool(self._manifest))

    def _choose_compression(self, in_cache: bool = True) -> None:
        """Once, for a model that would stream. It is never worth a download or a refusal."""
        wanted, self._may_compress = self._may_compress, False
        if not (wanted and self._can_pack and self.packed_as == "original"):
            return
        bf16 = self.model.total(lambda weight: weight.size * (weight.format is BF16))
        plan = self._divide(self._needs())
        if not plan.streamed or bf16 < LEAST_COMPRESSIBLE * plan.weights:
            return
        # Timings say little about a small model.
        plain = self._decode_rate() if plan.weights >= PROBE_BYTES else 0
        at_hand = self._manifest is not None
        self._find_checkpoint(LOSSLESS)
        least_gain = 1 if self._manifest else LEAST_COMPRESSION_GAIN
        if plain and self._decode_rate() < least_gain * plain:
            self._find_checkpoint("original")
        elif at_hand and in_cache and (self.needs_download or self._disk_left() < 0):
            log.info("Streaming without compression, which needs the checkpoint and more disk.")
            self._find_checkpoint("original")

    def _decode_rate(self) -> float:
        return self.forecast(self._plan(self._needs())).decode.tokens_per_second

    def _disk_left(self) -> int:
        """In the cache, once the model is packed."""
        room = self.profile.free_disk(self._cache.root) - DISK_MARGIN
        if self._options.disk is not None:
            room = min(room, self._options.disk - sum(e.size for e in self._cache.entries()))
        return room - self.bytes_to_pack()

    def _spill_disk(self) -> int:
        """Half is left for prompts, and for everything else on the drive."""
        folder = nearest_existing(self._cache.root)
        usable = self.share.has_whole_pages and os.access(folder, os.W_OK)
        usable = usable and not is_in_memory(folder)
        return max(0, self._disk_left() // 2) if usable else 0

    def _divide(self, needs: Needs) -> Plan:
        return make_plan(needs, self.budget())

    def _backend(self, needs: Needs, plan: Plan, cpu: _native.Cpu) -> Backend:
        return CpuBackend(cpu, self.share.replays)

    def _supply(self, packed: PackedModel, plan: Plan, backend: Backend) -> tuple[Model, Slabs]:
        """This model or its draft as it runs, and where its slabs come from."""
        file = packed.open_file(streams=packed is self and bool(plan.streamed))
        return packed.model, file

    def _open_drafter(self, plan: Plan, backend: Backend, pool: Pool) -> DraftModel | None:
        if self.draft:
            model, file = self._supply(self.draft, plan, backend)
            pool.capacity += model.pins.total_bytes
            return DraftModel(model, WeightCache(model.pins, file, pool), False, self.draft.damaged)
        own = self.substitute(plan)
        if not own or own.needs_download:
            return None
        try:
            file = own.open_file()
        except OutsizeError as error:
            log.warning("Decoding without a 4-bit draft, which is slower. %s", error)
            return None
        return DraftModel(own.model, WeightCache(own.model.pins, file, pool), True, own.damaged)

    def _open_prompt_cache(self, runner: Runner) -> None:
        asked, folder = self._options.prompt_cache, self._cache.prompts
        if is_in_memory(folder):
            log.warning("Prompts are not kept on disk, since %s is in memory (tmpfs).", folder)
            return
        try:
            spill, limit = runner.plan.spill, self._options.disk
            if spill and limit is not None:
                limit -= (spill.pages - spill.ram_pages) * spilled_page_bytes(
                    runner.store.kv.layout
                )
            room = self._cache.room_for_prompts(None if asked is True else asked, limit)
            runner.store.keep_pages_in(folder, room)
        except OSError as error:
            log.warning("Cannot keep prompts in %s: %s.", folder, error.strerror)

    def _adapter_sizes(self) -> list[int]:
        return [adapter.size for adapter in (*self.adapters.values(), self.own_adapter) if adapter]

    def _needs(self) -> Needs:
        sizes = self._adapter_sizes()
        return Needs.of(
            self.model, self._options.kv_format, sizes, self.draft.model if self.draft else None
        )

    def _plan(self, needs: Needs) -> Plan:
        if needs.kv.state_pages and self._options.prompt_cache not in (True, False):
            raise InputError(
                "A model with recurrent layers keeps no prompts on disk. Leave out "
                "--prompt-cache-size."
            )
        plan = self._divide(needs)
        if plan.from_disk and is_in_memory(self.folder):
            raise BudgetError(
                f"The model does not fit in {format_size(plan.ram)}, and {self.folder} is itself "
                "in memory (tmpfs). Keep the packed model on a drive: see --cache-dir."
            )
        return plan
