"""Slides a training run's pieces through a GPU, for one thread that runs ahead of it.

Nothing here depends on timing, so a rehearsal asks for the pieces in RAM in the very same order.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from outsize.gpu.device import Device
from outsize.memory.pieces import Piece
from outsize.memory.space import Access, Buffer, Mark
from outsize.reporting import timeline


class Region(NamedTuple):
    address: int
    size: int


class WindowRoom(NamedTuple):
    places: Mapping[Piece, int]  # Of the pieces that stay on the GPU.
    filled: set[Piece]  # Those of them that hold what RAM does.
    ring: Region  # For the others.
    staging: Region  # Pinned in RAM.
    buffer: Buffer | None = None  # It keeps the addresses on the GPU valid.


@dataclass
class _Berth:
    address: int
    mark: Mark | None = None  # Its room is free after this.
    piece: Piece | None = None
    take: Access | None = None


class _Circle:
    """Hands room out in turn, and takes back the oldest."""

    def __init__(self, span: Region, vacate: Callable[[_Berth], None]) -> None:
        self.berths = deque[_Berth]()
        self._span, self._vacate, self._next = span, vacate, span.address

    def claim(self, size: int) -> _Berth:
        assert size <= self._span.size
        if self._next + size > sum(self._span):
            self._clear_to(sum(self._span))
            self._next = self._span.address
        self._clear_to(self._next + size)
        self.berths.append(berth := _Berth(self._next))
        self._next += size
        return berth

    def vacate_oldest(self) -> None:
        self._vacate(self.berths.popleft())

    def _clear_to(self, end: int) -> None:
        while self.berths and self._next <= self.berths[0].address < end:
            self.vacate_oldest()


class Window:
    """One piece is held at a time. The caller waits only when the staging room is full, so what
    it does between calls, such as updating the next weights, overlaps the GPU's work."""

    def __init__(self, device: Device, room: WindowRoom) -> None:
        self.room, self._device = room, device
        self._ring = _Circle(room.ring, self._await_on_device)
        self._staging = _Circle(room.staging, self._land)
        self._leaving: set[Piece | None] = set()
        for stream in device.compute, device.uploads, device.downloads:
            stream.mark().wait()  # The last step may have been cut short.

    def hold(self, piece: Piece, fill: Access | None) -> int:
        """`fill` writes its bytes to an address in RAM, if they are needed."""
        device, room = self._device, self.room
        if piece in room.filled:
            return room.places[piece]
        address = (
            room.places[piece] if piece in room.places else self._ring.claim(piece.size).address
        )
        if fill:
            self.await_landing([piece])
            berth = self._staging.claim(piece.size)
            fill(berth.address)
            device.uploads.copy(address, berth.address, piece.size)
            berth.mark = mark = device.uploads.mark()
            device.compute.wait_for(mark)
            if piece in room.places:
                room.filled.add(piece)
        return address

    def release(self, piece: Piece, take: Access | None = None) -> None:
        """`take` gets its bytes in RAM, during some later call."""
        device, address = self._device, self.room.places.get(piece)
        if address is not None and take is None:
            return
        mark = device.compute.mark()
        if take:
            berth = self._staging.claim(piece.size)
            source = self._ring.berths[-1].address if address is None else address
            device.downloads.wait_for(mark)
            device.downloads.copy(berth.address, source, piece.size)
            berth.mark = mark = device.downloads.mark()
            berth.piece, berth.take = piece, take
            self._leaving.add(piece)
        if address is None:
            self._ring.berths[-1].mark = mark

    def await_landing(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            while piece in self._leaving:
                self._staging.vacate_oldest()

    def drain(self) -> None:
        while self._staging.berths:
            self._staging.vacate_oldest()

    def _await_on_device(self, berth: _Berth) -> None:
        assert berth.mark
        self._device.uploads.wait_for(berth.mark)
        self._device.compute.wait_for(berth.mark)

    def _land(self, berth: _Berth) -> None:
        assert berth.mark
        with timeline.Span("wait", "GPU"):
            berth.mark.wait()
        if berth.take:
            self._leaving.remove(berth.piece)
            berth.take(berth.address)
