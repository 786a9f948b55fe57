"""Functions from IEEE operations alone. A GPU's own are approximate, and differ by generation."""

import triton
import triton.language as tl


@triton.jit
def exp(x):
    """Zero below -87, and finite above 88. A NaN stays one."""
    near = tl.where(x < -87, -87, tl.where(x > 88, 88, x))
    power = tl.floor(near * 1.442695041 + 0.5)
    rest = near - power * 0.693359375 + power * 2.12194440e-4  # The first product is exact.
    series = 1 / 120 + rest * (1 / 720 + rest * (1 / 5040))
    series = 1 + rest * (1 + rest * (1 / 2 + rest * (1 / 6 + rest * (1 / 24 + rest * series))))
    scale = ((power.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)
    return tl.where(x < -87, 0, series * scale)


@triton.jit
def log(x):
    """For a normal x above 0. A NaN stays one."""
    power = (x.to(tl.int32, bitcast=True) - 0x3F3504F3) >> 23
    near = x * ((127 - power) << 23).to(
        tl.float32, bitcast=True
    )  # Within a factor of sqrt(2) of 1.
    ratio = tl.div_rn(near - 1, near + 1)
    square = ratio * ratio
    series = 2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))
    return power.to(tl.float32) * 0.6931471806 + ratio * series


@triton.jit
def inverse(x):
    return tl.div_rn(tl.full(x.shape, 1, tl.float32), x)


@triton.jit
def sigmoid(x):
    return inverse(1 + exp(-x))


@triton.jit
def tanh(x):
    """Near zero it is a series, since the closed form cancels there."""
    y = x * x
    near = x * (1 + y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835)))))
    return tl.where(tl.abs(x) < 0.3, near, 1 - 2 * inverse(exp(x + x) + 1))


@triton.jit
def softplus(x):
    """log(1 + e) is 2 atanh(e / (2 + e)), which keeps a small e."""
    small = exp(-tl.abs(x))
    z = tl.div_rn(small, small + 2)
    y = z * z
    series = 2 / 7 + y * (2 / 9 + y * (2 / 11 + y * (2 / 13)))
    return tl.where(x < 0, 0, x) + z * (2 + y * (2 / 3 + y * (2 / 5 + y * series)))


@triton.jit
def normal_cdf(x):
    """By Abramowitz and Stegun's 7.1.26."""
    t = inverse(1 + 0.23164189 * tl.abs(x))
    series = -0.14224837 + t * (0.71070687 + t * (-0.72657601 + t * 0.53070271))
    tail = t * exp(-0.5 * x * x) * (0.12741480 + t * series)
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def softmax_exp(x, kind: tl.constexpr):
    """Where operands are rounded to 16 bits anyway, the GPU's own is as good, and faster."""
    return exp(x) if kind == "f32" else tl.exp2(x * 1.442695041)
