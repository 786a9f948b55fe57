"""Matmuls with weights, on tensor cores.

Weights are the left operand and are unpacked on the way, so that any number of tokens takes the
same instruction. Columns are summed in ascending order, whatever the tile.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.lines import aligned_at, at, floats_at
from outsize.gpu.triton.tiles import DEPTH, Q4, Q4Z, Q8, load_tile, only_if, operand, rotate_groups

TILE_ROWS = tl.constexpr(64)


@triton.jit
def prepared_at(address, kind: tl.constexpr):
    """A pointer to what `prepare` writes."""
    return aligned_at(
        address, tl.bfloat16 if kind == "bf16" else tl.float16 if kind == "f16" else tl.float32
    )


@triton.jit
def _sums(
    panels, size, inputs, present, columns, codebook,
    format: tl.constexpr, kind: tl.constexpr, unroll: tl.constexpr,
):  # fmt: skip
    """[rows, tokens]. `inputs` points at each token's row. With no `size`, nothing is masked, and
    the columns must fill whole blocks of 256."""
    sums = tl.zeros((16 * panels.shape[0], inputs.shape[0]), tl.float32)
    # If the loop might be skipped, ptxas waits for each of Hopper's `wgmma` before the next.
    for turn in range(tl.maximum(1, tl.cdiv(columns, 256) * (4 // unroll))):
        block = turn // (4 // unroll)
        for part in tl.static_range(unroll):
            quarter = turn % (4 // unroll) * unroll + part
            column = (4 * block + quarter) * DEPTH + tl.arange(0, DEPTH)[:, None]
            wanted = present[None, :] if size is None else present[None, :] & (column < columns)
            x = tl.load(inputs[None, :] + column, wanted, 0)
            tile = load_tile(panels, size, block, quarter, codebook, format)
            sums = tl.dot(operand(tile, kind), operand(x, kind), sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["tokens", "slabs", "slab_panels", "bias", "tiles", "sources"])
def matmul(
    x: tl.int64,
    x_stride: tl.int32,
    out: tl.int64,
    out_stride: tl.int32,
    tokens: tl.int32,
    sources: tl.int64,
    tiles: tl.int64,
    slabs: tl.int64,
    slab_panels: tl.int32,
    panel_bytes: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    bias: tl.int64,
    scale: tl.float32,
    codebook: tl.int64,
    format: tl.constexpr,
    kind: tl.constexpr,
    prepared: tl.constexpr,
    aligned: tl.constexpr,
    even: tl.constexpr,
    adds: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_tokens: tl.constexpr,
    unroll: tl.constexpr,
):
    """`slabs` is the address of a table of theirs, or for one slab, its own.

    With `tiles`, each tile of tokens has a record there: its first row of `out`, its end, its
    bias, and then its slabs. `sources` may give the row of `x` for each row of `out`.
    """
    count, tile = tl.cdiv(rows, 16), tl.program_id(0)
    first, end, table = tile.to(tl.int64) * tile_tokens, tokens.to(tl.int64), slabs.to(tl.int64)
    bias = bias.to(tl.int64)
    if tiles != 0:
        record = at(tiles, tl.int64) + tile * (3 + tl.cdiv(count, slab_panels))
        first, end, bias = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        table = (record + 3).to(tl.int64)

    panel = tl.program_id(1) * (tile_rows // 16) + tl.arange(0, tile_rows // 16)
    panel = tl.minimum(panel, count - 1)
    listed = only_if((tiles != 0) | (count > slab_panels), panel >= 0)
    panels = tl.load(at(table, tl.int64) + panel // slab_panels, listed, 0)
    panels = tl.where(listed, panels, table) + (panel % slab_panels).to(tl.int64) * panel_bytes

    token = first + tl.arange(0, tile_tokens)
    source = tl.load(at(sources, tl.int32) + token, only_if(sources != 0, token < end), 0)
    inputs = x + tl.where(sources != 0, source, token) * x_stride * 4
    inputs = prepared_at(inputs, kind) if prepared else floats_at(inputs, aligned)

    size = None if even else panel_bytes // 32
    sums = _sums(panels, size, inputs, token < end, columns, codebook, format, kind, unroll)

    row = tl.program_id(1) * tile_rows + tl.arange(0, tile_rows)
    sums += tl.load(at(bias, tl.float32) + row, only_if(bias != 0, row < rows), 0)[:, None]
    results = floats_at(out, aligned) + token[None, :] * out_stride + row[:, None]
    written = (row < rows)[:, None] & (token < end)[None, :]
    if adds:
        sums = tl.load(results, written, 0) + scale * sums
    tl.store(results, sums, written)


@triton.jit
def panels_of(slab, panel_bytes, first, end):
    """Those of a tile that starts at row `first`. The last before `end` stands for any past it."""
    panel = tl.minimum(first // 16 + tl.arange(0, TILE_ROWS // 16), (end - 1) // 16)
    return slab + panel.to(tl.int64) * panel_bytes


@triton.jit(do_not_specialize=["tokens", "first_row"])
def per_head(
    narrow: tl.int64,
    wide: tl.int64,
    tokens: tl.int32,
    slab: tl.int64,
    panel_bytes: tl.int32,
    first_row: tl.int32,
    rows: tl.int32,
    heads: tl.int32,
    head_rows: tl.int32,
    columns: tl.int32,
    codebook: tl.int64,
    format: tl.constexpr,
    kind: tl.constexpr,
    transposed: tl.constexpr,
):
    """One slab's share. csrc/heads.h has the layouts."""
    head = first_row // head_rows + tl.program_id(2)
    first = tl.maximum(head * head_rows, first_row)
    end = tl.minimum((head + 1) * head_rows, first_row + rows)
    token = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    present, part, size = token < tokens, tl.program_id(1), panel_bytes // 32
    narrows = at(narrow, tl.float32) + token * heads * head_rows
    wides = at(wide, tl.float32) + (token * heads + head) * columns
    if transposed:
        column = part * DEPTH + tl.arange(0, DEPTH)[:, None]
        results, written = wides[None, :] + column, present[None, :] & (column < columns)
        sums = tl.load(results, only_if(first > head * head_rows, written), 0)
        for start in range(first, end, TILE_ROWS):
            row = start + tl.arange(0, TILE_ROWS)
            panels = panels_of(slab, panel_bytes, start - first_row, end - first_row)
            tile = tl.trans(load_tile(panels, size, part // 4, part % 4, codebook, format))
            x = tl.load(narrows[None, :] + row[:, None], present[None, :] & (row < end)[:, None], 0)
            sums = tl.dot(operand(tile, kind), operand(x, kind), sums, input_precision="ieee")
        tl.store(results, sums, written)
    else:
        start = first + part * TILE_ROWS
        row = start + tl.arange(0, TILE_ROWS)
        panels = panels_of(slab, panel_bytes, start - first_row, end - first_row)
        sums = _sums(panels, size, wides, present, columns, codebook, format, kind, 1)
        tl.store(narrows[None, :] + row[:, None], sums, present[None, :] & (row < end)[:, None])


@triton.jit
def prepare(
    x: tl.int64, out: tl.int64, columns: tl.int32, rotates: tl.constexpr, kind: tl.constexpr
):
    """Rounds a matmul's input once, rather than in every tile. A row of `out` has room for fp32,
    and is padded to whole groups."""
    token, padded = tl.program_id(0).to(tl.int64), tl.cdiv(columns, 32) * 32
    column = tl.program_id(1) * 1024 + tl.arange(0, 1024)[None, :]
    values = tl.load(at(x, tl.float32) + token * columns + column, column < columns, 0)
    if rotates:
        values = rotate_groups(values)
    results = prepared_at(out + token * padded * 4, kind) + column
    tl.store(results, operand(values, kind), column < padded)


@triton.jit
def embed(
    lookups: tl.int64,
    out: tl.int64,
    panel_bytes: tl.int32,
    columns: tl.int32,
    codebook: tl.int64,
    format: tl.constexpr,
):
    """Each lookup is a slab's address, a row of that, and the row of `out` that gets it."""
    record, part = at(lookups, tl.int64) + 3 * tl.program_id(0), tl.program_id(1)
    row = tl.load(record + 1)
    panel = tl.load(record) + row // 16 * panel_bytes + tl.zeros((1,), tl.int64)
    values = load_tile(panel, panel_bytes // 32, part // 4, part % 4, codebook, format)
    values = values.to(tl.float32)
    if format == Q8 or format == Q4 or format == Q4Z:
        values = rotate_groups(values)
    lane, column = tl.arange(0, 16)[:, None], part * DEPTH + tl.arange(0, DEPTH)[None, :]
    results = at(out, tl.float32) + tl.load(record + 2) * columns + column + 0 * lane
    tl.store(results, values, (lane == row % 16) & (column < columns))
