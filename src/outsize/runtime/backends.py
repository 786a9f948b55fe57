"""The little that running a model does differently on a CPU and on a GPU."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby
from typing import Protocol, TypeVar

from torch import Tensor

from outsize import _native
from outsize.gpu.draws import Draw, Drawn
from outsize.memory.adapters import Adapter
from outsize.memory.space import RAM, Space
from outsize.ops.batch import Batch
from outsize.ops.cpu import CpuOps
from outsize.ops.dynamic import DynamicOps, ExpertsInRam
from outsize.ops.gpu import GpuOps
from outsize.ops.gpu_experts import Gpu
from outsize.ops.holdings import Holdings
from outsize.ops.hybrid import Host, HybridOps
from outsize.runtime.replay import MOST_STREAMS, CpuReplays, GpuReplays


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


class Backend(Protocol):
    @property
    def space(self) -> Space: ...

    @property
    def host(self) -> Host | None:
        """What the CPU multiplies beside a GPU."""

    def ops(self, store: Holdings, adapters: Sequence[Adapter | None]) -> CpuOps | GpuOps: ...

    def perform(
        self, work: Callable[[], None], store: Holdings, ops: CpuOps | GpuOps, batch: Batch
    ) -> None:
        """Runs a pass's blocks."""

    def copy(self, destination: Tensor, source: Tensor) -> None: ...

    def put(self, destination: Tensor, source: Tensor) -> None:
        """From RAM."""

    def fetch(self, x: Tensor) -> Tensor:
        """A copy in RAM."""

    def rows(
        self, head: Head, x: Tensor, store: Holdings, ops: CpuOps | GpuOps, draws: Draws
    ) -> Scores:
        """Runs the `head`, which reads `x`. It may sample the rows that have `draws`."""

    def close(self) -> None: ...


class CpuBackend:
    space, host = RAM, None

    def __init__(self, cpu: _native.Cpu, replays: bool = True) -> None:
        self._cpu, self._replays = cpu, CpuReplays(cpu)
        self._most_replayed = MOST_STREAMS * replays

    def ops(self, store: Holdings, adapters: Sequence[Adapter | None]) -> CpuOps:
        return CpuOps(self._cpu, store, adapters)

    def perform(
        self, work: Callable[[], None], store: Holdings, ops: CpuOps | GpuOps, batch: Batch
    ) -> None:
        assert isinstance(ops, CpuOps)
        plain = len(batch.segments) == 1 or len(batch.turns) == 1
        if plain and not (store.spilled and store.spilled.in_use):
            self._replay(("blocks", len(batch)), work, store, ops, batch.addresses)
        else:
            work()

    def copy(self, destination: Tensor, source: Tensor) -> None:
        """Torch's own copy would wake its threads, which then spin against the kernels' team."""
        assert destination.shape == source.shape
        self._cpu.copy(destination.data_ptr(), source.data_ptr(), source.nbytes)

    put = copy

    def fetch(self, x: Tensor) -> Tensor:
        self.copy(out := x.new_empty(x.shape), x)
        return out

    def rows(
        self, head: Head, x: Tensor, store: Holdings, ops: CpuOps | GpuOps, draws: Draws
    ) -> Scores:
        def work() -> list[Distribution]:
            return list(map(Distribution, *head()))

        assert isinstance(ops, CpuOps)
        return iter(self._replay((x.data_ptr(), x.shape[0]), work, store, ops, (0, 0, 0)))

    def close(self) -> None:
        self._replays.clear()

    def _replay(
        self,
        shape: tuple[Hashable, int],
        work: Callable[[], _Result],
        store: Holdings,
        ops: CpuOps,
        inputs: Sequence[int],
    ) -> _Result:
        if shape[1] > self._most_replayed or (arrangement := store.arrangement) is None:
            return work()
        return self._replays.run((shape, arrangement, *ops.adapted), ops, inputs, work)


class GpuBackend:
    def __init__(self, gpu: Gpu, host: Host | None, dynamic: bool, replays: bool) -> None:
        self.space, self.device, self.host, self._gpu = gpu.link, gpu.device, host, gpu
        self.experts_in_ram: ExpertsInRam | None = None
        self._dynamic, self._replays = dynamic, GpuReplays(gpu.device) if replays else None

    def ops(self, store: Holdings, adapters: Sequence[Adapter | None]) -> GpuOps:
        if self.host and self._dynamic:
            return DynamicOps(self._gpu, store, adapters, self.host, self.experts_in_ram)
        if self.host:
            return HybridOps(self._gpu, store, adapters, self.host)
        return GpuOps(self._gpu, store, adapters)

    def perform(
        self, work: Callable[[], None], store: Holdings, ops: CpuOps | GpuOps, batch: Batch
    ) -> None:
        assert isinstance(ops, GpuOps)
        if self._replays and not batch.by_tier[1] and not (store.spilled and store.spilled.in_use):
            self._replays.run(id(store), ops, batch, work)
        else:
            work()

    def copy(self, destination: Tensor, source: Tensor) -> None:
        assert destination.shape == source.shape
        self._gpu.kernels.add_scaled(None, source, 1.0, destination)

    def put(self, destination: Tensor, source: Tensor) -> None:
        self.space.send(destination, source)

    def fetch(self, x: Tensor) -> Tensor:
        return self.space.fetch(x)

    def rows(
        self, head: Head, x: Tensor, store: Holdings, ops: CpuOps | GpuOps, draws: Draws
    ) -> Scores:
        """Whole rows come a buffer's worth at a time."""
        (logits, logprobs), room = head(), store.workspace
        drawn: list[list[float]] = []
        if any(draws):
            out, every = room.borrow(len(logits), 2), [draw or Draw(0, 0, 0, 0) for draw in draws]
            self._gpu.kernels.sample(logits, logprobs, every, out)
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
            self.host.store.close()
        self.space.close()
        if self._replays:
            self._replays.clear()
