"""Runs operations as inference does, and records them to run their backwards later."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from outsize.kernels.types import Segments
from outsize.memory.weight import Weight
from outsize.ops.eager import EagerOps
from outsize.ops.interface import Ops
from outsize.ops.operation import Operation, Saves, weights_in
from outsize.ops.training_store import TrainingStore

Saved = Callable[[], Tensor]
Keep = Callable[[Tensor], Saved]


class SavedTensor(NamedTuple):
    """What a backward gets in place of a tensor. It has values only if the operation saves them."""

    shape: tuple[int, ...]
    needs_gradient: bool
    saved: Saved | None

    def load(self) -> Tensor:
        assert self.saved
        return self.saved()


class Backward:
    """What a backward is given, for one set of rows. `bounds` are each sequence's first row and
    then the end, and `starts` their positions. Weights' gradients are added to in token order."""

    def __init__(self, ops: EagerOps, bounds: Sequence[int], starts: Sequence[int]) -> None:
        assert isinstance(ops.store, TrainingStore)
        self.ops, self.kernels, self.take, self.store = ops, ops.kernels, ops.take, ops.store
        self.segments = Segments(bounds, starts)

    def vector_gradient(self, weight: Weight | None) -> Iterator[int]:
        """Gives one address to add to, which is 0 unless the weight trains."""
        if not (weight and self.store.trains(weight)):
            yield 0
            return
        for slab, address, fresh in self.store.gradients(weight.slabs):
            if fresh:
                self.kernels.copy(address, 0, slab.size)
            yield address

    def add_rows(self, gradient: Tensor, weight: Weight | None, segments: Segments) -> None:
        """Adds every row to a vector's gradient, if it trains."""
        for sums in filter(None, self.vector_gradient(weight)):
            self.kernels.bias_gradient(gradient, segments, sums)


@dataclass(eq=False)
class _Value:
    """Stands for a tensor without keeping it alive."""

    wanted: bool  # Whether any trained weight lies behind it.
    shape: Sequence[int] = ()
    gradient: Tensor | None = None
    saved: Callable[[], Saved | None] = lambda: None  # Weak: the nodes that read it own it.
    recompute: Saved | None = None

    def pop(self) -> Tensor:
        gradient, self.gradient = self.gradient, None
        assert gradient is not None
        return gradient


class _Node(NamedTuple):
    op: Operation[..., Any]
    arguments: Sequence[Any]
    sources: list[_Value]
    results: list[_Value] | _Value


class Tape(Ops):
    """The autograd tape of one stretch of a model, with one input at most and one result.

    `keep` decides where the tensors that the backward pass reads are kept. A recomputation gives
    the first run's `last_saver` as `needed`, and skips the matmuls after it, which nothing reads.
    """

    def __init__(self, backward: Backward, keep: Keep, needed: int | None = None) -> None:
        self.last_saver = 0
        self._ops, self._backward, self._keep, self._needed = backward.ops, backward, keep, needed
        self._values: dict[int, _Value] = {}  # By `id`. A new tensor replaces a dead one's entry.
        self._nodes: list[_Node] = []
        self._input = self._result = _Value(False)

    @property
    def wanted(self) -> bool:
        """Whether the result's gradient matters."""
        return self._result.wanted

    def begin(self, x: Tensor, wanted: bool) -> Tensor:
        self._values[id(x)] = self._input = _Value(wanted, x.shape)
        return x

    def end(self, result: Tensor) -> Tensor:
        self._result = self._values[id(result)]
        self._values.clear()
        return result

    def backward(self, gradient: Tensor) -> Tensor | None:
        """From the result's gradient to the input's. It frees what was saved as it goes."""
        self._result.gradient = gradient if self._result.wanted else None
        del gradient
        while self._nodes:
            self._run_backward(*self._nodes.pop())
        return self._pop(self._input) if self._input.wanted else None

    def dispatch(self, op: Operation[..., Any], *arguments: Any) -> Any:
        if op.decomposition:
            return op.decomposition(self, *arguments)
        store = self._backward.store
        # An adapter on a tied head does not change the lookups in its table.
        multiplies = op.saves is Saves.INPUTS_IF_TRAINED
        trains = any(
            store.trains(each) or (multiplies and store.factors(each))
            for each in weights_in(arguments)
        )
        saves = trains if op.saves is Saves.INPUTS_IF_TRAINED else op.saves is not Saves.NOTHING
        recorded = self._recorded(arguments, saves)
        unread = self._needed is not None and len(self._nodes) >= self._needed
        result = (op.allocate if unread and op.allocate else op.forward)(self._ops, *arguments)

        sources = [self._values[id(x)] for x in arguments if isinstance(x, Tensor)]
        outs = [result] if isinstance(result, Tensor) else result
        wanted = op.differentiable and (trains or any(source.wanted for source in sources))
        values = [_Value(wanted, out.shape) for out in outs]
        self._values.update(zip(map(id, outs), values, strict=True))
        if op.recomputes:
            values[0].recompute = partial(
                _recompute, op, self._ops, self._recorded(arguments, True)
            )
        if op.saves is Saves.INPUTS_AND_RESULTS:
            recorded += self._recorded(outs, True)
        results = values if isinstance(result, list) else values[0]
        self._nodes.append(_Node(op, recorded, sources, results))
        return result

    def _pop(self, value: _Value) -> Tensor:
        """Its gradient, which is zero if nothing has read it."""
        if value.gradient is None:
            value.gradient = zeros = self._ops.take(*value.shape)
            self._ops.kernels.copy(zeros.data_ptr(), 0, zeros.nbytes)
        return value.pop()

    def _recorded(self, arguments: Sequence[Any], saves: bool) -> list[Any]:
        return [self._stand_in(x, saves) if isinstance(x, Tensor) else x for x in arguments]

    def _stand_in(self, x: Tensor, saves: bool) -> SavedTensor:
        value, saved = self._values[id(x)], None
        if saves:
            self.last_saver = len(self._nodes)
            saved = value.recompute or value.saved() or self._keep(x)
            value.saved = weakref.ref(saved)
        return SavedTensor(x.shape, value.wanted, saved)

    def _run_backward(
        self,
        op: Operation[..., Any],
        arguments: Sequence[Any],
        sources: list[_Value],
        results: list[_Value] | _Value,
    ) -> None:
        if all(x.gradient is None for x in (results if isinstance(results, list) else [results])):
            return  # No trained weight lies behind it, or nothing that follows depends on it.
        assert op.backward
        gradient = [*map(self._pop, results)] if isinstance(results, list) else results.pop()
        shares = op.backward(self._backward, gradient, *arguments)
        del gradient
        for source, share in zip(sources, shares, strict=True):
            if source.wanted and share is not None:
                known = source.gradient
                source.gradient = share if known is None else self._ops.add(known, share)


def _recompute(op: Operation[..., Tensor], ops: EagerOps, arguments: Sequence[Any]) -> Tensor:
    return op.forward(ops, *(x.load() if isinstance(x, SavedTensor) else x for x in arguments))
