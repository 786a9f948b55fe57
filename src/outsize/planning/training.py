"""Divides a budget among a training run's activations and state, or refuses it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean

from outsize._native import PAGE_TOKENS
from outsize.errors import BudgetError
from outsize.memory import arena, weight
from outsize.memory.pager import MOST_HELD
from outsize.memory.pieces import Home
from outsize.memory.ring import ring_bytes
from outsize.planning import planner
from outsize.planning.plan import Budget
from outsize.planning.training_plan import (
    ActivationPolicy,
    Rates,
    StateGroup,
    TrainingNeeds,
    TrainingPlan,
)
from outsize.system.sizes import MIB, round_up

THREAD_BYTES = 2 * MIB  # The kernels' blocks and bands, and an adapter's products.
PIECE_BYTES = 1536  # What Python holds for each piece.
TOKEN_BYTES = 160  # And for each token of a step.
PASS_TOKENS = (8192, 6144, 4864, 3584, 2560, 2048, 1536, 1024, 768, 512, 384, 256, 128, 64)
AMPLE_PASS_TOKENS = 1024, 2048  # Below these, products slow down. Above, they gain nothing.
LARGEST_RING = 256 * MIB
# Filling a block of weights takes as long as multiplying it by this many tokens.
FILL_TOKENS = 24
DECODING_FILL_TOKENS = 8
RECOMPUTED_SHARE = 0.75  # A block's last product is not made again.
BUSY_SECONDS_PER_BYTE = 0.15e-9  # Checksums, copies and the OS, for each byte moved.
OVERLAPPED_SHARE = 0.7  # Of the arithmetic's time, which I/O can hide in. It comes in bursts.
WEAR_SECONDS_PER_BYTE = 1e-9  # A plan that writes a gigabyte more must save a second.


def make_training_plan(
    needs: TrainingNeeds, budget: Budget, free_disk: int, rates: Callable[[], Rates]
) -> TrainingPlan:
    """`rates` is asked for only if something has to give. If no plan fits the disk, it gives the
    one that needs least."""
    search = Search(needs, budget.ram, process_bytes(needs, budget))
    if ample := search.ample():
        return ample
    known = cache(rates)

    def cost(plan: TrainingPlan) -> tuple[bool, float]:
        if plan.disk > free_disk:
            return True, plan.disk
        return False, step_seconds(plan, needs, known()) + WEAR_SECONDS_PER_BYTE * plan.written

    if (best := min(search.plans(), key=cost, default=None)) is None:
        raise BudgetError(f"{planner.too_small(budget, search.least())}{search.shorter}")
    return best


def process_bytes(needs: TrainingNeeds, budget: Budget) -> int:
    fixed = budget.process_bytes + planner.RESERVE_BYTES + budget.reserve
    fixed += budget.threads * THREAD_BYTES
    pieces = sum(len(group.pieces) for group in needs.groups)
    return fixed + pieces * PIECE_BYTES + needs.largest_step * TOKEN_BYTES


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
    policy = plan.policy
    forwards = (1 + RECOMPUTED_SHARE * _recomputed(policy, needs)) * rates.forward_seconds
    tokens = needs.step_tokens + FILL_TOKENS * plan.passes
    labels = needs.step_labels + FILL_TOKENS * _chunks(policy, needs, plan.passes)
    compute = tokens * (forwards + rates.backward_seconds) + labels * rates.head_seconds
    drive = plan.read / rates.read_bytes_per_second + plan.written / rates.write_bytes_per_second
    busy = BUSY_SECONDS_PER_BYTE * (plan.read + plan.written)
    compute, sampling = compute * needs.updates, 0.0
    if needs.sampling:  # Its passes are too short to hide their reads.
        passes = needs.sampling.passes((plan.gpu or plan).usage.heap)
        tokens = needs.step_tokens + DECODING_FILL_TOKENS * passes
        reading = plan.sampled / rates.read_bytes_per_second
        sampling = max(reading, tokens * (rates.forward_seconds + rates.head_seconds / 3))
    return sampling + compute + busy + max(0, drive - OVERLAPPED_SHARE * compute)


class Search:
    """Among the ways to use what `process` leaves of `ram`."""

    def __init__(
        self,
        needs: TrainingNeeds,
        ram: int,
        process: int,
        pass_tokens: Sequence[int] = PASS_TOKENS,
        ample_tokens: Sequence[int] = AMPLE_PASS_TOKENS,
    ) -> None:
        self.shorter = " A lower --max-length needs less." * (needs.longest > PASS_TOKENS[-3])
        self._needs, self._ram, self._process = needs, ram, process
        self._measure, self._choices, self._ample = needs.measure, pass_tokens, ample_tokens
        queues = [group.queue for group in needs.groups]
        self._capacity = (ram - process) // arena.GRANULE * arena.GRANULE
        self._loans = needs.sampling.loans() if needs.sampling else [0]
        self._all = arena.footprint(sum(queue.size for queue in queues))
        self._required = arena.footprint(sum(g.queue.size for g in needs.groups if g.required))
        self._state = sum(queue.by_home[Home.STATE] for queue in queues)
        largest = max(weight.SLAB_BYTES, *(queue.largest for queue in queues))
        self._least_ring = ring_bytes(MOST_HELD, largest)
        self._ring = max(self._least_ring, arena.footprint(min(LARGEST_RING, self._capacity // 8)))

    def ample(self) -> TrainingPlan | None:
        for tokens in self._sizes(self._ample):
            policy = replace(self._tactic(tokens, self._needs.blocks), lent=self._loans[0])
            if self._all <= self._capacity - self._measure(policy).memory:
                return self.place(policy)
        return None

    def plans(self) -> Iterator[TrainingPlan]:
        for tokens in self._sizes(self._choices):
            tactics = [self._tactic(tokens, self._needs.blocks)]
            for spill, recompute in (True, False), (False, True), (True, True):
                bare = self._tactic(tokens, 0, spill, recompute)
                tactics.append(bare)
                for state in self._required, self._all:
                    tactics += self._keeping(bare, self._capacity - self._ring - state)
            heaps = {policy: self._measure(policy).heap for policy in tactics}
            tactics += [replace(t, lent=n) for t in heaps for n in self._loans if n > heaps[t]]
            yield from filter(None, map(self.place, dict.fromkeys(tactics)))

    def least(self) -> int:
        tokens, blocks = self._sizes(self._choices)[-1], self._needs.blocks
        tactics = [self._tactic(tokens, 0, True, again) for again in (False, True)]
        return min(map(self.least_for, [*tactics, self._tactic(tokens, blocks)]))

    def least_for(self, policy: ActivationPolicy) -> int:
        usage, paged = self._measure(policy), self._least_ring + self._required
        return self._process + usage.memory + (paged if usage.spilled else min(paged, self._all))

    def _sizes(self, choices: Sequence[int]) -> list[int]:
        needs = self._needs
        sizes = {
            max(needs.longest, needs.least_head_rows, min(needs.largest_step, tokens))
            for tokens in choices
        }
        return sorted((round_up(size, PAGE_TOKENS) for size in sizes), reverse=True)

    def _tactic(
        self, tokens: int, kept: int, spill: bool = False, again: bool = False
    ) -> ActivationPolicy:
        share = max(self._needs.head_share, self._needs.least_head_rows / tokens)
        return ActivationPolicy(
            tokens, min(16, math.ceil(16 * share)), kept, spill, again, self._loans[-1]
        )

    def _keeping(self, bare: ActivationPolicy, room: int) -> list[ActivationPolicy]:
        """The same, with as many blocks kept as fit in `room`, if that is some but not all."""
        blocks, least = self._needs.blocks, self._measure(bare).memory
        most = self._measure(self._tactic(bare.pass_tokens, blocks)).memory
        if not least < room < most:
            return []
        for kept in range(blocks * (room - least) // (most - least), 0, -1):
            if self._measure(policy := replace(bare, kept_blocks=kept)).memory <= room:
                return [policy]
        return []

    def place(self, policy: ActivationPolicy) -> TrainingPlan | None:
        needs, usage = self._needs, self._measure(policy)
        room = self._capacity - usage.memory
        ring = min(self._ring, room - self._required) if usage.spilled or room < self._all else 0
        if room < self._required + (self._least_ring if usage.spilled or room < self._all else 0):
            return None
        room -= ring
        passes = fmean(len(pass_starts(step, policy.pass_tokens)) for step in needs.first_steps)

        heap = usage.heap or policy.lent
        decoding = needs.sampling.passes(heap) if needs.sampling else 0

        def traffic(group: StateGroup) -> tuple[float, float]:
            replays = _recomputed(policy, needs) * (group.reads_per_pass > 1)
            reads = (group.reads_per_pass + replays) * passes
            reads += group.reads_per_chunk * _chunks(policy, needs, passes)
            reads += group.reads_per_step
            return reads or group.updated, reads if group.summed else group.updated

        def claim(group: StateGroup) -> float:
            reads, writes = traffic(group)
            return (
                math.inf
                if group.required
                else (reads + 2 * writes) * needs.updates + decoding * group.sampled
            )

        resident, in_memory, on_disk = [], Counter[str](), Counter[str]()
        read = written = usage.spilled * needs.step_tokens / policy.pass_tokens
        sampled = 0.0
        state, scratch = 2 * self._state * needs.checkpoints, usage.spilled
        for group in sorted(needs.groups, key=claim, reverse=True):
            (reads, writes), (pieces, others) = traffic(group), group.queue.fit(room)
            away = sum(others.values())
            resident += pieces
            room -= group.queue.size - away
            in_memory += Counter({group.name: group.queue.size - away})
            on_disk += Counter({group.name: away})
            read, written = read + reads * away, written + writes * away
            sampled += decoding * group.sampled * away
            state += others[Home.STATE] * (not needs.checkpoints)
            scratch += others[Home.SCRATCH]
        return TrainingPlan(
            self._ram, self._process, policy, usage, resident, ring, in_memory, on_disk,
            state + scratch, scratch, passes, read * needs.updates, written * needs.updates,
            sampled,
        )  # fmt: skip


def _recomputed(policy: ActivationPolicy, needs: TrainingNeeds) -> float:
    return policy.recompute * (1 - policy.kept_blocks / needs.blocks)


def _chunks(policy: ActivationPolicy, needs: TrainingNeeds, passes: float) -> float:
    return passes * math.ceil(needs.step_labels / passes / policy.head_rows)
