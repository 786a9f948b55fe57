"""Makes each value head's record for the delta rule, as in csrc/kernels/delta_inputs.h. Here
and in the kernels that read them, `size` is a record's."""

import triton
import triton.language as tl

from outsize.gpu.triton.lines import at
from outsize.gpu.triton.portable import exp, inverse, log
from outsize.gpu.triton.variants import unspecialised
from outsize.kernels.types import Rule

KIMI, MAMBA2 = tl.constexpr(Rule.KIMI.value), tl.constexpr(Rule.MAMBA2.value)


@triton.jit
def _sigmoid(x):
    return inverse(1 + exp(-x))


@triton.jit
def _softplus(x):
    small = exp(x)
    return tl.where(x > 20, x, tl.where(x < -7, small - small * small * 0.5, log(1 + small)))


@triton.jit
def _decay(gates, place, head, i, key_dim: tl.constexpr, rule: tl.constexpr):
    """The rate, its argument, the time step and the decay's logarithm. For KIMI, all but the first
    are vectors."""
    a, rates, biases, lower_bound, least, most = gates
    if rule == KIMI:
        x = tl.load(at(a, tl.float32) + place * key_dim + i, i < key_dim, 0)
        x += tl.load(at(biases, tl.float32) + head * key_dim + i, i < key_dim, 0)
    else:
        x = tl.load(at(a, tl.float32) + place) + tl.load(at(biases, tl.float32) + head)
    rate, step = exp(tl.load(at(rates, tl.float32) + head)), _softplus(x)
    if rule == MAMBA2:
        step = tl.where(step < least, least, tl.where(step > most, most, step))
    decay = -rate * step
    if rule == KIMI:
        decay = tl.where(lower_bound != 0, lower_bound * _sigmoid(rate * x), decay)
    return rate, x, step, decay


@triton.jit
def _norm(x, side: tl.constexpr, key_dim: tl.constexpr):
    """One over a query's or a key's length, and what it is multiplied by."""
    scale = inverse(tl.sqrt_rn(tl.sum(x * x) + 1e-6))
    return scale, scale if side else scale * key_dim**-0.5


@triton.jit
def _starts(token, keys, values, rule: tl.constexpr):
    """Of a token's queries, keys and values, which have so many columns."""
    row = token * (2 * keys + values)
    if rule == MAMBA2:
        starts = row + values + keys, row + values, row
    else:
        starts = row, row + keys, row + 2 * keys
    return starts


@unspecialised
def delta_inputs(
    qkv: tl.int64,
    a: tl.int64,
    b: tl.int64,
    records: tl.int64,
    rates: tl.int64,
    biases: tl.int64,
    key_heads: tl.int32,
    heads: tl.int32,
    lower_bound: tl.float32,
    least: tl.float32,
    most: tl.float32,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    rule: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
):
    """For one token and value head."""
    token, head, i = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, block)
    place, starts = (
        token * heads + head,
        _starts(token, key_heads * key_dim, heads * value_dim, rule),
    )
    record, key_head = at(records, tl.float32) + place * size, head // (heads // key_heads)
    for side in tl.static_range(2):
        x = tl.load(at(qkv, tl.float32) + starts[side] + key_head * key_dim + i, i < key_dim, 0)
        if rule != MAMBA2:
            x *= _norm(x, side, key_dim)[1]
        tl.store(record + side * key_dim + i, x, i < key_dim)
    values = tl.load(at(qkv, tl.float32) + starts[2] + head * value_dim + i, i < value_dim, 0)
    tl.store(record + 2 * key_dim + i, values, i < value_dim)
    gates, own = (a, rates, biases, lower_bound, least, most), record + (2 * key_dim + value_dim)
    _rate, _x, step, decay = _decay(gates, place, head, i, key_dim, rule)
    if rule == KIMI:
        tl.store(own, 0.0)
        tl.store(own + 2 + i, exp(decay), i < key_dim)
    else:
        tl.store(own, decay)
    tl.store(own + 1, step if rule == MAMBA2 else _sigmoid(tl.load(at(b, tl.float32) + place)))


@unspecialised
def delta_inputs_gradient(
    qkv: tl.int64,
    a: tl.int64,
    b: tl.int64,
    gradient: tl.int64,
    to_qkv: tl.int64,
    to_a: tl.int64,
    to_b: tl.int64,
    to_rates: tl.int64,
    rates: tl.int64,
    biases: tl.int64,
    key_heads: tl.int32,
    heads: tl.int32,
    lower_bound: tl.float32,
    least: tl.float32,
    most: tl.float32,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    rule: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
):
    """From the records', for one token and key head."""
    token, key_head, i = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, block)
    group, starts = heads // key_heads, _starts(token, key_heads * key_dim, heads * value_dim, rule)
    record = at(gradient, tl.float32) + (token * heads + key_head * group) * size
    for side in tl.static_range(2):
        own, slopes = starts[side] + key_head * key_dim + i, tl.zeros((block,), tl.float32)
        for turn in range(group):
            slopes += tl.load(record + turn * size + side * key_dim + i, i < key_dim, 0)
        if rule != MAMBA2:
            y = tl.load(at(qkv, tl.float32) + own, i < key_dim, 0)
            scale, factor = _norm(y, side, key_dim)
            slopes = (slopes - y * (tl.sum(slopes * y) * scale * scale)) * factor
        tl.store(at(to_qkv, tl.float32) + own, slopes, i < key_dim)
    gates = a, rates, biases, lower_bound, least, most
    for turn in range(group):
        head = key_head * group + turn
        place, values = token * heads + head, record + turn * size + 2 * key_dim
        at_values, inside = starts[2] + head * value_dim + i, i < value_dim
        tl.store(at(to_qkv, tl.float32) + at_values, tl.load(values + i, inside, 0), inside)
        rate, x, step, decay = _decay(gates, place, head, i, key_dim, rule)
        to_strength = tl.load(values + value_dim + 1)
        if rule == KIMI:
            slope, is_bounded = (
                tl.load(values + value_dim + 2 + i, i < key_dim, 0),
                lower_bound != 0,
            )
            to_x = slope * rate * tl.where(is_bounded, decay * _sigmoid(-rate * x), -_sigmoid(x))
            tl.store(at(to_a, tl.float32) + place * key_dim + i, to_x, i < key_dim)
            to_rate = tl.sum(tl.where(is_bounded, to_x * x, slope * decay))
        else:
            slope = tl.load(values + value_dim)
            to_step, to_rate = -slope * rate, slope * decay
            if rule == MAMBA2:
                to_step = tl.where(step == _softplus(x), to_step + to_strength, 0)
            tl.store(at(to_a, tl.float32) + place, to_step * _sigmoid(x))
        tl.store(at(to_rates, tl.float32) + place, to_rate)
        if rule != MAMBA2:
            strength = _sigmoid(tl.load(at(b, tl.float32) + place))
            tl.store(at(to_b, tl.float32) + place, to_strength * strength * (1 - strength))
