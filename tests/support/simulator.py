"""An accelerator with its own memory limit, and streams that are threads.

Work is delayed at random, and memory is poisoned when it is handed out and when it is freed. So
code that does not wait for what it should gets wrong results here.
"""

import ctypes
import os
import random
import threading
import time
import weakref
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue

import torch

from outsize.errors import BudgetError
from outsize.gpu import trust
from outsize.gpu.cuda import Allocations
from outsize.kernels.interface import Kernels
from outsize.kernels.types import Epilogue
from outsize.ranks.direct import DirectGroup
from outsize.ranks.watchdog import _abort
from support.native_kernels import NativeKernels

POISON = 0xFF  # A NaN in every float format.
# For the start-up check. The CPU rounds inputs to int8, which is coarser than a GPU's bf16.
TOLERANCES = trust.TOLERANCES[0], 4e-2


class Mark:
    def __init__(self, device):
        self.reached, self._device = threading.Event(), device

    def wait(self):
        assert not isinstance(self._device.present, Recording)
        self._device.waits += 1
        assert self.reached.wait(120), "a stream is stuck"
        if self._device.faults:
            fault, self._device.faults[:] = self._device.faults[0], []
            raise fault


class Stream:
    def __init__(self, device, seed):
        self.busy_seconds = 0.0  # As the device's rates have it.
        self._device, self._queue = weakref.proxy(device), SimpleQueue()
        arguments = self._queue, random.Random(seed), device.delays, device.faults
        threading.Thread(target=_serve, args=arguments, daemon=True).start()
        weakref.finalize(self, self._queue.put, None)

    def add(self, work, seconds=0.0):
        self.busy_seconds += seconds
        self._queue.put((work, seconds))

    def copy(self, destination, source, size):
        device = self._device
        uploading = self is device.uploads
        device.allocated.view(destination if uploading else source, size)
        device.locked.view(source if uploading else destination, size)
        device.uploaded += size * uploading
        device.downloaded += size * (not uploading)
        self.add(partial(ctypes.memmove, destination, source, size), size / device.bus_rate)

    def mark(self):
        self.add((mark := Mark(self._device)).reached.set)
        return mark

    def wait_for(self, mark):
        self.add(mark.reached.wait)

    def present(self):
        return _as_present(self._device.local, self)


@contextmanager
def _as_present(local, stream):
    earlier, local.stream = getattr(local, "stream", None), stream
    try:
        yield
    finally:
        local.stream = earlier


def _serve(queue, rng, delays, faults):
    due = 0.0
    while item := queue.get():
        if rng.random() < delays:
            time.sleep(rng.uniform(0, 0.003))
        due = max(due, time.perf_counter() - 2e-4) + item[1]  # Makes up for a sleep that ran over.
        try:
            item[0]()
        except Exception as error:
            faults.append(error)
        if item[1]:
            time.sleep(max(0, due - time.perf_counter()))
        del item


def _alias(x):
    """Queued work must not keep a tensor's room from being reused, since a GPU's does not."""
    if type(x) in (list, tuple):
        return [_alias(each) for each in x]
    if isinstance(x, Epilogue):
        return x._replace(operand=x.operand.detach())
    return x.detach() if isinstance(x, torch.Tensor) else x


class Recording:
    """It stands in for a stream, and passes its work on."""

    def __init__(self, stream):
        self.stream, self.pieces = stream, []

    def add(self, *work):
        self.pieces.append(work)
        self.stream.add(*work)


class Queued:
    """Sends each call to the present stream."""

    def __init__(self, device, kernels):
        self._device, self._kernels = device, kernels

    def __getattr__(self, name):
        def call(*arguments):
            work = partial(getattr(self._kernels, name), *map(_alias, arguments))
            self._device.present.add(work, self._device.cost(name, arguments))

        return call


class Interconnect:
    """Gloo, behaving as NCCL does: transfers are queued on a stream of their own, and each
    lasts until its peers take part. With SIMULATED_NCCL=blocking it holds up its caller too, as any
    call that follows it may on a real GPU."""

    def __init__(self, device, keys, rank, size):
        self._device, self._stream = device, device.stream()
        self._group = DirectGroup("gloo", torch.device("cpu"), keys, rank, size)
        self._gloo, self._peers = torch.distributed.group.WORLD, set(range(size)) - {rank}

    def exchange(self, sends, receives):
        for x in *sends.values(), *receives.values():
            assert x.is_contiguous()
            _ = x.numel() and self._device.view(x.data_ptr(), x.nbytes)
        self._device.exchanges += 1
        self._stream.wait_for(self._device.present.mark())
        self._stream.add(partial(self._transfer, dict(sends), dict(receives)))
        done = self._stream.mark()
        if os.environ.get("SIMULATED_NCCL") == "blocking":
            done.wait()
        return lambda: self._device.present.wait_for(done)

    def _transfer(self, sends, receives):
        with suppress(RuntimeError, ValueError):  # An aborted kernel just ends.
            self._group.exchange(sends, receives)()

    def close(self):
        for peer in self._peers:  # NCCL's abort ends the transfers under way, and gloo's does not.
            _abort(self._gloo, peer)
        self._group.close()


class Simulator:
    """`delays` is the share of work that is held up. Rates are in bytes a second."""

    name, is_coherent = "simulated accelerator", False

    def __init__(self, size=1 << 30, seed=0, delays=0.01, bus_rate=1e30, weight_rate=1e30):
        self.size, self.delays, self.bus_rate, self.weight_rate = (
            size,
            delays,
            bus_rate,
            weight_rate,
        )
        self.peak = self.uploaded = self.downloaded = self.replays = self.waits = self.exchanges = 0
        self.direct_name = os.environ.get("SIMULATED_GPU") or str(os.getpid())
        self.faults, self.local = [], threading.local()
        self.allocated, self.locked = Allocations(), Allocations()
        self.implementation = NativeKernels()
        self._held = {}
        self.compute, self.uploads, self.downloads = (Stream(self, 3 * seed + n) for n in range(3))

    @property
    def used(self):
        return sum(size for size, _ in list(self._held.values()))

    @property
    def present(self):
        return getattr(self.local, "stream", None) or self.compute

    def stream(self):
        return Stream(self, 7)

    def record(self, work):
        with _as_present(self.local, recording := Recording(self.present)):
            work()

        def replay():
            self.replays += 1
            for piece in recording.pieces:
                _ = piece() if callable(piece) else self.present.add(*piece)

        return replay

    def between_graphs(self, work):
        if not isinstance(recording := self.present, Recording):
            return work()
        recording.pieces.append(work)
        with _as_present(self.local, recording.stream):
            return work()

    def cost(self, kernel, arguments):
        if kernel in ("attention", "rotary_attention"):
            _, pages, places, *_ = arguments
            seen = (places.positions.numpy() + 1).clip(pages.start, pages.until) - pages.start
            return int(seen.sum()) / 16 * pages.cache.page_bytes(pages.format) / self.weight_rate
        matrices = arguments[2] if kernel == "gated_matmul" else ()
        matrices = [matrix for matrix, _ in arguments[2]] if kernel == "matmul" else matrices
        return sum(m.format.matrix_bytes(m.rows, m.columns) for m in matrices) / self.weight_rate

    def free_bytes(self):
        return self.size - self.used

    def allocate(self, size):
        if size > self.free_bytes():
            raise BudgetError("The simulated accelerator is out of memory.")
        backing = torch.full([size + 64], POISON, dtype=torch.uint8)
        memory = torch.from_numpy(values := backing.numpy()[:size])  # Every view holds `values`.
        memory = memory if size else backing[:0]
        release = weakref.finalize(values, _release, self._held, memory.data_ptr(), backing)
        self._held[memory.data_ptr()] = size, release
        self.peak = max(self.peak, self.used)
        return self.allocated.add(memory)

    def free(self, memory):
        self.allocated.remove(memory)
        if len(memory):
            self._held[memory.data_ptr()][1]()

    def view(self, address, size):
        return self.allocated.view(address, size)

    def put(self, values):
        assert not isinstance(self.present, Recording)
        return torch.from_numpy(values.copy())

    def put_into(self, out, values):
        self.present.add(partial(out[: len(values)].copy_, self.put(values)))

    @contextmanager
    def pinned(self, memory):
        self.locked.add(memory)
        try:
            yield
        finally:
            self.locked.remove(memory)

    def kernels(self, portable=False, tiles=None):
        return Queued(self, self.implementation)

    def reference_kernels(self):
        return Queued(self, Kernels(self.view))

    def connect(self, *meeting):
        return Interconnect(self, *meeting)

    def trim(self):
        pass


def _release(held, address, backing):
    backing.numpy().fill(POISON)
    held.pop(address, None)
