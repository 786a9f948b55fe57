"""Where a run computes: the memory that outlives a step, on a CPU or on a GPU."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import accumulate, repeat
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from outsize import _native
from outsize._native import PAGE_TOKENS
from outsize.formats.layouts import Format
from outsize.gpu.window import Region, WindowRoom
from outsize.memory.arena import Arena
from outsize.memory.heap import Heap
from outsize.memory.kv import KVPages, PageLayout
from outsize.memory.pager import DryRun, Paging
from outsize.memory.pieces import Piece
from outsize.memory.space import RAM, Space
from outsize.memory.store import Run
from outsize.memory.weight import Slab, Weight
from outsize.ops.gpu_experts import Gpu
from outsize.ops.interface import Linear
from outsize.ops.training_store import GradientSlab
from outsize.planning.training_plan import TrainingPlan
from outsize.training.gpu_parameters import GpuParameters
from outsize.training.layout import Layout
from outsize.training.optimiser import OptimiserUpdate
from outsize.training.parameters import Parameters


class _Idle:
    """Stands in for kernels, and for a device, its streams and its link."""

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


_IDLE = cast(Any, _Idle())


class CpuPlace:
    def __init__(self, cpu: _native.Cpu, heap: Heap, kv: KVPages) -> None:
        self.cpu, self.heap, self.kv = cpu, heap, kv

    def parameters(
        self, layout: Layout, pager: Paging, update: OptimiserUpdate | None
    ) -> Parameters:
        return Parameters(layout, pager, self.cpu, self.heap, self.kv, update)

    def forget(self, pieces: Iterable[Piece]) -> None:
        """They have changed in RAM."""

    def idle(self) -> "CpuPlace":
        """The same, with no arithmetic and no memory."""
        return CpuPlace(_IDLE, Heap(), self.kv)


class GpuPlace(CpuPlace):
    def __init__(self, gpu: Gpu, heap: Heap, kv: KVPages, room: WindowRoom) -> None:
        super().__init__(gpu.cpu, heap, kv)
        self.gpu, self._room = gpu, room

    def parameters(
        self, layout: Layout, pager: Paging, update: OptimiserUpdate | None
    ) -> Parameters:
        return GpuParameters(layout, pager, self.gpu, self.heap, self.kv, update, self._room)

    def forget(self, pieces: Iterable[Piece]) -> None:
        self._room.filled.difference_update(pieces)

    def idle(self) -> "GpuPlace":
        room = self._room._replace(filled=set(self._room.filled))
        return GpuPlace(Gpu(_IDLE, _IDLE, _IDLE, _IDLE), Heap(), self.kv, room)


def pages_for(layout: Layout, kv_format: Format, tokens: int, space: Space = RAM) -> KVPages:
    return KVPages(PageLayout(layout.caches, kv_format, shared=True), tokens // PAGE_TOKENS, space)


class _Unpaged(Parameters):
    """Leases in one run, and visits one expert. Neither changes what the heap holds."""

    def lease(self, weight: Weight) -> Iterable[Run]:
        return [Run(0, weight.shape[0], [0])]

    def lease_out_of_turn(self, slabs: Sequence[Slab]) -> Iterator[int]:
        return repeat(0, len(slabs))

    def gradients(self, slabs: Sequence[Slab], lookup: bool = False) -> Iterator[GradientSlab]:
        return (GradientSlab(slab, 0, False) for slab in slabs[:1])

    def visit(
        self, routing: _native.Routing, kinds: Sequence[Sequence[Linear]], backwards: bool = False
    ) -> Sequence[int]:
        return [0]


class _UnpagedOnGpu(_Unpaged, GpuParameters):
    pass


def sizing_parameters(layout: Layout, kv: KVPages, on_gpu: bool) -> Parameters:
    """For a rehearsal that only measures the heap."""
    if not on_gpu:
        return _Unpaged(layout, DryRun(False), _IDLE, Heap(), kv, None)
    places = dict.fromkeys((layout.values[slab] for slab in layout.always_resident), 0)
    room = WindowRoom(places, set(), Region(0, 1 << 40), Region(0, 1 << 40))
    gpu = Gpu(_IDLE, _IDLE, _IDLE, _IDLE)
    return _UnpagedOnGpu(layout, DryRun(False), gpu, Heap(), kv, None, room)


def open_on_cpu(
    cpu: _native.Cpu, layout: Layout, kv_format: Format, plan: TrainingPlan
) -> CpuPlace:
    heap = Heap(plan.usage.heap, plan.usage.prepared)
    return CpuPlace(cpu, heap, pages_for(layout, kv_format, plan.policy.pass_tokens))


def open_on_gpu(
    stack: ExitStack, gpu: Gpu, layout: Layout, kv_format: Format, plan: TrainingPlan
) -> GpuPlace:
    own, link, staging = plan.gpu, gpu.link, Arena(plan.staging)
    assert own
    stack.enter_context(gpu.device.pinned(staging.tensor()))
    stack.enter_context(closing(link))
    *starts, size = accumulate((piece.size for piece in own.resident), initial=0)
    buffer = link.buffer(size + own.ring)
    places = {p: buffer.address + start for p, start in zip(own.resident, starts, strict=True)}
    ring, pinned = Region(buffer.address + size, own.ring), Region(staging.address, plan.staging)
    kv = pages_for(layout, kv_format, own.policy.pass_tokens, link)
    room = WindowRoom(places, set(), ring, pinned, buffer)
    return GpuPlace(gpu, Heap(own.usage.heap, 0, link), kv, room)
