"""The shapes of the kernels' tiles. None changes a result's bits.

The defaults come from the compiled code and from an H100. `outsize tune` finds a card's own.
"""

from itertools import product
from typing import NamedTuple

from outsize.formats.layouts import FORMATS
from outsize.system.sizes import KIB, ceil_div


class Card(NamedTuple):
    """What tiles must fit. The defaults are the least of any GPU that is supported."""

    shared_bytes: int = 64 * KIB
    multiprocessors: int = 32
    capability: int = 0  # NVIDIA's major one.

    @property
    def has_warpgroups(self) -> bool:
        """Whether four warps multiply 64 rows together, as on Hopper."""
        return 9 <= self.capability <= 11


class MatmulShape(NamedTuple):
    """What the choice of a matmul's tile depends on."""

    formats: str  # One name, or two with a "+".
    rows: int  # Of all its matrices, or of one expert's, up to `many_rows`.
    columns: int
    tokens: int  # One of TOKEN_CLASSES, or for experts of EXPERT_TILE_TOKENS.
    prepared: bool  # Or its input is in fp32.
    gated: bool
    grouped: bool = False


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


def matmul_tile(card: Card, kind: str, shape: MatmulShape) -> MatmulTile:
    """The default. Every one takes the same instruction on a card, with the weights on the left,
    since only `outsize tune` can show that another rounds alike. On Hopper that takes 64 rows."""
    tokens, large = min(shape.tokens, 128), card.shared_bytes >= 160 * KIB
    if kind == "f32":
        return MatmulTile(64, tokens if shape.grouped else min(tokens, 64), 1, 4, 1)
    bits = max(FORMATS[name].bits for name in shape.formats.split("+"))
    rows, unroll = 64, 1
    if tokens == 16:  # Half the rows if that puts more multiprocessors to work.
        narrow = shape.rows < 64 * card.multiprocessors and not (shape.gated or shape.grouped)
        rows, unroll = 32 if narrow and not card.has_warpgroups else 64, 2 if bits >= 8 else 4
    elif tokens == 128 and card.has_warpgroups:  # Twice the tokens halve the unpacking for each.
        rows, tokens = 128, 256 if shape.prepared and min(shape.tokens, shape.rows) >= 2048 else 128
    elif tokens == 128:  # A longer turn halves the loop's own cost.
        rows, unroll = 128, 1 + (large and bits == 16 and shape.prepared)
    # All but one of the stages are in shared memory at once, and on Hopper that one's input too.
    weights, inputs = 8 * unroll * rows * bits, 64 * unroll * tokens * (2 if shape.prepared else 4)
    room = card.shared_bytes - 24 * KIB - inputs * (card.has_warpgroups or not shape.prepared)
    stages = min(3 if tokens >= 128 else 4, 1 + int(room // (weights + inputs)))
    return MatmulTile(rows, tokens, unroll, rows // 16, max(1, stages))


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
        sizes = {64: [64, 32], 512: [128, 64], 2048: [256, 128]}.get(shape.tokens, [shape.tokens])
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
