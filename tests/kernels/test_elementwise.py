"""Every declared element-wise operation, in every way of broadcasting, forwards and backwards."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
from support.bench import ISAS, Bench

from outsize import _native
from outsize.memory.weight import Weight
from outsize.memory.workspace import Workspace
from outsize.ops.autograd import Backward, Tape
from outsize.ops.compute import Compute
from outsize.ops.eager import EagerOps
from outsize.ops.elementwise import FUNCTIONS, OPERATIONS
from outsize.ops.training_store import GradientSlab, TrainingStore

UNARY = [name for name, op in OPERATIONS.items() if FUNCTIONS[name].reference.__name__ != name]
BINARY = [name for name in OPERATIONS if name not in UNARY]
KINDS = "matrix", "column", "row", "number"
PAIRS = [pair for pair in product(KINDS, KINDS) if {"matrix", "column"} & set(pair)]
every_operation = pytest.mark.parametrize("name", BINARY)


def operands(bench, kinds, columns):
    """Each as an operation takes it, and as a tensor."""
    torch.manual_seed(0)
    shapes = dict(zip(KINDS, [(3, columns), (3, 1), (columns,), (1,)], strict=True))
    values = [2 * torch.randn(shapes[kind]) for kind in kinds]
    return [bench.gain(x) if x.ndim == 1 else x for x in values], values


def gradients(bench, name, given, constants, gradient):
    """Of both operands, from a tape on which every vector trains."""
    sums = {x.name: torch.zeros(x.slabs[0].size // 4) for x in given if isinstance(x, Weight)}
    weights = SimpleNamespace(
        **dict.fromkeys(["experts", "lease", "lease_out_of_turn", "visit", "factors"]),
        vector=bench.vector,
        trains=lambda weight: True,
        gradients=lambda slabs: [GradientSlab(slabs[0], sums[slabs[0].name].data_ptr(), True)],
    )
    (workspace := Workspace(1 << 22)).resize(1 << 22)
    ops = EagerOps(Compute(_native.Cpu(ISAS[0], 2)), TrainingStore(weights, workspace, None))
    tape = Tape(Backward(ops, [0, 3], [0]), lambda x: lambda: x)
    tensors = [x for x in given if not isinstance(x, Weight)]
    widths = [x.shape[1] for x in tensors]
    whole = tape.begin(torch.cat(tensors, 1), wanted=True)
    parts = tape.split(whole, *widths) if len(tensors) == 2 else [whole]
    inputs = [x if isinstance(x, Weight) else parts.pop(0) for x in given]
    tape.end(tape.dispatch(OPERATIONS[name], *inputs, *constants))
    found = list(tape.backward(gradient).split(widths, 1))
    return [sums[x.name][: x.shape[0]] if isinstance(x, Weight) else found.pop(0) for x in given]


@every_operation
@pytest.mark.parametrize("columns", [17, 4099])
def test_forward(name, columns):
    for kinds, constants in product(PAIRS, FUNCTIONS[name].examples):
        arguments = *operands(bench := Bench(), kinds, columns)[0], *constants
        bench.check(
            lambda ops, arguments=arguments: ops.dispatch(OPERATIONS[name], *arguments), 1e-6
        )


@every_operation
@pytest.mark.parametrize("columns", [2, 3, 45])
def test_backward(name, columns):
    for kinds, constants in product(PAIRS, FUNCTIONS[name].examples):
        given, values = operands(bench := Bench(), kinds, columns)
        leaves = [x.clone().requires_grad_() for x in values]
        result = FUNCTIONS[name].reference(*leaves, *constants)
        expected = torch.autograd.grad(result, leaves, gradient := torch.randn(result.shape))
        found = gradients(bench, name, given, constants, gradient)
        torch.testing.assert_close(found, list(expected), rtol=1e-5, atol=1e-5)


def test_a_column_s_gradient_is_folded_in_halves_with_odd_columns_first():
    given, _ = operands(bench := Bench(), ["column", "matrix"], 11)
    gradient = torch.randn(3, 11) * torch.logspace(-3, 3, 11)
    five = gradient[:, :5] + gradient[:, 5:10]
    two = five[:, :2] + five[:, 2:4]
    expected = gradient[:, 10] + five[:, 4] + two[:, 0] + two[:, 1]
    assert torch.equal(gradients(bench, "add", given, (1,), gradient)[0][:, 0], expected)


def test_operands_that_do_not_broadcast_are_refused():
    with pytest.raises(AssertionError):
        Bench().native(ISAS[0], 1).add(torch.ones(2, 3), torch.ones(2, 4))


def test_a_function_that_the_cpu_lacks_is_named():
    x, function = torch.ones(2, 3), FUNCTIONS["add"]._replace(name="unheard_of")
    with pytest.raises(ValueError, match="lacks the function unheard_of"):
        Bench().native(ISAS[0], 1).kernels.elementwise(function, x, x, x)


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_operand(name):
    x = torch.cat([torch.linspace(-25, 25, 1000), torch.logspace(-8, 0, 99), torch.zeros(2)])
    x, bench = x.view(3, -1), Bench()
    for constants in FUNCTIONS[name].examples:
        result = FUNCTIONS[name].reference(None, leaf := x.double().requires_grad_(), *constants)
        (expected,) = torch.autograd.grad(result.sum(), leaf)
        for isa in ISAS:
            found = getattr(bench.native(isa, 1), name)(x, *constants)
            torch.testing.assert_close(found.double(), result, rtol=2e-6, atol=5e-7)
        (slopes,) = gradients(bench, name, [x], constants, torch.ones_like(x))
        torch.testing.assert_close(slopes.double(), expected, rtol=1e-5, atol=3e-6)
