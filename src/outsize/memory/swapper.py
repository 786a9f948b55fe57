"""The pool's policy for a training run's state: some stays in a tier, and the rest is swapped."""

import ctypes
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, filterfalse

from outsize.memory import arena
from outsize.memory.drive import SLABS_IN_FLIGHT
from outsize.memory.io_threads import IoExecutor
from outsize.memory.pool import OnRead, Pool
from outsize.memory.ring import Ring
from outsize.memory.space import Mark
from outsize.memory.swap_files import Partition, Storage, SwapFiles
from outsize.reporting.timeline import awaited

MOST_HELD = 4  # A weight, its gradient and its two moments.
_WRITES_IN_FLIGHT = 4
(_DONE := Future[None]()).set_result(None)


@dataclass(eq=False)
class Reservation:
    """A client of the pool whose size never changes."""

    size: int


class Swapper:
    """The partitions in one tier: RAM over the drive, or a GPU over RAM, as in ZeRO-Infinity.

    The `resident` ones stay, and so do any in a `span` of the scratch file. The others come from
    `below` through a ring, in the order of an access trace, and go back if they have changed.
    Between steps the pool may take the ring, and the room of the gradients, which are then spent.
    """

    def __init__(
        self,
        pool: Pool,
        below: "SwapFiles | Swapper",
        resident: Sequence[Partition],
        ring_bytes: int,
        span: range = range(0),
    ) -> None:
        self.space, self.streams = pool.space, ring_bytes > 0
        self.filled: set[Partition] = below.filled
        self.waited = 0.0  # Seconds in which the arithmetic stood still.
        self._below, self._span = below, span

        # In the files' order, so that an expert's slabs lie side by side, and scratch comes last.
        resident = sorted(resident)
        *starts, end = accumulate((partition.size for partition in resident), initial=0)
        self._buffer = self.space.buffer(end + len(span))
        self._span_address = self._buffer.address + end
        self._addresses = {
            p: self._buffer.address + n for p, n in zip(resident, starts, strict=True)
        }
        self._ring = Ring(ring_bytes, self._fetch, space=self.space)

        lasting = arena.footprint(sum(p.size for p in resident if p.storage is not Storage.SCRATCH))
        self._lasting_bytes = lasting
        self.total_bytes = arena.footprint(end + len(span)) - lasting + ring_bytes
        self.least_bytes = self.total_bytes
        pool.add_client(Reservation(lasting), lasting)
        pool.add_cache(self)

        self._parts: Iterator[Iterable[Partition]] = iter(())
        self._held: dict[Partition, int] = {}
        self._dirty: dict[Partition, int] = {}  # Resident ones that are newer than below.
        self._arrivals: dict[Partition, Future[None]] = {}  # Of resident ones.
        self._writes = OrderedDict[Partition, Future[None]]()  # Oldest first.
        self._readers = IoExecutor(SLABS_IN_FLIGHT)
        self._writers = IoExecutor(_WRITES_IN_FLIGHT)

    def resident(self, partition: Partition) -> int | None:
        """Its address, if it stays in this tier."""
        if partition.storage is Storage.SCRATCH and partition.offset in self._span:
            return self._span_address + partition.offset - self._span.start
        return self._addresses.get(partition)

    def is_empty(self, partition: Partition) -> bool:
        """Whether it was never written, or is spent. Holding it then gives arbitrary bytes."""
        return partition not in self.filled

    def follow(self, first: Iterable[Partition], *parts: Iterable[Partition]) -> None:
        """Prefetches the first part of an access trace. Each `insert` leads on to the next."""
        self._parts = iter(parts)
        self._ring.follow(filterfalse(self.resident, first))

    def insert(self, partitions: Iterable[Partition]) -> None:
        """Says what is held next, where a dry run cannot know it, as after a router."""
        if self.streams:
            swapped = list(filterfalse(self.resident, partitions))
            self._ring.follow(chain(swapped, filterfalse(self.resident, next(self._parts, ()))))

    def hold(self, partition: Partition) -> int:
        """Waits for a partition. Its address is good until `release`."""
        if address := self.resident(partition):
            if self._arrivals:
                awaited(self._arrivals.pop(partition, _DONE))
            return address
        started = time.perf_counter()
        self._held[partition] = address = self._ring.take(partition)
        self.waited += time.perf_counter() - started
        return address

    def release(self, partition: Partition, dirty: bool = False, spent: bool = False) -> None:
        """It is `dirty` if it has changed, and `spent` if nobody needs its values again."""
        if spent:
            self.discard([partition])
        elif dirty:
            self.filled.add(partition)
        if address := self._held.pop(partition, None):
            self._ring.release(partition, self._write_back(partition, address) if dirty else None)
        elif dirty and (address := self.resident(partition)):
            self._dirty[partition] = address

    def keep(self, partition: Partition) -> None:
        """In place of `release`, for a resident one that has changed but is not to go below yet."""
        self.filled.add(partition)

    def discard(self, partitions: Iterable[Partition]) -> None:
        for partition in partitions:
            self._dirty.pop(partition, None)
            if write := self._writes.pop(partition, None):
                awaited(write)  # It must not land on what takes its place.
            self._below.discard([partition])

    def load(self, partitions: Iterable[Partition]) -> None:
        """Starts to read those of them that are resident, which are newer below."""
        for partition in filter(self._addresses.__contains__, partitions):
            self._arrivals[partition] = self._fetch(partition, self._addresses[partition])

    def flush(self) -> None:
        """Starts to write back the resident partitions that have changed."""
        while self._dirty:
            self._write_back(*self._dirty.popitem())

    def wait(self) -> None:
        """For all loads and writes so far."""
        for transfers in self._arrivals, self._writes:
            for transfer in transfers.values():
                awaited(transfer)
            transfers.clear()

    def read(self, partition: Partition, address: int) -> None:
        """From RAM's tier, or through it, with no `hold`. Any thread may do so."""
        if self.is_empty(partition):
            ctypes.memset(address, 0, partition.size)
        elif source := self.resident(partition):
            ctypes.memmove(address, source, partition.size)
        else:
            self._writes.get(partition, _DONE).result()
            self._below.read(partition, address)

    def write(self, partition: Partition, address: int) -> None:
        """As `read`, the other way."""
        if destination := self.resident(partition):
            ctypes.memmove(destination, address, partition.size)
        else:
            self._below.write(partition, address)
        self.filled.add(partition)

    def state_writer(self) -> Callable[[], None]:
        """For a checkpoint: a job for another thread, after which the drive has all the state."""
        state = {partition for partition in self.filled if partition.storage is Storage.STATE}
        writes = [write for partition, write in self._writes.items() if partition in state]

        def write_state() -> None:
            for partition in sorted(state & self._addresses.keys()):
                self._below.write(partition, self._addresses[partition])
            for write in writes:
                write.result()

        return write_state

    def evict(self, room: int) -> None:
        if room < self.total_bytes:
            self.wait()
            self._ring.empty()
            kept = self._lasting_bytes + room // arena.GRANULE * arena.GRANULE
            self._buffer.keep_first(min(kept, self._buffer.size))

    def fill(self, room: int, on_read: OnRead) -> None:
        """What was evicted is written before it is read, so it needs no loading."""

    def close(self) -> None:
        self._writers.shutdown()
        self._readers.shutdown(cancel_futures=True)
        self._ring.empty()
        self._buffer.keep_first(0)

    def _fetch(self, partition: Partition, address: int) -> Future[None]:
        if self.is_empty(partition):
            return _DONE
        return self._transfer(self._readers, self.space.write, self._below.read, partition, address)

    def _write_back(self, partition: Partition, address: int) -> Future[None]:
        writes = self._writes
        # A future is larger than all else that is kept for a partition.
        while (oldest := next(iter(writes.values()), None)) and oldest.done():
            writes.popitem(last=False)[1].result()
        writes[partition] = self._transfer(
            self._writers, self.space.read, self._below.write, partition, address
        )
        writes.move_to_end(partition)
        return writes[partition]

    def _transfer(
        self,
        threads: IoExecutor,
        cross: Callable[[int, int, Callable[[int], None], Mark | None], None],
        access: Callable[[Partition, int], None],
        partition: Partition,
        address: int,
    ) -> Future[None]:
        """It follows the partition's last write, and all work that a device has been given."""
        write, mark = self._writes.get(partition, _DONE), self.space.mark()

        def transfer() -> None:
            write.result()
            cross(address, partition.size, partial(access, partition), mark)

        return threads.submit(transfer)


class AccessTrace:
    """A Swapper's stand-in for a dry run. It moves nothing, and notes what would be swapped in."""

    def __init__(self, resident: Callable[[Partition], int | None]) -> None:
        self.resident = resident
        self.parts: list[list[Partition]] = [[]]  # An `insert` comes between each and the next.
        self._inserted = 0

    def insert(self, partitions: Iterable[Partition]) -> None:
        self._inserted = len(list(filterfalse(self.resident, partitions)))
        self.parts.append([])

    def hold(self, partition: Partition) -> int:
        if self.resident(partition):
            return 0
        if self._inserted:
            self._inserted -= 1
        else:
            self.parts[-1].append(partition)
        return 0

    def _nothing(self, *arguments: object, **options: bool) -> bool:
        return False

    is_empty = release = keep = discard = load = flush = wait = read = write = _nothing
