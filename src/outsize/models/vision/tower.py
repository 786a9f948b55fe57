"""What the runtime sees of a vision tower: a model from a picture's patches to embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from outsize.memory.stack import Stack
from outsize.models.model import Block, Model, Sizing, Weights
from outsize.ops.batch import Batch, Grid, Segment
from outsize.ops.interface import Ops
from outsize.ops.tracing import Trace


class Tile(NamedTuple):
    """A part of a picture that is encoded alone, as `rows` by `columns` tokens. A token is a square
    of `merge` by `merge` patches. Those are consecutive, so merging them moves nothing."""

    rows: int
    columns: int
    merge: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def patches(self) -> int:
        return self.tokens * self.merge**2

    @property
    def grid(self) -> Grid:
        """That of its patches."""
        return Grid(0, self.rows * self.merge, self.columns * self.merge, self.merge)


@dataclass(frozen=True, eq=False)
class Tower(Model):
    """A vision encoder with its projector, which takes one tile at a time and caches nothing.

    Its inputs are patches of `hidden_size` columns, which `expand` embeds. For each token's patches
    `head` gives a row of `vocab_size` columns, which is an embedding for the language model.
    """

    merge: int

    @classmethod
    def of(
        cls,
        weights: Weights,
        expand: Callable[[Ops, Tensor, Batch], Tensor],
        blocks: Sequence[Block],
        head: Callable[[Ops, Tensor], Tensor],
        widths: tuple[int, int, int],
        largest: Tile,
    ) -> "Tower":
        """`widths` are those of a patch, of the blocks and of the result."""
        return cls(
            embed=_no_tokens,
            blocks=blocks,
            head=head,
            weights=weights.declared,
            tied={},
            hidden_size=widths[0],
            vocab_size=widths[2],
            context=largest.patches,
            stacks=weights.stacks,
            moe_layers=(),
            alternatives=weights.alternatives,
            residual_size=widths[1],
            expand=expand,
            collapse=head,
            unembed=lambda ops, rows: rows,
            merge=largest.merge,
        )

    @property
    def merged(self) -> int:
        return self.merge**2

    @cached_property
    def sizing(self) -> Sizing:
        return self.trace(Tile(1, 1, self.merge))

    def batch(self, tile: Tile) -> Batch:
        return Batch([Segment([0] * tile.patches, 0, range(tile.patches), grids=[tile.grid])])

    def trace(self, tile: Tile) -> Sizing:
        """What a whole tile takes in each part, beside that part's input."""
        sizing, batch = Sizing(Trace(), [Trace() for _ in self.blocks], Trace()), self.batch(tile)
        patches = Trace().take(tile.patches, self.hidden_size)
        hidden = self.expand(sizing.embedding, patches, batch)
        for block, ops in zip(self.blocks, sizing.blocks, strict=True):
            block(ops, hidden, batch)
        self.head(sizing.head, hidden)
        return sizing


def _no_tokens(ops: Ops, batch: Batch) -> Tensor:
    raise TypeError("A tower is given patches, and has no tokens.")


def also_under(weights: Weights, prefix: str, *others: str) -> None:
    """Says that a checkpoint may have one of the `others` in place of a `prefix` of names."""
    stacked = {part for stack in weights.stacks.values() for part in stack.parts}
    alone = {w.name: Stack(w.shape, [w]) for w in weights.declared if w not in stacked}
    for name, stack in (alone | weights.stacks).items():
        if name.startswith(prefix):
            weights.alternatives |= {other + name.removeprefix(prefix): stack for other in others}
