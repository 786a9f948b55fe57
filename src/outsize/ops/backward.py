"""The gradients of products with weights, whatever the kernels. Each is added to in token order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from torch import Tensor

from outsize._native import Gating, Routing
from outsize.gpu.interface import RecurrentKernels
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.batch import Batch
from outsize.ops.holdings import Factors, Mover, TrainedHoldings
from outsize.ops.interface import Linear, Norm, PerHead, Recurrence
from outsize.ops.leasing import groups, ungrouped


class Backward(ABC):
    """For one set of rows."""

    def __init__(
        self,
        store: TrainedHoldings,
        mover: Mover,
        recurrent: RecurrentKernels[Any, Any],
        runs: object,
    ) -> None:
        self._store, self._mover, self._recurrent, self._runs = store, mover, recurrent, runs
        self._take = store.workspace.take

    def trains(self, *weights: Weight | None) -> bool:
        store = self._store
        return any(w and (store.trains(w) or store.factors(w)) for w in weights)

    def linear(
        self,
        saved: Callable[[], Tensor] | None,
        layers: Sequence[Linear],
        gradients: Sequence[Tensor],
        wanted: bool,
    ) -> Tensor | None:
        """Gives the input's gradient if it is `wanted`. The input is `saved` if a layer trains."""
        pairs, out = list(zip(layers, gradients, strict=True)), None
        if wanted:
            out = self._take(len(gradients[0]), layers[0].weight.shape[1])
            for place, (layer, gradient) in enumerate(pairs):
                self._to_input(layer.weight, gradient, out, fresh=place == 0)
        if saved:
            x = saved()
            for layer, gradient in pairs:
                self._to_weights(layer, x, gradient, out)
        return out

    def grouped_linear(
        self,
        saved: Callable[[], Tensor] | None,
        routing: Routing,
        kinds: Sequence[Sequence[Linear]],
        gradients: Sequence[Tensor],
    ) -> Tensor:
        views = [ungrouped(x, kind, 0) for x, kind in zip(gradients, kinds, strict=True)]
        tokens, columns = len(gradients[0]), kinds[0][0].weight.shape[1]
        out = self._take(tokens, len(views[0]) // tokens * columns)
        x = saved() if saved else out
        experts = self._store.visit(routing, kinds, backwards=True)
        rows = ungrouped(x, kinds[0], 1), ungrouped(out, kinds[0], 1), *views
        backwards = self._for_experts(routing) if saved else ()
        for expert, (own, result, *slopes) in zip(
            experts, groups(routing, experts, *rows), strict=True
        ):
            for place, (kind, slope) in enumerate(zip(kinds, slopes, strict=True)):
                self._to_input(kind[expert].weight, slope, result, fresh=place == 0)
                if saved:
                    backwards[expert]._to_weights(kind[expert], own, slope, None)
        return out

    def recur(self, saved: Sequence[Tensor], layer: Recurrence, gradient: Tensor) -> list[Tensor]:
        """`saved` holds qkv, a, b, and the `recurrent_inputs`."""
        (qkv, a, b, convolved, records), kernels = saved, self._recurrent
        slopes, to_qkv, *outs = (self._take(*x.shape) for x in (records, qkv, qkv, a, b, a))
        kernels.delta_rule_gradient([records, gradient, slopes], layer.shape, self._runs)
        taps, rates, biases = map(self._store.vector, (layer.taps, layer.rates, layer.biases))
        kernels.delta_inputs_gradient([convolved, a, b, slopes, *outs], layer.shape, rates, biases)
        to_convolved, to_a, to_b, to_rates = outs
        for weight, shares in (layer.rates, to_rates), (layer.biases, to_a):
            for sums in filter(None, self._vector_sums(weight)):
                self._to_bias(shares, sums)
        for sums in self._vector_sums(layer.taps):
            kernels.convolve_gradient(
                [qkv, to_convolved, to_qkv], taps, layer.width, self._runs, sums
            )
        return [to_qkv, to_a, to_b]

    @abstractmethod
    def embed(self, table: Weight, batch: Batch, gradient: Tensor) -> None: ...

    @abstractmethod
    def per_head(self, layer: PerHead, narrow: Tensor, wide: Tensor) -> None:
        """Adds to the weight's gradient. One of the two is an input, and the other a gradient."""

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Norm, gradient: Tensor) -> Tensor: ...

    @abstractmethod
    def attention(
        self,
        saved: Sequence[Tensor],
        cache: KVCache,
        scale: float,
        sinks: Weight | None,
        gradient: Tensor,
    ) -> list[Tensor]:
        """`saved` holds q, k, v, the result and its softmax."""

    @abstractmethod
    def swiglu(
        self, gate: Tensor, up: Tensor, gating: Gating, gradient: Tensor
    ) -> list[Tensor]: ...

    @abstractmethod
    def label_logprobs(self, logits: Tensor, labels: Sequence[int]) -> list[float]:
        """Turns `logits` into log-probabilities in place, and gives each row's for its label."""

    @abstractmethod
    def loss(self, logprobs: Tensor, labels: Sequence[int], weights: Sequence[float]) -> Tensor:
        """In place: the logits' gradient, for the sum of each label's -weight * logprob."""

    @abstractmethod
    def _for_experts(self, routing: Routing) -> Sequence[Self]:
        """The same for each expert's rows."""

    @abstractmethod
    def _to_input(self, weight: Weight, gradient: Tensor, out: Tensor, fresh: bool) -> None: ...

    @abstractmethod
    def _to_matrix(self, weight: Weight, x: Tensor, gradient: Tensor) -> None: ...

    @abstractmethod
    def _to_bias(self, gradient: Tensor, sums: int) -> None: ...

    @abstractmethod
    def _project(self, factor: Weight, x: Tensor, out: Tensor) -> None: ...

    @abstractmethod
    def _scale(self, x: Tensor, factor: float) -> None: ...

    def _to_weights(self, layer: Linear, x: Tensor, gradient: Tensor, out: Tensor | None) -> None:
        if self._store.trains(layer.weight):
            self._to_matrix(layer.weight, x, gradient)
        for sums in filter(None, self._vector_sums(layer.bias)):
            self._to_bias(gradient, sums)
        if factors := self._store.factors(layer.weight):
            self._to_factors(factors, x, gradient, out)

    def _to_factors(
        self, factors: Factors, x: Tensor, gradient: Tensor, out: Tensor | None
    ) -> None:
        down, up, scale = factors
        low, low_gradient = (self._take(len(x), down.shape[0]) for _ in range(2))
        self._project(down, x, low)
        self._to_input(up, gradient, low_gradient, fresh=True)
        for small in low, low_gradient:
            self._scale(small, scale)
        self._to_matrix(up, low, gradient)
        self._to_matrix(down, x, low_gradient)
        if out is not None:
            self._to_input(down, low_gradient, out, fresh=False)

    def _vector_sums(self, weight: Weight | None) -> Iterator[int]:
        """Gives one address, which is 0 unless the weight trains."""
        if not (weight and self._store.trains(weight)):
            yield 0
            return
        for slab, address, fresh in self._store.gradients(weight.slabs):
            if fresh:
                self._mover.copy(address, 0, slab.size)
            yield address


def label_places(logits: Tensor, labels: Sequence[int]) -> list[int]:
    rows, columns = logits.shape
    assert len(labels) == rows
    assert all(0 <= label < columns for label in labels)
    return [row * columns + label for row, label in enumerate(labels)]
