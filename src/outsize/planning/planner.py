"""Divides the memory that a model runs in, RAM or a GPU's, or refuses it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from outsize.errors import BudgetError, InputError
from outsize.memory import arena
from outsize.memory.kv_spill import SpillPlan, spill_memory, spill_ring_bytes, spilled_page_bytes
from outsize.memory.ring import ring_bytes
from outsize.memory.weight import Role
from outsize.models.model import Model
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget, Plan
from outsize.system.sizes import MIB, format_size, round_up

# For what the pool does not own: requests, stacks, code paged in later, and packing's buffers.
RESERVE_BYTES = 56 * MIB
THREAD_BYTES = MIB // 2
ADAPTER_THREAD_BYTES = 2 * MIB
# What the process holds for each slab of an expert (its handle, and its entry in the native cache),
# and for each tensor that is packed. Packing holds a little more, while the pool is still empty.
SLAB_HANDLE_BYTES, RECORD_BYTES = 320, 1536
RESERVED_HANDLE_BYTES = 4 * MIB  # The part of RESERVE_BYTES that is for those.
# The interpreter's share varies a little between runs, and a suggested budget has to work.
SUGGESTION_SLACK = 12 * MIB
# The choices for each, of which a plan takes the largest that its room makes modest.
STEP_TOKENS = (512, 256, 128, 64, 32, 16)
# A long step reads nearly every absent expert, whatever its size, so a mixture may take more.
LONG_STEP_TOKENS = (8192, 4096, 2048, 1024)
# About how many tokens a large CPU multiplies by a byte of weights while a drive reads one.
TOKENS_PER_READ = 512
RING_SLOTS = (16, 12, 8, 6, 4, 3, 2)
SPILL_RING_SLOTS = (16, 8, 4, 2, 1)
SHORTEST_CONTEXT = 256  # With less, a model is of no use.
MOST_CONTEXTS = 64  # More KV than this many whole contexts is not worth setting aside.


class Tier(NamedTuple):
    """Memory that kernels compute in. In RAM, KV pages and activations borrow room from the weights
    as they need it. On a GPU, each share is set aside for good."""

    capacity: int
    spill_bytes: int  # What the tiers beneath it can hold of keys and values.
    refuse: Callable[[int], BudgetError]  # From the bytes that it lacks.
    is_ram: bool = True
    step_tokens: Sequence[int] = STEP_TOKENS

    def spill_buffers(self, needs: Needs, ring_slots: int) -> int:
        return (spill_memory if self.is_ram else spill_ring_bytes)(needs.kv, ring_slots)


class Residency(NamedTuple):
    """The weights that stay in a tier, and the bytes of the rest that a token reads."""

    room: int  # For them and their ring.
    slabs: int
    experts: int
    pinned: int
    streamed: int

    @classmethod
    def of(cls, needs: Needs, room: int, ring_slots: int) -> "Residency":
        pins, expert_bytes = needs.pins, needs.pins.experts.slot_bytes
        slabs, experts = pins.divide(room, ring_bytes(ring_slots, pins.slot_bytes))
        missed = int(needs.expert_use * ((pins.experts.count - experts) * expert_bytes))
        streamed = pins.streamed_bytes(slabs) + missed
        return cls(room, slabs, experts, pins.offsets[slabs] + experts * expert_bytes, streamed)


def handle_bytes(model: Model, packed: bool) -> int:
    """What the process will grow by after it is measured, if the model has very many experts."""
    slabs = model.total_held(lambda weight: len(weight.sizes) * (weight.role is Role.EXPERT))
    records = 0 if packed else len(model.weights)
    return max(0, slabs * SLAB_HANDLE_BYTES + records * RECORD_BYTES - RESERVED_HANDLE_BYTES)


def make_plan(needs: Needs, budget: Budget, long_steps: bool = False) -> Plan:
    """For a model that runs on the CPU. With `long_steps`, one may pass STEP_TOKENS."""
    threads = budget.threads * (THREAD_BYTES + ADAPTER_THREAD_BYTES * bool(needs.adapters))
    process = budget.process_bytes + RESERVE_BYTES + budget.reserve + threads
    capacity = whole_granules(budget.ram - process)
    ram = Tier(capacity, budget.spill_disk, lambda n: too_small(budget, process + capacity + n))
    plan = divide(needs, budget, ram, process)[0]
    for tokens in _long_steps(needs, plan) if long_steps else ():
        with suppress(BudgetError):
            longer = divide(needs, budget, ram._replace(step_tokens=[tokens]), process)[0]
            # It borrows room from the experts, and never takes any from the context.
            if (longer.max_model_len, bool(longer.spill)) == (plan.max_model_len, bool(plan.spill)):
                return longer
    return plan


def _long_steps(needs: Needs, plan: Plan) -> list[int]:
    """Longest first, from the one whose arithmetic hides its reads. The experts that make room for
    a step have to be read again, so it gets a quarter of the pool at most."""
    experts = needs.pins.experts
    absent = (plan.experts - plan.cached_experts) * experts.slot_bytes
    used = needs.pins.scanned_bytes + needs.expert_use * experts.count * experts.slot_bytes
    # The choices double, so one of them lies between that step and twice it.
    enough = min(2 * TOKENS_PER_READ * absent / max(1, used), plan.max_model_len)
    return [
        tokens
        for tokens in (*LONG_STEP_TOKENS, *STEP_TOKENS)
        if plan.step_tokens < tokens <= enough
        and needs.full_workspace_bytes(tokens) <= plan.capacity // 4
    ]


def divide(needs: Needs, budget: Budget, tier: Tier, process: int) -> tuple[Plan, Residency]:
    """Gives a tier to a step's buffers, to adapters, to KV pages, and then to the weights."""
    if budget.max_model_len and budget.max_model_len > needs.context:
        raise InputError(
            f"--max-model-len is {budget.max_model_len:,}, but the model's context is "
            f"{needs.context:,} tokens. Choose that or less."
        )
    pins, groups, page, capacity = needs.pins, needs.kv.groups, needs.kv.page_bytes, tier.capacity
    context = budget.max_model_len or needs.context
    if needs.bidirectional:
        choices = sorted({*tier.step_tokens, *LONG_STEP_TOKENS, context}, reverse=True)
        least = budget.max_model_len or min(context, SHORTEST_CONTEXT)
        longest = max(context, tier.step_tokens[0])
        tier = tier._replace(step_tokens=[n for n in choices if least <= n <= longest])
    one_adapter, kv = max(needs.adapters, default=0), least_kv(needs, budget, tier)
    step_tokens, slots = choose_buffers(needs, tier, one_adapter + kv)
    context = min(context, step_tokens) if needs.bidirectional else context
    workspace = needs.full_workspace_bytes(step_tokens)
    # What is left if as many weights as possible stream, and if none does.
    most = capacity - needs.least_bytes(step_tokens, slots)
    spare = capacity - pins.total_bytes - workspace

    # Adapters may double, if they are overwritten. In RAM they get up to half of what is spare.
    share = max(capacity // 8, spare // 2 * tier.is_ram)
    wanted = 2 * (sum(needs.adapters) + needs.adapted_experts)
    adapters = max(one_adapter, whole_granules(min(wanted, share, most - kv)))
    most, spare = most - adapters, spare - adapters

    if not tier.is_ram:  # What KV takes there, weights that stream never get back.
        most = spare if spare >= kv else min(most, max(kv, capacity // 8))
    kv_room = whole_granules(most)
    spill = _plan_spill(needs, tier, context, kv_room, spare * tier.is_ram)
    spill_buffers = tier.spill_buffers(needs, spill.ring_slots) if spill else 0
    kv_pages = (kv_room - spill_buffers) // page
    longest = min(context, spill.longest(groups) if spill else groups.tokens_in(kv_pages))

    if tier.is_ram:
        if not spill and spare >= page:  # One long sequence may push weights out, but not a crowd.
            kv_pages = max(spare // page, needs.kv_pages(longest))
        taken = needs.workspace_bytes(1, 1) + needs.kv_bytes(1)
    else:
        kv_pages = min(kv_pages, MOST_CONTEXTS * needs.kv_pages(context))
        taken = workspace + adapters + spill_buffers + arena.footprint(kv_pages * page)
    resident = Residency.of(needs, capacity - taken, slots)
    plan = Plan(
        ram=budget.ram,
        process=process,
        capacity=capacity,
        weights=pins.offsets[-1] + pins.experts.count * pins.experts.slot_bytes,
        pinned=resident.pinned,
        streamed=resident.streamed,
        experts=pins.experts.count,
        cached_experts=resident.experts,
        ring_slots=slots,
        ring=ring_bytes(slots, pins.slot_bytes),
        step_tokens=step_tokens,
        workspace=workspace,
        max_model_len=longest,
        kv_pages=kv_pages,
        kv_page=page,
        kv_groups=groups,
        adapters=adapters,
        spill=spill,
    )
    return plan, resident


def choose_buffers(needs: Needs, tier: Tier, taken: int = 0) -> tuple[int, int]:
    """The tokens of a step, and the ring's slots. Either takes its room from the context and the
    weights, so each gets a small share. A bus is faster than a drive, and needs a longer ring."""
    room, tokens, slots = tier.capacity - taken, tier.step_tokens[-1], RING_SLOTS[-1]
    if (least := needs.least_bytes(tokens, slots)) > room:
        raise tier.refuse(least - room)
    most_workspace, most_ring = tier.capacity // 8, tier.capacity // (16 if tier.is_ram else 8)
    modest = (n for n in tier.step_tokens if needs.full_workspace_bytes(n) <= most_workspace)
    tokens = next((n for n in modest if needs.least_bytes(n, slots) <= room), tokens)
    modest = (n for n in RING_SLOTS if ring_bytes(n, needs.pins.slot_bytes) <= most_ring)
    return tokens, next((n for n in modest if needs.least_bytes(tokens, n) <= room), slots)


def least_kv(needs: Needs, budget: Budget, tier: Tier) -> int:
    """Unless a context is asked for, RAM may shorten it. A GPU always has RAM to spill to."""
    usual = min(needs.context, SHORTEST_CONTEXT) if tier.is_ram else needs.context
    context = budget.max_model_len or usual
    if needs.kv_pages(context) * spilled_page_bytes(needs.kv) > tier.spill_bytes:
        return needs.kv_bytes(context)
    spilling = needs.kv_bytes(SHORTEST_CONTEXT) + tier.spill_buffers(needs, SPILL_RING_SLOTS[-1])
    return min(needs.kv_bytes(context), spilling)


def _plan_spill(needs: Needs, tier: Tier, context: int, room: int, spare: int) -> SpillPlan | None:
    """A step reads a byte of KV as often as a byte of weights, so it matters little which stays.
    A long sequence leaves some of `room` to others, unless the weights have it to `spare`."""
    groups, page = needs.kv.groups, needs.kv.page_bytes
    modest = (n for n in SPILL_RING_SLOTS if tier.spill_buffers(needs, n) <= room // 8)
    buffers = tier.spill_buffers(needs, slots := next(modest, SPILL_RING_SLOTS[-1]))
    in_memory, left = groups.tokens_in(room // page), room - buffers
    if in_memory >= context or needs.bidirectional or left < groups.state_pages * page:
        return None
    own = min(left, max(spare - buffers, left * 3 // 4))
    spill = SpillPlan.of(groups, context, own // page, slots)
    spill = spill._replace(pages=min(spill.pages, tier.spill_bytes // spilled_page_bytes(needs.kv)))
    return spill if spill.pages and spill.longest(groups) > in_memory else None


def whole_granules(size: int) -> int:
    return size // arena.GRANULE * arena.GRANULE


def too_small(budget: Budget, least: int) -> BudgetError:
    smallest = round_up(least + SUGGESTION_SLACK, MIB) // MIB
    cause = "--ram is" if budget.chosen else "This machine can spare"
    context = " A lower --max-model-len needs less." if budget.max_model_len else ""
    return BudgetError(
        f"{cause} {format_size(budget.ram)}, too little for this model: the process already holds "
        f"{format_size(budget.process_bytes)}. The smallest budget that works is "
        f"--ram {smallest}MiB.{context}"
    )
