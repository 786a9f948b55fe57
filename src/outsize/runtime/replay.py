"""Replays of short steps, since making their calls from Python would take much of their time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

from outsize import _native
from outsize.gpu.device import Device
from outsize.memory.store import Store
from outsize.ops.batch import Batch

MOST_STREAMS = 128  # The tokens of a step that is worth recording.
GRAPH_SIZES = 1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, MOST_STREAMS
KEPT_CALLS, KEPT_PROGRAMS, KEPT_GRAPHS = _native.MOST_RECORDED_CALLS, 64, 64
_Result = TypeVar("_Result")


class RecordedOps(Protocol):
    """The operations that a step ran with. They hold tables that its kernels use."""

    attention_seconds: float


class Recording(ABC, Generic[_Result]):
    """A step's `work`, which can stand for later steps of the same shape."""

    work: Callable[[], _Result]
    size: int  # Its share of KEPT_CALLS.

    @abstractmethod
    def repeat(self, step: Self) -> _Result:
        """Does a later step's work. The first time, it records."""


class CpuRecording(Recording[_Result]):
    """A Program, which runs with the GIL released. Of all its addresses, only `inputs` change."""

    def __init__(
        self, cpu: _native.Cpu, ops: RecordedOps, work: Callable[[], _Result], inputs: Sequence[int]
    ) -> None:
        self.work, self.size = work, KEPT_CALLS // KEPT_PROGRAMS
        self._cpu, self._ops, self._inputs = cpu, ops, inputs
        self._program: _native.Program | None = None

    def repeat(self, step: Self) -> _Result:
        if self._program:
            step._ops.attention_seconds += self._cpu.replay(self._program, step._inputs)
            return self._result
        program = _native.Program()
        try:
            program.start_recording(step._inputs)
            self._result: _Result = step.work()
        finally:
            program.stop_recording()
        if program.whole:
            self._program, self._ops, self.size = program, step._ops, max(self.size, program.size)
        return self._result


class GpuRecording(Recording[None]):
    """A CUDA graph, or several if the host has work between them. `refill` makes the tables that
    its kernels read those of another batch."""

    def __init__(
        self,
        device: Device,
        refill: Callable[[Batch], None],
        work: Callable[[], None],
        batch: Batch,
    ) -> None:
        self.work, self.size = work, KEPT_CALLS // KEPT_GRAPHS
        self._device, self._refill, self._batch = device, refill, batch
        self._graph: Callable[[], None] | None = None

    def repeat(self, step: Self) -> None:
        self._refill(step._batch)
        if self._graph:
            self._graph()
        else:
            self._graph = self._device.record(self.work)


class Replays:
    """A cache of recordings. A step is recorded when its shape comes for the second time, so one
    that never comes again, like most prompts', costs nothing."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Recording[Any]] = {}  # Least recently used first.

    def run(self, store: Store, shape: Hashable, step: Recording[_Result]) -> _Result:
        """All steps of one `shape` must make the same calls, for one arrangement of the weights."""
        if (arrangement := store.arrangement) is None:
            return step.work()
        key = store, arrangement, shape
        known: Recording[_Result] = self._known.pop(key, step)
        size = known.size
        result = step.work() if known is step else known.repeat(step)
        self._known[key] = known
        if known is step or known.size != size:
            while sum(each.size for each in self._known.values()) > KEPT_CALLS:
                del self._known[next(iter(self._known))]
        return result

    def clear(self) -> None:
        self._known.clear()
