"""Divides each tier among a training run's activations and state, or refuses it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import fmean
from typing import Any

from outsize._native import PAGE_TOKENS
from outsize.errors import BudgetError
from outsize.memory import arena
from outsize.memory.ring import ring_bytes
from outsize.memory.swap_files import Storage
from outsize.memory.swapper import MOST_HELD
from outsize.planning import gpu, planner
from outsize.planning.plan import Budget
from outsize.planning.training_plan import (
    OPTIMISER,
    ActivationPolicy,
    ActivationUsage,
    Rates,
    StateGroup,
    TrainingNeeds,
    TrainingPlan,
)
from outsize.system.sizes import MIB, round_up

THREAD_BYTES = 2 * MIB  # The kernels' blocks and bands, and an adapter's matmuls.
PARTITION_BYTES = 1536  # What Python holds for each partition.
TOKEN_BYTES = 160  # And for each token of a step.
PASS_TOKENS = (8192, 6144, 4864, 3584, 2560, 2048, 1536, 1024, 768, 512, 384, 256, 128, 64)
AMPLE_PASS_TOKENS = 1024, 2048  # Below these, matmuls slow down. Above, they gain nothing.
LARGEST_RING = 256 * MIB
RECOMPUTED_SHARE = 0.75  # A block's last matmul is not made again.
OVERLAPPED_SHARE = 0.7  # Of the arithmetic's time, which I/O can hide in. It comes in bursts.
WEAR_SECONDS_PER_BYTE = 1e-9  # A plan that writes a gigabyte more must save a second.
# A GPU multiplies far faster than its bus brings weights, so a pass must be long to hide that.
GPU_PASS_TOKENS = (
    32768,
    24576,
    16384,
    12288,
    8192,
    6144,
    4096,
    3072,
    2048,
    1024,
    512,
    256,
    128,
    64,
)
GPU_AMPLE_PASS_TOKENS = 4096, 8192
STAGING_BUFFERS = 12, 2  # Pinned for the bus: one for each transfer in flight, or the fewest.


def make_training_plan(
    needs: TrainingNeeds,
    budget: Budget,
    vram: int | None,
    disk: int,
    rates: Callable[[], Rates],
    reserved: int = 0,
) -> TrainingPlan:
    """`rates` is asked for only if something has to give. If no plan fits the `disk`, it gives the
    one that needs least. `reserved` is taken from `vram` first."""
    rates = cache(rates)
    if vram is not None:
        return _plan_beneath(_plan_gpu(needs, vram, rates, reserved), needs, budget)

    def cost(plan: TrainingPlan) -> tuple[bool, float]:
        if plan.disk > disk:
            return True, plan.disk
        return False, step_seconds(plan, needs, rates()) + WEAR_SECONDS_PER_BYTE * plan.written

    search = Search(needs, budget.ram, process_bytes(needs, budget))
    return search.best(cost, partial(planner.too_small, budget))


def _plan_gpu(
    needs: TrainingNeeds, vram: int, rates: Callable[[], Rates], reserved: int
) -> TrainingPlan:
    """The GPU above RAM. The optimiser's state never comes to it."""
    fixed = gpu.VRAM_RESERVE_BYTES + 2 * arena.GRANULE + arena.footprint(needs.largest_partition)
    fixed += arena.footprint(needs.inbox_bytes) + reserved
    needs = replace(needs, groups=[group for group in needs.groups if group.name != OPTIMISER])
    search = Search(needs, vram, fixed, GPU_PASS_TOKENS, GPU_AMPLE_PASS_TOKENS)
    return search.best(
        lambda plan: step_seconds(plan, needs, rates().over_bus()), partial(gpu.too_small, vram)
    )


def _plan_beneath(top: TrainingPlan, needs: TrainingNeeds, budget: Budget) -> TrainingPlan:
    """RAM, between the GPU of the plan `top` and the drive."""
    on_gpu, size, spilled = set(top.resident), needs.largest_partition, top.usage.spilled
    groups = [part for group in needs.groups for part in group.beneath(on_gpu)]
    held, bare = ActivationUsage(held=arena.footprint(spilled)), ActivationUsage(spilled=spilled)
    process, (most, fewest) = process_bytes(needs, budget) + gpu.RAM_RESERVE_BYTES, STAGING_BUFFERS
    for usage, buffers in (held, most), (bare, most), (bare, fewest):
        beneath = replace(needs, groups=groups, measure=lambda _, usage=usage: usage)  # type: ignore[misc]
        search = Search(beneath, budget.ram, process + arena.footprint(buffers * size))
        plan = search.place(replace(top.policy, least_heap=top.usage.heap))
        # An activation is written once and read once, as a moment is, so it has no better claim.
        if plan and not (usage.held and plan.on_disk):
            return replace(plan, gpu=top, staging=(buffers, size))
    raise planner.too_small(budget, search.least_for(top.policy))


def process_bytes(needs: TrainingNeeds, budget: Budget) -> int:
    fixed = budget.process_bytes + planner.RESERVE_BYTES + budget.reserve
    fixed += budget.threads * THREAD_BYTES + sum(group.workspace for group in needs.groups)
    partitions = sum(len(group.partitions) for group in needs.groups)
    return fixed + partitions * PARTITION_BYTES + needs.step.largest * TOKEN_BYTES


def pass_starts(slots: Sequence[int], limit: int) -> list[int]:
    """The sequences that begin a pass, if each pass takes as many as fit."""
    starts, room = [], 0
    for place, size in enumerate(slots):
        if size > room:
            starts.append(place)
            room = limit
        room -= size
    return starts


def step_seconds(plan: TrainingPlan, needs: TrainingNeeds, rates: Rates) -> float:
    """Predicted. With a GPU, that of the slower of the two tiers."""
    policy, fill = plan.policy, rates.fill_tokens
    forwards = (1 + RECOMPUTED_SHARE * _recomputed(policy, needs)) * rates.forward_seconds
    tokens = needs.step.tokens + fill * plan.passes
    labels = needs.step.labels + fill * _chunks(policy, needs, plan.passes)
    compute = tokens * (forwards + rates.backward_seconds) + labels * rates.head_seconds
    scoring = tokens * rates.forward_seconds + labels * rates.head_seconds / 3
    compute += needs.step.scorings * scoring
    drive = plan.read / rates.read_bytes_per_second + plan.written / rates.write_bytes_per_second
    busy = rates.busy_seconds_per_byte * (plan.read + plan.written)
    compute, sampling = compute * needs.step.updates, 0.0
    if rollouts := needs.step.rollouts:  # Their passes are too short to hide their reads.
        passes = rollouts.passes((plan.gpu or plan).usage.heap)
        tokens = max(needs.step.tokens, fill * passes)
        reading = plan.sampled / rates.read_bytes_per_second
        sampling = max(reading, tokens * (rates.forward_seconds + rates.head_seconds / 3))
    seconds = sampling + compute + busy + max(0, drive - OVERLAPPED_SHARE * compute)
    return max(seconds, step_seconds(plan.gpu, needs, rates.over_bus())) if plan.gpu else seconds


class Search:
    """The ways to divide one tier: what `process` leaves of `ram`."""

    def __init__(
        self,
        needs: TrainingNeeds,
        ram: int,
        process: int,
        pass_tokens: Sequence[int] = PASS_TOKENS,
        ample_tokens: Sequence[int] = AMPLE_PASS_TOKENS,
    ) -> None:
        self._needs, self._ram, self._process = needs, ram, process
        self._measure, self._choices, self._ample = needs.measure, pass_tokens, ample_tokens
        orders = [group.order for group in needs.groups]
        self._capacity = planner.whole_granules(ram - process)
        self._all = arena.footprint(sum(order.size for order in orders))
        self._required = arena.footprint(sum(g.order.size for g in needs.groups if g.required))
        self._state = sum(order.by_storage[Storage.STATE] for order in orders)
        self._least_ring = ring_bytes(MOST_HELD, needs.largest_partition)
        rollouts = needs.step.rollouts
        self._heaps = rollouts.heap_sizes(self._least_ring) if rollouts else [0]
        self._ring = max(self._least_ring, arena.footprint(min(LARGEST_RING, self._capacity // 8)))

    def best(
        self, cost: Callable[[TrainingPlan], Any], too_small: Callable[[int], BudgetError]
    ) -> TrainingPlan:
        if plan := self.ample() or min(self.plans(), key=cost, default=None):
            return plan
        shorter = " A lower --max-length needs less." * (self._needs.step.longest > PASS_TOKENS[-3])
        raise BudgetError(f"{too_small(self.least())}{shorter}")

    def ample(self) -> TrainingPlan | None:
        for tokens in self._sizes(self._ample):
            policy = replace(self._policy(tokens, self._needs.blocks), least_heap=self._heaps[0])
            if self._all <= self._capacity - self._measure(policy).memory:
                return self.place(policy)
        return None

    def plans(self) -> Iterator[TrainingPlan]:
        for tokens in self._sizes(self._choices):
            policies = [self._policy(tokens, self._needs.blocks)]
            for spill, recompute in (True, False), (False, True), (True, True):
                bare = self._policy(tokens, 0, spill, recompute)
                policies.append(bare)
                for state in self._required, self._all:
                    policies += self._keeping(bare, self._capacity - self._ring - state)
            heaps = {policy: self._measure(policy).heap for policy in policies}
            policies += [
                replace(t, least_heap=n) for t in heaps for n in self._heaps if n > heaps[t]
            ]
            yield from filter(None, map(self.place, dict.fromkeys(policies)))

    def least(self) -> int:
        tokens, blocks = self._sizes(self._choices)[-1], self._needs.blocks
        policies = [self._policy(tokens, 0, True, again) for again in (False, True)]
        return min(map(self.least_for, [*policies, self._policy(tokens, blocks)]))

    def least_for(self, policy: ActivationPolicy) -> int:
        usage, swapped = self._measure(policy), self._least_ring + self._required
        return (
            self._process + usage.memory + (swapped if usage.spilled else min(swapped, self._all))
        )

    def _sizes(self, choices: Sequence[int]) -> list[int]:
        needs = self._needs
        sizes = {
            max(needs.step.longest, needs.least_head_rows, min(needs.step.largest, tokens))
            for tokens in choices
        }
        return sorted((round_up(size, PAGE_TOKENS) for size in sizes), reverse=True)

    def _policy(
        self, tokens: int, kept: int, spill: bool = False, again: bool = False
    ) -> ActivationPolicy:
        share = max(self._needs.head_share, self._needs.least_head_rows / tokens)
        return ActivationPolicy(
            tokens, min(16, math.ceil(16 * share)), kept, spill, again, self._heaps[-1]
        )

    def _keeping(self, bare: ActivationPolicy, room: int) -> list[ActivationPolicy]:
        """The same, with as many blocks kept as fit in `room`, if that is some but not all."""
        blocks, least = self._needs.blocks, self._measure(bare).memory
        most = self._measure(self._policy(bare.pass_tokens, blocks)).memory
        if not least < room < most:
            return []
        for kept in range(blocks * (room - least) // (most - least), 0, -1):
            if self._measure(policy := replace(bare, kept_blocks=kept)).memory <= room:
                return [policy]
        return []

    def place(self, policy: ActivationPolicy) -> TrainingPlan | None:
        """Keeps the partitions that would cause the most traffic. None if the policy cannot fit."""
        needs, usage = self._needs, self._measure(policy)
        step, rollouts = needs.step, needs.step.rollouts
        room = self._capacity - usage.memory
        swaps = bool(usage.spilled) or room < self._all
        if room < self._required + self._least_ring * swaps:
            return None
        room -= (ring := min(self._ring, room - self._required) * swaps)
        passes = fmean(len(pass_starts(each, policy.pass_tokens)) for each in step.first_steps)
        decoding = rollouts.passes(usage.heap or policy.least_heap) if rollouts else 0

        def traffic(group: StateGroup) -> tuple[float, float]:
            again = _recomputed(policy, needs) * (group.reads_per_pass > 1)
            reads = (group.reads_per_pass + again) * passes
            reads += group.reads_per_chunk * _chunks(policy, needs, passes)
            reads += group.reads_per_step
            return reads or group.updated, reads if group.summed else group.updated

        def claim(group: StateGroup) -> float:
            reads, writes = traffic(group)
            moves = (reads + 2 * writes) * step.updates + decoding * group.sampled
            return math.inf if group.required else moves

        resident, in_memory, on_disk = [], Counter[str](), Counter[str]()
        read = written = usage.spilled * needs.step.tokens / policy.pass_tokens
        sampled = 0.0
        state, scratch = 2 * self._state * needs.checkpoints, usage.spilled
        scratch += rollouts.spill_bytes if rollouts else 0
        for group in sorted(needs.groups, key=claim, reverse=True):
            (reads, writes), (partitions, others) = traffic(group), group.order.fit(room)
            away = sum(others.values())
            resident += partitions
            room -= group.order.size - away
            in_memory += Counter({group.name: group.order.size - away})
            on_disk += Counter({group.name: away})
            read, written = read + reads * away, written + writes * away
            sampled += decoding * group.sampled * away
            state += others[Storage.STATE] * (not needs.checkpoints)
            scratch += others[Storage.SCRATCH]
        spare = min(planner.whole_granules(room), self._heaps[0]) if usage.heap else 0
        return TrainingPlan(
            self._ram, self._process, policy, usage, resident, ring, in_memory, on_disk,
            state + scratch, scratch, passes, read * step.updates, written * step.updates, sampled,
            spare,
        )  # fmt: skip


def _recomputed(policy: ActivationPolicy, needs: TrainingNeeds) -> float:
    return policy.recompute * (1 - policy.kept_blocks / needs.blocks)


def _chunks(policy: ActivationPolicy, needs: TrainingNeeds, passes: float) -> float:
    return passes * math.ceil(needs.step.labels / passes / policy.head_rows)
