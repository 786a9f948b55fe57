"""Where operations run: a device's kernels, and the ways to and from its memory."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from outsize import _native
from outsize.gpu.bus import Bus
from outsize.gpu.device import Device
from outsize.kernels.cpu import CpuKernels
from outsize.kernels.interface import Kernels
from outsize.kernels.reference.base import view_of_ram
from outsize.system.sizes import MIB

QUEUED_BYTES = MIB  # A result up to this size goes to the GPU as a small table does, with no wait.


class Compute:
    """The CPU, where nothing has to move."""

    on_gpu = is_null = False

    def __init__(self, cpu: _native.Cpu, kernels: Kernels | None = None) -> None:
        self.cpu, self.kernels = cpu, kernels or CpuKernels(cpu)

    def put(self, values: np.ndarray) -> Tensor:
        """A small table, for the kernels."""
        return torch.from_numpy(values)

    def view(self, address: int, size: int) -> Tensor:
        return view_of_ram(address, size)

    def fetch(self, x: Tensor) -> Tensor:
        """Its values in RAM."""
        return x

    def send(self, out: Tensor, x: Tensor) -> None:
        """From RAM."""
        self.kernels.copy(out.data_ptr(), x.data_ptr(), x.nbytes)

    def fill(self, out: Tensor, write: Callable[[int], None]) -> Tensor:
        """With what the CPU will `write` at an address."""
        write(out.data_ptr())
        return out


class Gpu(Compute):
    """A GPU. Its `cpu` makes RoPE's tables, so those are the CPU's very bits."""

    on_gpu = True

    def __init__(self, device: Device, kernels: Kernels, link: Bus, cpu: _native.Cpu) -> None:
        super().__init__(cpu, kernels)
        self.device, self.link = device, link

    def put(self, values: np.ndarray) -> Tensor:
        return self.device.put(values)

    def view(self, address: int, size: int) -> Tensor:
        return self.device.view(address, size)

    def fetch(self, x: Tensor) -> Tensor:
        return self.link.fetch(x)

    def send(self, out: Tensor, x: Tensor) -> None:
        if x.nbytes <= QUEUED_BYTES:
            self.device.put_into(out, x.numpy())
        else:
            self.link.send(out, x)

    def fill(self, out: Tensor, write: Callable[[int], None]) -> Tensor:
        write((values := np.empty(out.shape, np.float32)).ctypes.data)
        self.device.put_into(out, values)
        return out


class _Null:
    """Stands in for any kernels, device, stream, bus or expert cache, and does nothing."""

    buffer_bytes, is_whole = 1 << 40, False

    def __getattr__(self, name: str) -> Callable[..., Any]:
        setattr(self, name, nothing := lambda *arguments: 0.0)
        return nothing

    @property
    def compute(self) -> "_Null":
        return self

    uploads = downloads = compute

    def mark(self) -> "_Null":
        return self

    def put(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values)

    def view(self, address: int, size: int) -> Tensor:
        return torch.empty(size, device="meta")

    def fetch(self, x: Tensor) -> Tensor:
        return torch.from_numpy(np.zeros(x.shape, np.float32))


NULL = cast(Any, _Null())


def null_compute(on_gpu: bool) -> Gpu:
    """For dry runs: operations take the room that they would on that device, and do no more."""
    compute = Gpu(NULL, NULL, NULL, NULL)
    compute.on_gpu, compute.is_null = on_gpu, True
    return compute
