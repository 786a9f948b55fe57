"""Runs operations as inference does, and records how to run them backwards."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from outsize._native import Gating, Routing
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.backward import Backward
from outsize.ops.batch import Batch
from outsize.ops.cpu import CpuOps
from outsize.ops.gpu import GpuOps
from outsize.ops.interface import (
    SILU,
    Compounds,
    Linear,
    MoE,
    Norm,
    PerHead,
    Recurrence,
    Rotary,
)

Saved = Callable[[], Tensor]
Keep = Callable[[Tensor], Saved]
_Rule = Callable[..., Sequence[Tensor | None]]


@dataclass(eq=False)
class _Value:
    """Stands for a tensor without keeping it alive."""

    wanted: bool  # Whether any trained weight lies behind it.
    gradient: Tensor | None = None
    saved: Callable[[], Saved | None] = lambda: None  # Weak: the nodes that read it own it.
    remake: Saved | None = None  # For results that are cheaper to compute again than to keep.

    def pop(self) -> Tensor:
        gradient, self.gradient = self.gradient, None
        assert gradient is not None
        return gradient


class Tape(Compounds):
    """For one stretch of a model, with one input at most and one result.

    `keep` decides where the tensors that the backward pass reads are kept. A replay gives the
    first run's `last_saver` as `needed`, and skips the products after it, which nothing reads.
    """

    def __init__(
        self, ops: CpuOps | GpuOps, backward: Backward, keep: Keep, needed: int | None = None
    ) -> None:
        self.last_saver = 0
        self._ops, self._backward, self._keep, self._needed = ops, backward, keep, needed
        self._values: dict[int, _Value] = {}  # By `id`. A new tensor replaces a dead one's entry.
        self._nodes: list[tuple[_Rule, list[_Value], list[_Value]]] = []
        self._input = self._result = _Value(False)

    @property
    def wanted(self) -> bool:
        """Whether the result's gradient matters."""
        return self._result.wanted

    def begin(self, x: Tensor, wanted: bool) -> Tensor:
        self._values[id(x)] = self._input = _Value(wanted)
        return x

    def end(self, result: Tensor) -> Tensor:
        self._result = self._values[id(result)]
        self._values.clear()
        return result

    def backward(self, gradient: Tensor) -> Tensor | None:
        """From the result's gradient to the input's. It frees what was saved as it goes."""
        self._result.gradient = gradient
        del gradient
        while self._nodes:
            self._run_node(*self._nodes.pop())
        return self._input.pop() if self._input.wanted else None

    def embed(self, table: Weight, batch: Batch) -> Tensor:
        backward = self._backward

        def rule(gradient: Tensor) -> list[Tensor]:
            backward.embed(table, batch, gradient)
            return []

        return self._record(rule, [], [self._ops.embed(table, batch)], backward.trains(table))[0]

    def linear(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        backward, wanted = self._backward, self._values[id(x)].wanted
        trains = any(backward.trains(layer.weight, layer.bias) for layer in layers)
        saved = self._save(x) if trains else None
        skipped = self._needed is not None and len(self._nodes) >= self._needed
        outs = self._ops.outputs(x, layers) if skipped else self._ops.linear(x, *layers)
        return self._record(
            lambda *gradients: [backward.linear(saved, layers, gradients, wanted)],
            [x],
            outs,
            trains,
        )

    def per_head(self, x: Tensor, layer: PerHead, transposed: bool = False) -> Tensor:
        ops, backward = self._ops, self._backward
        saved = self._save(x) if backward.trains(layer.weight) else None

        def rule(gradient: Tensor) -> list[Tensor]:
            share = ops.per_head(gradient, layer, not transposed)
            if saved:
                backward.per_head(layer, *(gradient, saved())[:: -1 if transposed else 1])
            return [share]

        return self._record(rule, [x], [ops.per_head(x, layer, transposed)], saved is not None)[0]

    def split(self, x: Tensor, left: int, right: int) -> list[Tensor]:
        ops, runs = self._ops, x.shape[1] // (left + right)
        return self._record(lambda a, b: [ops.join(a, b, runs)], [x], ops.split(x, left, right))

    def join(self, left: Tensor, right: Tensor, runs: int) -> Tensor:
        ops, widths = self._ops, (left.shape[1] // runs, right.shape[1] // runs)
        out = ops.join(left, right, runs)
        return self._record(lambda gradient: ops.split(gradient, *widths), [left, right], [out])[0]

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        ops, backward, saved = self._ops, self._backward, self._save(x)
        (out,) = self._record(
            lambda gradient: [backward.rms_norm(saved(), norm, gradient)],
            [x],
            [ops.rms_norm(x, norm)],
            backward.trains(norm.gain),
        )
        self._values[id(out)].remake = lambda: ops.rms_norm(saved(), norm)
        return out

    def rope(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        ops = self._ops
        out = ops.rope(x, rotary, batch)
        return self._record(lambda g: [ops.rope(g, rotary, batch, direction=-1)], [x], [out])[0]

    def recur(self, qkv: Tensor, a: Tensor, b: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
        ops, backward, saved = self._ops, self._backward, [self._save(x) for x in (qkv, a, b)]

        def rule(gradient: Tensor) -> list[Tensor]:
            x, y, z = (each() for each in saved)
            inputs = [x, y, z, *ops.recurrent_inputs(x, y, z, layer, batch)]
            return backward.recur(inputs, layer, gradient)

        trains = backward.trains(layer.taps, layer.rates, layer.biases)
        return self._record(rule, [qkv, a, b], [ops.recur(qkv, a, b, layer, batch)], trains)[0]

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: KVCache,
        scale: float,
        batch: Batch,
        sinks: Weight | None = None,
    ) -> Tensor:
        backward, saved = self._backward, [self._save(x) for x in (q, k, v)]
        softmax = self._ops.room_for_softmax(q, cache)
        out = self._ops.attention(q, k, v, cache, scale, batch, sinks, softmax)
        self._record(
            lambda gradient: backward.attention(
                [x() for x in saved], cache, scale, sinks, gradient
            ),
            [q, k, v],
            [out],
            backward.trains(sinks),
        )
        saved += [self._save(out), self._keep(softmax)]
        return out

    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating = SILU) -> Tensor:
        ops, backward = self._ops, self._backward
        saved_gate, saved_up = self._save(gate), self._save(up)
        (out,) = self._record(
            lambda gradient: backward.swiglu(saved_gate(), saved_up(), gating, gradient),
            [gate, up],
            [ops.swiglu(gate, up, gating)],
        )
        self._values[id(out)].remake = lambda: ops.swiglu(saved_gate(), saved_up(), gating)
        return out

    def moe(self, x: Tensor, layer: MoE) -> Tensor:
        experts = self._ops.experts
        top_k, (logits,) = layer.top_k, self.linear(x, layer.router)
        saved_x, saved_logits = self._save(x), self._save(logits)
        routing, weights = experts.route(logits, layer)
        self._record(
            lambda g: [experts.route_gradient(saved_logits(), routing, saved_weights(), g)],
            [logits],
            [weights],
        )
        saved_weights = self._save(weights)
        (grouped,) = self._record(
            lambda g: [experts.combine(g, routing, None, top_k)],
            [x],
            [experts.dispatch(x, routing, top_k)],
        )
        self._values[id(grouped)].remake = lambda: experts.dispatch(saved_x(), routing, top_k)
        gate, up = self._grouped_linear(grouped, routing, layer.gates, layer.ups)
        inner = self.swiglu(gate, up, layer.gating)
        del gate, up
        (grouped,) = self._grouped_linear(inner, routing, layer.downs)
        saved = self._save(grouped)
        return self._record(
            lambda g: experts.combine_gradient(saved(), routing, saved_weights(), g),
            [grouped, weights],
            [experts.combine(grouped, routing, weights, top_k)],
        )[0]

    def add(self, x: Tensor, y: Tensor, factor: float = 1.0) -> Tensor:
        ops = self._ops
        return self._record(
            lambda g: [g, g if factor == 1 else ops.scale(g, factor)],
            [x, y],
            [ops.add(x, y, factor)],
        )[0]

    def scale(self, x: Tensor, factor: float) -> Tensor:
        ops = self._ops
        return self._record(lambda g: [ops.scale(g, factor)], [x], [ops.scale(x, factor)])[0]

    def _grouped_linear(
        self, x: Tensor, routing: Routing, *kinds: Sequence[Linear]
    ) -> list[Tensor]:
        backward = self._backward
        saved = self._save(x) if backward.trains(kinds[0][0].weight) else None
        return self._record(
            lambda *gradients: [backward.grouped_linear(saved, routing, kinds, gradients)],
            [x],
            self._ops.grouped_linear(x, routing, *kinds),
            saved is not None,
        )

    def _save(self, x: Tensor) -> Saved:
        self.last_saver = len(self._nodes)
        value = self._values[id(x)]
        saved = value.remake or value.saved() or self._keep(x)
        value.saved = weakref.ref(saved)
        return saved

    def _record(
        self, rule: _Rule, inputs: list[Tensor], outs: list[Tensor], trains: bool = False
    ) -> list[Tensor]:
        sources = [self._values[id(x)] for x in inputs]
        results = [_Value(trains or any(source.wanted for source in sources)) for _ in outs]
        self._values.update(zip(map(id, outs), results, strict=True))
        self._nodes.append((rule, sources, results))
        return outs

    def _run_node(self, rule: _Rule, sources: list[_Value], results: list[_Value]) -> None:
        if not results[0].wanted:
            return
        for source, share in zip(sources, rule(*(value.pop() for value in results)), strict=True):
            if source.wanted and share is not None:
                known = source.gradient
                source.gradient = share if known is None else self._ops.add(known, share)
