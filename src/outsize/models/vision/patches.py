"""What towers share in embedding patches and in merging them."""

import numpy as np
from torch import Tensor

from outsize.memory.stack import Stack
from outsize.memory.weight import Weight
from outsize.models.model import Weights
from outsize.ops.batch import Batch, Grid, Segment
from outsize.ops.interface import Ops
from outsize.ops.layers import Linear


def places(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each patch."""
    _, rows, columns, merge = grid
    down, across, row, column = np.indices([rows // merge, columns // merge, merge, merge])
    return (down * merge + row).ravel(), (across * merge + column).ravel()


def grid_of(batch: Batch) -> Grid:
    ((grid,),) = (segment.grids for segment in batch.segments)
    return grid


def look_up(ops: Ops, table: Weight, rows: np.ndarray) -> Tensor:
    return ops.embed(table, Batch([Segment(rows.tolist(), 0, range(len(rows)))]))


def side_by_side(hidden: Tensor, merge: int) -> Tensor:
    """A row for each token, with all its patches. A GPU must not have prepared `hidden`."""
    return hidden.view(-1, merge**2 * hidden.shape[1])


def patch_embedding(weights: Weights, name: str, width: int, *kernel: int) -> Linear:
    """A convolution whose stride is its size, which is a linear layer on patches."""
    layer = weights.linear(name, width, int(np.prod(kernel)), bias=True)
    weights.stacks[layer.weight.name] = Stack((width, *kernel), [layer.weight])
    return layer
