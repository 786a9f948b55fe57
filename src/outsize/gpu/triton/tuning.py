"""The shapes of the kernels' tiles. None changes a result's bits.

The defaults come from the compiled code and from an H100. `outsize tune` finds a card's own.
"""

from itertools import product
from typing import NamedTuple

from outsize.kernels.types import TILE_TOKENS
from outsize.system.sizes import KIB, ceil_div


class Card(NamedTuple):
    """What tiles must fit. The defaults are the least of any GPU that is supported."""

    shared_bytes: int = 64 * KIB
    multiprocessors: int = 32
    dependent_launch: bool = False


class MatmulShape(NamedTuple):
    """What the choice of a matmul's tile depends on."""

    format: str
    rows: int  # Of all its matrices, or of one expert's, up to MANY_ROWS.
    columns: int
    tokens: int  # One of TILE_TOKENS.
    gated: bool
    grouped: bool


class MatmulTile(NamedTuple):
    """The part of a matmul that one program does, and how it is compiled."""

    rows: int
    tokens: int
    unroll: int  # Runs of 64 columns in one turn of the loop.
    warps: int
    stages: int
    flipped: bool = False  # Whether the weights are the right operand.


Tiles = dict[MatmulShape, MatmulTile]


class AttentionTile(NamedTuple):
    """The part of attention that one program does, and how it is compiled."""

    queries: int
    warps: int
    stages: int
    splits: int  # Programs that share out a tile's segments, or 0.


def token_class(tokens: int) -> int:
    return next((each for each in TILE_TOKENS if tokens <= each), TILE_TOKENS[-1])


def matmul_tile(card: Card, kind: str, shape: MatmulShape) -> MatmulTile:
    tokens = shape.tokens
    if kind == "f32":
        return MatmulTile(64, tokens if shape.grouped else min(tokens, 64), 1, 4, 1)
    if tokens == 16:
        return MatmulTile(64, 16, 2, 4, _stages(card))
    if tokens == 64:
        return MatmulTile(64, 64, 1, 4, _stages(card))
    # An A100 has room for a turn twice as long in bf16, which halves the loop's own cost.
    longer = shape.format == "bf16" and _stages(card) == 4 and not card.dependent_launch
    return MatmulTile(128, 128, 1 + longer, 8, _stages(card) - 1)


def candidates(shape: MatmulShape) -> list[MatmulTile]:
    """The tiles worth trying, likeliest first."""
    if shape.tokens == 16:
        forms = [(32, 4, True), (64, 8, True), (64, 4, True), (64, 4, False), (16, 2, True)]
        found = [
            MatmulTile(rows, 16, unroll, warps, stages, flipped)
            for (unroll, stages), (rows, warps, flipped) in product([(4, 3), (4, 5), (2, 4)], forms)
        ]
    else:
        forms = [(128, 8, False), (64, 4, False), (128, 4, False), (32, 4, True)]
        sizes = [shape.tokens] if shape.grouped else [shape.tokens, shape.tokens // 2]
        found = [
            MatmulTile(rows, tokens, unroll, warps, stages, flipped)
            for (unroll, stages), tokens, (rows, warps, flipped) in product(
                [(1, 3), (1, 4), (2, 3)], sizes, forms
            )
            if rows * tokens <= 128 * 32 * warps and (tokens <= 64 or not flipped)
        ]
    return [tile for tile in found if suits(shape, tile)]


def suits(shape: MatmulShape, tile: MatmulTile) -> bool:
    """A gated result is prepared in whole groups, and an expert's tokens are already in tiles."""
    enough_rows = tile.rows >= (64 if shape.gated else 32 if shape.grouped else 16)
    return enough_rows and (tile.tokens == shape.tokens or not shape.grouped)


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
