"""Plans for a GPU: its memory is the first tier, and RAM beneath it holds what does not fit."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate
from math import ceil

from outsize.errors import BudgetError
from outsize.memory import arena, weight
from outsize.memory.kv_spill import spill_ring_bytes, spilled_page_bytes, staging_bytes
from outsize.memory.pin_order import PinOrder, spread
from outsize.memory.weight import Role, Slab, Weight
from outsize.models.model import Model
from outsize.planning import planner
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget, CpuShare, GpuShare, Plan
from outsize.planning.planner import Residency, Tier, whole_granules
from outsize.system.sizes import MIB, ceil_div, format_size, round_up

VRAM_RESERVE_BYTES = 64 * MIB  # For kernels' code and small tables.
RAM_RESERVE_BYTES = 192 * MIB  # For compiling kernels for shapes that are first met later.
STEP_TOKENS = (2048, 1024, *planner.STEP_TOKENS)
STAGING_BUFFERS = (16, 8, 4, 2)
_ANY_SIZE = 1 << 62


def make_gpu_plan(
    needs: Needs,
    budget: Budget,
    vram: int,
    stored: Sequence[Weight],
    reserved: int = 0,
    on_cpu: frozenset[str] | None = None,
    shares: bool = False,
) -> Plan:
    """`needs` are those of the weights on the device, and `stored` are all of them as packed.
    `reserved` is taken from `vram` first. With `on_cpu`, the CPU multiplies the weights named.
    If the GPU `shares`, all that it lacks lies in the CPU's pool, for either to multiply."""
    largest = max(max(each.sizes) for each in stored if each.role is not Role.TABLE)
    buffer = max(largest, weight.SLAB_BYTES, needs.kv.page_bytes, spill_ring_bytes(needs.kv, 1))
    buffer = round_up(buffer, weight.ALIGNMENT)
    fixed = VRAM_RESERVE_BYTES + arena.footprint(buffer) + reserved
    capacity = whole_granules(vram - fixed)
    process = budget.process_bytes + planner.RESERVE_BYTES + RAM_RESERVE_BYTES + budget.reserve
    # Prompts on disk pass through pages of their own, and adapters are packed in RAM first.
    process += 2 * arena.footprint(staging_bytes(needs.kv)) + 3 * max(needs.adapters, default=0)
    # The room for spilled pages is known only once the weights have theirs.
    gpu = Tier(
        capacity, _ANY_SIZE, lambda n: too_small(vram, fixed + capacity + n), False, STEP_TOKENS
    )
    plan, resident = planner.divide(needs, budget, gpu, process)

    absent = off_device(needs.pins, stored, resident.slabs, resident.experts)
    missed = needs.expert_use * (1 - resident.experts / max(1, plan.experts))
    uses = {w.name: {Role.EXPERT: missed, Role.EMBEDDING: 0}.get(w.role, 1) for w in stored}
    traffic = [slab.size * uses[slab.name] for slab in absent]
    plan = replace(plan, streamed=int(sum(traffic)))

    # RAM goes to pinned buffers, the CPU's weights, the slabs that cross the bus, and spilled KV.
    names, shared, host, least = on_cpu or frozenset(), frozenset[str](), None, 0
    if shares:
        shared, absent, traffic = frozenset(slab.name for slab in absent), [], []
    if shares or names:
        host = replace(needs, pins=PinOrder(in_host_store(stored, names | shared)))
        least = host.least_bytes(planner.STEP_TOKENS[-1], planner.RING_SLOTS[-1])
    modest = (n for n in STAGING_BUFFERS if n * buffer <= (budget.ram - process - least) // 4)
    buffers = next(modest, STAGING_BUFFERS[-1])
    room = budget.ram - process - arena.footprint(buffers * buffer) - 2 * arena.GRANULE
    if room < least:
        raise planner.too_small(budget, budget.ram + least - room)
    if host:
        plan = _with_cpu_share(plan, host, budget, stored, names, shared, room)
        assert plan.cpu
        room -= plan.cpu.capacity
    ends = [0, *accumulate(slab.size for slab in absent)]
    kept = bisect_right(ends, room) - 1
    from_disk = int(sum(traffic[kept:]))
    share = GpuShare(
        vram, resident.room, resident.slabs, buffers, buffer, kept, ends[kept], from_disk, room
    )
    return _cut_spill(replace(plan, gpu=share), needs, budget, room - ends[kept])


def _with_cpu_share(
    plan: Plan,
    needs: Needs,
    budget: Budget,
    stored: Sequence[Weight],
    names: frozenset[str],
    shared: frozenset[str],
    room: int,
) -> Plan:
    """With the CPU's part of `room` for its `needs`, and a step that both have room for."""
    pins, room = needs.pins, whole_granules(room)
    # A long step pays for its copies, but gains a CPU nothing.
    choices = [n for n in (STEP_TOKENS if shared else planner.STEP_TOKENS) if n <= plan.step_tokens]
    ram = Tier(room, 0, lambda n: planner.too_small(budget, budget.ram + n), step_tokens=choices)
    tokens, slots = planner.choose_buffers(needs, ram)
    workspace = needs.full_workspace_bytes(tokens)
    capacity = min(room, pins.total_bytes + workspace)
    if not shared:  # Activations borrow room from the weights, unless those are pinned for the bus.
        workspace = needs.workspace_bytes(1, 1)
    held = Residency.of(needs, capacity - workspace, slots)
    streamed, experts = held.streamed, pins.experts
    if shared:  # RAM keeps other experts than the GPU does.
        doubled = min(plan.cached_experts, experts.count - held.experts)
        streamed = max(0, streamed - ceil(needs.expert_use * doubled * experts.slot_bytes))
    size = sum(weight.size for weight in stored if weight.name in names)
    cpu = CpuShare(
        names, size, capacity, slots, streamed, held.pinned, experts.count, held.experts, shared
    )
    return replace(plan, step_tokens=tokens, cpu=cpu)


def _cut_spill(plan: Plan, needs: Needs, budget: Budget, ram: int) -> Plan:
    """To what `ram` and then the drive can hold."""
    if not (spill := plan.spill):
        return plan
    in_ram = min(spill.pages, ram // (page := spilled_page_bytes(needs.kv)))
    pages = min(spill.pages, in_ram + budget.spill_disk // page)
    spill = spill._replace(pages=pages, ram_pages=in_ram)
    on_gpu = plan.kv_groups.tokens_in(plan.kv_pages)
    longest = min(plan.max_model_len, max(on_gpu, spill.longest(plan.kv_groups)))
    if longest < (budget.max_model_len or 0):
        raise BudgetError(
            f"Only {longest:,} tokens of context fit in the GPU, --ram and the cache folder "
            "together. Lower --max-model-len, or raise one of those."
        )
    return replace(plan, max_model_len=longest, spill=spill if longest > on_gpu else None)


def left_to_cpu(model: Model, room: int) -> frozenset[str]:
    """What does not fit in `room`. The GPU goes first to what every token uses."""
    dense = [weight for weight in model.weights if weight.role is not Role.EXPERT]

    def of(*roles: Role) -> list[Weight]:
        return [weight for weight in dense if weight.role in roles]

    layers = [[x.weight for kind in m.kinds for x in kind] for m in model.moe_layers]
    singles = [[weight] for weight in (*of(Role.HEAD), *of(Role.PROJECTION))]
    room -= 2 * arena.GRANULE + sum(w.size for w in of(Role.VECTOR, Role.ROUTER, Role.LATENT))
    left: list[Weight] = []
    for unit in *singles, *layers, of(Role.EMBEDDING):
        size = sum(weight.size for weight in unit)
        if size <= room:
            room -= size
        else:
            left += unit
    return frozenset(weight.name for weight in left)


def in_host_store(weights: Sequence[Weight], names: Collection[str]) -> list[Weight]:
    """The CPU needs the small ones too."""
    return [w for w in weights if w.name in names or w.role in (Role.VECTOR, Role.ROUTER)]


def off_device(pins: PinOrder, stored: Sequence[Weight], slabs: int, experts: int) -> list[Slab]:
    """The stored slabs that may have to cross the bus again, by their claim to RAM."""
    own = {each.name: each for each in stored}
    cached = [] if experts == pins.experts.count else spread(pins.experts.matrices)
    scanned = max(slabs, pins.scanned_count)

    def as_stored(slab: Slab) -> Slab:
        return (every := own[slab.name].slabs)[slab.index - every[0].index]

    return [
        *map(as_stored, pins.slabs[slabs:scanned]),
        *(slab for expert in cached for matrix in expert for slab in own[matrix.name].slabs),
        *map(as_stored, pins.slabs[scanned:]),
    ]


def too_small(vram: int, least: int) -> BudgetError:
    return BudgetError(
        f"{format_size(vram)} of GPU memory is too little for this model. The smallest budget that "
        f"works is --vram {ceil_div(least + arena.GRANULE, MIB)}MiB."
    )
