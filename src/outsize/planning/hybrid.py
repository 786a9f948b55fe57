"""Chooses the weights that the CPU multiplies, and gives them their share of RAM."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from outsize.memory.weight import Weight
from outsize.planning.gpu import in_host_store, left_to_cpu
from outsize.planning.needs import Needs
from outsize.planning.plan import Budget, Plan

__all__ = ["in_host_store", "left_to_cpu", "make_hybrid_plan"]


def make_hybrid_plan(
    needs: Needs,
    budget: Budget,
    stored: Sequence[Weight],
    names: frozenset[str],
    plan_gpu: Callable[[Needs, Budget], Plan],
) -> Plan:
    return plan_gpu(needs, replace(budget, on_cpu=names))
