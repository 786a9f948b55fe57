"""Chooses the weights that the CPU multiplies, and gives them their share of RAM."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from outsize.memory import arena
from outsize.memory.pin_order import PinOrder
from outsize.memory.ring import ring_bytes
from outsize.memory.weight import Role, Weight
from outsize.models.model import Model
from outsize.planning import planner
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget, CpuShare, Plan
from outsize.planning.planner import RING_SLOTS, STEP_TOKENS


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


def make_hybrid_plan(
    needs: Needs,
    budget: Budget,
    stored: Sequence[Weight],
    names: frozenset[str],
    plan_gpu: Callable[[Needs, Budget], Plan],
) -> Plan:
    """`needs` has the pins of the GPU's weights only."""
    bare, pins = plan_gpu(needs, budget), PinOrder(in_host_store(stored, names))
    assert bare.gpu
    room = bare.gpu.ram_room // arena.GRANULE * arena.GRANULE

    own = replace(needs, pins=pins)
    if (least := own.least_bytes(STEP_TOKENS[-1], RING_SLOTS[-1])) > room:
        raise planner.too_small(budget, budget.ram - room + least)
    choices = [tokens for tokens in STEP_TOKENS if tokens <= bare.step_tokens]
    tokens, slots = planner.choose_buffers(own, room, choices, room // 8, room // 16)
    capacity = min(room, pins.total_bytes + needs.full_workspace_bytes(tokens))
    plan = plan_gpu(needs, replace(budget, taken=capacity))
    slabs, experts = pins.divide(
        capacity - needs.workspace_bytes(1, 1), ring_bytes(slots, pins.slot_bytes)
    )
    absent = (pins.experts.count - experts) * pins.experts.slot_bytes
    streamed = max(0, pins.scanned_bytes - pins.offsets[slabs]) + int(needs.expert_use * absent)
    size = sum(weight.size for weight in stored if weight.name in names)
    share = CpuShare(names, size, capacity, slots, streamed)
    return replace(plan, step_tokens=tokens, cpu=share)
