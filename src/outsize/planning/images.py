"""The memory that images can borrow under a plan. None is set aside, unless the user asks."""

from dataclasses import replace
from typing import NamedTuple

from outsize.memory import arena
from outsize.memory.kv_spill import spill_memory, spilled_page_bytes
from outsize.planning import planner
from outsize.planning.needs import Needs
from outsize.planning.plan import Plan
from outsize.planning.planner import whole_granules
from outsize.system.sizes import ceil_div

MOST_OF_KV = 1 / 8  # What a tower may take of a GPU's KV pages, beyond those of a whole context.


class ImageRoom(NamedTuple):
    """RAM for decoding images, for their rows, and on a CPU for the tower."""

    free: int  # What no text needs: it is spare, or holds weights that can stream meanwhile.
    kv_pages: int  # How many may be kept out of use, for more.
    page_bytes: int
    vram: int = 0  # A GPU's workspace, which is idle between steps.

    @classmethod
    def of(cls, plan: Plan, needs: Needs, set_aside: int) -> "ImageRoom":
        if not plan.gpu:
            taken = needs.least_bytes(plan.step_tokens, plan.ring_slots) + plan.adapters
            taken += spill_memory(needs.kv, plan.spill.ring_slots) if plan.spill else 0
            taken += arena.footprint(plan.kv_pages * plan.kv_page)
            return cls(max(0, plan.capacity - taken) + set_aside, plan.kv_pages, plan.kv_page)
        taken = plan.gpu.kept_bytes + (plan.gpu.in_place.size if plan.gpu.in_place else 0)
        taken += plan.spill.ram_pages * spilled_page_bytes(needs.kv) if plan.spill else 0
        taken += arena.footprint(plan.cpu.kv_pages * plan.kv_page) if plan.cpu else 0
        vram = plan.workspace - arena.footprint(plan.step_tokens * needs.inbox_bytes)
        return cls(max(0, plan.gpu.ram_room - taken) + set_aside, 0, 1, vram)

    def pages_for(self, size: int) -> int:
        """The KV pages that must stay out of use for images to have so many bytes."""
        return ceil_div(size - self.free + arena.GRANULE, self.page_bytes) * (size > self.free)

    def lacking(self, size: int, pages_in_use: int) -> int:
        """The bytes that would be missing, even with only one sequence running."""
        return max(0, self.pages_for(size) - max(0, self.kv_pages - pages_in_use)) * self.page_bytes


def more_ram(plan: Plan, lacking: int) -> int:
    """What to add to a budget, of which longer steps and the ring may then take 3/16."""
    enough = 16 * (plan.capacity - plan.workspace - plan.ring + lacking) // 13
    return max(lacking, enough - plan.capacity) + planner.SUGGESTION_SLACK


def with_tower_room(plan: Plan, needs: Needs, wanted: int, set_aside: int) -> Plan:
    """Enlarges a GPU's workspace by what was `set_aside`, and then to the bytes `wanted` if that
    costs no weight its place, and a sequence none of its context."""
    assert plan.gpu
    plan = replace(plan, workspace=plan.workspace + set_aside, capacity=plan.capacity + set_aside)
    assert plan.gpu
    missing = wanted - ImageRoom.of(plan, needs, 0).vram
    if missing <= 0 or plan.gpu.room < needs.pins.total_bytes:
        return plan
    spare = min(missing, whole_granules(plan.gpu.room - needs.pins.total_bytes))
    kv = arena.footprint(plan.kv_pages * plan.kv_page)
    pages = min(plan.kv_pages, whole_granules(kv - missing + spare) // plan.kv_page)
    least = max(needs.kv_pages(plan.max_model_len), (1 - MOST_OF_KV) * plan.kv_pages)
    if pages < plan.kv_pages and (pages < least or plan.spill):
        return plan
    gpu = replace(plan.gpu, room=plan.gpu.room - spare)
    return replace(plan, workspace=plan.workspace + missing, kv_pages=pages, gpu=gpu)
