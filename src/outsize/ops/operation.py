"""How an operation is declared: once, with all that any way of running a model needs of it.

Activations are contiguous fp32 [tokens, columns]. No operation changes its inputs, other than a
residual, and no token's result depends on the rest of the batch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from inspect import signature
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight

if TYPE_CHECKING:
    from outsize.ops.eager import EagerOps
    from outsize.ops.interface import Ops

P = ParamSpec("P")
R = TypeVar("R")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Saves(Enum):
    """The tensors that an operation's backward reads."""

    NOTHING = auto()
    INPUTS_IF_TRAINED = auto()  # Only its weights' gradients need them.
    INPUTS = auto()
    INPUTS_AND_RESULTS = auto()


@dataclass(eq=False)
class Operation(Generic[P, R]):
    """One operation. Its result is a tensor, a list of them, or a tuple of one and by-products.

    Its shapes and its need of memory are found by running `forward` over kernels that do nothing.
    """

    forward: Callable[Concatenate["EagerOps", P], R]
    defaults: tuple[Any, ...]  # One for each argument, of which only the optional ones' count.
    # Its definition by other operations, if it has one. Then it needs no backward of its own.
    decomposition: Callable[..., R] | None = None
    # Takes a `Backward`, the result's gradient, the arguments, and the results if they are saved,
    # with a `SavedTensor` for each tensor. Gives the gradient of each tensor among the arguments.
    backward: Callable[..., Sequence[Any]] | None = None
    saves: Saves = Saves.NOTHING
    differentiable: bool = True  # If not, no gradient goes back through it.
    recomputes: bool = False  # Whether its result is cheaper to compute again than to keep.
    prepares: bool = False  # Whether a GPU also writes its result as a matmul will read it.
    # Gives room for its results. Recomputation calls this instead, if nothing will read them.
    allocate: Callable[..., R] | None = None
    # Over ranks, its inputs are gathered and every rank does all the work, unless it has a rule
    # that takes `TensorParallelOps` and the arguments, or treats runs of so many columns apart,
    # unless that is 0.
    sharded: Callable[..., Any] | None = None
    run_width: Callable[..., int] | None = None
    uses_pages: bool = False  # Then it has to run where each sequence's cache lies.
    # For a token and each position or entry that it sees, by cache. The planner counts matmuls
    # from the weights.
    flops_per_position: Callable[..., Mapping[KVCache, int]] | None = None
    gpu_floats: Callable[..., int] | None = None  # For each token, room that only a GPU may take.

    def decompose(self, ops: "Ops", *arguments: Any) -> R:
        assert self.decomposition
        return self.decomposition(ops, *arguments)

    def register_fused(self, function: _Function) -> _Function:
        """A faster forward than the decomposition, with the same bits."""
        self.forward = function
        return function

    def register_backward(self, function: _Function) -> _Function:
        self.backward = function
        return function

    def register_sharded(self, function: _Function) -> _Function:
        self.sharded = function
        return function

    @property
    def method(self) -> Callable[Concatenate["Ops", P], R]:
        """A method for `Ops`. It fills in defaults, so that no rule has to repeat them."""

        def call(ops: "Ops", /, *arguments: Any) -> Any:
            return ops.dispatch(self, *arguments, *self.defaults[len(arguments) :])

        return cast(Callable[Concatenate["Ops", P], R], call)


def operation(
    **traits: Any,
) -> Callable[[Callable[Concatenate["EagerOps", P], R]], Operation[P, R]]:
    """Declares an operation by its forward over the kernels."""
    return lambda forward: Operation(forward, defaults_of(forward), **traits)


def composite(**traits: Any) -> Callable[[Callable[Concatenate["Ops", P], R]], Operation[P, R]]:
    """Declares an operation by others."""
    return lambda definition: Operation(definition, defaults_of(definition), definition, **traits)


def defaults_of(function: Callable[..., Any], skipped: int = 1) -> tuple[Any, ...]:
    parameters = list(signature(function).parameters.values())[skipped:]
    return tuple(each.default for each in parameters if each.kind is each.POSITIONAL_ONLY)


def weights_in(arguments: Sequence[Any]) -> Iterator[Weight]:
    """The weights that a call uses. In a list of experts, the first stands for all."""
    for each in arguments:
        each = each[0] if isinstance(each, list) else each
        yield from filter(
            None, [each] if isinstance(each, Weight) else getattr(each, "weights", ())
        )
