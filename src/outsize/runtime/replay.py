"""Records a resident model's short steps, since making their calls would take much of the time."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from outsize import _native
from outsize.gpu.device import Device
from outsize.ops.batch import Batch
from outsize.ops.cpu import CpuOps
from outsize.ops.gpu import GpuOps, table_room

MOST_STREAMS = 128
KEPT_RECORDINGS = 32
KEPT_PROGRAMS = 64
_Result = TypeVar("_Result")


@dataclass
class _Recording:
    ops: GpuOps  # It holds the tables that the kernels read.
    work: Callable[[], None]
    recorded: bool = False


class CpuReplays:
    """Each is a Program, which runs with the GIL released."""

    def __init__(self, cpu: _native.Cpu) -> None:
        self._cpu = cpu
        # Least recently used first. The operations hold tables that the kernels write.
        self._known: dict[Hashable, tuple[_native.Program, CpuOps, Any]] = {}

    def run(
        self, key: Hashable, ops: CpuOps, inputs: Sequence[int], work: Callable[[], _Result]
    ) -> _Result:
        """Any `work` of one `key` must make the same calls, except for the `inputs`."""
        if known := self._known.pop(key, None):
            self._known[key] = known
            ops.attention_seconds += self._cpu.replay(known[0], inputs)
            return cast(_Result, known[2])
        (program := _native.Program()).start_recording(inputs)
        try:
            result = work()
        finally:
            program.stop_recording()
        if program.whole:
            self._known[key] = program, ops, result
        if len(self._known) > KEPT_PROGRAMS:
            del self._known[next(iter(self._known))]
        return result

    def clear(self) -> None:
        self._known.clear()


class GpuReplays:
    """Each is a CUDA graph."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._known: dict[Hashable, _Recording] = {}  # Least recently used first.

    def run(self, kind: Hashable, ops: GpuOps, batch: Batch, work: Callable[[], None]) -> None:
        """Any `work` of one `kind` must launch the same kernels for batches of one shape."""
        if not len(batch) == len(batch.segments) <= MOST_STREAMS:
            work()
            return
        key = kind, len(batch), table_room(batch), tuple(ops.adapted)
        if recording := self._known.pop(key, None):
            if not recording.recorded:
                recording.work, recording.recorded = self._device.record(recording.work), True
            recording.ops.refill(batch)
        self._known[key] = recording = recording or _Recording(ops, work)
        if len(self._known) > KEPT_RECORDINGS:
            del self._known[next(iter(self._known))]
        recording.work()

    def clear(self) -> None:
        self._known.clear()
