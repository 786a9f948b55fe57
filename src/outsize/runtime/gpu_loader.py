"""The Loader for a model on a GPU, which may leave some of its arithmetic to the CPU."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from outsize import _native
from outsize.checkpoint.manifest import WEIGHTS_FILE
from outsize.checkpoint.source import Source
from outsize.errors import BudgetError, InputError
from outsize.gpu.slabs import DeviceSlabs, on_device
from outsize.memory.drive import Slabs
from outsize.memory.inference_store import InferenceStore
from outsize.memory.kv import KVPages
from outsize.memory.pin_order import PinOrder
from outsize.memory.pool import Pool
from outsize.memory.weight import Role
from outsize.memory.workspace import Workspace
from outsize.models.families import build_model
from outsize.models.model import Model
from outsize.ops.dynamic import ExpertCosts, ExpertsInRam
from outsize.ops.hybrid import Host
from outsize.planning.demand import Demand
from outsize.planning.dynamic import LANE_TOKENS, with_overflow
from outsize.planning.forecast import USUAL, Forecast, Workload, forecast, in_turn
from outsize.planning.gpu import make_gpu_plan, off_device
from outsize.planning.hybrid import in_host_store, left_to_cpu, make_hybrid_plan
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget, Plan
from outsize.planning.planner import STEP_TOKENS
from outsize.planning.probe import PROBE_BYTES
from outsize.runtime.accelerator import find_accelerator
from outsize.runtime.backends import Backend, GpuBackend
from outsize.runtime.loader import Loader
from outsize.runtime.options import Options
from outsize.runtime.packed_model import PackedModel
from outsize.system.sizes import MIB

_PLACED = WeakKeyDictionary[Model, Model]()


class GpuLoader(Loader):
    def __init__(self, model: str | Source, options: Options) -> None:
        super().__init__(model, options)
        models = [each.model for each in (self, self.draft) if each]
        adapted = bool(self.adapters or self.own_adapter)
        self.accelerator = find_accelerator(models, options, adapted)

    def identity(self) -> bytes:
        return super().identity() + self.accelerator.numerics.encode()

    def placements(self) -> dict[str, Plan]:
        """The plans that copy whatever is off the GPU, and that leave it to the CPU."""
        needs, budget = self._needs(), self._own_budget()
        plans = {"gpu": (plan := self._plan_gpu(needs, budget))}
        assert plan.gpu
        if plan.streamed and (names := left_to_cpu(_placed(self), plan.gpu.room)):
            needs = replace(needs, pins=_placed(self).divide(names)[0].pins)
            try:
                plans["hybrid"] = make_hybrid_plan(
                    needs, budget, self.model.weights, names, self._plan_gpu
                )
            except BudgetError:
                return plans  # There is RAM enough to copy, but not to compute.
        return plans

    def forecast(self, plan: Plan, workload: Workload = USUAL) -> Forecast:
        assert plan.gpu
        names, profile = plan.cpu.names if plan.cpu else frozenset(), self.profile
        own, kv_format = _placed(self).divide(names)[0], self._options.kv_format
        formats = {weight.format for weight, _ in own.kinds if weight.role is not Role.VECTOR}
        compute = {
            each: self.accelerator.rates(profile, each, plan.capacity - 24 * MIB)
            for each in formats
        }
        drive = profile.drive(self.folder / WEIGHTS_FILE).bytes_per_second if plan.from_disk else 0
        rates = {"bus": self.accelerator.bus_rate(profile)}
        if plan.gpu.from_disk:
            rates["disk"] = drive * plan.streamed / plan.gpu.from_disk
        slowest = min(rates, key=rates.__getitem__)
        floats = max(each.operations_per_second for each in compute.values())
        speeds = forecast(
            plan, Demand.of(own, kv_format), workload, compute, floats, rates[slowest], slowest
        )
        if not ((cpu := plan.cpu) and names):
            return speeds
        others = self.model.divide(names)[1]
        processor, formats = self._options.processor, {weight.format for weight, _ in others.kinds}
        compute = {
            each: profile.compute(processor, each, cpu.capacity - 4 * MIB) for each in formats
        }
        host = replace(
            plan, weights=cpu.weights, streamed=cpu.streamed, cached_experts=plan.experts
        )
        return in_turn(
            speeds, forecast(host, Demand.of(others, kv_format), workload, compute, None, drive)
        )

    def substitute(self, plan: Plan) -> None:
        """It would need room that comes and goes."""

    def overflow_rate(self) -> float:
        return self.accelerator.bus_rate(self.profile)

    def _decode_rate(self) -> float:
        return 0  # Compression always pays, since a GPU expands far faster than any bus.

    def _needs(self) -> Needs:
        draft = _placed(self.draft) if self.draft else None
        kv_format, adapters = self._options.kv_format, self._adapter_sizes()
        needs = Needs.of(_placed(self), kv_format, adapters, draft, gpu=True)
        return needs if self.share.has_whole_pages else replace(needs, spills=False)

    def _divide(self, needs: Needs) -> Plan:
        """`hybrid` leaves work to the CPU only where that decodes faster than copying."""
        if self._options.placement == "gpu":
            return self._plan_gpu(needs, self._own_budget())
        if self._options.placement == "dynamic":
            return self._plan_dynamic(needs)
        return self._plan_hybrid()

    def _plan_hybrid(self) -> Plan:
        copying, *others = self.placements().values()
        if not others or copying.weights < PROBE_BYTES:  # Timings say little about a small model.
            return (others or [copying])[0]
        return max(copying, *others, key=lambda plan: self.forecast(plan).decode.tokens_per_second)

    def _plan_dynamic(self, needs: Needs) -> Plan:
        """Experts move one by one, so no layer of them is left to the CPU for good."""
        if needs.kv.state_pages:
            raise InputError("--placement dynamic cannot move recurrent states. Use hybrid or gpu.")
        budget, dense = self._own_budget(), not self.model.moe_layers

        def beside_host(reserved: int) -> Plan:
            plan_gpu = partial(self._plan_gpu, reserved=reserved)
            return make_hybrid_plan(needs, budget, self.model.weights, frozenset(), plan_gpu)

        plan, lane = self._plan_hybrid() if dense else None, 0
        if not (plan and plan.cpu):
            plan = beside_host(0)
            tokens = min(LANE_TOKENS, plan.step_tokens)
            with suppress(BudgetError):
                apart = beside_host(needs.full_workspace_bytes(tokens))
                if dense and not self.draft and _is_whole(apart):
                    plan, lane = apart, min(tokens, apart.step_tokens)
        return with_overflow(plan, needs, budget.max_model_len or needs.context, lane)

    def _reserve(self) -> int:
        return super()._reserve() + self.share.staged_bytes(self.model, STEP_TOKENS[0])

    def _own_budget(self) -> Budget:
        """A draft is on the GPU, and takes no RAM."""
        return replace(self.budget(), reserve=self._reserve())

    def _plan_gpu(self, needs: Needs, budget: Budget, reserved: int = 0) -> Plan:
        reserved += _placed(self.draft).pins.total_bytes if self.draft else 0
        return make_gpu_plan(needs, budget, self.accelerator.vram, self.model.weights, reserved)

    def _backend(self, needs: Needs, plan: Plan, cpu: _native.Cpu) -> Backend:
        assert plan.gpu
        host = None
        if share := plan.cpu:
            weights = in_host_store(self.model.weights, share.names)
            file, workspace = self.open_file(bool(share.streamed)), Workspace(plan.workspace)
            kv = KVPages(needs.kv, share.kv_pages)
            pool, order = Pool(share.capacity), PinOrder(weights)
            store = InferenceStore(pool, order, file, share.ring_slots, workspace, kv)
            host = Host(store, {weight for weight in weights if weight.name in share.names})
        gpu = self.accelerator.open(plan.gpu.buffers, plan.gpu.buffer_bytes, cpu)
        routes = self.model.moe_layers or (self.draft and self.draft.model.moe_layers)
        replays = (
            self.accelerator.is_whole and _is_whole(plan) and self.share.replays and not routes
        )
        return GpuBackend(gpu, host, self._options.placement == "dynamic", replays)

    def _supply(self, packed: PackedModel, plan: Plan, backend: Backend) -> tuple[Model, Slabs]:
        assert plan.gpu
        assert isinstance(backend, GpuBackend)
        file = packed.open_file(streams=packed is self and bool(plan.gpu.from_disk))
        if packed is not self:
            return _placed(packed), DeviceSlabs(file, packed.model.weights, backend.space)
        names, stored = plan.cpu.names if plan.cpu else (), self.model.weights
        model = _place(self, names)
        pins = PinOrder([weight for weight in model.weights if weight.name not in names])
        kept = off_device(pins, stored, plan.gpu.slabs, plan.cached_experts)[: plan.gpu.kept]
        slabs = DeviceSlabs(file, stored, backend.space, kept)
        if self._options.placement == "dynamic" and plan.cached_experts < plan.experts:
            layers = {layer.router.weight.name: layer for layer in self.model.moe_layers}
            backend.experts_in_ram = ExpertsInRam(layers, slabs.home, self._expert_costs(plan))
        return model, slabs

    def _expert_costs(self, plan: Plan) -> ExpertCosts:
        assert plan.gpu
        layer = self.model.moe_layers[0]
        matrices = [kind[0].weight for kind in (layer.gates, layer.ups, layer.downs)]
        size, parameters = sum(w.size for w in matrices), sum(w.parameters for w in matrices)
        cpu = self.profile.compute(self._options.processor, matrices[0].format, plan.gpu.ram_room)
        return ExpertCosts(
            size / self.accelerator.bus_rate(self.profile),
            size / cpu.bytes_per_second,
            2 * parameters / cpu.operations_per_second,
        )


def _is_whole(plan: Plan) -> bool:
    return plan.pinned == plan.weights and not (plan.cpu and plan.cpu.names)


def _placed(packed: PackedModel) -> Model:
    """The model with every weight on the device. Plans ask for it many times."""
    if packed.model not in _PLACED:
        _PLACED[packed.model] = _place(packed, ())
    return _PLACED[packed.model]


def _place(packed: PackedModel, on_cpu: Collection[str]) -> Model:
    placed = {w.name: w if w.name in on_cpu else on_device(w) for w in packed.whole.weights}
    return packed.share.cut(build_model(packed.config, lambda name, *_: placed[name]))
