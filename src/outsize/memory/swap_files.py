"""The drive's tier of a training run: the files of its weights, optimiser state and activations."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from enum import IntEnum, auto
from typing import NamedTuple

from outsize.memory.drive import Extent, SlabSource
from outsize.memory.io_threads import IoExecutor
from outsize.memory.weight import Slab
from outsize.memory.written_file import WrittenFile
from outsize.reporting.timeline import awaited


class Storage(IntEnum):
    """The kinds of file."""

    MODEL = auto()  # The model's own, which are only read.
    STATE = auto()  # What a checkpoint holds. It has two files, its slots.
    SCRATCH = auto()  # Gradients and offloaded activations.


class Partition(NamedTuple):
    """The unit of swapping: at most a slab, with its place in a file. Both suit direct I/O."""

    storage: Storage
    offset: int
    size: int


class Location(NamedTuple):
    """Where a partition was last written."""

    slot: int
    extent: Extent


Record = Callable[[Mapping[Partition, Location]], None]  # Writes a checkpoint's index.


class SwapFiles:
    """The files that partitions are swapped to. Any thread may read or write.

    State is always written to the slot that the last checkpoint does not rely on, so a checkpoint
    copies nothing that is already on the drive. `locations` are that checkpoint's.
    """

    def __init__(
        self,
        model: SlabSource,
        frozen: Mapping[Partition, Slab],
        slots: Sequence[WrittenFile],
        scratch: WrittenFile,
        locations: Mapping[Partition, Location],
    ) -> None:
        self.filled = {*locations, *frozen}  # Those that have values, here or in a tier above.
        self.bytes_written = 0
        self.waited = 0.0  # Seconds, for checkpoints.
        self.model, self._frozen, self._slots, self._scratch = model, frozen, slots, scratch
        self._locations, self._saved = dict(locations), dict(locations)
        self._counting = threading.Lock()
        self._saver = IoExecutor(1)
        self._saving: Future[None] | None = None

    def read(self, partition: Partition, address: int) -> None:
        if partition.storage is Storage.MODEL:
            self.model.read(self._frozen[partition], address)
            return
        slot, extent = self._locations[partition]
        name = f"the slab at byte {extent.offset:,}"
        self._file(partition, slot).read(address, partition.size, extent, name)

    def write(self, partition: Partition, address: int) -> None:
        saved = self._saved.get(partition)
        slot = 1 - saved.slot if saved else 0
        extent = self._file(partition, slot).write(address, partition.size, partition.offset)
        self._locations[partition] = Location(slot, extent)
        with self._counting:
            self.bytes_written += partition.size

    def discard(self, partitions: Iterable[Partition]) -> None:
        for partition in partitions:
            self.filled.discard(partition)
            self._locations.pop(partition, None)

    def begin_checkpoint(self, write_back: Callable[[], None], record: Record) -> None:
        """In the background: calls `write_back`, syncs, and calls `record`. No state may change
        until `await_checkpoint` has returned."""
        self.await_checkpoint()
        state = sorted(each for each in self.filled if each.storage is Storage.STATE)

        def save() -> None:
            write_back()
            for file in self._slots:
                file.sync()
            record(locations := {partition: self._locations[partition] for partition in state})
            self._saved = locations

        self._saving = self._saver.submit(save)

    def await_checkpoint(self) -> None:
        if self._saving:
            started = time.perf_counter()
            awaited(self._saving)
            self.waited += time.perf_counter() - started

    def drop_scratch(self) -> None:
        """Gives its disk space back, once no step is left."""
        self._scratch.empty()

    def close(self) -> None:
        """A checkpoint that is under way is finished."""
        self._saver.shutdown()

    def _file(self, partition: Partition, slot: int) -> WrittenFile:
        return self._slots[slot] if partition.storage is Storage.STATE else self._scratch
