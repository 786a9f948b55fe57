"""Rotary frequencies and their scalings: linear, Llama 3's, and YaRN (Peng et al., 2023).

Powers and logarithms are taken in decimal arithmetic, which, unlike libm, is the same everywhere.
"""

import math
from collections.abc import Callable
from decimal import Context, Decimal

from outsize.models.config import Config, invalid
from outsize.ops.interface import Rotary

_DECIMAL = Context(prec=24)


def build_rotary(config: Config, head_dim: int) -> Rotary:
    rope = Config(config.get("rope_parameters", {}))
    kind = rope.get("rope_type", "default")
    if kind not in _SCALINGS:
        raise invalid(f"the RoPE type {kind!r} is not one of {', '.join(_SCALINGS)}")
    if rope.number("partial_rotary_factor", 1) != 1:
        raise invalid("partial_rotary_factor is not supported for this family")
    base = Decimal(rope.number("rope_theta"))
    plain = [float(_DECIMAL.power(base, Decimal(-i / head_dim))) for i in range(0, head_dim, 2)]
    return _SCALINGS[kind](plain, rope, config)


def score_amplitude(config: Config) -> float:
    """DeepSeek's further factor on queries and on keys, turned or not."""
    rope = Config(config.get("rope_parameters", {}))
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1
    return _amplitude(rope.number("factor"), rope.number("mscale_all_dim"))


def _amplitude(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * _log(max(factor, 1))


def _log(x: float) -> float:
    return float(_DECIMAL.ln(Decimal(x)))


def _blend(frequency: float, factor: float, stretched: float) -> float:
    """The frequency itself where `stretched` is 0 or less, and `factor` times slower from 1 up."""
    share = min(1.0, max(0.0, stretched))
    return frequency * (1 - share) + frequency / factor * share


def _default(plain: list[float], rope: Config, config: Config) -> Rotary:
    return Rotary(tuple(plain))


def _linear(plain: list[float], rope: Config, config: Config) -> Rotary:
    return Rotary(tuple(frequency / rope.number("factor") for frequency in plain))


def _llama3(plain: list[float], rope: Config, config: Config) -> Rotary:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    trained = rope.count("original_max_position_embeddings")

    def stretched(frequency: float) -> float:
        turns = trained * frequency / math.tau
        return (high - turns) / (high - low) if high > low else float(turns < low)

    return Rotary(tuple(_blend(f, rope.number("factor"), stretched(f)) for f in plain))


def _yarn(plain: list[float], rope: Config, config: Config) -> Rotary:
    trained = rope.count("original_max_position_embeddings")
    factor = rope.number("factor", config.count("max_position_embeddings") / trained)

    def pair_making(turns: float) -> float:
        return len(plain) * _log(trained / (turns * math.tau)) / _log(rope.number("rope_theta"))

    first = pair_making(rope.number("beta_fast", 32))
    last = pair_making(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    ramp = (last - first) or 0.001
    suggested = _amplitude(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        own, shared = (_amplitude(factor, rope.number(key)) for key in ("mscale", "mscale_all_dim"))
        suggested = own / shared
    return Rotary(
        tuple(_blend(f, factor, (pair - first) / ramp) for pair, f in enumerate(plain)),
        rope.number("attention_factor", suggested),
    )


_SCALINGS: dict[str, Callable[[list[float], Config, Config], Rotary]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
