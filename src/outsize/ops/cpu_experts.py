"""A mixture of experts on the native kernels."""

from collections.abc import Iterable

from torch import Tensor

from outsize import _native
from outsize._native import Routing
from outsize.memory.experts import Wave
from outsize.ops.expert_layers import expert_layer
from outsize.ops.holdings import Holdings
from outsize.ops.interface import MoE


class CpuExperts:
    def __init__(self, cpu: _native.Cpu, store: Holdings) -> None:
        self._cpu, self._store = cpu, store
        self._take, self._vector = store.workspace.take, store.vector

    def route(self, logits: Tensor, layer: MoE, top_k: int = 0) -> tuple[Routing, Tensor]:
        tokens, experts = logits.shape
        assert experts == len(layer.gates)
        top_k, groups = top_k or layer.top_k, layer.groups
        routing, weights = layer.routing(top_k), self._take(tokens, top_k)
        offsets = self._vector(groups.offsets) if groups else 0
        self._cpu.route(routing, logits.data_ptr(), offsets, tokens, weights.data_ptr())
        return routing, weights

    def run(self, x: Tensor, layer: MoE, routing: Routing, waves: Iterable[Wave]) -> Tensor:
        tokens, columns = x.shape
        assert columns == layer.gates[0].weight.shape[1]
        out = self._take(tokens, layer.top_k * columns)
        scratch = self._take(tokens, layer.top_k * layer.shape.row_floats)
        for wave in waves:
            cached = (
                self._store.experts
                and layer.gates[wave[0][0]].weight in self._store.experts.numbers
            )
            experts = expert_layer(self._store, layer, bool(cached))
            slabs = [(e, [at + o for kind in layer.offsets for o in kind[e]]) for e, at in wave]
            self._cpu.run_wave(
                experts, routing, slabs, x.data_ptr(), scratch.data_ptr(), out.data_ptr()
            )
        return out

    def dispatch(self, x: Tensor, routing: Routing, top_k: int) -> Tensor:
        tokens, columns = x.shape
        out = self._take(tokens, top_k * columns)
        self._cpu.dispatch(routing, x.data_ptr(), columns, out.data_ptr())
        return out

    def combine(
        self, grouped: Tensor, routing: Routing, weights: Tensor | None, top_k: int
    ) -> Tensor:
        tokens, columns = grouped.shape[0], grouped.shape[1] // top_k
        out, address = self._take(tokens, columns), 0 if weights is None else weights.data_ptr()
        self._cpu.combine(routing, grouped.data_ptr(), address, columns, out.data_ptr())
        return out

    def combine_gradient(
        self, grouped: Tensor, routing: Routing, weights: Tensor, gradient: Tensor
    ) -> list[Tensor]:
        outs = [self._take(*grouped.shape), self._take(*weights.shape)]
        self._cpu.combine_gradient(
            routing, grouped.data_ptr(), weights.data_ptr(), gradient.shape[1],
            gradient.data_ptr(), outs[0].data_ptr(), outs[1].data_ptr(),
        )  # fmt: skip
        return outs

    def route_gradient(
        self, logits: Tensor, routing: Routing, weights: Tensor, gradient: Tensor
    ) -> Tensor:
        out = self._take(*logits.shape)
        self._cpu.route_gradient(
            routing, logits.data_ptr(), weights.data_ptr(), gradient.data_ptr(), out.data_ptr()
        )
        return out
