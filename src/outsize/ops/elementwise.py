"""Element-wise operations on one or two operands, each declared by its definition in PyTorch.

An operand is a matrix, a column, or a vector weight that is a row or a single number. Each device
has a function of the same name, in csrc/kernels/elementwise.h and gpu/triton/elementwise.py. All
else is derived here: broadcasting, the backward, sharding, and the checks of both devices.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, TypeAlias

from torch import Tensor
from torch.nn import functional

from outsize.kernels.types import ElementwiseFunction, Gating, Operand
from outsize.memory.weight import Weight
from outsize.ops.layers import GELU, SILU
from outsize.ops.operation import Operation, P, Saves, composite, defaults_of, operation

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward, SavedTensor
    from outsize.ops.eager import EagerOps
    from outsize.ops.interface import Ops

Broadcast: TypeAlias = Tensor | Weight
FUNCTIONS: dict[str, ElementwiseFunction] = {}
OPERATIONS: dict[str, Operation[..., Tensor]] = {}


def binary(
    examples: Sequence[tuple[Any, ...]] = ((),), saves: Saves = Saves.INPUTS, prepares: bool = False
) -> Callable[
    [Callable[Concatenate[Tensor, Tensor, P], Tensor]],
    Operation[Concatenate[Broadcast, Broadcast, P], Tensor],
]:
    """Declares one. `examples` are values of its other arguments, to check the kernels with."""

    def declare(reference: Callable[..., Tensor]) -> Any:
        name, has_gradient = reference.__name__, saves is Saves.INPUTS
        FUNCTIONS[name] = function = ElementwiseFunction(
            name, reference, tuple(examples), has_gradient
        )

        def forward(ops: EagerOps, x: Broadcast, y: Broadcast, *constants: Any) -> Tensor:
            out, bound = ops.take(*_broadcast_shape(x, y)), function.with_constants(*constants)
            arguments = bound, _operand(ops, x), _operand(ops, y), out
            if prepares and (also := ops.room_to_prepare(out)):
                ops.kernels.elementwise_for_matmul(*arguments, also)
            else:
                ops.kernels.elementwise(*arguments)
            return out

        def backward(ctx: Backward, gradient: Tensor, *arguments: Any) -> list[Tensor]:
            inputs, bound = arguments[:2], function.with_constants(*arguments[2:])
            operands = [_operand(ctx.ops, x if isinstance(x, Weight) else x.load()) for x in inputs]
            outs = [ctx.take(*gradient.shape) for _ in inputs]
            ctx.kernels.elementwise_gradient(bound, operands, [gradient, *outs])
            return _unbroadcast(ctx, inputs, outs)

        forward.__name__ = name
        OPERATIONS[name] = Operation(
            forward,
            defaults_of(reference, skipped=0),
            backward=backward,
            saves=saves,
            recomputes=has_gradient,
            prepares=prepares,
            run_width=lambda x, y, *constants: int(x.shape == y.shape),  # Broadcasts gather rows.
        )
        return OPERATIONS[name]

    return declare


def unary(
    examples: Sequence[tuple[Any, ...]] = ((),),
) -> Callable[
    [Callable[Concatenate[Tensor, P], Tensor]], Operation[Concatenate[Tensor, P], Tensor]
]:
    """Declares a function of one tensor. Kernels read it as their second operand."""

    def declare(reference: Callable[..., Tensor]) -> Any:
        name = reference.__name__
        FUNCTIONS[name] = function = ElementwiseFunction(
            name, lambda _, *others: reference(*others), tuple(examples), True
        )

        def forward(ops: EagerOps, x: Tensor, *constants: Any) -> Tensor:
            out = ops.take(*x.shape)
            ops.kernels.elementwise(function.with_constants(*constants), x, x, out)
            return out

        def backward(ctx: Backward, gradient: Tensor, x: SavedTensor, *constants: Any) -> Any:
            bound, outs = function.with_constants(*constants), [ctx.take(*x.shape) for _ in "xy"]
            ctx.kernels.elementwise_gradient(bound, [x.load()] * 2, [gradient, *outs])
            return outs[1:]

        forward.__name__ = name
        OPERATIONS[name] = Operation(
            forward,
            defaults_of(reference, skipped=0),
            backward=backward,
            saves=Saves.INPUTS,
            recomputes=True,
            run_width=lambda *_: 1,
        )
        return OPERATIONS[name]

    return declare


@binary(examples=[(0.3,)], saves=Saves.NOTHING)
def add(x: Tensor, y: Tensor, factor: float = 1.0, /) -> Tensor:
    return x + factor * y


@add.register_backward
def _(ctx: Backward, gradient: Tensor, x: Any, y: Any, factor: float) -> list[Tensor]:
    scaled = gradient if factor == 1 else ctx.ops.scale(gradient, factor)
    return _unbroadcast(ctx, [x, y], [gradient, scaled])


@composite()
def add_residual(ops: Ops, residual: Tensor, x: Tensor, factor: float = 1.0, /) -> Tensor:
    """`add`, for a `residual` that is not used again, and so may be added to in place."""
    return ops.add(residual, x, factor)


@add_residual.register_fused
def _(ops: EagerOps, residual: Tensor, x: Tensor, factor: float) -> Tensor:
    if not ops.fuses_on_gpu or residual.shape != x.shape:
        return add_residual.decompose(ops, residual, x, factor)
    ops.prepared.pop(residual.data_ptr(), None)
    ops.kernels.elementwise(FUNCTIONS["add"].with_constants(factor), residual, x, residual)
    return residual


@binary()
def multiply(x: Tensor, y: Tensor, /) -> Tensor:
    return x * y


@binary()
def divide(x: Tensor, y: Tensor, /) -> Tensor:
    return x / y


@binary()
def maximum(x: Tensor, y: Tensor, /) -> Tensor:
    return y.where(x < y, x)


@binary()
def minimum(x: Tensor, y: Tensor, /) -> Tensor:
    return y.where(y < x, x)


@binary(examples=[SILU.constants, (1.7, 0.8, 0), GELU.constants], prepares=True)
def glu(gate: Tensor, up: Tensor, steepness: float, limit: float, cubic: float, /) -> Tensor:
    """SwiGLU, or with a `cubic` term GeGLU. A `limit` makes it gpt-oss's."""
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    bent = gate + cubic * gate**3 if cubic else gate
    return gate * (steepness * bent).sigmoid() * up


@binary(examples=[(0.8,)], prepares=True)
def clamped_glu(gate: Tensor, up: Tensor, limit: float, /) -> Tensor:
    return functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


@binary(examples=[(1.5, 4.0)], prepares=True)
def softcapped_glu(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float, /) -> Tensor:
    return (gate / gate_cap).tanh() * gate_cap * gate.sigmoid() * ((up / up_cap).tanh() * up_cap)


def swiglu(ops: Ops, gate: Tensor, up: Tensor, gating: Gating = SILU, /) -> Tensor:
    """silu(gate) * up, or another gating."""
    result: Tensor = ops.dispatch(OPERATIONS[gating.function], gate, up, *gating.constants)
    return result


def gating_function(gating: Gating) -> ElementwiseFunction:
    return FUNCTIONS[gating.function].with_constants(*gating.constants)


@binary(prepares=True)
def sigmoid_gate(gate: Tensor, x: Tensor, /) -> Tensor:
    return gate.sigmoid() * x


@unary()
def sigmoid(x: Tensor, /) -> Tensor:
    return x.sigmoid()


@unary()
def silu(x: Tensor, /) -> Tensor:
    return functional.silu(x)


@unary()
def softplus(x: Tensor, /) -> Tensor:
    return functional.softplus(x)


@unary()
def exp(x: Tensor, /) -> Tensor:
    return x.exp()


@unary()
def gelu(x: Tensor, /) -> Tensor:
    return functional.gelu(x, approximate="tanh")


@unary()
def gelu_erf(x: Tensor, /) -> Tensor:
    return functional.gelu(x)


@unary()
def squared_relu(x: Tensor, /) -> Tensor:
    return x.relu().square()


@unary()
def signed_sqrt(x: Tensor, /) -> Tensor:
    """It is level near zero, where its slope would have no bound."""
    return x.abs().clamp_min(1e-6).sqrt() * x.sign()


@unary(examples=[(1.0,), (30.0,)])
def softcap(x: Tensor, cap: float, /) -> Tensor:
    return (x / cap).tanh() * cap


def tanh(ops: Ops, x: Tensor, /) -> Tensor:
    return ops.softcap(x, 1.0)


@unary(examples=[(0.7,)])
def clip_factor(x: Tensor, limit: float, /) -> Tensor:
    """What brings a length whose square is x within the `limit`."""
    return (limit / (x.clamp(min=1e-30).sqrt() + 1e-6)).clamp(max=1)


@unary(examples=[(0.3,)])
def offset(x: Tensor, term: float, /) -> Tensor:
    return x + term


FUNCTIONS["scale"] = ElementwiseFunction("scale", lambda _, y, factor: factor * y, ((2.0,),), False)


@operation(run_width=lambda x, factor: 1)
def scale(ops: EagerOps, x: Tensor, factor: float, /) -> Tensor:
    """factor * x."""
    out = ops.take(*x.shape)
    ops.kernels.elementwise(FUNCTIONS["scale"].with_constants(factor), x, x, out)
    return out


@scale.register_backward
def _(ctx: Backward, gradient: Tensor, x: SavedTensor, factor: float) -> list[Tensor]:
    return [ctx.ops.scale(gradient, factor)]


def _operand(ops: EagerOps, x: Broadcast) -> Operand:
    return ops.vector(x) if isinstance(x, Weight) else x


def _broadcast_shape(x: Broadcast, y: Broadcast) -> tuple[int, int]:
    (tokens,) = {each.shape[0] for each in (x, y) if isinstance(each, Tensor)}
    narrower, wider = sorted([x.shape[-1], y.shape[-1]])
    assert narrower in (1, wider)
    return tokens, wider


def _unbroadcast(
    ctx: Backward, inputs: Sequence[SavedTensor | Weight], gradients: Sequence[Tensor]
) -> list[Tensor]:
    """Sums gradients along what was broadcast. Gives the tensors', and adds to the weights'."""
    found = []
    for x, gradient in zip(inputs, gradients, strict=True):
        if x.shape[-1] < gradient.shape[1]:
            gradient = sum_of_each_row(ctx.ops, gradient)
        if isinstance(x, Weight):
            ctx.add_rows(gradient, x, ctx.segments)
        else:
            found.append(gradient)
    return found


def sum_of_each_row(ops: EagerOps, x: Tensor) -> Tensor:
    """Folds the rows in halves, and takes any odd column first. That is one order on any device."""
    total, halves = ops.take(len(x), 1), ops.take(len(x), x.shape[1] // 2)
    function, plus = (FUNCTIONS[name].with_constants(1) for name in ("scale", "add"))
    while True:
        half = (count := x.shape[1]) // 2
        for column in [count - 1] * (count % 2) + [0, 1] * (half == 1):
            ops.kernels.elementwise(function, total, x[:, column : column + 1], total)
            function = plus  # The first term was copied.
        if half == 1:
            return total
        low, high, x = x[:, :half], x[:, half : 2 * half], halves[:, :half]
        ops.kernels.elementwise(plus, low, high, x)
