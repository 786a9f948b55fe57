"""Element-wise functions of two operands and three constants, as ops/elementwise.py declares them.

Each is found by its name, and so is its `_gradient`, which gives those of both operands.
A function of one operand reads the second.
"""

import triton
import triton.language as tl

from outsize.gpu.triton import portable
from outsize.gpu.triton.dependent import await_inputs
from outsize.gpu.triton.portable import inverse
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
    return x, y, 1 + portable.exp(-steepness * (x + cubic * x * x * x))


@triton.jit
def glu(gate, up, steepness, limit, cubic):
    x, y, divisor = _gated_unit(gate, up, steepness, limit, cubic)
    return tl.div_rn(x, divisor) * y


@triton.jit
def glu_gradient(gate, up, gradient, steepness, limit, cubic):
    x, y, divisor = _gated_unit(gate, up, steepness, limit, cubic)
    sigmoid = inverse(divisor)
    bend = 1 + x * (steepness * (1 + 3 * cubic * x * x)) * (1 - sigmoid)
    gated, bound = gradient * sigmoid, tl.where(limit > 0, limit, 3.4028234e38)
    to_gate = tl.where(gate > bound, 0, gated * y * bend)
    return to_gate, tl.where(tl.abs(up) > bound, 0, gated * x)


@triton.jit
def sigmoid_gate(gate, x, a, b, c):
    return inverse(1 + portable.exp(-gate)) * x


@triton.jit
def sigmoid_gate_gradient(gate, x, gradient, a, b, c):
    sigmoid = inverse(1 + portable.exp(-gate))
    return gradient * sigmoid * x * (1 - sigmoid), gradient * sigmoid


@triton.jit
def divide(x, y, a, b, c):
    return tl.div_rn(x, y)


@triton.jit
def divide_gradient(x, y, gradient, a, b, c):
    share = tl.div_rn(gradient, y)
    return share, -share * tl.div_rn(x, y)


@triton.jit
def maximum(x, y, a, b, c):
    return tl.where(x < y, y, x)


@triton.jit
def maximum_gradient(x, y, gradient, a, b, c):
    return tl.where(x < y, 0.0, gradient), tl.where(x < y, gradient, 0.0)


@triton.jit
def minimum(x, y, a, b, c):
    return tl.where(y < x, y, x)


@triton.jit
def minimum_gradient(x, y, gradient, a, b, c):
    return tl.where(y < x, 0.0, gradient), tl.where(y < x, gradient, 0.0)


@triton.jit
def _silu_slope(x):
    return portable.sigmoid(x) * (1 + x * (1 - portable.sigmoid(x)))


@triton.jit
def _softcap_slope(x, cap):
    bent = portable.tanh(tl.div_rn(x, cap))
    return 1 - bent * bent


@triton.jit
def _clamped(x, limit):
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def sigmoid(x, y, a, b, c):
    return portable.sigmoid(y)


@triton.jit
def sigmoid_gradient(x, y, gradient, a, b, c):
    return tl.zeros_like(gradient), gradient * portable.sigmoid(y) * (1 - portable.sigmoid(y))


@triton.jit
def silu(x, y, a, b, c):
    return tl.div_rn(y, 1 + portable.exp(-y))


@triton.jit
def silu_gradient(x, y, gradient, a, b, c):
    return tl.zeros_like(gradient), gradient * _silu_slope(y)


@triton.jit
def softplus(x, y, a, b, c):
    return portable.softplus(y)


@triton.jit
def softplus_gradient(x, y, gradient, a, b, c):
    return tl.zeros_like(gradient), gradient * portable.sigmoid(y)


@triton.jit
def exp(x, y, a, b, c):
    return portable.exp(y)


@triton.jit
def exp_gradient(x, y, gradient, a, b, c):
    return tl.zeros_like(gradient), gradient * portable.exp(y)


@triton.jit
def gelu(x, y, a, b, c):
    return y * portable.sigmoid(y * (1.5957691216 + 0.07135481627 * y * y))


@triton.jit
def gelu_gradient(x, y, gradient, a, b, c):
    share = portable.sigmoid(y * (1.5957691216 + 0.07135481627 * y * y))
    bend = 1 + y * (1.5957691216 + 0.2140644488 * y * y) * (1 - share)
    return tl.zeros_like(gradient), gradient * share * bend


@triton.jit
def gelu_erf(x, y, a, b, c):
    return y * portable.normal_cdf(y)


@triton.jit
def gelu_erf_gradient(x, y, gradient, a, b, c):
    density = 0.39894228 * portable.exp(-0.5 * y * y)
    return tl.zeros_like(gradient), gradient * (y * density + portable.normal_cdf(y))


@triton.jit
def squared_relu(x, y, a, b, c):
    return tl.where(y < 0, 0, y * y)


@triton.jit
def squared_relu_gradient(x, y, gradient, a, b, c):
    return tl.zeros_like(gradient), tl.where(y < 0, 0, 2 * y * gradient)


@triton.jit
def signed_sqrt(x, y, a, b, c):
    root = tl.sqrt_rn(tl.maximum(tl.abs(y), 1e-6))
    return tl.where(y < 0, -root, tl.where(y > 0, root, y))


@triton.jit
def signed_sqrt_gradient(x, y, gradient, a, b, c):
    root = tl.sqrt_rn(tl.maximum(tl.abs(y), 1e-6))
    return tl.zeros_like(gradient), tl.where(tl.abs(y) < 1e-6, 0, tl.div_rn(gradient, 2 * root))


@triton.jit
def clip_factor(x, y, limit, b, c):
    length = tl.sqrt_rn(tl.maximum(y, 1e-30)) + 1e-6
    return tl.minimum(tl.div_rn(tl.zeros_like(y) + limit, length), 1.0)


@triton.jit
def clip_factor_gradient(x, y, gradient, limit, b, c):
    root, factor = tl.sqrt_rn(tl.maximum(y, 1e-30)), clip_factor(x, y, limit, b, c)
    slope = tl.div_rn(-0.5 * factor, root * (root + 1e-6))
    return tl.zeros_like(gradient), tl.where(factor < 1, slope * gradient, 0)


@triton.jit
def softcap(x, y, cap, b, c):
    return portable.tanh(tl.div_rn(y, cap)) * cap


@triton.jit
def softcap_gradient(x, y, gradient, cap, b, c):
    return tl.zeros_like(gradient), gradient * _softcap_slope(y, cap)


@triton.jit
def offset(x, y, term, b, c):
    return y + term


@triton.jit
def offset_gradient(x, y, gradient, term, b, c):
    return tl.zeros_like(gradient), gradient


@triton.jit
def clamped_glu(gate, up, limit, b, c):
    return silu(up, tl.where(gate > limit, limit, gate), b, b, b) * _clamped(up, limit)


@triton.jit
def clamped_glu_gradient(gate, up, gradient, limit, b, c):
    to_gate = tl.where(gate > limit, 0, gradient * _clamped(up, limit) * _silu_slope(gate))
    opened = silu(up, tl.where(gate > limit, limit, gate), b, b, b)
    return to_gate, tl.where(tl.abs(up) > limit, 0, gradient * opened)


@triton.jit
def softcapped_glu(gate, up, gate_cap, up_cap, c):
    capped = softcap(gate, gate, gate_cap, c, c)
    return capped * portable.sigmoid(gate) * softcap(up, up, up_cap, c, c)


@triton.jit
def softcapped_glu_gradient(gate, up, gradient, gate_cap, up_cap, c):
    share, capped = portable.sigmoid(gate), softcap(gate, gate, gate_cap, c, c)
    bend, gated = capped * (1 - share) + _softcap_slope(gate, gate_cap), gradient * share
    return gated * bend * softcap(up, up, up_cap, c, c), gated * capped * _softcap_slope(up, up_cap)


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
