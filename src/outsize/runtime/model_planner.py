"""Chooses how a model is to run: its compression, its placement, its draft, and so its Plan."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Self
from weakref import WeakKeyDictionary

from outsize.checkpoint.source import Source
from outsize.errors import BudgetError, OutsizeError
from outsize.formats.layouts import BF16, COMPRESSED
from outsize.gpu.slabs import on_device
from outsize.memory.weight import LOSSLESS, Role
from outsize.models.model import Model
from outsize.options.loading import PLACEMENTS
from outsize.planning import planner as planning
from outsize.planning.coherent import with_both_memories
from outsize.planning.demand import Demand
from outsize.planning.dynamic import LANE_TOKENS, with_overflow
from outsize.planning.forecast import (
    USUAL,
    Forecast,
    Machine,
    Timing,
    Workload,
    predict,
    step_timing,
)
from outsize.planning.gpu import left_to_cpu, make_gpu_plan
from outsize.planning.images import with_tower_room
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget, Plan, Share, TrainerShare
from outsize.planning.planner import STEP_TOKENS, make_plan, whole_granules
from outsize.planning.probe import PROBE_BYTES
from outsize.planning.self_draft import draft_layer_pays, self_draft_pays
from outsize.reporting.progress import log
from outsize.runtime.accelerator import Accelerator, find_accelerator
from outsize.runtime.device_choice import choose_gpu
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.runtime.packed_layer import PackedLayer, without_layer_if_faulty
from outsize.runtime.packed_model import PackedModel
from outsize.system.files import is_in_memory
from outsize.system.sizes import MIB, format_size

LEAST_COMPRESSIBLE = 0.15  # The share of a model that must be bf16, to be worth compressing.
LEAST_COMPRESSION_GAIN = 1.05
LEAST_PLACEMENT_GAIN = 1.15  # A forecast is not good to less.
# Plans ask many times for a compressed model as a GPU has it, and a large MoE is slow to build.
_EXPANDED = WeakKeyDictionary[Model, Model]()


class ModelPlanner:
    """Plans a model for the CPU, or for an `accelerator`. It reads no weights."""

    def __init__(self, files: ModelFiles, accelerator: Accelerator | None = None) -> None:
        self.files, self.accelerator, self.share = files, accelerator, Share()
        # Or else, if `plan` finds that it pays, the model's `layer` or the model itself in `q4`.
        self.draft = files.draft
        self.trainer = TrainerShare()  # That of the last plan.
        self.plan_trainer: Callable[[ModelPlanner], TrainerShare] | None = None
        self._options, self._may_compress = files.options, files.options.compression

    @classmethod
    def open(cls, model: str | Source, options: Options, trains: bool = False) -> Self:
        """For the device that `options` name, or else for the faster one. If it `trains` too, a
        GPU's kernels for that are checked."""
        files = ModelFiles(model, options)

        def find() -> Accelerator:
            own = [each.model for each in (files, files.draft) if each]
            return find_accelerator(
                own, files.options, trains or bool(files.adapter_folders), trains
            )

        def seconds(accelerator: Accelerator | None) -> float:
            own = cls(files, accelerator)._reply_seconds()
            times.update(own)
            return own[files.options.placement]

        times: dict[str | None, float] = {}
        accelerator = find() if options.placement else choose_gpu(files, find, seconds)
        if not trains:
            _suggest_placement(times, files.options.placement)
        return cls(files, accelerator)

    @cached_property
    def layer(self) -> PackedLayer | None:
        """The checkpoint's layer for multi-token prediction, if it may be the draft. Ranks go
        without, since the last block's hidden states do not all come back to rank 0."""
        files, options = self.files, self._options
        if options.speculation and not (files.draft or files.shard.name or options.ranks.size > 1):
            with without_layer_if_faulty():
                return PackedLayer.find(files)
        return None

    @property
    def other_draft(self) -> PackedModel | None:
        """The draft, unless it is the model itself. It has its own room, and its own keys."""
        is_other = self.draft is self.files.draft or isinstance(self.draft, PackedLayer)
        return self.draft if is_other else None

    def prepare_layer(self) -> None:
        """Finds or packs the layer's weights, if it is to draft."""
        if (layer := self.layer) and self.plan() and self.draft is layer:
            self.layer = None
            with without_layer_if_faulty():
                layer.prepare()
                self.layer = layer

    def plan(self) -> Plan:
        """Raises if the model cannot run within its budgets."""
        self.draft = self.files.draft
        self.choose_compression()
        self._share_with_trainer()
        files, needs = self.files, self.needs()
        plan = self._with_self_draft(self._with_layer(self.divide(needs), needs), needs)
        if plan.from_disk and files.copy_to_stream():
            return self.plan()
        if plan.from_disk and is_in_memory(place := files.weights_place):
            raise BudgetError(
                f"The model does not fit in {format_size(plan.ram)}, and {place} is itself "
                "in memory (tmpfs). Keep the model on a drive: see --cache-dir."
            )
        if plan.gpu and self._options.ranks.leads and (vision := files.vision):
            wanted = vision.pass_bytes([vision.processor.largest_tile])
            plan = with_tower_room(plan, needs, wanted, whole_granules(files.image_memory))
        return plan

    def needs(self) -> Needs:
        files, on_gpu = self.files, bool(self.accelerator)
        sizes = [folder.size for folder in files.adapter_folders]
        sizes += filter(None, [self.trainer.largest_adapter])
        draft = self.placed(other) if (other := self.other_draft) else None
        model, kv_format = self.placed(files), self._options.kv_format
        needs = Needs.of(model, kv_format, sizes, draft, on_gpu, files.whole)
        needs = replace(needs, adapted_experts=sum(x.expert_bytes for x in files.adapter_folders))
        return replace(needs, inbox_bytes=on_gpu * files.shard.inboxes * needs.hidden_bytes)

    def placed(self, packed: PackedModel, on_cpu: Collection[str] = ()) -> Model:
        """The model or its draft as it runs. On a GPU, compressed weights are expanded, but for
        those `on_cpu`."""
        stored = packed.model
        if not self.accelerator or all(each.format is not COMPRESSED for each, _ in stored.kinds):
            return stored
        if not on_cpu and stored in _EXPANDED:
            return _EXPANDED[stored]
        own = {w.name: w if w.name in on_cpu else on_device(w) for w in packed.whole.weights}
        model = packed.shard.cut(packed.declare(lambda name, *_: own[name]))
        return model if on_cpu else _EXPANDED.setdefault(stored, model)

    def forecast(self, plan: Plan, workload: Workload = USUAL) -> Forecast:
        return predict(plan, workload, self.timing(plan, workload))

    def timing(self, plan: Plan, workload: Workload) -> Timing:
        files, options = self.files, self._options
        file, gpu = files.file_to_probe, self.accelerator
        machine = Machine(files.profile, options.processor, file, gpu, files.is_in_place)
        parts = [self.placed(files)]
        if names := _cpu_weights(plan):
            parts = [parts[0].divide(names)[0], files.model.divide(names)[1]]
        elif plan.cpu and plan.cpu.shared:
            parts.append(files.model.divide(plan.cpu.shared)[1])
        demands = (Demand.of(each, options.kv_format) for each in parts)
        return step_timing(plan, workload, machine, *demands)

    def overflow_rate(self) -> float:
        """The bytes a second at which the weights that do not stay arrive."""
        if self.accelerator:
            return self.accelerator.bus_rate(self.files.profile)
        return self.files.profile.drive(self.files.file_to_probe).bytes_per_second

    def divide(self, needs: Needs, self_draft: int = 0) -> Plan:
        """The plan for the placement that was asked for. A GPU keeps `self_draft` bytes aside."""
        if not self.accelerator:
            # What ranks exchange is sized for STEP_TOKENS.
            return make_plan(needs, self.budget(), long_steps=not self.files.shard.name)
        return self._place(needs, self._options.placement, self_draft)

    def choose_compression(self, in_cache: bool = True, wanted: bool = True) -> Needs:
        """Decides once, for a model that would stream. It is never worth a download or an error."""
        wanted, self._may_compress = wanted and self._may_compress, False
        self._share_with_trainer()  # Or a refusal would suggest too small a budget.
        files, needs = self.files, self.needs()
        if not (wanted and files.can_pack and files.packed_as == "original"):
            return needs
        bf16 = files.model.total_held(lambda weight: weight.size * (weight.format is BF16))
        plan = self.divide(needs)
        if not plan.streamed or bf16 < LEAST_COMPRESSIBLE * plan.weights:
            return needs
        # Timings say little about a small model, and a GPU expands far faster than any bus.
        timed = plan.weights >= PROBE_BYTES and not self.accelerator
        plain, at_hand = self._decode_rate(plan) if timed else 0, not files.needs_download
        files.select(LOSSLESS)
        least_gain = 1 if files.is_packed else LEAST_COMPRESSION_GAIN
        if timed and self._decode_rate(self.divide(self.needs())) < least_gain * plain:
            files.select("original")
        elif at_hand and in_cache and (files.needs_download or files.disk_left() < 0):
            log.info("Streaming without compression, which needs the checkpoint and more disk.")
            files.select("original")
        return self.needs()

    def _share_with_trainer(self) -> None:
        if self.plan_trainer:
            self.trainer = TrainerShare()  # It sees the budget without its last share.
            self.trainer = self.plan_trainer(self)

    def _with_layer(self, plan: Plan, needs: Needs) -> Plan:
        """It never shortens the context, nor changes which weights the CPU has, and so the bits."""
        if _cpu_weights(plan) or not (layer := self.layer):
            return plan
        self.draft, gpu = layer, self.accelerator
        with suppress(BudgetError):
            beside = self.divide(self.needs())
            fits = beside.max_model_len >= plan.max_model_len and not _cpu_weights(beside)
            pays = fits and draft_layer_pays(plan, beside, needs, layer.model)
            if pays and (not gpu or not layer.is_ready or gpu.can_run(self.placed(layer))):
                return beside
        self.draft = None
        return plan

    def _with_self_draft(self, plan: Plan, needs: Needs) -> Plan:
        """In RAM, the draft takes its room from the weights when it is wanted. On a GPU it gets
        its own for good, unless some weights are the CPU's alone: which ones decides the bits."""
        files, options = self.files, self._options
        wanted = options.speculation and plan.streamed and not self.draft
        if not wanted or files.precision == "q4" or not files.can_pack or _cpu_weights(plan):
            return plan
        # At four bits a parameter first, since a large MoE's draft takes a while to lay out.
        if not self_draft_pays(plan, needs, files.model.total_held(lambda w: w.parameters) // 2):
            return plan
        draft = PackedModel(files.source, replace(options, weights="q4"))
        if files.shard.name:
            try:
                if draft.needs_download:
                    return plan
                draft.keep_only(files.shard.for_draft())  # Which packs it.
            except OutsizeError as error:
                log.warning("Decoding without a 4-bit draft, which is slower. %s", error)
                return plan
        if self_draft_pays(plan, needs, size := draft.model.pins.total_bytes):
            with suppress(BudgetError):
                beside = self.divide(needs, size) if self.accelerator else plan
                fits = beside.max_model_len >= plan.max_model_len
                if fits and (not self.accelerator or self.accelerator.can_run(draft.model)):
                    self.draft, plan = draft, beside
        return plan

    def _reply_seconds(self) -> dict[str | None, float]:
        """By placement: this one, and the others if weights are off the GPU. It chooses nothing."""
        packed_as = self.files.packed_as
        try:
            needs = self.choose_compression()
            plans = {self._options.placement: (own := self.divide(needs))}
            for name in PLACEMENTS[1:] if own.gpu and own.streamed else ():
                with suppress(BudgetError):
                    plans[name] = self._place(needs, name)
            return {name: self.forecast(plan).reply_seconds for name, plan in plans.items()}
        finally:
            if self.files.packed_as != packed_as:
                self.files.select(packed_as)

    def _place(self, needs: Needs, placement: str | None, self_draft: int = 0) -> Plan:
        if placement == "dynamic":
            return self._plan_dynamic(needs, self_draft)
        if placement == "gpu" or self_draft:
            return self._plan_copying(needs, self_draft)
        return self._plan_hybrid(needs)

    def _plan_copying(self, needs: Needs, self_draft: int = 0) -> Plan:
        """For the GPU alone. If that is coherent with RAM, it may have nothing to copy."""
        gpu, model, budget = self.accelerator, self.files.model, self.budget()
        assert gpu
        plan = self._plan_gpu(needs, budget, self_draft)
        if not gpu.is_coherent or self.placed(self.files) is not model:  # That has to be expanded.
            return plan
        held = (kind for kind in model.kinds if kind[0].role is not Role.TABLE)
        largest = max(held, key=lambda kind: kind[1] * kind[0].size)[0]
        own = gpu.rates(self.files.profile, largest.format, plan.capacity - 24 * MIB)
        share = 1 / (1 + own.bytes_per_second / self.overflow_rate())
        make_plan = partial(self._plan_gpu, reserved=self_draft)
        return with_both_memories(plan, model, needs, budget, share, make_plan)

    def _plan_hybrid(self, needs: Needs) -> Plan:
        """Leaves work to the CPU only where that decodes faster than copying."""
        copying, model = self._plan_copying(needs), self.placed(self.files)
        assert copying.gpu
        if not (copying.streamed and (names := left_to_cpu(model, copying.gpu.room))):
            return copying
        needs = replace(needs, pins=model.divide(names)[0].pins)
        try:
            hybrid = self._plan_gpu(needs, self.budget(), on_cpu=names)
        except BudgetError:  # There is RAM enough to copy, but not to compute.
            return copying
        if copying.weights < PROBE_BYTES:  # Timings say little about a small model.
            return hybrid
        return max(copying, hybrid, key=self._decode_rate)

    def _plan_dynamic(self, needs: Needs, self_draft: int) -> Plan:
        """No weight is left to the CPU for good: each step chooses."""
        budget, lane = self.budget(), 0
        needs = replace(needs, pins=self.placed(self.files).whole_pins)
        plan = self._plan_gpu(needs, budget, self_draft, shares=True)
        if is_all_on_device(plan) and not (plan.experts or self.other_draft or self_draft):
            room = needs.full_workspace_bytes(tokens := min(LANE_TOKENS, plan.step_tokens))
            with suppress(BudgetError):
                if is_all_on_device(apart := self._plan_gpu(needs, budget, room, shares=True)):
                    plan, lane = apart, min(tokens, apart.step_tokens)
        return with_overflow(plan, needs, budget.max_model_len or needs.context, lane)

    def _plan_gpu(
        self,
        needs: Needs,
        budget: Budget,
        reserved: int = 0,
        on_cpu: frozenset[str] | None = None,
        shares: bool = False,
    ) -> Plan:
        assert self.accelerator
        reserved += self.placed(draft).pins.total_bytes if (draft := self.other_draft) else 0
        vram = self.accelerator.vram if self.share.vram is None else self.share.vram
        reserved += self.files.image_memory + self.trainer.vram
        return make_gpu_plan(
            needs, budget, vram, self.files.model.weights, reserved, on_cpu, shares
        )

    def budget(self) -> Budget:
        files, budget, share = self.files, self.files.budget(), self.share
        if share.ram:
            process = share.ram - share.room - planning.RESERVE_BYTES
            budget = replace(budget, ram=share.ram, process_bytes=process, threads=0)
            budget = replace(budget, reserve=files.image_memory)
        if self.accelerator:
            own = files.shard.staged_bytes(files.model, STEP_TOKENS[0])
        else:
            own = draft.model.pins.total_bytes if (draft := self.other_draft) else 0
        reserve = budget.reserve + share.reserve + own + self.trainer.ram
        spill_disk = 0 if files.model.bidirectional else budget.spill_disk // share.models
        return replace(budget, reserve=reserve, spill_disk=spill_disk)

    def _decode_rate(self, plan: Plan) -> float:
        return self.forecast(plan).decode.tokens_per_second


def _suggest_placement(seconds: Mapping[str | None, float], taken: str | None) -> None:
    """Names one that would clearly be faster."""
    best = min(seconds, key=seconds.__getitem__, default=None)
    if taken in seconds and (gain := seconds[taken] / seconds[best]) >= LEAST_PLACEMENT_GAIN:
        log.warning(
            "--placement %s is predicted to be %.1f times as fast, but its last bits depend on the "
            "%s. `outsize plan` compares them.",
            *(best, gain, "load" if best == "dynamic" else "budget"),
        )


def is_all_on_device(plan: Plan) -> bool:
    return plan.pinned == plan.weights and not _cpu_weights(plan)


def _cpu_weights(plan: Plan) -> frozenset[str]:
    return plan.cpu.names if plan.cpu else frozenset()
