"""Products with weights, on tensor cores.

Weights are the left operand and are unpacked in registers, so that any number of tokens takes the
same instruction. One program sums each result, over ascending blocks of columns.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.tiles import (
    DEPTH,
    Q4,
    Q4Z,
    Q8,
    at,
    load_tile,
    only_if,
    operand,
    rotate_groups,
)

TILE_ROWS = tl.constexpr(64)


@triton.jit
def _product(
    slab, rows, wanted, inputs, present, columns, format: tl.constexpr, kind: tl.constexpr
):
    """[rows, tokens], where `inputs` points at each token's columns."""
    sums = tl.zeros((TILE_ROWS, inputs.shape[0]), tl.float32)
    for block in range(tl.cdiv(columns, DEPTH)):
        column = block * DEPTH + tl.arange(0, DEPTH)[:, None]
        x = tl.load(inputs[None, :] + column, present[None, :] & (column < columns), 0)
        tile = load_tile(slab, rows, wanted, block, columns, format)
        sums = tl.dot(operand(tile, kind), operand(x, kind), sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["tokens", "slabs"])
def matmul(
    x: tl.int64,
    x_stride: tl.int32,
    out: tl.int64,
    out_stride: tl.int32,
    tokens: tl.int32,
    sources: tl.int64,
    tiles: tl.int64,
    slabs: tl.int64,
    slab_rows: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    bias: tl.int64,
    scale: tl.float32,
    format: tl.constexpr,
    kind: tl.constexpr,
    tile_tokens: tl.constexpr,
):
    """`slabs` is the address of a table of theirs, or for one slab, its own.

    With `tiles`, each tile of tokens has a record there: its first row of `out`, its end, its
    bias, and then its slabs. `sources` may give the row of `x` for each row of `out`.
    """
    each = tl.cdiv(slab_rows, TILE_ROWS)
    index, tile = tl.program_id(1) // each, tl.program_id(0)
    inner = tl.program_id(1) % each * TILE_ROWS + tl.arange(0, TILE_ROWS)
    row = index * slab_rows + inner
    first, end, slab = tile.to(tl.int64) * tile_tokens, tokens.to(tl.int64), slabs.to(tl.int64)
    bias = bias.to(tl.int64)
    if tiles != 0:
        record = at(tiles, tl.int64) + tile * (3 + tl.cdiv(rows, slab_rows))
        first, end, bias = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        slab = tl.load(record + 3 + index)
    elif rows > slab_rows:
        slab = tl.load(at(slabs, tl.int64) + index)
    token = first + tl.arange(0, tile_tokens)
    present, wanted = token < end, (inner < slab_rows) & (row < rows)
    source = tl.load(at(sources, tl.int32) + token, only_if(sources != 0, present), 0)
    inputs = at(x, tl.float32) + tl.where(sources != 0, source, token) * x_stride
    slab = tl.multiple_of(slab, 16)
    sums = _product(slab, inner, wanted, inputs, present, columns, format, kind)
    sums += tl.load(at(bias, tl.float32) + row, only_if(bias != 0, wanted), 0)[:, None]
    results = at(out, tl.float32) + token[None, :] * out_stride + row[:, None]
    written = wanted[:, None] & present[None, :]
    if scale != 0:
        sums = tl.load(results, written, 0) + scale * sums
    tl.store(results, sums, written)


@triton.jit(do_not_specialize=["tokens", "first_row"])
def per_head(
    narrow: tl.int64,
    wide: tl.int64,
    tokens: tl.int32,
    slab: tl.int64,
    first_row: tl.int32,
    rows: tl.int32,
    heads: tl.int32,
    head_rows: tl.int32,
    columns: tl.int32,
    format: tl.constexpr,
    kind: tl.constexpr,
    transposed: tl.constexpr,
):
    """One slab's share. csrc/heads.h has the layouts."""
    head = first_row // head_rows + tl.program_id(2)
    first = tl.maximum(head * head_rows, first_row)
    end = tl.minimum((head + 1) * head_rows, first_row + rows)
    token = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    present, part = token < tokens, tl.program_id(1)
    narrows = at(narrow, tl.float32) + token * heads * head_rows
    wides = at(wide, tl.float32) + (token * heads + head) * columns
    if transposed:
        column = part * DEPTH + tl.arange(0, DEPTH)[:, None]
        results, written = wides[None, :] + column, present[None, :] & (column < columns)
        sums = tl.load(results, only_if(first > head * head_rows, written), 0)
        for start in range(first, end, TILE_ROWS):
            row = start + tl.arange(0, TILE_ROWS)
            tile = tl.trans(load_tile(slab, row - first_row, row < end, part, columns, format))
            x = tl.load(narrows[None, :] + row[:, None], present[None, :] & (row < end)[:, None], 0)
            sums = tl.dot(operand(tile, kind), operand(x, kind), sums, input_precision="ieee")
        tl.store(results, sums, written)
    else:
        row = first + part * TILE_ROWS + tl.arange(0, TILE_ROWS)
        sums = _product(slab, row - first_row, row < end, wides, present, columns, format, kind)
        tl.store(narrows[None, :] + row[:, None], sums, present[None, :] & (row < end)[:, None])


@triton.jit
def rotate(x: tl.int64, out: tl.int64, columns: tl.int32):
    """What `q8` and `q4` are multiplied by. A row of `out` is padded to whole groups."""
    token, padded = tl.program_id(0).to(tl.int64), tl.cdiv(columns, 32) * 32
    column = tl.program_id(1) * 1024 + tl.arange(0, 1024)[None, :]
    values = tl.load(at(x, tl.float32) + token * columns + column, column < columns, 0)
    tl.store(at(out, tl.float32) + token * padded + column, rotate_groups(values), column < padded)


@triton.jit
def embed(lookups: tl.int64, out: tl.int64, columns: tl.int32, format: tl.constexpr):
    """Each lookup is a slab's address, a row of that, and the row of `out` that gets it."""
    record, block = at(lookups, tl.int64) + 3 * tl.program_id(0), tl.program_id(1)
    row = tl.load(record + 1).to(tl.int32) + tl.zeros((1,), tl.int32)
    values = load_tile(tl.load(record), row, row >= 0, block, columns, format)
    if format == Q8 or format == Q4 or format == Q4Z:
        values = rotate_groups(values)
    column = block * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(at(out, tl.float32) + tl.load(record + 2) * columns + column, values, column < columns)
