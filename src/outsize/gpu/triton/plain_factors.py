"""The products of an adapter's factors that lie as plain rows of floats, as those on experts do."""

import triton.language as tl

from outsize.gpu.triton.lines import at
from outsize.gpu.triton.tiles import only_if
from outsize.gpu.triton.variants import unspecialised

ROWS, COLUMNS, DEPTH = tl.constexpr(16), tl.constexpr(64), tl.constexpr(32)


@unspecialised
def product(
    left: tl.int64,
    left_row_step: tl.int32,
    left_depth_step: tl.int32,
    right: tl.int64,
    right_depth_step: tl.int32,
    right_column_step: tl.int32,
    out: tl.int64,
    rows: tl.int32,
    columns: tl.int32,
    depth: tl.int32,
    scale: tl.float32,
    fresh: tl.int32,
):
    """out += scale * left @ right, in fp32. It has one tile, so no result depends on the rows."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        k = (start + tl.arange(0, DEPTH)).to(tl.int64)
        lefts = at(left, tl.float32) + row * left_row_step + k[None, :] * left_depth_step
        rights = at(right, tl.float32) + k[:, None] * right_depth_step + column * right_column_step
        x = tl.load(lefts, (row < rows) & (k < depth)[None, :], 0)
        y = tl.load(rights, (k < depth)[:, None] & (column < columns), 0)
        sums = tl.dot(x, y, sums, input_precision="ieee")
    results = at(out, tl.float32) + row * columns + column
    written = (row < rows) & (column < columns)
    tl.store(results, tl.load(results, only_if(fresh == 0, written), 0) + scale * sums, written)
