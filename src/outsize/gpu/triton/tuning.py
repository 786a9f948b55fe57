"""The shapes of the kernels' tiles."""

from typing import NamedTuple

from outsize.formats.layouts import Format


class Card(NamedTuple):
    """What tiles must fit. The defaults are the least of any GPU that is supported."""

    shared_bytes: int = 64 << 10
    multiprocessors: int = 32


class MatmulTile(NamedTuple):
    rows: int
    tokens: int
    unroll: int
    warps: int
    stages: int
    together: bool = False
    frag: bool = False


class AttentionTile(NamedTuple):
    queries: int
    warps: int
    stages: int
    splits: int = 0


class Tuning:
    def __init__(self, card: Card, kind: str) -> None:
        self.card, self.kind = card, kind

    def chains(self, format: Format, columns: int) -> int:
        return 1

    def matmul(self, format: Format, rows: int, tokens: int, chains: int) -> MatmulTile:
        if self.kind == "f32":
            return MatmulTile(64, 16 if tokens <= 32 else 64, 1, 4, 1)
        if tokens <= 16:
            return MatmulTile(64, 16, 2, 4, 4)
        if tokens <= 128:
            return MatmulTile(64, 64, 1, 4, 4)
        return MatmulTile(128, 128, 1, 8, 3)

    def attention(self, kind: str, key_dim: int, queries: int, programs: int) -> AttentionTile:
        splits = -(-2 * self.card.multiprocessors // programs) * (
            programs < self.card.multiprocessors
        )
        if kind == "f32":
            return AttentionTile(16, 4, 1, splits)
        return AttentionTile(64, 4, 3 if key_dim <= 256 else 1, splits)
