"""What operations on any kernels share: recurrent layers, and the way through a mixture."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Protocol

from torch import Tensor

from outsize._native import Gating, Routing
from outsize.gpu.interface import RecurrentKernels
from outsize.memory.experts import ExpertCache, Wave
from outsize.ops.batch import Batch
from outsize.ops.holdings import Holdings
from outsize.ops.interface import SILU, Compounds, Linear, MoE, Recurrence

# The experts to go through, in order, given the kinds of matrices that each will be leased for.
Visit = Callable[[Routing, Sequence[Sequence[Linear]]], Sequence[int]]


def groups(routing: Routing, experts: Iterable[int], *matrices: Tensor) -> Iterator[list[Tensor]]:
    """Each of those experts' grouped rows of the matrices, which may be none."""
    starts = routing.starts
    for expert in experts:
        rows = slice(starts[expert], starts[expert + 1])
        yield [matrix[rows] for matrix in matrices]


def ungrouped(x: Tensor, layers: Sequence[Linear], side: int) -> Tensor:
    """Grouped rows are held `top_k` to a token, so that their room depends on the tokens alone."""
    return x.view(-1, layers[0].weight.shape[side])


class Grouping(Protocol):
    def route(self, logits: Tensor, layer: MoE, top_k: int = 0) -> tuple[Routing, Tensor]:
        """Also gives each choice's weight."""

    def run(self, x: Tensor, layer: MoE, routing: Routing, waves: Iterable[Wave]) -> Tensor:
        """The results of those experts, grouped."""

    def dispatch(self, x: Tensor, routing: Routing, top_k: int) -> Tensor: ...

    def combine(
        self, grouped: Tensor, routing: Routing, weights: Tensor | None, top_k: int
    ) -> Tensor: ...

    def combine_gradient(
        self, grouped: Tensor, routing: Routing, weights: Tensor, gradient: Tensor
    ) -> list[Tensor]: ...

    def route_gradient(
        self, logits: Tensor, routing: Routing, weights: Tensor, gradient: Tensor
    ) -> Tensor: ...


class LeasingOps(Compounds, ABC):
    experts: Grouping

    def __init__(self, store: Holdings, recurrent: RecurrentKernels[Any, Any]) -> None:
        self._store, self._recurrent, self._take = store, recurrent, store.workspace.take
        self.visit: Visit = lambda routing, kinds: routing.used()

    def recur(self, qkv: Tensor, a: Tensor, b: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
        records, shape = self.recurrent_inputs(qkv, a, b, layer, batch)[1], layer.shape
        offset = self._store.kv.layout.state_offsets[layer.cache] + layer.input_floats
        out = self._take(len(qkv), shape.value_heads * shape.value_dim)
        self._recurrent.delta_rule(records, shape, self._states(batch, offset), out)
        return out

    def recurrent_inputs(
        self, qkv: Tensor, a: Tensor, b: Tensor, layer: Recurrence, batch: Batch
    ) -> list[Tensor]:
        """The convolution's result, and each head's record."""
        shape, vector = layer.shape, self._store.vector
        assert (qkv.shape[1], a.shape[1], b.shape[1]) == (shape.columns, *[shape.value_heads] * 2)
        outs = [self._take(len(qkv), n) for n in (shape.columns, shape.value_heads * shape.record)]
        states = self._states(batch, self._store.kv.layout.state_offsets[layer.cache])
        self._recurrent.convolve(qkv, vector(layer.taps), layer.width, states, outs[0])
        vectors = vector(layer.rates), vector(layer.biases)
        self._recurrent.delta_inputs([outs[0], a, b, outs[1]], shape, *vectors)
        return outs

    def moe(self, x: Tensor, layer: MoE) -> Tensor:
        cache, experts = self._store.experts, self.experts
        routing, weights = experts.route(self.linear(x, layer.router)[0], layer)
        if cache is None:
            grouped = self._run_leased(experts.dispatch(x, routing, layer.top_k), routing, layer)
        else:
            grouped = self._run_cached(x, routing, layer, cache)
        return experts.combine(grouped, routing, weights, layer.top_k)

    def run_experts(self, x: Tensor, layer: MoE, routing: Routing, own: Sequence[int]) -> Tensor:
        """Writes the grouped rows of the `own` experts, which are all that the Store has."""
        waves: Iterable[Wave] = ()
        if (cache := self._store.experts) and own:
            starts = routing.starts
            counts = [starts[expert + 1] - starts[expert] for expert in own]
            cache.request(layer.gates[own[0]].weight, [n for n, rows in enumerate(counts) if rows])
            cache.observe([0, *accumulate(counts)], len(x))
            waves = ([(own[n], address) for n, address in wave] for wave in cache.waves())
        return self.experts.run(x, layer, routing, waves)

    def outputs(self, x: Tensor, layers: Sequence[Linear]) -> list[Tensor]:
        """Room for what `linear` gives."""
        return [self._take(x.shape[0], layer.weight.shape[0]) for layer in layers]

    def grouped_linear(self, x: Tensor, routing: Routing, *kinds: Sequence[Linear]) -> list[Tensor]:
        """Each expert's matrices on its own rows."""
        rows = ungrouped(x, kinds[0], 1)
        outs = [self._take(len(x), len(rows) // len(x) * kind[0].weight.shape[0]) for kind in kinds]
        views = [ungrouped(out, kind, 0) for out, kind in zip(outs, kinds, strict=True)]
        experts = self.visit(routing, kinds)
        parts = groups(routing, experts, rows, *views)
        for expert, (own, *results) in zip(experts, parts, strict=True):
            self._multiply(own, [kind[expert] for kind in kinds], results)
        return outs

    @abstractmethod
    def linear(self, x: Tensor, *layers: Linear) -> list[Tensor]: ...

    @abstractmethod
    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating = SILU) -> Tensor: ...

    @abstractmethod
    def _states(self, batch: Batch, offset: int) -> object:
        """Where its sequences' states lie, as the kernels take that."""

    @abstractmethod
    def _multiply(self, x: Tensor, layers: Sequence[Linear], outs: Sequence[Tensor]) -> None: ...

    def _run_cached(self, x: Tensor, routing: Routing, layer: MoE, cache: ExpertCache) -> Tensor:
        self._request(x, routing, layer, cache, routing.used())
        return self.experts.run(x, layer, routing, cache.waves())

    def _request(
        self, x: Tensor, routing: Routing, layer: MoE, cache: ExpertCache, used: Sequence[int]
    ) -> None:
        cache.request(layer.gates[0].weight, used)
        if not cache.is_whole:
            cache.observe(routing.starts, len(x))
            # The hidden state changes little in a layer, so the next router can guess from it.
            if following := layer.following:
                (logits,) = self.linear(x, following.router)
                guess, _ = self.experts.route(logits, following, following.sure_k)
                cache.prefetch(following.gates[0].weight, guess.used())

    def _run_leased(self, grouped: Tensor, routing: Routing, layer: MoE) -> Tensor:
        gate, up = self.grouped_linear(grouped, routing, layer.gates, layer.ups)
        return self.grouped_linear(self.swiglu(gate, up, layer.gating), routing, layer.downs)[0]
