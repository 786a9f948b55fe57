"""From a planned model to its Runner: check, prepare, open. Refusals come before any long work."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from outsize import _native
from outsize.checkpoint.export import check_out
from outsize.checkpoint.records import digest
from outsize.checkpoint.vision import PACKED_FOLDER, find_tower
from outsize.errors import DamagedError, InputError, ModelError, OutsizeError
from outsize.gpu.bus import Bus
from outsize.gpu.slabs import DeviceSlabs
from outsize.memory.arena import footprint
from outsize.memory.drive import SlabSource
from outsize.memory.inference_store import InferenceStore
from outsize.memory.kv import KVPages
from outsize.memory.kv_spill import SpilledPages, spilled_page_bytes
from outsize.memory.pin_order import PinOrder
from outsize.memory.pool import Pool
from outsize.memory.space import RAM
from outsize.memory.weight import Role, Weight
from outsize.memory.weight_cache import WeightCache
from outsize.memory.workspace import Workspace
from outsize.models.model import Model
from outsize.ops.experts_in_ram import Costs, ExpertsInRam
from outsize.ops.hybrid import Host
from outsize.planning.coherent import read_in_place
from outsize.planning.forecast import COPY_SECONDS
from outsize.planning.gpu import in_host_store, off_device
from outsize.planning.needs import Needs
from outsize.planning.plan import Plan
from outsize.reporting.progress import log
from outsize.runtime.backends import Backend, CpuBackend, GpuBackend
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.packed_layer import PackedLayer, without_layer_if_faulty
from outsize.runtime.packed_model import PackedModel
from outsize.runtime.runner import DraftModel, Runner
from outsize.system.files import is_in_memory
from outsize.system.sizes import MIB, format_size


def pack(files: ModelFiles, out: Path | None = None) -> Path:
    """Packs into `out`, or else into the cache, and returns the folder."""
    if not files.can_pack:
        raise InputError(f"{files.source.name} is already packed. Copy the folder to move it.")
    if out:
        check_out(out)
    files.always_copies = True
    planner = ModelPlanner(files)
    planner.divide(planner.choose_compression(in_cache=out is None))
    if out:
        files.pack_into(out)
        _pack_tower(files, out / PACKED_FOLDER)
    else:
        files.packed()
    with without_layer_if_faulty():
        if layer := PackedLayer.find(files):
            layer.pack_into(out) if out else layer.packed()
    return out or files.folder


def _pack_tower(files: ModelFiles, out: Path) -> None:
    """It is never rounded. A model whose tower cannot run still serves text."""
    try:
        if source := find_tower(files.source, files.cache.root):
            PackedModel(source, replace(files.options, weights="original")).pack_into(out)
    except ModelError as error:
        log.warning("The packed model will take no images. %s", error)


def load(
    planner: ModelPlanner, plan: Plan | None = None, warm: bool = True, pool: Pool | None = None
) -> Runner:
    """Ranks give the `plan` that they have agreed on. In another model's `pool`, it must have been
    prepared, and its weights are read when they are first used."""
    if not pool:
        prepare(planner)
    plan = plan or planner.plan()  # Only now, since that makes the process grow.
    if pool:
        _warn_of_context(planner, plan)
        return _load(planner, plan, pool, experts=False, lazily=True)
    return _load_or_mend(planner, plan, Pool(pool_bytes(planner, plan)), warm)


def prepare(planner: ModelPlanner) -> None:
    """Downloads and packs whatever the plan needs."""
    planner.choose_compression()
    if not planner.files.is_ready:
        planner.plan()
    fetch(planner)
    planner.prepare_layer()


def fetch(planner: ModelPlanner) -> None:
    """The slow part of that, once its compression has been chosen. It uses no GPU."""
    for each in filter(None, [planner.files, planner.files.draft]):
        each.prepare()


def pool_bytes(planner: ModelPlanner, plan: Plan) -> int:
    """In RAM, a self-speculative draft borrows from the weights. Any other has its own room."""
    draft = planner.draft if plan.gpu else planner.other_draft
    lent = 0 if plan.gpu else planner.files.image_memory + planner.trainer.ram
    return plan.capacity + lent + (planner.placed(draft).pins.total_bytes if draft else 0)


def _warn_of_context(planner: ModelPlanner, plan: Plan) -> None:
    files = planner.files
    if plan.max_model_len < files.model.context and not files.options.max_model_len:
        log.warning(
            "The context is limited to %s of the model's %s tokens, the most that fits in %s "
            "and the cache folder.",
            *(f"{plan.max_model_len:,}", f"{files.model.context:,}", format_size(plan.ram)),
        )


def _load_or_mend(planner: ModelPlanner, plan: Plan, shared: Pool, warm: bool) -> Runner:
    files = planner.files
    _warn_of_context(planner, plan)
    try:
        # A packed copy is always read whole, since only now can damage to it be mended.
        return _load(planner, plan, shared, experts=warm or not files.is_in_place)
    except DamagedError as error:
        if files.is_in_place:
            raise
        mended = files.damaged(error)
        if not files.can_pack:
            raise mended from error
        log.warning("%s Packing it again.", error)
    files.packed()
    return _load(planner, plan, shared)


def _load(
    planner: ModelPlanner, plan: Plan, pool: Pool, experts: bool = True, lazily: bool = False
) -> Runner:
    files, on_cpu = planner.files, plan.cpu.names if plan.cpu else ()
    identity, cpu = identity_of(planner, plan), files.options.processor.start()
    needs, model = planner.needs(), planner.placed(files, on_cpu)
    # Pages are laid out by the caches of the very models that will run.
    other = planner.other_draft
    needs = needs.for_models(model, planner.placed(other) if other else None)
    if on_cpu:
        needs = replace(needs, pins=PinOrder([w for w in model.weights if w.name not in on_cpu]))
    elif files.options.placement == "dynamic":
        needs = replace(needs, pins=model.whole_pins)
    with ExitStack() as undo:
        backend: Backend
        source: SlabSource
        if plan.gpu:
            backend, source = _open_gpu(planner, model, needs, plan, cpu, undo)
            pool = Pool(pool_bytes(planner, plan), backend.space)
            if plan.gpu.in_place:
                needs = replace(needs, pins=PinOrder(model.weights, source.resident))
        else:
            backend = CpuBackend(cpu, files.shard.replays)
            undo.callback(backend.close)
            source = files.open_file(streams=bool(plan.streamed))
        spilled, scores = None, files.scores_file(files.shard.name)
        if plan.spill:
            pattern = files.read_pattern(streams=bool(plan.from_disk))
            spilled = SpilledPages(
                needs.kv, plan.spill, plan.kv_pages, files.cache.root, pattern, pool.space
            )
        draft = _open_draft(planner, pool)
        runner = files.shard.runner(
            model, needs, plan, pool, source, backend, spilled, draft, identity, scores
        )
        runner.resources = undo.pop_all()
        undo.callback(runner.close)
        if files.options.prompt_cache and not model.bidirectional:
            _open_prompt_cache(files, runner)
        # A GPU that has every expert need not tell the host of its routing.
        experts |= bool(plan.gpu) and plan.cached_experts == plan.experts
        runner.load(experts, lazily and not plan.gpu)
        undo.pop_all()
    return runner


def identity_of(planner: ModelPlanner, plan: Plan, portable: bool = False) -> bytes:
    """As `PackedModel.identity`, for a model as it runs."""
    numerics = planner.accelerator.numerics if planner.accelerator else ""
    identity = planner.files.identity(portable) + numerics.encode()
    identity += other.identity(portable) if (other := planner.other_draft) else b""
    if plan.cpu:  # The two processors round differently.
        identity += digest(sorted(plan.cpu.names)).encode()
    return identity


def _open_draft(planner: ModelPlanner, pool: Pool) -> DraftModel | None:
    """The model's own is only ever a gain, so it is not worth a download, or an error."""
    draft, is_self = planner.draft, planner.draft is not planner.other_draft
    if not draft or (is_self and draft.needs_download):
        return None
    try:
        source: SlabSource = (file := draft.open_file())
    except OutsizeError as error:
        if not is_self:
            raise
        log.warning("Decoding without a 4-bit draft, which is slower. %s", error)
        return None
    if isinstance(pool.space, Bus):
        source = DeviceSlabs(file, draft.model.weights, pool.space)
    model = planner.placed(draft)
    return DraftModel(model, WeightCache(model.pins, source, pool), is_self, draft.damaged)


def _open_prompt_cache(files: ModelFiles, runner: Runner) -> None:
    asked, folder = files.options.prompt_cache, files.cache.prompts
    if is_in_memory(folder):
        log.warning("Prompts are not kept on disk, since %s is in memory (tmpfs).", folder)
        return
    spill, limit = runner.plan.spill, files.options.disk
    if spill and limit is not None:
        limit -= (spill.pages - spill.ram_pages) * spilled_page_bytes(runner.store.kv.layout)
    try:
        room = files.cache.room_for_prompts(None if asked is True else asked, limit)
        runner.store.kv_store.keep_on_disk(folder, room, files.shard.name)
    except OSError as error:
        log.warning("Cannot keep prompts in %s: %s.", folder, error.strerror)


def _open_gpu(
    planner: ModelPlanner, model: Model, needs: Needs, plan: Plan, cpu: _native.Cpu, undo: ExitStack
) -> tuple[GpuBackend, DeviceSlabs]:
    files, accelerator, share = planner.files, planner.accelerator, plan.gpu
    assert accelerator
    assert share
    gpu = accelerator.open(share.buffers, share.buffer_bytes, cpu)
    on_cpu = plan.cpu.names | plan.cpu.shared if plan.cpu else ()
    only_experts_move = needs.pins.offsets[share.slabs] >= needs.pins.scanned_bytes and not any(
        weight.role is Role.PROJECTION and weight.name in on_cpu for weight in model.weights
    )
    replays = accelerator.is_whole and only_experts_move and files.shard.replays
    backend = GpuBackend(gpu, None, files.options.placement == "dynamic", replays)
    undo.callback(backend.close)
    stored = files.model.weights
    kept = off_device(needs.pins, stored, share.slabs, plan.cached_experts)[: share.kept]
    if share.in_place:
        kept = read_in_place(model, share.in_place.matrices, share.in_place.experts)
    slabs = DeviceSlabs(files.open_file(streams=bool(plan.from_disk)), stored, gpu.link, kept)
    undo.callback(slabs.close)
    if share.in_place:
        slabs.keep_now(kept)
    if plan.cpu:
        backend.host = _open_host(planner, model, needs, plan, slabs)
    return backend, slabs


def _open_host(
    planner: ModelPlanner, model: Model, needs: Needs, plan: Plan, slabs: DeviceSlabs
) -> Host:
    files, share = planner.files, plan.cpu
    assert share
    weights = in_host_store(files.model.weights, names := share.names | share.shared)
    pool = Pool(share.capacity, slabs.ram if share.shared else RAM)
    file, kv = files.open_file(bool(share.streamed)), KVPages(needs.kv, share.kv_pages)
    limit = needs.full_workspace_bytes(plan.step_tokens) + footprint(share.kv_pages * plan.kv_page)
    order, workspace = PinOrder(weights), Workspace(plan.workspace)
    store = InferenceStore(pool, order, file, share.ring_slots, workspace, kv, limit=limit)

    def of(*roles: Role) -> dict[Weight, Weight]:
        pairs = zip(model.weights, files.model.weights, strict=True)
        return {own: stored for own, stored in pairs if own.role in roles and own.name in names}

    matrices = of(Role.PROJECTION, Role.HEAD)
    if not share.shared:
        return Host(store, matrices, of(Role.EMBEDDING, Role.HEAD, Role.EXPERT))
    slabs.held, costs, experts = store.weights.find, None, None
    if matrices:
        costs = _costs(planner, plan, list(matrices.values()), 1, 0)
    if share.experts:
        layers = dict(zip(model.moe_layers, files.model.moe_layers, strict=True))
        first = [kind[0].weight for m in layers.values() for kind in m.kinds]
        each = _costs(planner, plan, first, len(layers), COPY_SECONDS)
        experts = ExpertsInRam(store, layers, slabs, each)
    return Host(store, matrices, of(Role.EMBEDDING, Role.HEAD), costs, experts)


def _costs(
    planner: ModelPlanner, plan: Plan, weights: Sequence[Weight], parts: int, latency: float
) -> Costs:
    """Of one of so many equal `parts` of the weights."""
    assert plan.cpu
    files, formats = planner.files, {weight.format for weight in weights}
    room = plan.cpu.capacity - 4 * MIB
    rates = {each: files.profile.compute(files.options.processor, each, room) for each in formats}
    return Costs(
        sum(w.size for w in weights) / planner.overflow_rate() / parts + latency,
        sum(w.size / rates[w.format].bytes_per_second for w in weights) / parts,
        sum(2 * w.parameters / rates[w.format].operations_per_second for w in weights) / parts,
    )
