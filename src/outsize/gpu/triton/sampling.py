"""The sampling of csrc/sampling.cpp, operation for operation, but with no sort and no histogram.

A token's weight is its probability over the largest one. Its **priority** is the weight's bits
and then its id's, inverted, so every rule keeps the tokens from some priority up: the **floor**.
The winner is the first of those to arrive in an exponential race.

`top_k`'s floor is found by bisection, among the groups of tokens whose peaks can reach it.
`top_p`'s is never found. A race's winner stands if the tokens ahead of it weigh less than `top_p`
of all, and otherwise those tokens race again, with the same noise.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.lines import aligned_at, at
from outsize.gpu.triton.portable import inverse
from outsize.gpu.triton.variants import unspecialised
from outsize.kernels import draws

GROUP, TILE = tl.constexpr(64), tl.constexpr(64)  # Tokens with one peak, and groups taken at once.
SPREAD_RACES = tl.constexpr(2)  # Those that many programs share. Few rows need a third.
GOLDEN, FIRST_FACTOR, SECOND_FACTOR = map(
    tl.constexpr, (draws.GOLDEN, draws.FIRST_FACTOR, draws.SECOND_FACTOR)
)
_ID_BITS, _IDS = tl.constexpr(24), tl.constexpr((1 << 24) - 1)
_ABOVE_ALL = tl.constexpr(0x3F800001 << 24)
_LIGHTEST = tl.constexpr(1.1754943508222875e-38)


@triton.jit
def _mix(state, index):
    z = state + (index + 1).to(tl.uint64) * tl.full((), GOLDEN, tl.uint64)
    z = (z ^ (z >> 30)) * tl.full((), FIRST_FACTOR, tl.uint64)
    z = (z ^ (z >> 27)) * tl.full((), SECOND_FACTOR, tl.uint64)
    return z ^ (z >> 31)


@triton.jit
def _double(value: tl.constexpr):
    """A bare literal would be rounded to fp32."""
    return tl.full((), value, tl.float64)


@triton.jit
def _noise(key, token):
    """-log(u) in fp64, as `logarithm` in csrc/scalar_math.cpp has it."""
    uniform = ((_mix(key, token) >> 12).to(tl.int64).to(tl.float64) + 0.5) * _double(2.0**-52)
    bits = uniform.to(tl.int64, bitcast=True)
    power = (bits - 0x3FE6A09E667F3BCD) >> 52
    near = (bits - (power << 52)).to(tl.float64, bitcast=True)  # Within a factor of sqrt(2) of 1.
    ratio, series = (near - 1) / (near + 1), _double(0.0)
    for odd in tl.static_range(19, 0, -2):
        series = series * ratio * ratio + _double(1.0 / odd)
    return -(2 * ratio * series + power.to(tl.float64) * _double(0.6931471805599453))


@triton.jit
def _weigh(logits, top, factor):
    """With the bits of `exp` in csrc/simd/simd.h, so that the same tokens tie."""
    x = (logits - top) * factor
    near = tl.where(x < -87, -87, x)
    twos = (near * 1.44269504 + 12582912.0) - 12582912.0  # Rounds to the nearest, ties to even.
    rest = tl.fma(twos, -1.42860682e-6, tl.fma(twos, -0.693145752, near))
    series = tl.fma(tl.fma(tl.fma(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24)
    series = tl.fma(tl.fma(tl.fma(tl.fma(series, rest, 1 / 6), rest, 0.5), rest, 1.0), rest, 1.0)
    scale = ((twos.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)
    return tl.where(x >= -87, series * scale, 0)


@triton.jit
def _priority(weight, token):
    return weight.to(tl.int32, bitcast=True).to(tl.int64) << _ID_BITS | (token ^ _IDS)


@triton.jit
def _weight_of(priority):
    return (priority >> _ID_BITS).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _token_of(priority):
    return (priority & _IDS).to(tl.int32) ^ _IDS


@triton.jit
def _rule(rules):
    """The row's key for noise, temperature, top_k, top_p, and the floor that min_p gives."""
    words = at(rules, tl.int64) + 7 * tl.program_id(0)
    key = _mix(tl.load(words).to(tl.uint64), tl.zeros((), tl.int64))
    key = _mix(_mix(key, tl.load(words + 1)), tl.load(words + 2))
    floats = words.to(tl.pointer_type(tl.float64)) + 4
    temperature, top_p = tl.load(floats).to(tl.float32), tl.load(floats + 1).to(tl.float32)
    floor = _priority(tl.maximum(tl.load(floats + 2).to(tl.float32), _LIGHTEST), _IDS)
    return key, temperature, tl.load(words + 3).to(tl.int32), top_p, floor


@triton.jit
def _row(matrix, columns):
    return at(matrix, tl.float32) + tl.program_id(0).to(tl.int64) * columns


@triton.jit
def _room(scratch, groups: tl.constexpr):
    """The row's peaks, its list of groups, and the results of its tiles' races."""
    own = scratch + tl.program_id(0).to(tl.int64) * (9 * groups)
    heats = at(own + 8 * groups, tl.float64)
    return aligned_at(own, tl.float32), at(own + 4 * groups, tl.int32), heats


@triton.jit
def _peaks(peaks, columns, groups: tl.constexpr):
    group = tl.arange(0, groups)
    return tl.load(peaks + group, group // TILE * (TILE * GROUP) < columns, float("-inf"))


@triton.jit
def _priorities(row, group):
    """Of the tokens of some groups. `row` is its logits, their count, the largest, and one over
    the temperature."""
    logits, columns, top, factor = row
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(logits + token, token < columns, float("-inf"))
    return _priority(_weigh(values, top, factor), token)


@triton.jit
def _heat(priorities, floor, key, earliest, winner):
    """Enters a tile's tokens in a race. Gives their weight, the earliest arrival and its priority.

    The noise is at least 1 - u, which bounds each arrival cheaply. Tokens are timed exactly in
    the order of their bounds, until none can win. That takes two or so.
    """
    weights = tl.where(priorities >= floor, _weight_of(priorities), 0)
    rest = (_mix(key, _token_of(priorities)) >> 32).to(tl.uint32) ^ 0xFFFFFFFF
    bounds = tl.div_rn(rest.to(tl.float32) * (0.999 / 2**32), tl.where(weights > 0, weights, 1))
    bounds = tl.where(weights > 0, bounds, float("inf"))
    least = tl.min(bounds)
    while least.to(tl.float64) < earliest:
        own = tl.max(tl.where(bounds == least, priorities, 0))
        arrival = _noise(key, _token_of(own)) / _weight_of(own).to(tl.float64)
        winner, earliest = tl.where(arrival < earliest, own, winner), tl.minimum(arrival, earliest)
        bounds = tl.where(priorities == own, float("inf"), bounds)
        least = tl.min(bounds)
    return tl.sum(weights.to(tl.float64)), earliest, winner


@triton.jit
def _nobody():
    """The earliest arrival and the winner of a race that no token has entered."""
    return _double(float("inf")), tl.full((), -1, tl.int64)


@triton.jit
def _merged(heats, turn, columns, groups: tl.constexpr):
    """The weight of all that ran in a race that was spread, and the winner."""
    tile = tl.arange(0, groups // TILE)
    own, inside = heats + 3 * (tile * SPREAD_RACES + turn), tile * (TILE * GROUP) < columns
    arrivals = tl.load(own + 1, inside, float("inf"))
    winners = tl.load(own.to(tl.pointer_type(tl.int64)) + 2, inside, -1)
    winner = tl.max(tl.where(arrivals == tl.min(arrivals), winners, -1))
    return tl.sum(tl.load(own, inside, 0)), winner


@triton.jit
def _list_groups(listed, peak_weights, floor):
    """Lists those that may reach the `floor`, and counts them."""
    # The exponential's last bits are not monotonic.
    reaches = (peak_weights * 1.0001 >= _weight_of(floor)).to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(reaches, 0) - 1, tl.arange(0, reaches.shape[0]), reaches > 0)
    tl.debug_barrier()
    return tl.sum(reaches)


@triton.jit
def _listed_priorities(row, listed, first, count):
    place = first + tl.arange(0, TILE)
    return _priorities(row, tl.load(listed + place, place < count, tl.cdiv(row[1], GROUP)))


@triton.jit
def _count(floor, held, row, listed, count):
    found = (held >= floor).to(tl.int32)
    if listed is not None:
        for first in range(TILE, count, TILE):
            found += (_listed_priorities(row, listed, first, count) >= floor).to(tl.int32)
    return tl.sum(found)


@triton.jit
def _raised(floor, least, most, held, row, listed, count):
    """Raises the `floor` until from `least` to `most` priorities reach it, if more do. They are
    those `held` in registers, and those of the `listed` groups after the first tile."""
    ceiling, found = tl.full((), _ABOVE_ALL, tl.int64), _count(floor, held, row, listed, count)
    while found > most and ceiling - floor > 1:
        middle = (floor + ceiling) >> 1
        above = _count(middle, held, row, listed, count)
        if above >= least:
            floor, found = middle, above
        else:
            ceiling = middle
    return floor


@triton.jit
def _top_k_floor(floor, top_k, peak_weights, row, listed):
    """Each peak is a token's, so what `top_k` peaks reach, as many tokens do."""
    peaks = _priority(peak_weights, tl.arange(0, peak_weights.shape[0]) * GROUP + GROUP - 1)
    floor = _raised(floor, top_k, tl.maximum(top_k, TILE), peaks, row, None, 0)
    count = _list_groups(listed, peak_weights, floor)
    held = _listed_priorities(row, listed, 0, count)
    return _raised(floor, top_k, top_k, held, row, listed, count)


@triton.jit
def _race_alone(floor, key, peak_weights, row, listed):
    """What `_merged` gives, from this program's own race."""
    mass, count = _double(0.0), _list_groups(listed, peak_weights, floor)
    earliest, winner = _nobody()
    for first in range(0, count, TILE):
        priorities = _listed_priorities(row, listed, first, count)
        more, earliest, winner = _heat(priorities, floor, key, earliest, winner)
        mass += more
    return mass, winner


@unspecialised
def find_peaks(logits: tl.int64, scratch: tl.int64, columns: tl.int32, groups: tl.constexpr):
    """The largest logit of each of a tile's groups. It passes over NaN."""
    group = tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(_row(logits, columns) + token, token < columns, float("-inf"))
    peaks, _, _ = _room(scratch, groups)
    tl.store(peaks + group, tl.max(tl.where(values == values, values, float("-inf")), 1))


@unspecialised
def race(
    logits: tl.int64,
    rules: tl.int64,
    scratch: tl.int64,
    columns: tl.int32,
    groups: tl.constexpr,
    turn: tl.constexpr,
):
    """A tile's part in a race. The second is among the tokens ahead of the first one's winner."""
    key, temperature, top_k, top_p, floor = _rule(rules)
    if (temperature > 0) & (top_k == 0) & ((top_p < 1) | (turn == 0)):
        peaks, _, heats = _room(scratch, groups)
        top, factor = tl.max(_peaks(peaks, columns, groups)), inverse(temperature)
        if turn:
            floor = tl.maximum(floor, _merged(heats, 0, columns, groups)[1] + 1)
        group, mass = tl.program_id(1) * TILE + tl.arange(0, TILE), _double(0.0)
        earliest, winner = _nobody()
        if _weigh(tl.max(tl.load(peaks + group)), top, factor) * 1.0001 >= _weight_of(floor):
            priorities = _priorities((_row(logits, columns), columns, top, factor), group)
            mass, earliest, winner = _heat(priorities, floor, key, earliest, winner)
        own = heats + 3 * (tl.program_id(1) * SPREAD_RACES + turn)
        tl.store(own, mass)
        tl.store(own + 1, earliest)
        tl.store(own.to(tl.pointer_type(tl.int64)) + 2, winner)


@unspecialised
def sample(
    logits: tl.int64,
    logprobs: tl.int64,
    rules: tl.int64,
    scratch: tl.int64,
    out: tl.int64,
    columns: tl.int32,
    groups: tl.constexpr,
):
    """Finishes a row. With no winner, as when it is greedy, it takes the first largest logit."""
    key, temperature, top_k, top_p, floor = _rule(rules)
    peaks, listed, heats = _room(scratch, groups)
    peaks, winner = _peaks(peaks, columns, groups), _nobody()[1]
    top = tl.max(peaks)
    if temperature > 0:
        row = _row(logits, columns), columns, top, inverse(temperature)
        peak_weights = _weigh(peaks, top, row[3])
        if top_k > 0:
            floor = _top_k_floor(floor, top_k, peak_weights, row, listed)
        turn, wanted, racing = 0, _double(0.0), temperature > 0
        while racing:
            if (top_k == 0) & (turn < SPREAD_RACES):
                mass, first = _merged(heats, turn, columns, groups)
            else:
                mass, first = _race_alone(floor, key, peak_weights, row, listed)
            racing = mass >= wanted  # The last winner, if any, lies beyond top_p.
            if racing:
                winner, floor, racing = first, first + 1, (top_p < 1) & (first >= 0)
            wanted = tl.where(turn == 0, top_p.to(tl.float64) * mass, wanted)
            turn += 1
    token = _token_of(winner)
    if winner < 0:
        tokens = tl.min(tl.where(peaks == top, tl.arange(0, groups), groups)) * GROUP
        tokens += tl.arange(0, GROUP)
        values = tl.load(_row(logits, columns) + tokens, tokens < columns, float("nan"))
        token = tl.min(tl.where(values == top, tokens, columns - 1))
    tl.store(_row(out, 2), token.to(tl.float32))
    tl.store(_row(out, 2) + 1, tl.load(_row(logprobs, columns) + token))
