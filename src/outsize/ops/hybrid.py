"""A GPU's operations, with a fixed set of weights multiplied on the CPU, where they lie."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from outsize.memory.adapters import Adapter
from outsize.memory.store import Store
from outsize.memory.weight import Weight
from outsize.ops.batch import Batch
from outsize.ops.cpu import CpuOps
from outsize.ops.gpu import GpuOps
from outsize.ops.gpu_experts import Gpu
from outsize.ops.holdings import Holdings
from outsize.ops.interface import Linear, MoE


class Host(NamedTuple):
    store: Store
    weights: Collection[Weight]


class HybridOps(GpuOps):
    """Only activations cross the bus for those weights. Adapters stay on the GPU."""

    def __init__(
        self, gpu: Gpu, store: Holdings, adapters: Sequence[Adapter | None], host: Host
    ) -> None:
        super().__init__(gpu, store, adapters)
        self._host, self._cpu_ops = host, CpuOps(gpu.cpu, host.store)

    def embed(self, table: Weight, batch: Batch) -> Tensor:
        if table not in self._host.weights:
            return super().embed(table, batch)
        self._host.store.workspace.top = 0
        return self._to_gpu(self._cpu_ops.embed(table, batch))

    def moe(self, x: Tensor, layer: MoE) -> Tensor:
        if layer.gates[0].weight not in self._host.weights:
            return super().moe(x, layer)
        return self._to_gpu(self._cpu_ops.moe(self._to_cpu(x), layer))

    def _multiply(self, x: Tensor, layers: Sequence[Linear], outs: Sequence[Tensor]) -> None:
        pairs = dict(zip(layers, outs, strict=True))
        theirs = {layer: pairs.pop(layer) for layer in layers if layer.weight in self._host.weights}
        inputs = self._to_cpu(x) if theirs else None
        super()._multiply(x, list(pairs), list(pairs.values()))
        if inputs is not None:  # The GPU works on its own meanwhile.
            for out, result in zip(
                theirs.values(), self._cpu_ops.linear(inputs, *theirs), strict=True
            ):
                self._gpu.link.send(out, result)

    def _to_cpu(self, x: Tensor) -> Tensor:
        workspace = self._host.store.workspace
        workspace.top = 0
        return self._gpu.link.fetch(x, workspace.take(*x.shape))

    def _to_gpu(self, x: Tensor) -> Tensor:
        self._gpu.link.send(out := self._take(*x.shape), x)
        return out
