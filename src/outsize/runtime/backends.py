"""The little that running a model does differently on a CPU and on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

from torch import Tensor

from outsize import _native
from outsize.gpu.bus import Bus
from outsize.kernels.draws import Draw, Drawn
from outsize.memory.adapters import Adapter
from outsize.memory.space import RAM, Space
from outsize.memory.store import Store
from outsize.ops.batch import Batch
from outsize.ops.compute import Compute, Gpu
from outsize.ops.eager import EagerOps, table_room
from outsize.ops.hybrid import DynamicOps, Host, HybridOps
from outsize.runtime.replay import GRAPH_SIZES, MOST_STREAMS, CpuRecording, GpuRecording, Replays


class Distribution:
    """A row of logits and of log-probabilities, in RAM. Any call into torch is slow beside a small
    model's step, so sampling goes by these addresses."""

    def __init__(self, logits: Tensor, logprobs: Tensor) -> None:
        self.logits, self.logprobs = logits, logprobs
        self.address, self.size = logits.data_ptr(), len(logits)
        self.logprob_of = logprobs.numpy().data


Row = Distribution | Drawn
Scores = Iterator[Row]
Head = Callable[[], tuple[Tensor, Tensor]]  # Makes rows of logits, and of log-probabilities.
Draws = Sequence[Draw | None]
_Result = TypeVar("_Result")


class Backend(ABC):
    """A device, as an executor uses it."""

    def __init__(self, compute: Compute, space: Space, host: Host | None, replays: bool) -> None:
        self.compute, self.space = compute, space
        self.host = host  # What the CPU multiplies beside a GPU.
        self._replays, self._most_replayed = Replays(), MOST_STREAMS * replays

    def ops(self, store: Store, adapters: Sequence[Adapter | None]) -> EagerOps:
        return EagerOps(self.compute, store, adapters)

    def copy(self, destination: Tensor, source: Tensor) -> None:
        """Torch's own copy would wake its threads, which then spin against the kernels' team."""
        assert destination.shape == source.shape
        if destination is not source:
            self.compute.kernels.copy(destination.data_ptr(), source.data_ptr(), source.nbytes)

    def padded(self, batch: Batch, most: int) -> Batch:
        """Perhaps with more rows at its end, up to the `most`, whose results are of no use."""
        return batch

    @abstractmethod
    def perform(self, work: Callable[[], None], store: Store, ops: EagerOps, batch: Batch) -> None:
        """Runs a pass's blocks."""

    @abstractmethod
    def put(self, destination: Tensor, source: Tensor) -> None:
        """From RAM."""

    @abstractmethod
    def fetch(self, x: Tensor) -> Tensor:
        """A copy in RAM."""

    @abstractmethod
    def rows(self, head: Head, x: Tensor, store: Store, ops: EagerOps, draws: Draws) -> Scores:
        """Runs the `head`, which reads `x`. It may sample the rows that have `draws`."""

    def close(self) -> None:
        self._replays.clear()


class CpuBackend(Backend):
    """The CPU, which replays short steps natively."""

    def __init__(self, cpu: _native.Cpu, replays: bool = True) -> None:
        super().__init__(Compute(cpu), RAM, None, replays)

    def perform(self, work: Callable[[], None], store: Store, ops: EagerOps, batch: Batch) -> None:
        plain = (len(batch.segments) == 1 or len(batch.turns) == 1) and not batch.part_of
        if plain and batch.last_seen is None and not (store.spilled and store.spilled.in_use):
            kind = "blocks with grids" if batch.grid_table else "blocks"
            self._replay((kind, len(batch)), work, store, ops, batch.addresses)
        else:
            work()

    put = Backend.copy

    def fetch(self, x: Tensor) -> Tensor:
        self.copy(out := x.new_empty(x.shape), x)
        return out

    def rows(self, head: Head, x: Tensor, store: Store, ops: EagerOps, draws: Draws) -> Scores:
        def work() -> list[Distribution]:
            return list(map(Distribution, *head()))

        return iter(self._replay((x.data_ptr(), x.shape[0]), work, store, ops, (0, 0, 0)))

    def _replay(
        self,
        shape: tuple[Hashable, int],
        work: Callable[[], _Result],
        store: Store,
        ops: EagerOps,
        inputs: Sequence[int],
    ) -> _Result:
        if shape[1] > self._most_replayed:
            return work()
        step = CpuRecording(self.compute.cpu, ops, work, inputs)
        return self._replays.run(store, (shape, *ops.adapted), step)


class GpuBackend(Backend):
    """A GPU, perhaps with some of the work placed on the CPU."""

    compute: Gpu
    space: Bus

    def __init__(self, gpu: Gpu, host: Host | None, dynamic: bool, replays: bool) -> None:
        super().__init__(gpu, gpu.link, host, replays)
        self.device, self._dynamic = gpu.device, dynamic

    def ops(self, store: Store, adapters: Sequence[Adapter | None]) -> EagerOps:
        if self.host and self._dynamic:
            return DynamicOps(self.compute, store, adapters, self.host)
        if self.host:
            return HybridOps(self.compute, store, adapters, self.host)
        return super().ops(store, adapters)

    def padded(self, batch: Batch, most: int) -> Batch:
        """Decoding batches take a few sizes, so that a few graphs serve them all. The last token is
        repeated, and writes the same keys again. A recurrent state cannot take it twice."""
        last, count = batch.segments[-1], len(batch)
        if count > min(len(batch.segments), self._most_replayed) or last.state or last.on_host:
            return batch
        extra = min(most, next(size for size in GRAPH_SIZES if size >= count)) - count
        copies = [replace(last, pages=list(last.pages)) for _ in range(extra)]
        return Batch([*batch.segments, *copies]) if copies else batch

    def perform(self, work: Callable[[], None], store: Store, ops: EagerOps, batch: Batch) -> None:
        plain = not (batch.by_tier[1] or (store.spilled and store.spilled.in_use))
        plain = plain and not batch.part_of and batch.last_seen is None
        if plain and len(batch) <= self._most_replayed and len(batch.turns) == 1:
            shape = tuple(batch.bounds), table_room(batch), *ops.adapted
            self._replays.run(store, shape, GpuRecording(self.device, ops.refill, work, batch))
        else:
            work()

    def put(self, destination: Tensor, source: Tensor) -> None:
        self.space.send(destination, source)

    def fetch(self, x: Tensor) -> Tensor:
        return self.space.fetch(x)

    def rows(self, head: Head, x: Tensor, store: Store, ops: EagerOps, draws: Draws) -> Scores:
        """Whole rows come a buffer's worth at a time."""
        (logits, logprobs), room = head(), store.workspace
        drawn: list[list[float]] = []
        if any(draws):
            out, every = room.borrow(len(logits), 2), [draw or Draw(0, 0, 0, 0) for draw in draws]
            self.compute.kernels.sample(logits, logprobs, every, out)
            drawn = self.space.fetch(out).numpy().tolist()
        size = max(1, self.space.buffer_bytes // logits[0].nbytes)
        for is_drawn, run in groupby(range(len(logits)), lambda n: bool(drawn and draws[n])):
            rows = list(run)
            if is_drawn:
                yield from (Drawn(int(drawn[row][0]), drawn[row][1]) for row in rows)
                continue
            for first in rows[::size]:
                own = slice(first, min(first + size, rows[-1] + 1))
                yield from map(Distribution, *map(self.space.fetch, (logits[own], logprobs[own])))

    def close(self) -> None:
        if self.host:
            self.host.close()
        self.space.close()
        super().close()
