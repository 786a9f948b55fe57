"""What the kernels of sparse attention take. csrc/kernels/sparse_args.h is the CPU's form."""

from typing import NamedTuple

from torch import Tensor

from outsize._native import STATE_LAG

INDEX_ENTRIES = 8192  # A GPU's indexer scores so many entries at a time,
BLOCK_ENTRIES = 64  # and its attention takes a softmax over so many.


class PoolShape(NamedTuple):
    """How groups of `ratio` tokens become entries of `width` columns.

    A token's row is `parts` runs of values, and then as many gates if it is `gated`. An entry takes
    the last run from its own group, and those before from earlier groups.
    """

    width: int
    ratio: int
    parts: int = 1
    gated: bool = False

    @property
    def columns(self) -> int:
        return self.width * self.parts * (1 + self.gated)

    @property
    def reach(self) -> int:
        return self.ratio * self.parts


class Selection(NamedTuple):
    """Each token's choices as floats, in ascending order and padded with -1. Choice c is the `span`
    entries from c * span on. Without `chosen`, a token sees every entry."""

    chosen: Tensor | None = None
    span: int = 1

    def of(self, rows: slice) -> "Selection":
        return self if self.chosen is None else Selection(self.chosen[rows], self.span)


class SparseQueries(NamedTuple):
    """Queries, and their running sums: the result, and each one's reference score and total.

    Several calls may share one softmax. Only the first is `fresh`, and only the last `finishes`.
    """

    q: Tensor
    out: Tensor
    softmax: Tensor
    scale: float
    sinks: int = 0
    fresh: bool = True
    finishes: bool = True
    # If later calls have more of the same cache, a GPU needs room for BLOCK_ENTRIES of its entries.
    pending: Tensor | None = None

    @property
    def heads(self) -> int:
        return self.softmax.shape[1] // 2

    def of(self, rows: slice) -> "SparseQueries":
        own = self._replace(q=self.q[rows], out=self.out[rows], softmax=self.softmax[rows])
        return own if self.pending is None else own._replace(pending=self.pending[rows])


class Ranking(NamedTuple):
    """An indexer's queries and its heads' weights, if any, and each token's best entries so far.

    If `chosen` has a column more than `top_k`, the group that is not yet whole is chosen too.
    `scores` begin with those of the choices, and on a GPU have room for INDEX_ENTRIES more.
    """

    q: Tensor
    weights: Tensor | None
    chosen: Tensor
    scores: Tensor
    top_k: int

    def of(self, rows: slice) -> "Ranking":
        weights = None if self.weights is None else self.weights[rows]
        return Ranking(self.q[rows], weights, self.chosen[rows], self.scores[rows], self.top_k)


def ring_slots(reach: int) -> int:
    """The rows that a state keeps, if a token sees `reach` of them and steps may be taken back."""
    return reach - 1 + STATE_LAG
