"""A stand-in for `torch.cuda` with two GPUs, and for the ways that tensors get to and from them.

Its memory is RAM. A stream is as lazy as CUDA allows: work runs only when something waits for it,
so a wait that is missing always gives a wrong result. It refuses what CUDA refuses.
"""

import ctypes
import threading
from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch

from outsize.gpu import cuda
from outsize.kernels.reference.base import view_of_ram

POISON = 0xFF
_COPY, _TO, _CPU, _NUMPY = (getattr(torch.Tensor, n) for n in ("copy_", "to", "cpu", "numpy"))


def gpu_of(x):
    """Its GPU's number, or None if it is in RAM."""
    return getattr(x.untyped_storage(), "gpu", None)


class Stream:
    def __init__(self, driver, device=None, priority=0):
        self._driver, self.gpu = driver, driver.number(device)
        self.graph, self.added, self._queue = None, 0, deque()
        driver.streams.append(self)

    def add(self, work, seconds=0):
        with self._driver.lock:
            (self.graph.work if self.graph else self._queue).append(work)
            self.added += not self.graph

    def run(self, end=None):
        """Its first so many pieces of work."""
        with self._driver.running():
            while self.added - len(self._queue) < (self.added if end is None else end):
                self._queue.popleft()()

    def wait_event(self, event):
        if event.place:
            self.add(partial(Stream.run, *event.place))

    def wait_stream(self, other):
        self.add(partial(other.run, other.added))

    def synchronize(self):
        self._driver.wait(self)


class Event:
    def __init__(self, driver, blocking=False, enable_timing=False):
        self._driver, self.place = driver, None

    def record(self, stream=None):
        stream = stream or self._driver.current_stream()
        self.place = stream, stream.added

    def synchronize(self):
        if self.place:
            self._driver.wait(*self.place)

    def __del__(self):
        self._driver.spoil_captures("an event was destroyed")


class Graph:
    def __init__(self, driver):
        self._driver, self.work, self.fault = driver, [], None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._stream = stream = self._driver.current_stream()
        if stream in self._driver.defaults:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self.thread = None if capture_error_mode == "global" else threading.get_ident()
        stream.graph = self

    def capture_end(self):
        assert self._driver.current_stream() is self._stream
        self._stream.graph = None
        if self.fault:
            raise RuntimeError(f"The capture failed, since {self.fault}.")

    def replay(self):
        for work in self.work:
            self._driver.current_stream().add(work)

    def __del__(self):
        self._driver.spoil_captures("a graph was destroyed")


class FakeCuda:
    """The module. As in PyTorch, each thread has its own current GPU, and a stream on each."""

    def __init__(self, size=1 << 26):
        self.size, self.capability, self.can_pin = size, (9, 0), True
        self.host_waits, self.registered, self.streams, self.used_gpus = 0, {}, [], set()
        self.lock, self._local = threading.RLock(), threading.local()
        self.defaults = [Stream(self, number) for number in range(2)]
        self.Stream, self.Event = partial(Stream, self), partial(Event, self)
        self.CUDAGraph = partial(Graph, self)

    def install(self, monkeypatch):
        """Only gpu/cuda.py sees the module, but every tensor has the methods."""

        class Torch:
            cuda, empty = self, staticmethod(self._empty)

            def __getattr__(self, name):
                return getattr(torch, name)

        monkeypatch.setattr(cuda, "torch", Torch())
        for name in "copy_", "to", "cpu", "pin_memory", "numpy":
            method = getattr(self, f"_{name}")
            monkeypatch.setattr(torch.Tensor, name, lambda *a, _m=method, **k: _m(*a, **k))
        return self

    def is_available(self):
        return True

    is_initialized = is_available

    def device_count(self):
        return len(self.defaults)

    def current_device(self):
        return getattr(self._local, "gpu", 0)

    def set_device(self, device):
        self._local.gpu = self.number(device)

    def get_device_name(self, device=None):
        return f"fake GPU {self.number(device)}"

    def get_device_capability(self, device=None):
        return self.capability

    def get_device_properties(self, device=None):
        return SimpleNamespace(
            uuid=f"uuid {self.number(device)}",
            major=self.capability[0],
            minor=self.capability[1],
            multi_processor_count=132,
            shared_memory_per_block=48 << 10,
            shared_memory_per_block_optin=227 << 10,
        )

    def mem_get_info(self, device=None):
        return self.size, self.size

    def empty_cache(self):
        self.spoil_captures("memory was freed")

    def default_stream(self, device=None):
        return self.defaults[self.number(device)]

    def current_stream(self, device=None):
        return vars(self._local).get(f"stream {self.number(device)}", self.default_stream(device))

    def set_stream(self, stream):
        """It makes the stream's GPU the current one too."""
        vars(self._local).update({"gpu": stream.gpu, f"stream {stream.gpu}": stream})

    @contextmanager
    def stream(self, stream):
        before = self.current_stream(stream.gpu), self.current_stream()
        self.set_stream(stream)
        try:
            yield
        finally:
            for each in before:
                self.set_stream(each)

    def cudart(self):
        def register(address, size, flags):
            if not self.can_pin:
                return 2
            self.registered[address] = size
            return 0

        return SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=self.registered.pop)

    # The rest is not in `torch.cuda`.

    @property
    def present(self):
        """With `cost`, what `simulator.Queued` needs to launch kernels here."""
        return self.current_stream()

    @contextmanager
    def running(self):
        """Streams' work, in which a kernel's own copies are not transfers."""
        with self.lock:
            before, self._local.in_kernel = getattr(self._local, "in_kernel", False), True
            try:
                yield
            finally:
                self._local.in_kernel = before

    def cost(self, kernel, arguments):
        return 0

    def number(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.current_device() if index is None else index

    def wait(self, stream, end=None):
        self.spoil_captures("the host waited")
        self.host_waits += 1
        stream.run(end)

    def spoil_captures(self, cause):
        for graph in filter(None, (stream.graph for stream in self.streams)):
            if graph.thread in (None, threading.get_ident()):
                graph.fault = graph.fault or cause

    def _empty(self, *shape, device="cpu", pin_memory=False, **options):
        x = torch.empty(*shape, **options)
        ctypes.memset(x.data_ptr(), POISON, x.nbytes)
        if torch.device(device).type == "cuda":
            if x.nbytes > self.size:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            x.untyped_storage().gpu = self.number(device)
            self.used_gpus.add(gpu_of(x))
        x.untyped_storage().pinned = pin_memory
        return x

    def _pin_memory(self, x):
        self.spoil_captures("memory was pinned")
        return _COPY(self._empty(x.shape, dtype=x.dtype, pin_memory=True), x)

    def _is_pageable(self, x):
        if gpu_of(x) is not None or getattr(x.untyped_storage(), "pinned", False):
            return False
        ranges = list(self.registered.items())
        return not any(0 <= x.data_ptr() - start <= size - x.nbytes for start, size in ranges)

    def _to(self, x, *arguments, non_blocking=False, **options):
        target = options.get("device") or next(iter(arguments), None)
        if not str(target).startswith("cuda"):
            return _TO(x, *arguments, non_blocking=non_blocking, **options)
        return self._copy_(self._empty(x.shape, dtype=x.dtype, device=target), x, non_blocking)

    def _numpy(self, x):
        """For kernels and tests. PyTorch's own would make the memory impossible to free."""
        if gpu_of(x) is None or not x.numel():
            return _NUMPY(x)
        whole = view_of_ram(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes())
        return _NUMPY(whole.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset()))

    def _cpu(self, x):
        return _CPU(x) if gpu_of(x) is None else self._copy_(torch.empty_like(x), x)

    def _copy_(self, out, x, non_blocking=False):
        gpu = gpu_of(x) if gpu_of(out) is None else gpu_of(out)
        if gpu is None or getattr(self._local, "in_kernel", False):
            return _COPY(out, x)
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError("Inplace update to inference tensor outside InferenceMode.")
        assert (out.shape, out.dtype) == (x.shape, x.dtype)
        assert out.is_contiguous()
        assert x.is_contiguous()
        stream = self.current_stream(gpu)
        stream.add(lambda: ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes))
        if not non_blocking or self._is_pageable(out) or self._is_pageable(x):
            self.wait(stream)
        return out
