"""A mixture's kernels on a GPU, which read the routing where it lies."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from outsize._native import Routing
from outsize.kernels.reference.fused import FusedKernels
from outsize.kernels.types import Choices, ElementwiseFunction, ExpertTable, Grouping, Matrix


class ExpertKernels(FusedKernels):
    """Routing, the experts' MLPs, and the sum of their results."""

    def route(self, logits: Tensor, rule: Routing, per_expert: int, choices: Choices) -> None:
        """Fills `choices`, by the rule of csrc/routing.h."""
        logits, given = logits.tensor_split([rule.experts], 1)
        vector = self._floats(per_expert, rule.experts) if per_expert else None
        scores, merits = logits.softmax(1), logits
        if rule.groups:
            scores = functional.softplus(logits).sqrt() if rule.root_softplus else logits.sigmoid()
            merits = scores + (0 if vector is None else vector)
            by_group = merits.view(len(logits), rule.groups, -1)
            dropped = _descending(by_group.topk(2).values.sum(2))[:, rule.top_groups :]
            by_group[torch.arange(len(logits))[:, None], dropped] = -torch.inf
        chosen = _descending(merits)[:, : rule.top_k]
        if rule.hashed:
            chosen = given.where((given >= 0) & (given < rule.experts), 0).long()
        weights = scores.gather(1, chosen)
        total = weights.sum(1, keepdim=True) + 1e-20 if rule.normalise else 1
        scale = rule.scale if rule.groups or vector is None else vector[chosen]
        choices.weights.copy_(weights / total * scale)
        choices.chosen.copy_(chosen)
        group(choices, rule.experts)

    def grouped_mlp(
        self,
        x: Tensor,
        prepared: int,
        grouping: Grouping,
        experts: ExpertTable,
        function: ElementwiseFunction,
        buffers: Sequence[Tensor],
    ) -> None:
        """down(function(gate(x), up(x))) for each tile's rows. `x` is in token order, and
        `prepared` for the gates. `buffers` have grouped rows: the first two are scratch, as wide
        as a gate has rows and that in whole groups, and the last gets the results."""
        for expert, first, end in grouping.tiles.tolist():
            if first < end:
                row, rows = experts.addresses[expert].tolist(), grouping.sources[first:end]
                gate, up, down = (
                    like._replace(bias=row[start], slabs=row[start + 1 : stop])
                    for like, (start, stop) in zip(
                        experts.matrices, pairwise(experts.starts), strict=True
                    )
                )
                gates, ups = (self._times(x[rows], each) for each in (gate, up))
                self.elementwise(function, gates, ups, ups)
                buffers[2][first:end] = self._times(ups, down)

    def add_combined(
        self, grouped: Tensor, places: Tensor, weights: Tensor, factor: float | None, out: Tensor
    ) -> None:
        """`combine` for a `Choices`. With a `factor`, so many times the sum is added to `out`."""
        rows = grouped.view(places.numel(), -1)[places.view_as(weights)]
        total = (rows * weights[..., None]).sum(1)
        out.copy_(total if factor is None else out + factor * total)

    def _times(self, x: Tensor, matrix: Matrix) -> Tensor:
        room = x.new_empty(matrix.format.prepared_bytes(*x.shape), dtype=torch.uint8)
        self.prepare(x, matrix.format, room.data_ptr())
        self.matmul(x, room.data_ptr(), [(matrix, out := x.new_empty(len(x), matrix.rows))])
        return out


def group(choices: Choices, experts: int) -> None:
    """Fills in all that follows from `chosen`."""
    _, chosen, places, (sources, tiles, size) = choices
    flat = chosen.flatten().cpu()
    order = torch.arange(len(flat)) if size == 1 else flat.argsort(stable=True)
    places.view(-1).copy_(order.argsort())
    sources.copy_(order // chosen.shape[1])
    if size == 1:
        tiles.copy_(torch.stack([flat, order, order + 1], 1))
        return
    starts, records = [0, *flat.bincount(minlength=experts).cumsum(0).tolist()], []
    for expert, (start, end) in enumerate(pairwise(starts)):
        count = end - start if len(tiles) == len(flat) else end // size - start // size + 1
        rows = range(start, start + count * size, size)
        records += [(expert, row, min(row + size, end)) for row in rows]
    tiles.copy_(torch.tensor(records))


def _descending(x: Tensor) -> Tensor:
    return x.argsort(dim=1, descending=True, stable=True)
