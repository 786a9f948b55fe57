"""Plans a training run twice over: for the GPU above RAM, and then for RAM above the drive."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from outsize.errors import BudgetError
from outsize.memory import arena, weight
from outsize.planning import gpu, planner
from outsize.planning.plan import Budget
from outsize.planning.training import Search, process_bytes, step_seconds
from outsize.planning.training_plan import (
    OPTIMISER,
    Rates,
    StateGroup,
    TrainingNeeds,
    TrainingPlan,
    Usage,
)
from outsize.system.sizes import MIB

# A GPU multiplies far faster than its bus brings weights, so a pass must be long to hide that.
PASS_TOKENS = (32768, 24576, 16384, 12288, 8192, 6144, 4096, 3072, 2048, 1024, 512, 256, 128, 64)
AMPLE_PASS_TOKENS = 4096, 8192
LARGEST_STAGING = 1024 * MIB  # This is how far the CPU may run ahead of the GPU.
LINK_BUFFERS = 2


def make_gpu_training_plan(
    needs: TrainingNeeds, budget: Budget, vram: int, rates: Callable[[], Rates]
) -> TrainingPlan:
    own = _plan_device(needs, vram, cache(rates))
    pieces = [piece for group in needs.groups for piece in group.pieces]
    least = arena.footprint(2 * max(weight.SLAB_BYTES, *(piece.size for piece in pieces)))
    process = process_bytes(needs, budget) + gpu.RAM_RESERVE_BYTES
    process += arena.footprint(LINK_BUFFERS * weight.SLAB_BYTES)
    on_gpu = set(own.resident)
    groups = [part for group in needs.groups for part in _divide(group, on_gpu.__contains__)]
    spilled = own.usage.spilled
    held, bare = Usage(0, 0, 0, 0, arena.footprint(spilled)), Usage(0, 0, 0, spilled)
    ample = max(least, arena.footprint(min(LARGEST_STAGING, (budget.ram - process) // 16)))
    for usage, staging in (held, ample), (bare, ample), (bare, least):
        beneath = replace(needs, groups=groups, measure=lambda _, usage=usage: usage)  # type: ignore[misc]
        search = Search(beneath, budget.ram, process + staging)
        # An activation is written once and read once, as a moment is, so it has no better claim.
        if (plan := search.place(replace(own.policy, lent=own.usage.heap))) and not (
            usage.held and plan.on_disk
        ):
            return replace(plan, gpu=own, staging=staging)
    raise planner.too_small(budget, search.least_for(own.policy))


def gpu_step_seconds(plan: TrainingPlan, needs: TrainingNeeds, rates: Rates) -> float:
    assert plan.gpu
    return max(step_seconds(plan.gpu, needs, _over_bus(rates)), step_seconds(plan, needs, rates))


def _plan_device(needs: TrainingNeeds, vram: int, rates: Callable[[], Rates]) -> TrainingPlan:
    groups = [group for group in needs.groups if group.name != OPTIMISER]
    needs, fixed = replace(needs, groups=groups), gpu.VRAM_RESERVE_BYTES + 2 * arena.GRANULE
    fixed += arena.footprint(weight.SLAB_BYTES)
    search = Search(needs, vram, fixed, PASS_TOKENS, AMPLE_PASS_TOKENS)
    if ample := search.ample():
        return ample
    if not (plans := list(search.plans())):
        raise BudgetError(f"{gpu.too_small(vram, search.least())}{search.shorter}")
    return min(plans, key=lambda plan: step_seconds(plan, needs, _over_bus(rates())))


def _over_bus(rates: Rates) -> Rates:
    bus = rates.bus_bytes_per_second
    return replace(rates, read_bytes_per_second=bus, write_bytes_per_second=bus)


def _divide(group: StateGroup, stays: Callable[..., bool]) -> list[StateGroup]:
    """What stays on the GPU passes through RAM once a step at most."""
    once = StateGroup(
        group.name,
        [piece for piece in group.pieces if stays(piece)],
        group.required,
        reads_per_step=int(group.summed or group.updated),
        updated=group.summed or group.updated,
    )
    return [once, replace(group, pieces=[piece for piece in group.pieces if not stays(piece)])]
