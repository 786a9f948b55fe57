"""Qwen 4's embeddings of n-grams: each head hashes a token and those before it to a table's row."""

from functools import lru_cache
from itertools import accumulate, count, islice
from math import isqrt

import numpy as np

from outsize.memory.stack import Stack
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.model import Weights
from outsize.ops.batch import PREVIOUS_TOKENS, Batch
from outsize.ops.lookup import Table
from outsize.system.sizes import ceil_div, round_up

MAX_ROWS = (1 << 31) - 1  # In one tensor.
_MAX_HEADS = 1024  # Of all layers together, since each takes a search for a prime.
_WORD, _GOLDEN = 1 << 64, 0x9E3779B97F4A7C15
_SEEDS_APART = 10007  # From one layer's to the next's.


class NgramHash:
    """Mixes the last 2, 3 and more tokens, with a multiplier for each. Every length has as many
    heads, and a head takes the remainder by its own number of rows. The `end` of a text hides the
    tokens before it, and stands for them."""

    def __init__(self, multipliers: list[int], sizes: list[int], end: int) -> None:
        self.multipliers, self.sizes, self.offsets = multipliers, sizes, [0, *accumulate(sizes)]
        self._reach, self.end = len(multipliers) - 1, end
        self._sizes = np.reshape(sizes, (self._reach, -1))
        self._offsets = np.reshape(self.offsets[:-1], (self._reach, -1))

    def __call__(self, batch: Batch) -> np.ndarray:
        reach, texts, places = self._reach, list[int](), list[int]()
        for segment in batch.segments:
            assert len(segment.previous) >= min(reach, segment.start)
            texts += ([self.end] * reach + list(segment.previous))[-reach:]
            places += range(len(texts), len(texts) + len(segment.token_ids))
            texts += segment.token_ids
        grams = np.array(texts, np.int64)[np.subtract.outer(places, np.arange(reach + 1))]
        earlier = grams[:, 1:]
        earlier[np.logical_or.accumulate(earlier == self.end, axis=1)] = self.end
        mixed = np.bitwise_xor.accumulate(grams * self.multipliers, axis=1)[:, 1:, None]
        return np.asarray(mixed % self._sizes + self._offsets)


def build_ngram_table(config: Config, weights: Weights, name: str, number: int) -> Table:
    """That of the layer which has `number` others with a table before it."""
    hashing = _hashing(config, number)
    columns, rest = divmod(config.count("ple_embed_dim"), heads := len(hashing.sizes))
    if rest:
        raise invalid("ple_embed_dim must be a multiple of the heads of all n-grams")
    rows = round_up(hashing.offsets[-1], config.count("make_ngram_vocab_size_divisible_by"))
    rows = config.count("ple_table_rows", rows, MAX_ROWS * heads)
    each = ceil_div(rows, config.count("split_ngram_parts", limit=4096))
    if rows < hashing.offsets[-1] or each > MAX_ROWS:
        raise invalid(f"the n-gram table needs its heads' rows, in parts of at most {MAX_ROWS:,}")
    heights = [min(each, rows - first) for first in range(0, rows, each)]
    parts = [
        weights.declare(f"{name}.ngram_embedding.shard_{n}.weight", Role.TABLE, height, columns)
        for n, height in enumerate(heights)
    ]
    weights.alternatives[f"{name}.ngram_embedding.weight"] = Stack((rows, columns), parts, heights)
    constants = {
        "layer_multipliers": hashing.multipliers,
        "ngram_heads_vocab_sizes": hashing.sizes,
        "ngram_heads_offsets": hashing.offsets[:-1],
    }
    weights.stacks |= {f"{name}.{key}": Stack.constant(x) for key, x in constants.items()}
    return Table(parts, columns, hashing, heads)


def _hashing(config: Config, number: int) -> NgramHash:
    """Its constants follow from the config's seed and sizes, unless that lists them."""
    length = config.count("ngram_size", limit=PREVIOUS_TOKENS + 1)
    heads = (length - 1) * config.count("heads_per_ngram")
    if not 0 < heads * (number + 1) <= _MAX_HEADS:
        raise invalid(f"ngram_size must be at least 2, with at most {_MAX_HEADS:,} heads in all")
    ends = config.get("ple_eos_token_id", config.get("eos_token_id"))
    end, seed = ends[0] if isinstance(ends, list) and ends else ends, config.get("seed")
    if type(end) is not int or not 0 <= end < config.count("vocab_size") or type(seed) is not int:
        raise invalid("n-grams need a whole seed, and an eos_token_id within the vocabulary")

    def listed(key: str, each: int, limit: int) -> list[int] | None:
        if (values := config.get(key)) is None:
            return None
        own = values[number * each :][:each] if isinstance(values, list) else []
        if len(own) < each or any(type(x) is not int or not 0 < x <= limit for x in own):
            raise invalid(f"{key} must list {each} numbers from 1 to {limit:,} for each table")
        return own

    # A multiplier is odd, and its product with any token fits 63 bits.
    choices = (_WORD // 2 - 1) // config.count("vocab_size") // 2
    draws = (_splitmix(seed + _SEEDS_APART * number, step) for step in range(length))
    multipliers = listed("ple_layer_multipliers", length, _WORD // 2 - 1)
    sizes = listed("ple_head_vocab_sizes", heads, MAX_ROWS)
    if not sizes:
        least = config.count("ngram_vocab_size_base", limit=MAX_ROWS // 2)
        sizes = _primes(least, (number + 1) * heads)[-heads:]
    return NgramHash(multipliers or [2 * (x % choices) + 1 for x in draws], sizes, end)


def _splitmix(seed: int, step: int) -> int:
    """SplitMix64's result (Steele, Lea and Flood, 2014), after `step` + 1 earlier ones."""
    x = (seed + (step + 2) * _GOLDEN) % _WORD
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        x = (x ^ x >> shift) * factor % _WORD
    return x


@lru_cache(16)
def _primes(least: int, wanted: int) -> list[int]:
    found = (n for n in count(max(least, 2)) if (n % np.arange(2, isqrt(n) + 1)).all())
    return list(islice(found, wanted))
