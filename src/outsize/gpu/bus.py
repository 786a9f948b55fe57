"""A device's memory, the transfers to and from it, and a fixed pool of pinned buffers for those."""

import ctypes
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue
from weakref import WeakSet

from torch import Tensor

from outsize.gpu.device import Device, Stream
from outsize.kernels.interface import Kernels
from outsize.memory.arena import Arena, footprint
from outsize.memory.space import Access, Buffer, Fixed, Mark, Space
from outsize.reporting.timeline import Span


class _Queued(Future[None]):
    """An upload that counts as done at once. Its `result` holds back later kernels until it is."""

    def __init__(self, computing: Stream, landed: Mark) -> None:
        super().__init__()
        self._computing, self._landed = computing, landed
        self.set_result(None)

    def result(self, timeout: float | None = None) -> None:
        self._computing.wait_for(self._landed)


class Bus(Space):
    """A GPU's Space. Several threads may transfer at once, so the drive and the bus overlap."""

    is_ram = shrinks = False

    def __init__(self, device: Device, kernels: Kernels, buffers: int, buffer_bytes: int) -> None:
        self.buffer_bytes = buffer_bytes
        self._device, self._kernels = device, kernels
        self._buffers = WeakSet[Fixed]()
        self._compressed = self.buffer(buffer_bytes)
        self._expanding, self._local = threading.Lock(), threading.local()
        self._stack, self._free = ExitStack(), SimpleQueue[int]()
        pool = Arena(buffers * buffer_bytes)
        self._stack.enter_context(self.pinned(pool))
        for number in range(buffers):
            self._free.put(pool.address + number * buffer_bytes)

    def buffer(self, size: int) -> Buffer:
        self._buffers.add(buffer := Fixed(self._device.allocate(footprint(size))))
        return buffer

    def mark(self) -> Mark:
        return self._computing.mark()

    @property
    def _computing(self) -> Stream:
        return getattr(self._local, "stream", self._device.compute)

    @contextmanager
    def computing_on(self, stream: Stream) -> Iterator[None]:
        """This thread's kernels go there, and its transfers wait for those alone."""
        self._local.stream = stream
        try:
            with stream.present():
                yield
        finally:
            del self._local.stream

    def write(self, address: int, size: int, fill: Access, after: Mark | None = None) -> None:
        if size > self.buffer_bytes:
            fill((whole := Arena(size)).address)
            self._send(address, whole.address, size)
            return
        with self.staging() as staging:
            fill(staging)
            self.upload(address, staging, size, after or self.mark())

    def upload(self, address: int, pinned: int, size: int, after: Mark) -> None:
        uploads = self._device.uploads
        with Span("copy", "upload", size):
            uploads.wait_for(after)
            uploads.copy(address, pinned, size)
            uploads.mark().wait()

    def queue_upload(self, address: int, pinned: int, size: int) -> Future[None]:
        """From RAM that will not change. Only kernels wait for it, so the host can run ahead."""
        uploads, computing = self._device.uploads, self._computing
        uploads.wait_for(computing.mark())
        uploads.copy(address, pinned, size)
        return _Queued(computing, uploads.mark())

    def finish_uploads(self) -> None:
        self._device.uploads.mark().wait()

    def upload_compressed(
        self, address: int, pinned: int, size: int, shape: tuple[int, int], after: Mark
    ) -> None:
        """A slab crosses the bus as `size` compressed bytes, and lands in bf16."""
        uploads, landing = self._device.uploads, self._compressed.address
        with Span("copy", "upload", size):
            with self._expanding, uploads.present():
                uploads.copy(landing, pinned, size)
                uploads.wait_for(after)
                self._kernels.expand(landing, size, address, *shape)
                landed = uploads.mark()
            landed.wait()

    def pinned(self, arena: Arena) -> AbstractContextManager[object]:
        return self._device.pinned(arena.tensor())

    def read(self, address: int, size: int, take: Access, after: Mark | None = None) -> None:
        assert size <= self.buffer_bytes
        downloads = self._device.downloads
        with self.staging() as staging:
            with Span("wait", "GPU"), Span("copy", "download", size):
                downloads.wait_for(after or self.mark())
                downloads.copy(staging, address, size)
                downloads.mark().wait()
            take(staging)

    def fetch(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """A copy in RAM."""
        out = x.new_empty(x.shape, device="cpu") if out is None else out
        for start in range(0, x.nbytes, self.buffer_bytes):
            size = min(self.buffer_bytes, x.nbytes - start)
            self.read(x.data_ptr() + start, size, partial(_copy_out, out.data_ptr() + start, size))
        return out

    def send(self, out: Tensor, x: Tensor) -> None:
        """From RAM."""
        assert out.shape == x.shape
        self._send(out.data_ptr(), x.data_ptr(), x.nbytes)

    def finish(self) -> None:
        with Span("wait", "GPU"):
            self.mark().wait()

    def close(self) -> None:
        for stream in self._device.compute, self._device.uploads, self._device.downloads:
            stream.mark().wait()
        self._stack.close()
        while self._buffers:
            self._device.free(self._buffers.pop().tensor())
        self._device.trim()

    def _send(self, destination: int, source: int, size: int) -> None:
        for start in range(0, size, self.buffer_bytes):
            part = min(self.buffer_bytes, size - start)
            self.write(destination + start, part, partial(_copy_in, source + start, part))

    @contextmanager
    def staging(self) -> Iterator[int]:
        """The address of a pinned buffer."""
        address = self._free.get()
        try:
            yield address
        finally:
            self._free.put(address)


def _copy_in(source: int, size: int, staging: int) -> None:
    ctypes.memmove(staging, source, size)


def _copy_out(destination: int, size: int, staging: int) -> None:
    ctypes.memmove(destination, staging, size)
