"""Gives the RAM that a GPU's plan leaves over to the keys and values of whole sequences."""

from dataclasses import replace

from outsize.memory import arena
from outsize.memory.kv_spill import spilled_page_bytes
from outsize.planning.needs import Needs
from outsize.planning.plan import Plan
from outsize.planning.planner import MOST_CONTEXTS

LANE_TOKENS = 128  # Their activations take room from the GPU's own sequences.


def with_overflow(plan: Plan, needs: Needs, context: int, lane_tokens: int) -> Plan:
    """Pages are streamed back to the GPU only if RAM cannot hold a whole `context`."""
    assert plan.gpu
    assert plan.cpu
    room = plan.gpu.ram_room - plan.gpu.kept_bytes - arena.GRANULE
    wanted = needs.kv_pages(context)
    if plan.spill and room < wanted * plan.kv_page:
        room -= plan.spill.ram_pages * spilled_page_bytes(needs.kv)
    elif room >= wanted * plan.kv_page:
        plan = replace(plan, spill=None, max_model_len=context)
    pages = max(0, min(room // plan.kv_page, MOST_CONTEXTS * wanted))
    assert plan.cpu
    capacity = plan.cpu.capacity + arena.footprint(pages * plan.kv_page)
    return replace(
        plan, cpu=replace(plan.cpu, capacity=capacity, kv_pages=pages, lane_tokens=lane_tokens)
    )
