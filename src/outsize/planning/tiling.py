"""Chooses how context parallelism cuts attention into tiles."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from outsize._native import SEGMENT_TOKENS
from outsize.memory.kv import EntryCache
from outsize.ops.context_parallel import Tiling
from outsize.ops.tracing import Trace
from outsize.system.sizes import ceil_div, round_up

# How many blocks of the longest prompt a column may keep. More spread the work more evenly, but a
# query's sums travel once for each.
BLOCKS_PER_COLUMN = 1, 2, 4


class AttentionCosts(NamedTuple):
    """What a token brings to all of a model's dense attention."""

    query_bytes: int
    kv_bytes: int
    sum_bytes: int
    operations: int  # For each position that it sees.

    @classmethod
    def of(cls, traces: Sequence[Trace]) -> "AttentionCosts":
        floats = [each for trace in traces for each in trace.attention_floats]
        counts = (pair for trace in traces for pair in trace.attention_operations.items())
        operations = sum(count for cache, count in counts if not isinstance(cache, EntryCache))
        queries, kv, sums = (4 * sum(each[part] for each in floats) for part in range(3))
        return cls(queries, kv, sums, operations)

    def moved_bytes(self, tiling: Tiling, tokens: int) -> int:
        """The most that all ranks send for a prompt. With one column, that is what a ring does."""
        if tiling.columns == 1:
            return tokens * self.kv_bytes * (tiling.rows - 1)
        each = self.kv_bytes * tiling.rows + self.query_bytes * (tiling.columns - 1)
        blocks_seen = sum(tokens - start for start in range(0, tokens, tiling.block))
        return tokens * each + blocks_seen * self.sum_bytes

    def seconds(
        self, tiling: Tiling, tokens: int, operation_rate: float, link_rate: float
    ) -> float:
        """A prompt comes in steps, and in each the first column has the most keys."""
        rounds, rest = np.divmod(np.linspace(0, tokens, 257), tiling.block * tiling.columns)
        keys = float(np.mean(rounds * tiling.block + np.minimum(rest, tiling.block)))
        sending = self.moved_bytes(tiling, tokens) / (tiling.rows * tiling.columns) / link_rate
        return tokens / tiling.rows * keys * self.operations / operation_rate + sending


def choose_tiling(
    costs: AttentionCosts, ranks: int, tokens: int, operation_rate: float, link_rate: float
) -> Tiling:
    """The fastest for a prompt of that length, among those that move no more than a ring. A shorter
    prompt's queries see fewer blocks, so that holds for it too."""
    most = costs.moved_bytes(Tiling(ranks), tokens)
    modest = (each for each in tilings(ranks, tokens) if costs.moved_bytes(each, tokens) <= most)
    return min(modest, key=lambda each: costs.seconds(each, tokens, operation_rate, link_rate))


def tilings(ranks: int, tokens: int) -> Iterator[Tiling]:
    yield Tiling(ranks)
    for columns in (n for n in range(2, ranks + 1) if ranks % n == 0):
        for blocks in BLOCKS_PER_COLUMN:
            block = round_up(ceil_div(tokens, columns * blocks), SEGMENT_TOKENS)
            yield Tiling(ranks // columns, columns, block)
