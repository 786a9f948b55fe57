"""Plans for a GPU that is coherent with RAM, such as Grace Hopper's. Its kernels read a share of
the weights in RAM, where they lie, so both memories serve at once. The idea is BOOST's."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from outsize.errors import BudgetError
from outsize.memory import arena
from outsize.memory.pin_order import PinOrder, spread
from outsize.memory.weight import Role, Slab
from outsize.models.model import Model
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget, InPlace, Plan

_STEPS = 256  # A share is a multiple of one in so many.


def read_in_place(model: Model, matrices: float, experts: float) -> list[Slab]:
    """Those shares of the experts and of each matrix, since only within a kernel are the two
    memories read together. An embedding that is only looked up lies there too."""
    lookups = [s for w in model.pins.dense if w.role is Role.EMBEDDING for s in w.slabs]
    every = model.pins.experts.matrices
    chosen = spread(every)[: int(experts * len(every))]
    own = [slab for expert in chosen for matrix in expert for slab in matrix.slabs]
    return _of_matrices(model, matrices) + own + lookups


def with_both_memories(
    plain: Plan,
    model: Model,
    needs: Needs,
    budget: Budget,
    best_share: float,
    make_plan: Callable[[Needs, Budget], Plan],
) -> Plan:
    """The `best_share` of the matrices lies in RAM. If the GPU has no room for the rest, experts
    follow, or else more of the matrices. If RAM has none, the `plain` plan stands."""
    assert plain.gpu
    fits = plain.pinned == plain.weights
    lacking = 0 if fits else plain.weights - plain.gpu.room + 2 * arena.GRANULE

    def shares(step: int) -> tuple[float, float]:
        return (best_share, step / _STEPS) if plain.experts else (max(best_share, step / _STEPS), 0)

    def size(step: int) -> int:
        return sum(slab.size for slab in read_in_place(model, *shares(step)))

    step = bisect_left(range(_STEPS), lacking, key=size) if lacking else 0
    in_ram, held = dict.fromkeys(read_in_place(model, *shares(step)), 1), size(step)
    own = replace(needs, pins=PinOrder(model.weights, in_ram.get))
    with suppress(BudgetError):
        plan = make_plan(own, replace(budget, reserve=budget.reserve + arena.footprint(held)))
        assert plan.gpu
        if held and plan.pinned == plan.weights and plan.max_model_len >= plain.max_model_len:
            matrix_bytes = sum(slab.size for slab in _of_matrices(model, shares(step)[0]))
            gpu = replace(plan.gpu, in_place=InPlace(*shares(step), matrix_bytes, held))
            whole, process = plan.weights + held, plain.process
            return replace(plan, weights=whole, pinned=whole, process=process, gpu=gpu)
    return plain


def _of_matrices(model: Model, share: float) -> list[Slab]:
    """Rounded down, since a kernel would wait for RAM far longer than for the GPU's memory."""
    matrices = [w.slabs for w in model.pins.dense if w.role in (Role.PROJECTION, Role.HEAD)]
    return [slab for slabs in matrices for slab in spread(slabs)[: int(share * len(slabs))]]
