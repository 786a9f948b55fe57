"""Data parallelism, as in ZeRO (Rajbhandari et al., 2020). Each slab has an owner, which alone has
its sum of gradients, its moments and its update. The other ranks have a working copy.

Slabs that stay on every rank's GPU go from one to another, and any others go through RAM.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from outsize.gpu.routes import direct_route
from outsize.memory.swap_files import Partition, Record
from outsize.memory.weight import Slab, Weight
from outsize.ops.tracing import Trace
from outsize.planning.cluster import deal
from outsize.ranks.group import Ranks
from outsize.runtime.backends import GpuBackend
from outsize.training.gpu_collectives import GpuCollectives, by_rounds
from outsize.training.micro_batch import Logprobs, MicroBatch
from outsize.training.model_state import ModelState
from outsize.training.optimisers import Update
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
        used = (Trace.of(block, model.residual_size).weights for block in model.blocks)
        self._blocks = [  # A loop's gradients are not whole until the pass has ended.
            [slab for weight in each if weight.uses == 1 for slab in layout.trained_slabs(weight)]
            for each in used
        ]
        backend = self.backend if isinstance(self.backend, GpuBackend) else None
        ranks.route = direct_route(ranks, backend.device if backend else None)
        self._gpu: GpuCollectives | None = None
        if backend and ranks.route:
            self._gpu = GpuCollectives(self.state, ranks, backend, model)

    def own(self, sizes: Sequence[int]) -> Sequence[int]:
        return deal(sizes, self._speeds)[self.ranks.rank]

    def resume(self) -> None:
        """From rank 0, which has opened the checkpoint."""
        self._perform(lambda step: self._collectives(step).scatter_checkpoint())

    def checkpoint(self, record: Record) -> None:
        self.memory.files.await_checkpoint()
        self._perform(lambda step: self._collectives(step).gather_moments())
        if self.ranks.leads:
            self._fetch_weights()
            super().checkpoint(record)
            self._begin_checkpoint()

    def rows(self, weights: Sequence[Weight]) -> Iterator[np.ndarray]:
        self._fetch_weights()
        return super().rows(weights)

    def close(self) -> None:
        self.ranks.disconnect()
        if self._gpu:
            self._gpu.close()

    def _fetch_weights(self) -> None:
        if self._gpu:
            self.memory.files.await_checkpoint()
            self._gpu.fetch_weights()

    def _backward(self, passes: Sequence[MicroBatch], loss: Loss, progress: Progress) -> StepResult:
        def work(step: Step) -> tuple[list[Logprobs], float]:
            collectives = self._collectives(step)
            logprobs = step.accumulate(passes, loss, on_complete=collectives.reduce_from)
            return logprobs, collectives.finish_reducing()

        logprobs, squares = self._perform(work, progress)
        return StepResult(logprobs, math.sqrt(self.ranks.total(squares)))

    def _update(self, update: Update) -> None:
        self.memory.files.await_checkpoint()  # Even if this rank owns no slab.
        self.state.schedule_update(update, self.layout.owned)
        self._perform(lambda step: self._collectives(step).all_gather_weights())

    def _collectives(self, step: Step) -> "_Collectives":
        queue = self._queue if step.state is self.state else self._dry_queue
        return _Collectives(step.state, self.ranks, queue, self._blocks, self._gpu)


class _Collectives:
    """What ranks trade in one job, real or dry. `blocks` has each block's trained slabs."""

    def __init__(
        self,
        state: ModelState,
        ranks: Ranks,
        queue: TransferQueue,
        blocks: Sequence[Sequence[Slab]],
        gpu: GpuCollectives | None,
    ) -> None:
        self._state, self._ranks, self._queue = state, ranks, queue
        self._layout, self._ram, self._cpu = state.layout, state.ram, state.cpu
        self._blocks, self._blocks_left = blocks, len(blocks)
        self._unreduced = dict.fromkeys(self._layout.gradients)
        self._gathered_on_gpu: Sequence[Slab] = gpu.weights if gpu else ()
        self._gpu = gpu if gpu and gpu.state is state else None  # It has no part in a dry run.
        self._squares: list[float] = []

    def reduce_from(self, block: int) -> None:
        """The gradients of this block and the later ones are complete on the device."""
        while self._blocks_left > max(0, block):
            self._blocks_left -= 1
            self._reduce_on_gpu(slabs := self._blocks[self._blocks_left])
            if not self._state.offloads:
                self._reduce_in_ram(slabs)

    def finish_reducing(self) -> float:
        """Gives the sum of the squares of the gradients that this rank owns."""
        layout, ram = self._layout, self._ram
        self.reduce_from(0)
        self._reduce_on_gpu(list(self._unreduced))
        if self._gpu:
            self._gpu.finish()
        if summed := [slab for slab in layout.owned if slab in layout.summed_on_gpu]:
            ram.insert(layout.gradients[slab] for slab in summed)  # They have only now come down.
            for slab in summed:
                total = ram.hold(layout.gradients[slab])
                self._squares.append(self._cpu.sum_squares(total, layout.counts[slab]))
                ram.release(layout.gradients[slab])
        self._reduce_in_ram(list(self._unreduced))
        self._queue.drain()
        return math.fsum(self._squares)

    def all_gather_weights(self) -> None:
        """Owners update their slabs, and hand them to the others."""
        layout, state, rank = self._layout, self._state, self._ranks.rank
        for slabs in by_rounds(self._gathered_on_gpu, layout.owners):
            if rank in slabs:
                deque(state.lease_in_ram([slabs[rank]]), maxlen=0)
            if self._gpu:
                self._gpu.all_gather(slabs)
        if self._gpu:
            self._gpu.finish()
        gathered = set(self._gathered_on_gpu)
        others = [slab for slab in layout.owners if slab not in gathered]
        for slab in others:
            if (owner := layout.owners[slab]) == rank:
                self._queue.send(slab.size, self._ranks.peers, partial(self._updated, slab))
            else:
                self._receive(layout.values[slab], owner)
        self._queue.drain()
        if state.offloads:
            state.device.load(layout.values[slab] for slab in others)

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

    def _reduce_on_gpu(self, slabs: Sequence[Slab]) -> None:
        """Those of them that are summed there."""
        slabs = [slab for slab in slabs if slab in self._layout.summed_on_gpu]
        for slab in slabs:
            del self._unreduced[slab]
        if self._gpu:
            self._gpu.reduce_scatter(slabs)

    def _reduce_in_ram(self, slabs: Sequence[Slab]) -> None:
        for slab in slabs:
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
