"""Element-wise functions of two operands and three constants, as ops/elementwise.py declares them.

Each is found by its name, and so is its `_gradient`, which gives those of both operands.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.dependent import await_inputs
from outsize.gpu.triton.portable import exp, inverse
from outsize.gpu.triton.prepared import store_prepared
from outsize.gpu.triton.rowwise import own_columns, own_row
from outsize.gpu.triton.variants import unspecialised


@triton.jit
def add(x, y, factor, b, c):
    return factor * y + x


@triton.jit
def scale(x, y, factor, b, c):
    return factor * y


@triton.jit
def multiply(x, y, a, b, c):
    return x * y


@triton.jit
def multiply_gradient(x, y, gradient, a, b, c):
    return gradient * y, gradient * x


@triton.jit
def _gated_unit(x, y, steepness, limit, cubic):
    """Its two factors, and what the first is divided by."""
    if limit > 0:
        x = tl.where(x > limit, limit, x)
        y = tl.where(y > limit, limit, tl.where(y < -limit, -limit, y)) + 1
    return x, y, 1 + exp(-steepness * (x + cubic * x * x * x))


@triton.jit
def swiglu(gate, up, steepness, limit, cubic):
    x, y, divisor = _gated_unit(gate, up, steepness, limit, cubic)
    return tl.div_rn(x, divisor) * y


@triton.jit
def swiglu_gradient(gate, up, gradient, steepness, limit, cubic):
    x, y, divisor = _gated_unit(gate, up, steepness, limit, cubic)
    sigmoid = inverse(divisor)
    bend = 1 + x * (steepness * (1 + 3 * cubic * x * x)) * (1 - sigmoid)
    gated, bound = gradient * sigmoid, tl.where(limit > 0, limit, 3.4028234e38)
    to_gate = tl.where(gate > bound, 0, gated * y * bend)
    return to_gate, tl.where(tl.abs(up) > bound, 0, gated * x)


@triton.jit
def sigmoid_gate(gate, x, a, b, c):
    return inverse(1 + exp(-gate)) * x


@triton.jit
def sigmoid_gate_gradient(gate, x, gradient, a, b, c):
    sigmoid = inverse(1 + exp(-gate))
    return gradient * sigmoid * x * (1 - sigmoid), gradient * sigmoid


@unspecialised
def apply(
    x: tl.int64, x_stride: tl.int32, x_step: tl.int32,
    y: tl.int64, y_stride: tl.int32, y_step: tl.int32,
    out: tl.int64, out_stride: tl.int32, gradient: tl.int64, to_y: tl.int64, columns: tl.int32,
    a: tl.float32, b: tl.float32, c: tl.float32, also: tl.int64,
    function: tl.constexpr, backward: tl.constexpr, to_kind: tl.constexpr, rotates: tl.constexpr,
):  # fmt: skip
    """A stride or a step of 0 broadcasts. If `backward`, `out` gets the gradient of x."""
    await_inputs()
    column = own_columns()[None, :]
    inside = column < columns
    first = tl.load(own_row(x, x_stride) + column * x_step, inside, 0)
    second = tl.load(own_row(y, y_stride) + column * y_step, inside, 0)
    if backward:
        slopes = tl.load(own_row(gradient, columns) + column, inside, 0)
        values, others = function(first, second, slopes, a, b, c)
        tl.store(own_row(to_y, columns) + column, others, inside)
    else:
        values = function(first, second, a, b, c)
    tl.store(own_row(out, out_stride) + column, values, inside)
    rows = also + tl.program_id(0).to(tl.int64) * columns * 4 + tl.zeros((1,), tl.int64)
    store_prepared(rows, column, values, inside, to_kind, rotates)
