"""The shapes of the kernels' tiles. None changes a result's bits.

They were chosen from the compiled code, for wide loads and few spilled registers.
"""

from typing import NamedTuple

from outsize.system.sizes import KIB, ceil_div


class Card(NamedTuple):
    """What tiles must fit. The defaults are the least of any GPU that is supported."""

    shared_bytes: int = 64 * KIB
    multiprocessors: int = 32


class MatmulTile(NamedTuple):
    """The part of a matmul that one program does, and how it is compiled."""

    rows: int
    tokens: int
    unroll: int  # Runs of 64 columns in one turn of the loop.
    warps: int
    stages: int


class AttentionTile(NamedTuple):
    """The part of attention that one program does, and how it is compiled."""

    queries: int
    warps: int
    stages: int
    splits: int  # Programs that share out a tile's segments, or 0.


def matmul_tile(card: Card, kind: str, tokens: int) -> MatmulTile:
    """Hopper changes to another instruction below 64 rows, which might round differently."""
    if kind == "f32":
        return MatmulTile(64, 16 if tokens <= 32 else 64, 1, 4, 1)
    if tokens <= 16:
        return MatmulTile(64, 16, 2, 4, _stages(card))
    if tokens <= 128:
        return MatmulTile(64, 64, 1, 4, _stages(card))
    return MatmulTile(128, 128, 1, 8, _stages(card) - 1)


def attention_tile(card: Card, kind: str, key_dim: int, programs: int) -> AttentionTile:
    """`programs` is how many there would be without splits."""
    idle = programs < card.multiprocessors
    splits = ceil_div(2 * card.multiprocessors, programs) if idle else 0
    if kind == "f32":
        return AttentionTile(16, 4, 1, splits)
    stages = _stages(card) - 1 if key_dim <= 128 else 1
    return AttentionTile(64, 4, stages, splits)


def _stages(card: Card) -> int:
    """How many tiles of 16-bit operands may be on their way at once."""
    return 4 if card.shared_bytes >= 160 * KIB else 3 if card.shared_bytes >= 96 * KIB else 2
