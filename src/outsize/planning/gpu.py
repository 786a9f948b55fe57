"""Divides a GPU's memory, and the RAM beneath it. On a GPU, no share changes once it is made."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from outsize._native import PAGE_TOKENS
from outsize.errors import BudgetError
from outsize.memory import arena, weight
from outsize.memory.kv_spill import (
    SEGMENT_PAGES,
    SpillPlan,
    spill_ring_bytes,
    spilled_page_bytes,
    staging_bytes,
)
from outsize.memory.pin_order import PinOrder, spread
from outsize.memory.ring import ring_bytes
from outsize.memory.weight import Role, Slab, Weight
from outsize.planning import planner
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget, GpuShare, Plan
from outsize.planning.planner import RING_SLOTS, SHORTEST_CONTEXT, SPILL_RING_SLOTS
from outsize.system.sizes import MIB, ceil_div, format_size, round_up

VRAM_RESERVE_BYTES = 64 * MIB  # For kernels' code and small tables.
RAM_RESERVE_BYTES = 192 * MIB  # For compiling kernels for shapes that are first met later.
STEP_TOKENS = (2048, 1024, *planner.STEP_TOKENS)
STAGING_BUFFERS = (16, 8, 4, 2)
MOST_CONTEXTS = 64  # More KV than this many whole contexts is not worth taking from others.


class _Division(NamedTuple):
    """Of the GPU's memory."""

    step_tokens: int
    ring_slots: int
    adapters: int
    kv_pages: int
    spill: SpillPlan | None
    room: int  # For weights and their ring.


def make_gpu_plan(
    needs: Needs, budget: Budget, vram: int, stored: Sequence[Weight], draft_bytes: int = 0
) -> Plan:
    """`needs` are those of the weights on the device, and `stored` are the same as packed."""
    planner.check_context(needs, budget)
    pins, context = needs.pins, budget.max_model_len or needs.context
    largest = max(slab.size for each in stored for slab in each.slabs)
    buffer = max(largest, weight.SLAB_BYTES, needs.kv.page_bytes, spill_ring_bytes(needs.kv, 1))
    buffer = round_up(buffer, weight.ALIGNMENT)
    fixed = VRAM_RESERVE_BYTES + arena.footprint(buffer) + draft_bytes
    capacity = (vram - fixed) // arena.GRANULE * arena.GRANULE
    least_kv = _least_kv(needs, context, asked=bool(budget.max_model_len))
    if capacity < (least := _least(needs, least_kv, STEP_TOKENS[-1], RING_SLOTS[-1])):
        raise too_small(vram, fixed + least)
    own = _divide(needs, context, least_kv, capacity)
    ring = ring_bytes(own.ring_slots, pins.slot_bytes)
    slabs, experts = pins.divide(own.room, ring)

    process, buffers, ram_room = _divide_ram(needs, budget, buffer)
    absent = off_device(pins, stored, slabs, experts)
    ends = [0, *accumulate(slab.size for slab in absent)]
    kept = bisect_right(ends, ram_room) - 1
    spill = own.spill and _back(own.spill, needs, ram_room - ends[kept], budget.spill_disk)
    longest = needs.kv.tokens_in(
        max(own.kv_pages, spill.resident_pages + spill.pages if spill else 0)
    )
    if longest < (budget.max_model_len or 0):
        raise BudgetError(
            f"Only {longest:,} tokens of context fit in the GPU, --ram and the cache folder "
            "together. Lower --max-model-len, or raise one of those."
        )

    missed = needs.expert_use * (1 - experts / max(1, pins.experts.count))
    uses = {w.name: {Role.EXPERT: missed, Role.EMBEDDING: 0}.get(w.role, 1) for w in stored}
    traffic = [slab.size * uses[slab.name] for slab in absent]
    return Plan(
        ram=budget.ram,
        process=process,
        capacity=capacity,
        weights=pins.offsets[-1] + pins.experts.count * pins.experts.slot_bytes,
        pinned=pins.offsets[slabs] + experts * pins.experts.slot_bytes,
        streamed=int(sum(traffic)),
        experts=pins.experts.count,
        cached_experts=experts,
        ring_slots=own.ring_slots,
        ring=ring,
        step_tokens=own.step_tokens,
        workspace=needs.full_workspace_bytes(own.step_tokens),
        max_model_len=min(longest, context),
        kv_pages=own.kv_pages,
        kv_page=needs.kv.page_bytes,
        adapters=own.adapters,
        state_pages=needs.kv.state_pages,
        spill=spill if longest > PAGE_TOKENS * own.kv_pages else None,
        gpu=GpuShare(
            vram,
            own.room,
            slabs,
            buffers,
            buffer,
            kept,
            ends[kept],
            int(sum(traffic[kept:])),
            ram_room,
        ),
    )


def _least_kv(needs: Needs, context: int, asked: bool) -> int:
    """A context that was `asked` for, and cannot spill, must fit whole."""
    if asked and not needs.spills:
        return needs.kv_bytes(context)
    spilling = needs.kv_bytes(SHORTEST_CONTEXT) + spill_ring_bytes(needs.kv, 1) * needs.spills
    return min(needs.kv_bytes(context), spilling)


def _least(needs: Needs, least_kv: int, tokens: int, slots: int) -> int:
    return needs.least_bytes(tokens, slots) + max(needs.adapters, default=0) + least_kv


def _divide(needs: Needs, context: int, least_kv: int, capacity: int) -> _Division:
    pins, layout = needs.pins, needs.kv
    one_adapter, wanted = max(needs.adapters, default=0), needs.kv_pages(context)
    tokens, slots = planner.choose_buffers(
        needs, capacity - one_adapter - least_kv, STEP_TOKENS, capacity // 8, capacity // 8
    )
    spare = capacity - _least(needs, least_kv, tokens, slots)
    more = max(0, min(2 * sum(needs.adapters), capacity // 8, one_adapter + spare) - one_adapter)
    more = more // arena.GRANULE * arena.GRANULE
    rest = capacity - needs.full_workspace_bytes(tokens) - one_adapter - more
    if (kv_room := rest - pins.total_bytes) < least_kv:  # Weights stream.
        kv_room = min(least_kv + spare - more, max(least_kv, capacity // 8))
    kv_room = kv_room // arena.GRANULE * arena.GRANULE
    kv_pages, spill = min(kv_room // layout.page_bytes, MOST_CONTEXTS * wanted), None
    if kv_pages < wanted and needs.spills:
        kv_slots = next(
            (n for n in SPILL_RING_SLOTS if spill_ring_bytes(layout, n) <= kv_room // 8), 1
        )
        rest -= spill_ring_bytes(layout, kv_slots)
        kv_pages = (kv_room - spill_ring_bytes(layout, kv_slots)) // layout.page_bytes
        resident = kv_pages * 3 // 4 // SEGMENT_PAGES * SEGMENT_PAGES
        spill = SpillPlan(resident, wanted - resident, kv_slots)
    room = rest - arena.footprint(kv_pages * layout.page_bytes)
    return _Division(tokens, slots, one_adapter + more, kv_pages, spill, room)


def _divide_ram(needs: Needs, budget: Budget, buffer: int) -> tuple[int, int, int]:
    """The process's share, the number of pinned buffers, and the room that is left."""
    process = budget.process_bytes + planner.RESERVE_BYTES + RAM_RESERVE_BYTES + budget.reserve
    # Prompts on disk pass through pages of their own, and adapters are packed in RAM first.
    process += 2 * arena.footprint(staging_bytes(needs.kv)) + 3 * max(needs.adapters, default=0)
    modest = (count for count in STAGING_BUFFERS if count * buffer <= (budget.ram - process) // 4)
    buffers = next(modest, STAGING_BUFFERS[-1])
    room = budget.ram - process - arena.footprint(buffers * buffer) - 2 * arena.GRANULE
    if room < 0:
        raise planner.too_small(budget, budget.ram - room)
    return process, buffers, room - budget.taken


def _back(spill: SpillPlan, needs: Needs, ram: int, disk: int) -> SpillPlan:
    """Cuts its pages to what RAM and then the drive can hold."""
    in_ram = min(spill.pages, ram // (page := spilled_page_bytes(needs.kv)))
    return spill._replace(pages=min(spill.pages, in_ram + disk // page), ram_pages=in_ram)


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
