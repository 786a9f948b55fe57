"""Keeps a training run's pieces in memory or on the drive, and moves them beside the arithmetic."""

import ctypes
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum, auto
from itertools import accumulate, chain
from typing import Protocol

from outsize.memory.arena import Arena
from outsize.memory.drive import SLABS_IN_FLIGHT, CheckedFile
from outsize.memory.pieces import Copy, Home, Piece, WrittenFile
from outsize.memory.ring import Ring
from outsize.reporting.timeline import awaited

MOST_HELD = 4  # A weight, its gradient and its two moments.
_WRITES_IN_FLIGHT = 4
(_DONE := Future[None]()).set_result(None)


class Fate(Enum):
    SAME = auto()
    CHANGED = auto()
    SPENT = auto()  # Nobody needs its values again.


class Paging(Protocol):
    streams: bool  # Whether any piece lies on the drive.

    def resting(self, piece: Piece) -> int | None:
        """The address of a piece that stays in memory."""

    def is_empty(self, piece: Piece) -> bool:
        """Whether it was never written, or is spent. Holding it then gives arbitrary bytes."""

    def hold(self, piece: Piece) -> int:
        """Waits for a piece. Its address is good until `release`."""

    def release(self, piece: Piece, fate: Fate) -> None: ...

    def discard(self, pieces: Iterable[Piece]) -> None: ...

    def detour(self, pieces: Iterable[Piece]) -> None:
        """Says that `pieces` come next, which no rehearsal could know: they depend on routing."""


class DryRun:
    """Moves nothing, and notes what is asked for. That is the itinerary of the real work, as a
    list of legs with a detour between each and the next."""

    def __init__(self, streams: bool) -> None:
        self.streams = streams
        self.trace: list[list[Piece]] = [[]]

    def resting(self, piece: Piece) -> int | None:
        return None

    def is_empty(self, piece: Piece) -> bool:
        return False

    def hold(self, piece: Piece) -> int:
        self.trace[-1].append(piece)
        return 0

    def release(self, piece: Piece, fate: Fate) -> None:
        pass

    def discard(self, pieces: Iterable[Piece]) -> None:
        pass

    def detour(self, pieces: Iterable[Piece]) -> None:
        self.trace.append([])


class Pager:
    """`copies` are those of the packed model and of the last checkpoint. A piece of state is
    always written to the slot that the last checkpoint does not rely on. Pieces in a `span` of the
    scratch file stay in memory too."""

    def __init__(
        self,
        resident: Sequence[Piece],
        ring_bytes: int,
        base: CheckedFile,
        slots: Sequence[WrittenFile],
        scratch: WrittenFile,
        copies: Mapping[Piece, Copy],
        span: range = range(0),
    ) -> None:
        self.streams = ring_bytes > 0
        self.waited = 0.0  # Seconds in which the arithmetic stood still.
        self.bytes_written = 0
        self._base, self._slots, self._scratch = base, slots, scratch
        self._copies, self._sealed = dict(copies), dict(copies)
        self._filled = set(copies)
        *starts, size = accumulate((piece.size for piece in resident), initial=len(span))
        self._span = span
        self._arena = Arena(size)
        self._resident = {p: self._arena.address + s for p, s in zip(resident, starts, strict=True)}
        self._ring = Ring(ring_bytes, self._fetch)
        self._legs: Iterator[Iterable[Piece]] = iter(())
        self._held: dict[Piece, int] = {}
        self._writes = OrderedDict[Piece, Future[None]]()  # Oldest first.
        self._sealing: Future[None] | None = None
        self._readers = ThreadPoolExecutor(SLABS_IN_FLIGHT, thread_name_prefix="outsize-read")
        self._writers = ThreadPoolExecutor(_WRITES_IN_FLIGHT, thread_name_prefix="outsize-write")
        self._sealer = ThreadPoolExecutor(1, thread_name_prefix="outsize-checkpoint")

    def load(self) -> None:
        """Reads the pieces that stay in memory."""
        for read in [self._fetch(piece, address) for piece, address in self._resident.items()]:
            awaited(read)

    def follow(self, *legs: Iterable[Piece]) -> None:
        """Reads ahead to the end of the first leg. Each `detour` leads on to the next."""
        self._legs = iter(legs)
        self.detour(())

    def detour(self, pieces: Iterable[Piece]) -> None:
        if self.streams:
            coming = chain(pieces, next(self._legs, ()))
            self._ring.follow([piece for piece in coming if not self.resting(piece)])

    def resting(self, piece: Piece) -> int | None:
        if piece.home is Home.SCRATCH and piece.offset in self._span:
            return self._arena.address + piece.offset - self._span.start
        return self._resident.get(piece)

    def is_empty(self, piece: Piece) -> bool:
        return piece not in self._filled

    def hold(self, piece: Piece) -> int:
        if address := self.resting(piece):
            return address
        started = time.perf_counter()
        self._held[piece] = address = self._ring.take(piece)
        self.waited += time.perf_counter() - started
        return address

    def release(self, piece: Piece, fate: Fate) -> None:
        if fate is Fate.CHANGED:
            self._filled.add(piece)
        elif fate is Fate.SPENT:
            self.discard([piece])
        if not self.resting(piece):
            address, write = self._held.pop(piece), None
            if fate is Fate.CHANGED:
                self._forget_writes()
                self._writes.pop(piece, None)  # Holding it has waited for that one.
                self._writes[piece] = write = self._writers.submit(self._write, piece, address)
                self.bytes_written += piece.size
            self._ring.release(piece, write)

    def discard(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self._filled.discard(piece)
            if write := self._writes.pop(piece, None):
                awaited(write)  # It must not land on what takes its place.
            self._copies.pop(piece, None)

    def park(self, piece: Piece, address: int) -> None:
        """Writes a piece that is never held, for the next checkpoint."""
        self._write(piece, address)
        self._filled.add(piece)
        self.bytes_written += piece.size

    def unpark(self, piece: Piece, address: int) -> None:
        if piece in self._filled:
            self._read(piece, address, None)
        else:
            ctypes.memset(address, 0, piece.size)

    def seal(self, record: Callable[[Mapping[Piece, Copy]], None]) -> None:
        """In the background, makes the state durable and then calls `record`. No state may change
        until `await_seal` has returned."""
        self.await_seal()
        state = [piece for piece in self._filled if piece.home is Home.STATE]
        state.sort(key=lambda piece: piece.offset)
        writes = [self._writes[piece] for piece in state if piece in self._writes]
        resident = [piece for piece in state if piece in self._resident]
        self.bytes_written += sum(piece.size for piece in resident)

        def seal() -> None:
            for piece in resident:
                self._write(piece, self._resident[piece])
            for write in writes:
                write.result()
            for file in self._slots:
                file.sync()
            copies = {piece: self._copies[piece] for piece in state}
            record(copies)
            self._sealed = copies

        self._sealing = self._sealer.submit(seal)

    def await_seal(self) -> None:
        if self._sealing:
            started = time.perf_counter()
            awaited(self._sealing)
            self.waited += time.perf_counter() - started

    def drop_scratch(self) -> None:
        """Gives its disk space back, once no step is left."""
        self.discard([piece for piece in self._filled if piece.home is Home.SCRATCH])
        self._scratch.empty()

    def close(self) -> None:
        """A checkpoint that is under way is finished."""
        for pool in self._sealer, self._writers:
            pool.shutdown()
        self._readers.shutdown(cancel_futures=True)
        self._ring.empty()
        self._arena.keep_first(0)

    def _fetch(self, piece: Piece, address: int) -> Future[None]:
        if piece in self._filled:
            return self._readers.submit(self._read, piece, address, self._writes.get(piece))
        return _DONE

    def _forget_writes(self) -> None:
        """Those that have landed. A future is larger than all else that is kept for a piece."""
        while (write := next(iter(self._writes.values()), None)) and write.done():
            if write.exception():
                return
            self._writes.popitem(last=False)

    def _read(self, piece: Piece, address: int, write: Future[None] | None) -> None:
        if write:
            write.result()
        slot, extent = self._copies[piece]
        file = self._base if piece.home is Home.BASE else self._file(piece, slot)
        file.read(address, piece.size, extent, f"the slab at byte {extent.offset:,}")

    def _write(self, piece: Piece, address: int) -> None:
        sealed = self._sealed.get(piece)
        slot = 1 - sealed.slot if sealed else 0
        extent = self._file(piece, slot).write(address, piece.size, piece.offset)
        self._copies[piece] = Copy(slot, extent)

    def _file(self, piece: Piece, slot: int) -> WrittenFile:
        return self._slots[slot] if piece.home is Home.STATE else self._scratch
