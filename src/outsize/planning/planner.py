"""Divides a memory budget, or refuses it."""

from collections.abc import Sequence

from outsize._native import PAGE_TOKENS
from outsize.errors import BudgetError, InputError
from outsize.memory import arena
from outsize.memory.kv_spill import SEGMENT_PAGES, SpillPlan, spill_memory, spilled_page_bytes
from outsize.memory.ring import ring_bytes
from outsize.memory.weight import Role
from outsize.models.model import Model
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget, Plan
from outsize.system.sizes import MIB, ceil_div, format_size, round_up

# For what the Store does not own: requests, stacks, code paged in later, and packing's buffers.
RESERVE_BYTES = 56 * MIB
THREAD_BYTES = MIB // 2
ADAPTER_THREAD_BYTES = 2 * MIB
# What Python comes to hold for each slab of an expert that is used, and for each tensor that is
# packed. Packing itself holds a little more for a while, when the Store is still empty.
SLAB_HANDLE_BYTES, RECORD_BYTES = 256, 1536
RESERVED_HANDLE_BYTES = 4 * MIB  # The part of RESERVE_BYTES that is for those.
# The interpreter's share varies a little between runs, and a suggested budget has to work.
SUGGESTION_SLACK = 12 * MIB
STEP_TOKENS = (512, 256, 128, 64, 32, 16)
RING_SLOTS = (16, 12, 8, 6, 4, 3, 2)
SPILL_RING_SLOTS = (16, 8, 4, 2, 1)
SHORTEST_CONTEXT = 256
# A round of self-speculation gives about 5 tokens, and its guesses take about as long as reading
# the substitute from the drive once. Below some size, overheads hide the drive.
TOKENS_A_ROUND = 5
LEAST_GAIN = 1.3
LEAST_STREAMED_BYTES = 256 * MIB


def check_context(needs: Needs, budget: Budget) -> None:
    if budget.max_model_len and budget.max_model_len > needs.context:
        raise InputError(
            f"--max-model-len is {budget.max_model_len:,}, but the model's context is "
            f"{needs.context:,} tokens. Choose that or less."
        )


def handle_bytes(model: Model, packed: bool) -> int:
    """What the process will grow by after it is measured, if the model has very many experts."""
    slabs = model.total(lambda weight: len(weight.sizes) * (weight.role is Role.EXPERT))
    records = 0 if packed else len(model.weights)
    return max(0, slabs * SLAB_HANDLE_BYTES + records * RECORD_BYTES - RESERVED_HANDLE_BYTES)


def make_plan(needs: Needs, budget: Budget) -> Plan:
    check_context(needs, budget)
    pins = needs.pins
    threads = budget.threads * (THREAD_BYTES + ADAPTER_THREAD_BYTES * bool(needs.adapters))
    process = budget.process_bytes + RESERVE_BYTES + budget.reserve + threads
    capacity = (budget.ram - process) // arena.GRANULE * arena.GRANULE
    context = budget.max_model_len or min(needs.context, SHORTEST_CONTEXT)
    adapters, least_kv = max(needs.adapters, default=0), needs.kv_bytes(context)
    spilled = ceil_div(context, PAGE_TOKENS) * spilled_page_bytes(needs.kv)
    if needs.spills and spilled <= budget.spill_disk:
        spilling = needs.kv_bytes(SHORTEST_CONTEXT) + spill_memory(needs.kv, SPILL_RING_SLOTS[-1])
        least_kv = min(least_kv, spilling)

    def without_kv(step_tokens: int, slots: int) -> int:
        return needs.least_bytes(step_tokens, slots) + adapters

    if (least := without_kv(STEP_TOKENS[-1], RING_SLOTS[-1]) + least_kv) > capacity:
        raise too_small(budget, process + least)
    room = capacity - adapters - least_kv
    step_tokens, slots = choose_buffers(needs, room, STEP_TOKENS, capacity // 8, capacity // 16)
    workspace, ring = needs.full_workspace_bytes(step_tokens), ring_bytes(slots, pins.slot_bytes)
    # Adapters get up to half of what the weights leave, and may double if they are overwritten.
    share = max(capacity // 8, (capacity - pins.total_bytes - workspace) // 2)
    spare = capacity - without_kv(step_tokens, slots) - least_kv
    adapters = max(adapters, min(2 * sum(needs.adapters), share, adapters + spare))
    kv_room = (capacity - without_kv(step_tokens, slots)) // arena.GRANULE * arena.GRANULE
    spare_room = capacity - pins.total_bytes - workspace - adapters
    kv_pages, spare_pages = kv_room // needs.kv.page_bytes, spare_room // needs.kv.page_bytes
    max_model_len = budget.max_model_len or min(needs.context, needs.kv.tokens_in(kv_pages))
    if spill := _plan_spill(needs, budget, kv_room, spare_room):
        kv_pages = (kv_room - spill_memory(needs.kv, spill.ring_slots)) // needs.kv.page_bytes
        longest = (spill.resident_pages + spill.pages) * PAGE_TOKENS
        max_model_len = budget.max_model_len or min(needs.context, longest)
    elif spare_pages > 0:  # The weights fit: one long sequence may push them out, not a crowd.
        kv_pages = max(spare_pages, needs.kv_pages(max_model_len))
    room = capacity - needs.workspace_bytes(1, 1) - needs.kv_bytes(1)
    slabs, experts = pins.divide(room, ring)
    pinned, expert_bytes = pins.offsets[slabs], pins.experts.slot_bytes
    absent_experts = (pins.experts.count - experts) * expert_bytes
    return Plan(
        ram=budget.ram,
        process=process,
        capacity=capacity,
        weights=pins.offsets[-1] + pins.experts.count * expert_bytes,
        pinned=pinned + experts * expert_bytes,
        streamed=max(0, pins.scanned_bytes - pinned) + int(needs.expert_use * absent_experts),
        experts=pins.experts.count,
        cached_experts=experts,
        ring_slots=slots,
        ring=ring,
        step_tokens=step_tokens,
        workspace=workspace,
        max_model_len=max_model_len,
        kv_pages=kv_pages,
        kv_page=needs.kv.page_bytes,
        adapters=adapters,
        state_pages=needs.kv.state_pages,
        spill=spill,
    )


def choose_buffers(
    needs: Needs, room: int, choices: Sequence[int], most_workspace: int, most_ring: int
) -> tuple[int, int]:
    """The tokens of a step, and the ring's slots. Either takes its room from the context and the
    weights, so each gets a small share."""
    slots = RING_SLOTS[-1]
    modest = (count for count in choices if needs.full_workspace_bytes(count) <= most_workspace)
    tokens = next((n for n in modest if needs.least_bytes(n, slots) <= room), choices[-1])
    modest = (n for n in RING_SLOTS if ring_bytes(n, needs.pins.slot_bytes) <= most_ring)
    return tokens, next((n for n in modest if needs.least_bytes(tokens, n) <= room), slots)


def _plan_spill(needs: Needs, budget: Budget, kv_room: int, spare_room: int) -> SpillPlan | None:
    """A step reads a byte of KV as often as a byte of weights, so it matters little which stays.
    A long sequence leaves some of `kv_room` to others, unless the weights have it to spare."""
    if not (budget.spill_disk and needs.spills):
        return None
    wanted = ceil_div(budget.max_model_len or needs.context, PAGE_TOKENS)
    page_bytes, fewest = needs.kv.page_bytes, SPILL_RING_SLOTS[-1]
    slots = next((n for n in SPILL_RING_SLOTS if spill_memory(needs.kv, n) <= kv_room // 8), fewest)
    if wanted <= kv_room // page_bytes or (buffers := spill_memory(needs.kv, slots)) > kv_room:
        return None
    resident = max(spare_room - buffers, (kv_room - buffers) * 3 // 4) // page_bytes
    resident = min(resident, (kv_room - buffers) // page_bytes) // SEGMENT_PAGES * SEGMENT_PAGES
    pages = min(wanted - resident, budget.spill_disk // spilled_page_bytes(needs.kv))
    return SpillPlan(resident, pages, slots) if resident + pages > kv_room // page_bytes else None


def substitute_pays(plan: Plan, needs: Needs, size: int) -> bool:
    """Whether a resident draft of `size` gains more than the weights that it displaces cost."""
    least = (
        needs.pins.required_bytes + plan.ring + plan.workspace + needs.kv_bytes(SHORTEST_CONTEXT)
    )
    gain = TOKENS_A_ROUND * plan.streamed / (plan.streamed + 2 * size)
    fits = size + least + plan.adapters <= plan.capacity
    return fits and gain >= LEAST_GAIN and plan.streamed >= LEAST_STREAMED_BYTES


def too_small(budget: Budget, least: int) -> BudgetError:
    smallest = round_up(least + SUGGESTION_SLACK, MIB) // MIB
    cause = "--ram is" if budget.chosen else "This machine can spare"
    context = " A lower --max-model-len needs less." if budget.max_model_len else ""
    return BudgetError(
        f"{cause} {format_size(budget.ram)}, too little for this model: the process already holds "
        f"{format_size(budget.process_bytes)}. The smallest budget that works is "
        f"--ram {smallest}MiB.{context}"
    )
