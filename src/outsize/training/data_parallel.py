"""Data parallelism, as in ZeRO (Rajbhandari et al., 2020). Each slab has an owner, which alone has
its sum of gradients, its moments and its update. The other ranks have a working copy."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from outsize._native import AdamRule
from outsize.memory.swap_files import Partition, Record
from outsize.memory.weight import Slab
from outsize.ops.tracing import Trace
from outsize.planning.cluster import deal
from outsize.ranks.group import Ranks
from outsize.training.micro_batch import Logprobs, MicroBatch
from outsize.training.model_state import ModelState
from outsize.training.step import Loss, Progress, Step
from outsize.training.trainer import StepResult, Trainer
from outsize.training.transfer_queue import TransferQueue


class DataParallelTrainer(Trainer):
    """A Trainer that takes its share of each step's examples, by the ranks' `speeds`. An update is
    applied at once, since every rank needs it before its next pass."""

    def __init__(self, ranks: Ranks, speeds: Sequence[float], *arguments: Any) -> None:
        super().__init__(*arguments)
        layout, model = self.layout, self.model
        self.ranks, self._speeds = ranks, speeds
        self._queue, self._dry_queue = (TransferQueue(layout.queue_bytes, r) for r in (ranks, None))
        used = (Trace.of(block, model.hidden_size).weights for block in model.blocks)
        self._blocks = [
            [slab for weight in each for slab in layout.trained_slabs(weight)] for each in used
        ]

    def own(self, sizes: Sequence[int]) -> Sequence[int]:
        return deal(sizes, self._speeds)[self.ranks.rank]

    def resume(self) -> None:
        """From rank 0, which has opened the checkpoint."""
        self._perform(lambda step: self._collectives(step).scatter_checkpoint())

    def checkpoint(self, record: Record) -> None:
        self.memory.files.await_checkpoint()
        self._perform(lambda step: self._collectives(step).gather_moments())
        if self.ranks.leads:
            super().checkpoint(record)
            self._begin_checkpoint()

    def _backward(self, passes: Sequence[MicroBatch], loss: Loss, progress: Progress) -> StepResult:
        def work(step: Step) -> tuple[list[Logprobs], float]:
            collectives = self._collectives(step)
            logprobs = step.accumulate(passes, loss, on_complete=collectives.reduce_from)
            return logprobs, collectives.finish_reducing()

        logprobs, squares = self._perform(work, progress)
        return StepResult(logprobs, math.sqrt(self.ranks.total(squares)))

    def _update(self, rule: AdamRule) -> None:
        self.memory.files.await_checkpoint()  # Even if this rank owns no slab.
        self.state.schedule_update(rule, self.layout.owned)
        self._perform(lambda step: self._collectives(step).all_gather_weights())
        if self.state.offloads:
            self.memory.device.load(self.layout.values[slab] for slab in self.layout.owners)

    def _collectives(self, step: Step) -> "_Collectives":
        queue = self._queue if step.state is self.state else self._dry_queue
        return _Collectives(step.state, self.ranks, queue, self._blocks)


class _Collectives:
    """What ranks trade in one job, in RAM. `blocks` has each block's trained slabs."""

    def __init__(
        self,
        state: ModelState,
        ranks: Ranks,
        queue: TransferQueue,
        blocks: Sequence[Sequence[Slab]],
    ) -> None:
        self._state, self._ranks, self._queue = state, ranks, queue
        self._layout, self._ram, self._cpu = state.layout, state.ram, state.cpu
        self._blocks, self._unreduced = list(blocks), dict.fromkeys(self._layout.gradients)
        self._squares: list[float] = []

    def reduce_from(self, block: int) -> None:
        """The gradients of this block and the later ones are complete here."""
        while len(self._blocks) > max(0, block):
            for slab in self._blocks.pop():
                self._reduce(slab)

    def finish_reducing(self) -> float:
        """Gives the sum of the squares of the gradients that this rank owns."""
        self.reduce_from(0)
        for slab in list(self._unreduced):
            self._reduce(slab)
        self._queue.drain()
        return math.fsum(self._squares)

    def all_gather_weights(self) -> None:
        """Owners update their slabs, and hand them to the others."""
        for slab, owner in self._layout.owners.items():
            if owner == self._ranks.rank:
                self._queue.send(slab.size, self._ranks.peers, partial(self._updated, slab))
            else:
                self._receive(self._layout.values[slab], owner)
        self._queue.drain()

    def gather_moments(self) -> None:
        """Onto rank 0's drive, so that its checkpoint is that of a process alone."""
        for partition, owner in self._layout.foreign_moments():
            if self._ranks.leads:
                self._queue.receive(partition.size, owner, partial(self._ram.write, partition))
            else:
                self._send(partition, [0])
        self._queue.drain()

    def scatter_checkpoint(self) -> None:
        ranks = self._ranks
        for partition in map(self._layout.values.__getitem__, self._layout.owners):
            if ranks.leads:
                self._send(partition, ranks.peers)
            else:
                self._receive(partition, 0)
        for partition, owner in self._layout.foreign_moments():
            if ranks.leads:
                self._queue.send(partition.size, [owner], partial(self._ram.read, partition))
            else:
                self._receive(partition, 0)
        self._queue.drain()

    def _reduce(self, slab: Slab) -> None:
        del self._unreduced[slab]
        if (owner := self._layout.owners[slab]) == self._ranks.rank:
            for peer in self._ranks.peers:
                self._queue.receive(slab.size, peer, partial(self._add, slab, peer))
        else:
            self._send(self._layout.gradients[slab], [owner], spent=True)

    def _add(self, slab: Slab, peer: int, arrived: int) -> None:
        partition, count = self._layout.gradients[slab], self._layout.counts[slab]
        total = self._ram.hold(partition)
        so_far = 0 if self._ram.is_empty(partition) else total
        self._cpu.add_scaled(so_far, arrived, 1, count, total)
        if peer == self._ranks.peers[-1]:
            self._squares.append(self._cpu.sum_squares(total, count))
        self._ram.release(partition, dirty=True)

    def _updated(self, slab: Slab, out: int) -> None:
        for address in self._state.lease_in_ram([slab]):
            self._cpu.copy(out, address, slab.size)

    def _send(self, partition: Partition, peers: Sequence[int], spent: bool = False) -> None:
        def fill(out: int) -> None:
            address = self._ram.hold(partition)
            self._cpu.copy(out, 0 if self._ram.is_empty(partition) else address, partition.size)
            self._ram.release(partition, spent=spent)

        self._queue.send(partition.size, peers, fill)

    def _receive(self, partition: Partition, peer: int) -> None:
        def take(arrived: int) -> None:
            self._cpu.copy(self._ram.hold(partition), arrived, partition.size)
            self._ram.release(partition, dirty=True)

        self._queue.receive(partition.size, peer, take)
