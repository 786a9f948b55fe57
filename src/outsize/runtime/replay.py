"""Records a resident model's decoding as CUDA graphs, since launches would take most of a step."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from outsize.gpu.interface import Device
from outsize.ops.batch import Batch
from outsize.ops.gpu import GpuOps, table_room

MOST_STREAMS = 128
KEPT_RECORDINGS = 32


@dataclass
class _Recording:
    ops: GpuOps  # It holds the tables that the kernels read.
    work: Callable[[], None]
    recorded: bool = False


class Replays:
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
