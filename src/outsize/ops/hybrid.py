"""Placements: policies for which of a GPU's operations the CPU does instead."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from outsize._native import Routing
from outsize.memory.adapters import Adapter
from outsize.memory.inference_store import InferenceStore
from outsize.memory.store import Store
from outsize.memory.weight import Slab, Weight
from outsize.memory.workspace import allocation_bytes
from outsize.ops.batch import Batch
from outsize.ops.compute import Compute, Gpu
from outsize.ops.eager import EagerOps
from outsize.ops.embedding import embed
from outsize.ops.expert_layers import expert_layer
from outsize.ops.experts import Wave, moe, request_experts, room_on_cpu, run_requested
from outsize.ops.layers import Linear, MoE
from outsize.ops.operation import Operation


class Host(NamedTuple):
    """The weights that the CPU multiplies beside a GPU, and their Store."""

    store: InferenceStore
    weights: Collection[Weight]


class HybridOps(EagerOps):
    """A GPU's operations, with a fixed set of weights used on the CPU, where they lie. Only
    activations cross the bus for those. Adapters stay on the GPU."""

    def __init__(
        self, gpu: Gpu, store: Store, adapters: Sequence[Adapter | None], host: Host
    ) -> None:
        super().__init__(gpu, store, adapters)
        self.fuses = False
        self._link, self._host = gpu.link, host
        self._cpu_ops = EagerOps(Compute(gpu.cpu), host.store)

    def dispatch(self, op: Operation[..., Any], *arguments: Any) -> Any:
        weight = arguments[0] if op is embed else op is moe and arguments[1].gates[0].weight
        if weight not in self._host.weights:
            return op.forward(self, *arguments)
        result = self._cpu_ops.dispatch(op, *self._to_cpu(arguments))
        self._link.send(out := self.take(*result.shape), result)
        return out

    def run_matmuls(self, x: Tensor, layers: Sequence[Linear], outs: Sequence[Tensor]) -> None:
        pairs = dict(zip(layers, outs, strict=True))
        theirs = {layer: pairs.pop(layer) for layer in layers if layer.weight in self._host.weights}
        inputs = self._to_cpu([x]) if theirs else []
        super().run_matmuls(x, list(pairs), list(pairs.values()))
        if theirs:  # The GPU works on its own meanwhile.
            results = self._cpu_ops.linear(inputs[0], *theirs)
            for out, result in zip(theirs.values(), results, strict=True):
                self._link.send(out, result)

    def _to_cpu(self, arguments: Sequence[Any]) -> list[Any]:
        """The same, with the tensors in the CPU's workspace, in place of all that it held."""
        workspace = self._host.store.workspace
        workspace.top = 0
        return [
            self._link.fetch(x, workspace.take(*x.shape)) if isinstance(x, Tensor) else x
            for x in arguments
        ]


class ExpertCosts(NamedTuple):
    """The seconds that one expert takes."""

    copying: float
    reading: float  # These two are the CPU's.
    token: float


class ExpertsInRam(NamedTuple):
    """The experts that the CPU could run, rather than have them copied to the GPU."""

    stored: Mapping[str, MoE]  # Each layer as it is packed, by the name of its router.
    address: Callable[[Sequence[Slab]], int | None]
    costs: ExpertCosts


def share_of_cpu(tokens: Mapping[int, int], others: int, costs: ExpertCosts) -> list[int]:
    """Of experts with so many `tokens`, those with the fewest, for as long as the CPU would be
    done before the bus. That has to bring `others` in any case."""
    chosen, busy, copying = [], 0.0, (len(tokens) + others) * costs.copying
    for expert in sorted(tokens, key=tokens.__getitem__):
        busy += max(costs.reading, tokens[expert] * costs.token)
        if busy >= copying:
            break
        chosen.append(expert)
        copying -= costs.copying
    return chosen


class DynamicOps(HybridOps):
    """Hybrid operations whose work also moves with the load, so their last bits may vary. The CPU
    attends and recurs for the sequences whose pages are in RAM (Jiang et al., 2024), and runs some
    of the experts that the GPU lacks (Kamahori et al., 2024)."""

    def __init__(
        self,
        gpu: Gpu,
        store: Store,
        adapters: Sequence[Adapter | None],
        host: Host,
        in_ram: ExpertsInRam | None,
    ) -> None:
        super().__init__(gpu, store, adapters, host)
        self._in_ram = in_ram

    def dispatch(self, op: Operation[..., Any], *arguments: Any) -> Any:
        batch = next(x for x in arguments if isinstance(x, Batch)) if op.uses_pages else None
        if not (batch and batch.by_tier[1]):
            return super().dispatch(op, *arguments)
        (on_device, on_host), workspace = batch.by_tier, self.store.workspace
        cut = len(on_device)
        inputs = self._to_cpu(_part_of(arguments, slice(cut, None), on_host))
        if on_device:  # Its result is the last that it takes, so that can grow to all the rows.
            first = op.forward(self, *_part_of(arguments, slice(cut), on_device))
            workspace.top -= allocation_bytes(first.nbytes)
        rest = self._cpu_ops.dispatch(op, *inputs)
        out = self.take(len(batch), rest.shape[1])
        assert not on_device or out.data_ptr() == first.data_ptr()
        self._link.send(out[cut:], rest)
        return out

    def run_cached_experts(self, x: Tensor, layer: MoE, routing: Routing) -> Tensor:
        if not self._in_ram or not (wave := self._for_cpu(layer, routing, self._in_ram)):
            return super().run_cached_experts(x, layer, routing)
        (inputs,), theirs = self._to_cpu([x]), [expert for expert, _ in wave]
        request_experts(self, x, layer, routing, theirs)
        stored = self._in_ram.stored[layer.router.weight.name]
        results, scratch = room_on_cpu(self._cpu_ops, inputs, stored)
        native = expert_layer(self._host.store, stored, cached=False)
        addresses = inputs.data_ptr(), scratch.data_ptr(), results.data_ptr()
        self.compute.cpu.run_wave(native, routing, wave, *addresses)
        grouped, starts = run_requested(self, x, layer, routing), routing.starts
        for expert in theirs:
            rows = slice(starts[expert], starts[expert + 1])
            self._link.send(*(each.view(-1, x.shape[1])[rows] for each in (grouped, results)))
        return grouped

    def _for_cpu(self, layer: MoE, routing: Routing, in_ram: ExpertsInRam) -> Wave:
        stored, starts, addresses = in_ram.stored[layer.router.weight.name], routing.starts, {}
        assert self.store.experts
        missing = self.store.experts.missing(expert_layer(self.store, layer), routing)
        for expert in missing:
            matrices = (kind[expert].weight for kind in (stored.gates, stored.ups, stored.downs))
            slabs = [slab for each in matrices for slab in each.slabs]
            if address := in_ram.address(slabs):
                addresses[expert] = list(accumulate((s.size for s in slabs[:-1]), initial=address))
        tokens = {expert: starts[expert + 1] - starts[expert] for expert in addresses}
        chosen = share_of_cpu(tokens, len(missing) - len(tokens), in_ram.costs)
        return [(expert, addresses[expert]) for expert in chosen]


def _part_of(arguments: Sequence[Any], rows: slice, batch: Batch) -> list[Any]:
    """A call's arguments for some of its rows, which make up `batch`."""
    return [
        x[rows] if isinstance(x, Tensor) else batch if isinstance(x, Batch) else x
        for x in arguments
    ]
