"""Placements: policies for which of a GPU's operations the CPU does instead."""

import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize._native import Routing
from outsize.memory.adapters import Adapter
from outsize.memory.experts import ExpertCache
from outsize.memory.inference_store import InferenceStore
from outsize.memory.store import Store
from outsize.memory.weight import Weight
from outsize.memory.workspace import allocation_bytes
from outsize.ops.batch import Batch
from outsize.ops.compute import Compute, Gpu
from outsize.ops.eager import EagerOps
from outsize.ops.embedding import embed
from outsize.ops.expert_adapters import AdaptedTokens
from outsize.ops.expert_layers import expert_layer
from outsize.ops.experts import likely_experts, moe, room_on_cpu, run_requested
from outsize.ops.experts_in_ram import Costs, ExpertsInRam, only, scores_to_beat, share_of_cpu
from outsize.ops.gpu_experts import Wave
from outsize.ops.layers import Linear, MoE
from outsize.ops.operation import Operation


class Host(NamedTuple):
    """The weights that the CPU multiplies beside a GPU, and their Store. The last two fields are
    for weights that the GPU could also have copied."""

    store: InferenceStore
    matrices: Mapping[Weight, Weight]  # Each as the GPU's model has it, and as it is stored.
    others: Mapping[Weight, Weight]  # The same for an embedding, and for whole layers of experts.
    costs: Costs | None = None  # Of all the matrices.
    experts: ExpertsInRam | None = None

    def multiplies(self, tokens: int) -> bool:
        """Whether the matrices are the CPU's in a step of that size."""
        return not self.costs or self.costs.on_cpu(tokens) < self.costs.copying

    def close(self) -> None:
        if self.experts:
            self.experts.close()
        self.store.close()


class _HostOps(EagerOps):
    """The CPU's operations beside a GPU's. Adapters' blocks for experts are copied from there."""

    def __init__(self, gpu: Gpu, store: Store, above: EagerOps) -> None:
        super().__init__(Compute(gpu.cpu), store)
        self._gpu, self._above = gpu, weakref.proxy(above)
        self._copies: list[Tensor] = []  # Good until the next layer's are asked for.

    def expert_adapters(self, layer: MoE, routing: Routing) -> Sequence[AdaptedTokens]:
        self._copies, found = [], []
        for run in self._above.expert_adapters(layer, routing):
            addresses, floats = np.zeros_like(run.addresses), run.factors.weights[0].parameters
            for expert in set(routing.chosen[run.first * layer.top_k : run.end * layer.top_k]):
                block = self._gpu.view(int(run.addresses[expert]), 4 * floats).view(torch.float32)
                self._copies.append(copy := self._gpu.fetch(block))
                addresses[expert] = copy.data_ptr()
            found.append(run._replace(addresses=addresses))
        return found


class HybridOps(EagerOps):
    """A GPU's operations, with a fixed set of weights used on the CPU, where they lie. Only
    activations cross the bus for those. Adapters stay on the GPU."""

    def __init__(
        self, gpu: Gpu, store: Store, adapters: Sequence[Adapter | None], host: Host
    ) -> None:
        super().__init__(gpu, store, adapters)
        self._matrices = host.matrices if host.multiplies(len(adapters)) else {}
        self.fuses = self.fuses and not self._matrices
        self._link, self._device, self._host = gpu.link, gpu.device, host
        self._cpu_ops = _HostOps(gpu, host.store, self)

    def dispatch(self, op: Operation[..., Any], *arguments: Any) -> Any:
        weight = arguments[0] if op is embed else op is moe and arguments[1].gates[0].weight
        if weight not in self._host.others:
            return op.forward(self, *arguments)
        if op is embed:
            arguments = self._host.others[arguments[0]], *arguments[1:]

        def on_cpu() -> Tensor:
            result = self._cpu_ops.dispatch(op, *self._to_cpu(arguments))
            self.compute.send(out := self.take(*result.shape), result)
            return out

        return self.with_host(on_cpu)

    def run_matmuls(self, x: Tensor, layers: Sequence[Linear], outs: Sequence[Tensor]) -> None:
        pairs, stored = dict(zip(layers, outs, strict=True)), self._matrices
        theirs = {layer: pairs.pop(layer) for layer in layers if layer.weight in stored}
        inputs = self._to_cpu([x]) if theirs else []
        super().run_matmuls(x, list(pairs), list(pairs.values()))
        if theirs:  # The GPU works on its own meanwhile.
            own = [Linear(stored[weight], bias) for weight, bias in theirs]
            results = self._cpu_ops.linear(inputs[0], *own)
            for out, result in zip(theirs.values(), results, strict=True):
                self.compute.send(out, result)

    def _to_cpu(self, arguments: Sequence[Any]) -> list[Any]:
        """The same, with the tensors in the CPU's workspace, in place of all that it held."""
        workspace = self._host.store.workspace
        workspace.top = 0
        return [
            self._link.fetch(x, workspace.take(*x.shape)) if isinstance(x, Tensor) else x
            for x in arguments
        ]


class DynamicOps(HybridOps):
    """Hybrid operations whose work also moves with the load, so their last bits may vary. The CPU
    attends and recurs for the sequences whose pages are in RAM (Jiang et al., 2024). Weights that
    the GPU lacks are multiplied by the CPU or copied, whichever is sooner done for the tokens that
    they have (Kamahori et al., 2024)."""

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
        self.compute.send(out[cut:], rest)
        return out

    def run_cached_experts(
        self, x: Tensor, layer: MoE, routing: Routing, router_input: Tensor
    ) -> Tensor:
        """The GPU's experts, the CPU's and the copies all go on at once."""
        cache, in_ram = self.store.experts, self._host.experts
        if not (cache and in_ram and layer in in_ram.layers):
            return super().run_cached_experts(x, layer, routing, router_input)
        native, starts = expert_layer(self.store, layer), routing.starts
        numbers = native.numbers
        scores = {each: cache.scores[numbers[each]] for each in cache.missing(native, routing)}
        cache.observe(native, routing)
        in_ram.observe(layer, routing, cache, scores)

        # What is copied stays, so among equals the CPU takes the coldest.
        tokens = {each: starts[each + 1] - starts[each] for each in scores}
        missing = sorted(scores, key=lambda each: (tokens[each], scores[each]))
        cut = share_of_cpu([tokens[each] for each in missing], in_ram.costs)
        first, theirs = in_ram.request(layer, routing, missing[:cut], missing[cut:])
        cache.request(native, routing, theirs)
        if not theirs:
            return run_requested(self, x, layer, routing)

        (inputs,), stored = self._to_cpu([x]), in_ram.layers[layer]
        if not in_ram.is_whole and cut == len(missing):
            routed = inputs if router_input is x else self._to_cpu([router_input])[0]
            self._prefetch(routed, layer, cache, in_ram)
        results, scratch = room_on_cpu(self._cpu_ops, inputs, stored)
        own, addresses = in_ram.native(layer), [y.data_ptr() for y in (inputs, scratch, results)]
        runs = self._cpu_ops.expert_adapters(layer, routing)

        def run(wave: Wave) -> None:
            updates = [each.native() for each in runs]
            self.compute.cpu.run_wave(own, routing, wave, updates, *addresses)

        with in_ram.meanwhile(lambda: run(first)):
            grouped = run_requested(self, x, layer, routing)
            hottest = max(theirs, key=scores.__getitem__)
            if self._to_beat and scores[hottest] > self._to_beat[-1]:
                self._to_beat.pop()  # It is copied for later steps, and nothing waits for it.
                in_ram.lend(layer, [member for member in first if member[0] == hottest])
                cache.prefetch(only(native, layer, [hottest]), routing)
        for wave in in_ram.later_waves() if len(first) < len(theirs) else ():
            run(wave)
        rows = [row for each in theirs for row in range(starts[each], starts[each + 1])]
        self._send_rows(grouped, results, rows, scratch, x.shape[1])
        return grouped

    def refill(self, batch: Batch) -> None:
        super().refill(batch)
        vars(self).pop("_to_beat", None)  # It holds for one step.

    @cached_property
    def _to_beat(self) -> list[float]:
        assert self.store.experts
        return scores_to_beat(self.store.experts)

    def _prefetch(self, x: Tensor, layer: MoE, cache: ExpertCache, in_ram: ExpertsInRam) -> None:
        """From the drive, by the next router. The CPU applies that, to spare a wait for the GPU."""
        if following := layer.following:
            likely = likely_experts(self._cpu_ops, x, following)
            missing = cache.missing(expert_layer(self.store, following), likely)
            in_ram.prefetch(following, likely, missing)

    def _send_rows(
        self, out: Tensor, x: Tensor, rows: Sequence[int], scratch: Tensor, columns: int
    ) -> None:
        """Some grouped rows, in one transfer."""
        packed = scratch.view(-1)[: len(rows) * columns].view(len(rows), columns)
        self._cpu_ops.copy_rows(packed, range(len(rows)), x, rows)
        self.compute.send(landed := self.store.workspace.borrow(len(rows), columns), packed)
        self.copy_rows(out, rows, landed, range(len(rows)))


def _part_of(arguments: Sequence[Any], rows: slice, batch: Batch) -> list[Any]:
    """A call's arguments for some of its rows, which make up `batch`."""
    return [
        x[rows] if isinstance(x, Tensor) else batch if isinstance(x, Batch) else x
        for x in arguments
    ]
