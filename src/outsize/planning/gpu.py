"""Plans for a GPU: its memory is the first tier, and RAM beneath it holds what does not fit."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate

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
) -> Plan:
    """`needs` are those of the weights on the device, and `stored` are all of them as packed.
    `reserved` is taken from `vram` first. With `on_cpu`, the CPU multiplies the weights named."""
    largest = max(slab.size for each in stored for slab in each.slabs)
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

    # RAM goes to pinned buffers, the CPU's weights, the slabs that cross the bus, and spilled KV.
    modest = (count for count in STAGING_BUFFERS if count * buffer <= (budget.ram - process) // 4)
    buffers = next(modest, STAGING_BUFFERS[-1])
    room = budget.ram - process - arena.footprint(buffers * buffer) - 2 * arena.GRANULE
    if room < 0:
        raise planner.too_small(budget, budget.ram - room)
    if on_cpu is not None:
        tokens, cpu = _cpu_share(needs, budget, stored, on_cpu, room, plan.step_tokens)
        plan, room = replace(plan, step_tokens=tokens, cpu=cpu), room - cpu.capacity
    absent = off_device(needs.pins, stored, resident.slabs, resident.experts)
    ends = [0, *accumulate(slab.size for slab in absent)]
    kept = bisect_right(ends, room) - 1

    missed = needs.expert_use * (1 - resident.experts / max(1, plan.experts))
    uses = {w.name: {Role.EXPERT: missed, Role.EMBEDDING: 0}.get(w.role, 1) for w in stored}
    traffic = [slab.size * uses[slab.name] for slab in absent]
    from_disk = int(sum(traffic[kept:]))
    share = GpuShare(
        vram, resident.room, resident.slabs, buffers, buffer, kept, ends[kept], from_disk, room
    )
    plan = replace(plan, streamed=int(sum(traffic)), gpu=share)
    return _cut_spill(plan, needs, budget, room - ends[kept])


def _cpu_share(
    needs: Needs,
    budget: Budget,
    stored: Sequence[Weight],
    names: frozenset[str],
    room: int,
    most_tokens: int,
) -> tuple[int, CpuShare]:
    """The tokens of a step that both processors have room for, and the CPU's part of `room`."""
    own, room = replace(needs, pins=PinOrder(in_host_store(stored, names))), whole_granules(room)
    choices = [tokens for tokens in planner.STEP_TOKENS if tokens <= most_tokens]
    ram = Tier(room, 0, lambda n: planner.too_small(budget, budget.ram + n), step_tokens=choices)
    tokens, slots = planner.choose_buffers(own, ram)
    capacity = min(room, own.pins.total_bytes + needs.full_workspace_bytes(tokens))
    streamed = Residency.of(own, capacity - needs.workspace_bytes(1, 1), slots).streamed
    size = sum(weight.size for weight in stored if weight.name in names)
    return tokens, CpuShare(names, size, capacity, slots, streamed)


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

    layers = [[x.weight for x in (*m.gates, *m.ups, *m.downs)] for m in model.moe_layers]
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
    own = {each.name: each.slabs for each in stored}
    cached = [] if experts == pins.experts.count else spread(pins.experts.matrices)
    others = [slab for expert in cached for matrix in expert for slab in matrix.slabs]
    scanned = max(slabs, pins.scanned_count)
    order = *pins.slabs[slabs:scanned], *others, *pins.slabs[scanned:]
    return [own[slab.name][slab.index - own[slab.name][0].index] for slab in order]


def too_small(vram: int, least: int) -> BudgetError:
    return BudgetError(
        f"{format_size(vram)} of GPU memory is too little for this model. The smallest budget that "
        f"works is --vram {ceil_div(least + arena.GRANULE, MIB)}MiB."
    )
