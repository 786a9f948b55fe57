"""TRANSITION"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from outsize import _native
from outsize.ops.cpu import CpuOps
from outsize.ops.cpu_backward import CpuBackward
from outsize.ops.gpu import GpuOps
from outsize.ops.gpu_backward import GpuBackward
from outsize.ops.gpu_experts import Gpu


class _Idle:
    buffer_bytes = 1 << 40

    def __getattr__(self, name: str) -> Callable[..., Any]:
        setattr(self, name, nothing := lambda *arguments: 0.0)
        return nothing

    @property
    def compute(self) -> "_Idle":
        return self

    uploads = downloads = compute

    def mark(self) -> "_Idle":
        return self

    def put(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values)

    def view(self, address: int, size: int) -> Tensor:
        return torch.empty(size, device="meta")

    def fetch(self, x: Tensor) -> Tensor:
        return torch.from_numpy(np.zeros(x.shape, np.float32))


NULL = cast(Any, _Idle())


class Compute:
    def __init__(self, cpu: _native.Cpu, gpu: Gpu | None = None) -> None:
        self.cpu, self.gpu, self.on_gpu = cpu, gpu, bool(gpu)
        self.kernels: Any = gpu.kernels if gpu else cpu

    def ops(self, store: Any, adapters: Any) -> CpuOps | GpuOps:
        return GpuOps(self.gpu, store, adapters) if self.gpu else CpuOps(self.cpu, store, adapters)

    def backward(self, store: Any, bounds: Sequence[int], starts: Sequence[int]) -> Any:
        if self.gpu:
            return GpuBackward(self.gpu, store, bounds, starts)
        return CpuBackward(self.cpu, store, bounds, starts)


def null_compute(on_gpu: bool) -> Compute:
    return Compute(NULL, Gpu(NULL, NULL, NULL, NULL) if on_gpu else None)
