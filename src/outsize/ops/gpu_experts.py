"""A mixture of experts on a GPU's kernels. The host routes, since it has to bring the experts."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from outsize import _native
from outsize._native import GROUP_COLUMNS, Routing
from outsize.formats.layouts import Format
from outsize.gpu.bus import Bus
from outsize.gpu.device import Device
from outsize.gpu.interface import ExpertRows, Kernels, Matrix
from outsize.memory.experts import Wave
from outsize.ops.holdings import Holdings
from outsize.ops.interface import MoE
from outsize.system.sizes import round_up


class Gpu(NamedTuple):
    device: Device
    kernels: Kernels
    link: Bus
    cpu: _native.Cpu  # For RoPE's tables and for routing, which are the same bits as on a CPU.


def prepared(kernels: Kernels, store: Holdings, x: Tensor, format: Format) -> Tensor:
    """What weights in `format` are multiplied by. It is good until the next `take`."""
    out = store.workspace.borrow(len(x), round_up(x.shape[1], GROUP_COLUMNS))
    kernels.prepare(x, format, out)
    return out


class GpuExperts:
    def __init__(self, gpu: Gpu, store: Holdings) -> None:
        self._gpu, self._kernels, self._store = gpu, gpu.kernels, store
        self._take, self._fetch, self._put = store.workspace.take, gpu.link.fetch, gpu.device.put

    def route(self, logits: Tensor, layer: MoE, top_k: int = 0) -> tuple[Routing, Tensor]:
        top_k, logits, offsets = top_k or layer.top_k, self._fetch(logits), None
        if layer.groups:
            address = self._store.vector(layer.groups.offsets)
            offsets = self._fetch(self._gpu.device.view(address, 4 * len(layer.gates)))
        routing, weights = layer.routing(top_k), np.empty((len(logits), top_k), np.float32)
        address = 0 if offsets is None else offsets.data_ptr()
        self._gpu.cpu.route(routing, logits.data_ptr(), address, len(logits), weights.ctypes.data)
        return routing, self._sent(weights)

    def run(self, x: Tensor, layer: MoE, routing: Routing, waves: Iterable[Wave]) -> Tensor:
        (inner, columns), kernels = layer.gates[0].weight.shape, self._kernels
        quantised = (format := layer.gates[0].weight.format).quantised
        widths = inner, inner, round_up(inner, GROUP_COLUMNS) * quantised, columns
        gate, up, spare, grouped = (
            self._take(len(x), layer.top_k * n).view(len(x) * layer.top_k, n) for n in widths
        )
        inputs = prepared(kernels, self._store, x, format) if quantised else x
        for wave in waves:
            gates, ups, downs = self._groups(layer, routing.starts, wave)
            kernels.grouped_matmul(inputs, routing, gates, gate)
            kernels.grouped_matmul(inputs, routing, ups, up)
            kernels.swiglu(gate, up, layer.gating, gate)
            if quantised:
                kernels.prepare(gate, format, spare)
            kernels.grouped_matmul(spare if quantised else gate, None, downs, grouped)
        return grouped.view(len(x), -1)

    def dispatch(self, x: Tensor, routing: Routing, top_k: int) -> Tensor:
        out, sources = self._take(len(x), top_k * x.shape[1]), routing.sources
        self._kernels.copy_rows(
            out.data_ptr(), range(len(sources)), x.data_ptr(), sources, x.shape[1]
        )
        return out

    def combine(
        self, grouped: Tensor, routing: Routing, weights: Tensor | None, top_k: int
    ) -> Tensor:
        out = self._take(len(grouped), columns := grouped.shape[1] // top_k)
        if weights is None:
            weights = self._put(np.ones((len(out), top_k), np.float32))
        self._kernels.combine(grouped.view(-1, columns), routing, weights, out)
        return out

    def combine_gradient(
        self, grouped: Tensor, routing: Routing, weights: Tensor, gradient: Tensor
    ) -> list[Tensor]:
        outs = [self._take(*grouped.shape), self._take(*weights.shape)]
        self._kernels.combine_gradient([grouped, weights, gradient, *outs], routing)
        return outs

    def route_gradient(
        self, logits: Tensor, routing: Routing, weights: Tensor, gradient: Tensor
    ) -> Tensor:
        inputs = [self._fetch(x) for x in (logits, weights, gradient)]
        out, (first, second, third) = (
            np.empty(logits.shape, np.float32),
            map(Tensor.data_ptr, inputs),
        )
        self._gpu.cpu.route_gradient(routing, first, second, third, out.ctypes.data)
        return self._sent(out)

    def _sent(self, values: np.ndarray) -> Tensor:
        self._gpu.device.put_into(out := self._take(*values.shape), values)
        return out

    def _groups(self, layer: MoE, starts: Sequence[int], wave: Wave) -> Iterator[list[ExpertRows]]:
        """Those of the gates, of the ups and of the downs."""
        for kind, offsets in zip((layer.gates, layer.ups, layer.downs), layer.offsets, strict=True):
            (rows, columns), weight, groups = kind[0].weight.shape, kind[0].weight, []
            for expert, address in wave:
                slabs, bias = [address + at for at in offsets[expert]], kind[expert].bias
                own = self._store.vector(bias) if bias else 0
                matrix = Matrix(weight.format, rows, columns, weight.slab_rows, slabs, own)
                groups.append(ExpertRows(matrix, starts[expert], starts[expert + 1]))
            yield groups
