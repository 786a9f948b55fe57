"""Rotary frequencies and their scalings: linear, Llama 3's, YaRN (Peng et al., 2023), and LongRoPE
(Ding et al., 2024).

Powers and logarithms are taken in decimal arithmetic, which, unlike libm, is the same everywhere.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from decimal import Context, Decimal
from functools import lru_cache

from outsize.models.config import Config, invalid
from outsize.ops.layers import Rotary

_DECIMAL = Context(prec=24)
_MULTIMODAL = "qwen3_5", "qwen4"  # The families whose RoPE has three axes.
_TRAINED = "original_max_position_embeddings"


def build_rotary(config: Config, head_dim: int, partial: bool = False) -> Rotary:
    rope = Config(config.get("rope_parameters", {}))
    kind = rope.get("rope_type", "default")
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise invalid(f"the RoPE type {kind!r} is not one of {', '.join(_SCALINGS)}")
    if kind == "proportional":  # Its frequencies are those of a whole head.
        return _proportional(list(_plain(rope.number("rope_theta"), head_dim)), rope, config)
    if (share := rope.number("partial_rotary_factor", 1)) != 1 and not partial:
        raise invalid("partial_rotary_factor is not supported for this family")
    if share > 1 or (head_dim := int(head_dim * share)) % 2 or not head_dim:
        raise invalid("partial_rotary_factor must leave an even part of each head")
    rotary = _SCALINGS[kind](list(_plain(rope.number("rope_theta"), head_dim)), rope, config)
    if not str(config.get("model_type")).startswith(_MULTIMODAL):
        return rotary
    return replace(rotary, axes=_axes(rope.get("mrope_section", [11, 11, 10]), head_dim // 2))


def _axes(sections: object, pairs: int) -> tuple[int, ...]:
    """Time, rows and columns take turns. Time has those that are left."""
    if not isinstance(sections, list) or [type(each) for each in sections] != [int] * 3:
        raise invalid("mrope_section must be a list of three whole numbers")
    return tuple(pair % 3 * (pair // 3 < sections[pair % 3]) for pair in range(pairs))


@lru_cache(16)
def _plain(theta: float, head_dim: int) -> tuple[float, ...]:
    """The frequencies before any scaling. Exact powers are slow, and every layer may ask."""
    powers = (Decimal(-i / head_dim) for i in range(0, head_dim, 2))
    return tuple(float(_DECIMAL.power(Decimal(theta), power)) for power in powers)


def for_context(config: Config, longest: int | None) -> Config:
    """LongRoPE has one table for the context that was first trained, and one for longer ones.
    `transformers` changes over as a sequence grows, which would make its keys depend on its length.
    So the `longest` context chooses, and unless it is given the model keeps to the first."""
    rope = Config(config.get("rope_parameters", {}))
    if rope.get("rope_type") != "longrope" or rope.get("short_factor") == rope.get("long_factor"):
        return config
    trained, most = rope.count(_TRAINED), config.count("max_position_embeddings")
    if longest and longest > trained:
        return config
    own = {**rope.values, "factor": rope.number("factor", most / trained)}
    return Config(
        {**config.values, "rope_parameters": own, "max_position_embeddings": min(trained, most)}
    )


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


def _proportional(plain: list[float], rope: Config, config: Config) -> Rotary:
    """Only the fastest pairs turn."""
    if (share := rope.number("partial_rotary_factor", 1)) > 1:
        raise invalid("partial_rotary_factor must be at most 1")
    turned, factor = int(share * len(plain)), rope.number("factor", 1)
    return Rotary(tuple(f / factor if pair < turned else 0.0 for pair, f in enumerate(plain)))


def _llama3(plain: list[float], rope: Config, config: Config) -> Rotary:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    trained = rope.count(_TRAINED)

    def stretched(frequency: float) -> float:
        turns = trained * frequency / math.tau
        return (high - turns) / (high - low) if high > low else float(turns < low)

    return Rotary(tuple(_blend(f, rope.number("factor"), stretched(f)) for f in plain))


def _yarn(plain: list[float], rope: Config, config: Config) -> Rotary:
    trained = rope.count(_TRAINED)
    factor = rope.number("factor", config.count("max_position_embeddings") / trained)

    if rope.number("rope_theta") == 1:
        raise invalid("rope_theta cannot be 1 with yarn")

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


def _longrope(plain: list[float], rope: Config, config: Config) -> Rotary:
    trained, most = rope.count(_TRAINED), config.count("max_position_embeddings")
    key, factor = (
        "long_factor" if most > trained else "short_factor",
        rope.number("factor", most / trained),
    )
    if not isinstance(factors := rope.get(key), list) or len(factors) != len(plain):
        raise invalid(f"{key} must be a list of {len(plain)} numbers")
    suggested = math.sqrt(1 + _log(max(factor, 1)) / _log(max(trained, 2)))
    return Rotary(
        tuple(f / Config({key: own}).number(key) for f, own in zip(plain, factors, strict=True)),
        rope.number("attention_factor", suggested),
    )


_SCALINGS: dict[str, Callable[[list[float], Config, Config], Rotary]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
