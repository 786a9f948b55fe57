"""A GPU through PyTorch's CUDA interface, which ROCm also has. It holds no policy."""

import ctypes
import os
import shutil
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from outsize.errors import BudgetError, InputError
from outsize.gpu.device import Device
from outsize.gpu.triton.tuning import Card, Tiles
from outsize.kernels.interface import Kernels
from outsize.memory.space import Mark
from outsize.ranks.direct import DirectGroup
from outsize.system.collecting import without_collecting
from outsize.system.sizes import format_size

LEAST_CAPABILITY = (8, 0)  # Tensor cores for bf16.
_INTEGRATED, _USES_HOST_PAGE_TABLES = 18, 100  # The driver's attributes. PyTorch lacks the second.
_Result = TypeVar("_Result")


class _Event:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.event = torch.cuda.Event(blocking=True)  # A thread that waits for it sleeps.
        self.event.record(stream)

    def wait(self) -> None:
        self.event.synchronize()


class _Stream:
    def __init__(self, device: "CudaDevice", stream: torch.cuda.Stream) -> None:
        self._view, self._stream = device.view, stream

    def copy(self, destination: int, source: int, size: int) -> None:
        with self.present():
            self._view(destination, size).copy_(self._view(source, size), non_blocking=True)

    def mark(self) -> Mark:
        return _Event(self._stream)

    def wait_for(self, mark: Mark) -> None:
        assert isinstance(mark, _Event)
        self._stream.wait_event(mark.event)

    def present(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)


class _Capture:
    """CUDA graphs, and the host's work between them. It does not use `torch.cuda.graph`, which
    waits for every stream and empties the caches."""

    def __init__(self, stream: _Stream) -> None:
        self.pieces: list[Callable[[], object]] = []
        self._stream, self._capturing = stream, ExitStack()

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with ExitStack() as stack:
            # Collecting might free an event or a graph, which is forbidden during a capture.
            stack.enter_context(without_collecting())
            stack.enter_context(self._stream.present())
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._graph.capture_begin(capture_error_mode="thread_local")  # Transfers may carry on.
            stack.callback(self._graph.capture_end)
            self._capturing = stack.pop_all()

    def end(self) -> None:
        """Also runs what was captured."""
        self._capturing.close()
        self.pieces.append(self._graph.replay)
        self._graph.replay()

    def abandon(self) -> None:
        self._capturing.close()

    def replay(self) -> None:
        for piece in self.pieces:
            piece()


class Allocations:
    """Finds the tensor that an address lies in, without keeping it alive."""

    def __init__(self) -> None:
        self._known = weakref.WeakValueDictionary[int, Tensor]()
        self._lock = threading.Lock()

    def add(self, memory: Tensor) -> Tensor:
        with self._lock:
            self._known[memory.data_ptr()] = memory
        return memory

    def remove(self, memory: Tensor) -> None:
        with self._lock:
            self._known.pop(memory.data_ptr(), None)

    def view(self, address: int, size: int) -> Tensor:
        with self._lock:
            start, memory = max(pair for pair in self._known.items() if pair[0] <= address)
        assert address + size <= start + len(memory)
        return memory[address - start : address - start + size]


class CudaDevice:
    """The first visible GPU."""

    def __init__(self) -> None:
        self.name = torch.cuda.get_device_name()
        unique = str(torch.cuda.get_device_properties(0).uuid)
        self.direct_name = unique if DirectGroup.can_use_nccl() else None
        self.is_coherent = _has(_USES_HOST_PAGE_TABLES) and not _has(_INTEGRATED)
        self._allocations, self._local = Allocations(), threading.local()
        self.compute = _Stream(self, torch.cuda.default_stream())
        self.uploads, self.downloads = self.stream(), self.stream()
        self._recording = _Stream(self, torch.cuda.Stream(priority=-1))  # Apart from their pool.

    def stream(self) -> _Stream:
        return _Stream(self, torch.cuda.Stream())

    def free_bytes(self) -> int:
        self.trim()
        return torch.cuda.mem_get_info()[0]

    def allocate(self, size: int) -> Tensor:
        try:
            return self._allocations.add(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError as error:
            raise BudgetError(
                f"The GPU could not spare {format_size(size)} more. If other programs use it, "
                "choose a lower --vram."
            ) from error

    def free(self, memory: Tensor) -> None:
        self._allocations.remove(memory)
        memory.untyped_storage().resize_(0)

    def view(self, address: int, size: int) -> Tensor:
        return self._allocations.view(address, size)

    def put(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).pin_memory().to("cuda", non_blocking=True)

    def put_into(self, out: Tensor, values: np.ndarray) -> None:
        out[: len(values)].copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        self._local.capture = capture = _Capture(self._recording)
        try:
            capture.begin()
            try:
                work()
            except BaseException:
                capture.abandon()
                raise
            capture.end()
        finally:
            self._local.capture = None
        return capture.replay

    def between_graphs(self, work: Callable[[], _Result]) -> _Result:
        if (capture := getattr(self._local, "capture", None)) is None:
            return work()
        capture.end()
        capture.pieces.append(work)
        self._local.capture = None
        result = work()
        self._local.capture = capture
        capture.begin()
        return result

    @contextmanager
    def pinned(self, memory: Tensor) -> Iterator[None]:
        """In place, since PyTorch's own pinned allocations are rounded up to powers of two."""
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(memory.data_ptr(), len(memory), 0)):
            raise BudgetError(
                f"The GPU's driver could not pin {format_size(len(memory))} of RAM. Choose a lower "
                "--ram."
            )
        try:
            self._allocations.add(memory)
            yield
        finally:
            self._allocations.remove(memory)
            runtime.cudaHostUnregister(memory.data_ptr())

    def kernels(self, portable: bool = False, tiles: Tiles | None = None) -> Kernels:
        try:
            from outsize.gpu.triton.launch_gradients import TritonKernels
        except ImportError as error:
            raise InputError("--device cuda needs Triton. Run `pip install triton`.") from error
        named = os.environ.get("CC")
        if not any(map(shutil.which, [named] if named else ["gcc", "clang"])):
            raise InputError("Triton needs a C compiler. Install gcc, or name one in CC.")
        own = torch.cuda.get_device_properties(0)
        # AMD's cards have no larger size to opt in to.
        shared = getattr(own, "shared_memory_per_block_optin", 0) or own.shared_memory_per_block
        card = Card(shared, own.multi_processor_count, 0 if torch.version.hip else own.major)
        return TritonKernels(self.put, "f32" if portable else "bf16", card, tiles)

    def reference_kernels(self) -> Kernels:
        return Kernels(self.view)

    def connect(self, keys: Any, rank: int, size: int) -> DirectGroup:
        return DirectGroup("nccl", torch.device("cuda", 0), keys, rank, size)

    def trim(self) -> None:
        torch.cuda.empty_cache()


@contextmanager
def default_context() -> Iterator[None]:
    """Sets aside the caller's inference mode, device and stream. Our other threads have none of
    them, and share tensors and an order of work with this one."""
    stream = torch.cuda.default_stream(0) if torch.cuda.is_initialized() else None
    with torch.inference_mode(False), torch.cuda.stream(stream) if stream else nullcontext():
        yield


def _has(attribute: int) -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    value = ctypes.c_int()
    return not driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, 0) and bool(value.value)


def is_present() -> bool:
    """Whether a GPU is visible. It does not start CUDA, which takes time and memory."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") != "" and torch.cuda.device_count() > 0


def open_device() -> Device:
    if not torch.cuda.is_available():
        built = torch.version.cuda or torch.version.hip
        cause = "finds no GPU. Check the driver" if built else "is built without CUDA. Reinstall it"
        raise InputError(f"PyTorch {cause}, or use --device cpu.")
    if torch.cuda.get_device_capability() < LEAST_CAPABILITY:
        raise InputError(
            f"The {torch.cuda.get_device_name()} is older than Ampere. Use --device cpu."
        )
    return CudaDevice()
