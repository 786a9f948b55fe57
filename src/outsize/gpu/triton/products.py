"""Products with weights, on tensor cores.

Weights are the left operand and are unpacked on the way, so that any number of tokens takes the
same instruction. A result is the sum, from left to right, of `chains` runs of columns, each summed
in ascending order. Their number depends on the format and the columns alone.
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
def _chain(
    panels, size, panel_blocks, inputs, present, input_blocks, blocks, columns,
    format: tl.constexpr, kind: tl.constexpr, unroll: tl.constexpr, frag: tl.constexpr,
):  # fmt: skip
    """[rows, tokens], over `blocks` of 256 columns. `inputs` points at each token's row. The other
    two arguments say at which block each panel and each token starts."""
    sums = tl.zeros((16 * panels.shape[0], inputs.shape[0]), tl.float32)
    for turn in range(blocks * (4 // unroll)):
        block = turn // (4 // unroll)
        for part in tl.static_range(unroll):
            quarter = part if unroll == 4 else turn % (4 // unroll) * unroll + part
            column = (4 * (input_blocks + block) + quarter) * DEPTH + tl.arange(0, DEPTH)[:, None]
            wanted = present[None, :] if size is None else present[None, :] & (column < columns)
            x = tl.load(inputs[None, :] + column, wanted, 0)
            tile = load_tile(panels, size, panel_blocks + block, quarter, format, frag)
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
    format: tl.constexpr,
    kind: tl.constexpr,
    prepared: tl.constexpr,
    aligned: tl.constexpr,
    even: tl.constexpr,
    adds: tl.constexpr,
    chains: tl.constexpr,
    together: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_tokens: tl.constexpr,
    unroll: tl.constexpr,
    frag: tl.constexpr,
):
    """`slabs` is the address of a table of theirs, or for one slab, its own.

    With `tiles`, each tile of tokens has a record there: its first row of `out`, its end, its
    bias, and then its slabs. `sources` may give the row of `x` for each row of `out`.

    Few tokens give too few tiles to fill a GPU. So a program may take fewer rows, and run all
    their chains `together`: it stacks them along both sides of the product, and keeps the blocks on
    the diagonal. The instruction stays the same, and so do the bits.
    """
    stacked: tl.constexpr = chains if together else 1
    count, tile = tl.cdiv(rows, 16), tl.program_id(0)
    first, end, table = tile.to(tl.int64) * tile_tokens, tokens.to(tl.int64), slabs.to(tl.int64)
    bias = bias.to(tl.int64)
    if tiles != 0:
        record = at(tiles, tl.int64) + tile * (3 + tl.cdiv(count, slab_panels))
        first, end, bias = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        table = (record + 3).to(tl.int64)

    place = tl.arange(0, stacked * tile_rows // 16)
    panel = tl.minimum(tl.program_id(1) * (tile_rows // 16) + place % (tile_rows // 16), count - 1)
    listed = only_if((tiles != 0) | (count > slab_panels), panel >= 0)
    panels = tl.load(at(table, tl.int64) + panel // slab_panels, listed, 0)
    panels = tl.where(listed, panels, table) + (panel % slab_panels).to(tl.int64) * panel_bytes

    lane = tl.arange(0, stacked * tile_tokens)
    token = first + lane % tile_tokens
    source = tl.load(at(sources, tl.int32) + token, only_if(sources != 0, token < end), 0)
    inputs = x + tl.where(sources != 0, source, token) * x_stride * 4
    inputs = prepared_at(inputs, kind) if prepared else floats_at(inputs, aligned)

    size, blocks = None if even else panel_bytes // 32, tl.cdiv(columns, 256 * chains)
    sums = tl.zeros((tile_rows, tile_tokens), tl.float32)
    if together:
        every = _chain(
            panels, size, place // (tile_rows // 16) * blocks, inputs, token < end,
            lane[None, :] // tile_tokens * blocks, blocks, columns, format, kind, unroll, frag,
        )  # fmt: skip
        every = tl.reshape(every, (chains, tile_rows, chains, tile_tokens))
        chain = tl.arange(0, chains)
        every = tl.sum(
            tl.where(chain[:, None, None, None] == chain[None, None, :, None], every, 0), 2
        )
        for number in tl.static_range(chains):
            sums += tl.sum(tl.where(chain[:, None, None] == number, every, 0), 0)
    else:
        for number in range(chains):
            sums += _chain(
                panels, size, number * blocks, inputs, token < end, number * blocks, blocks,
                columns, format, kind, unroll, frag,
            )  # fmt: skip

    row = tl.program_id(1) * tile_rows + tl.arange(0, tile_rows)
    token = first + tl.arange(0, tile_tokens)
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
            tile = tl.trans(load_tile(panels, size, part // 4, part % 4, format))
            x = tl.load(narrows[None, :] + row[:, None], present[None, :] & (row < end)[:, None], 0)
            sums = tl.dot(operand(tile, kind), operand(x, kind), sums, input_precision="ieee")
        tl.store(results, sums, written)
    else:
        start = first + part * TILE_ROWS
        row = start + tl.arange(0, TILE_ROWS)
        panels = panels_of(slab, panel_bytes, start - first_row, end - first_row)
        blocks = tl.cdiv(columns, 256)
        sums = _chain(panels, size, 0, wides, present, 0, blocks, columns, format, kind, 1, False)
        tl.store(narrows[None, :] + row[:, None], sums, present[None, :] & (row < end)[:, None])


@triton.jit
def prepare(
    x: tl.int64, out: tl.int64, columns: tl.int32, rotates: tl.constexpr, kind: tl.constexpr
):
    """Rounds a product's input once, rather than in every tile. A row of `out` has room for fp32,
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
    format: tl.constexpr,
):
    """Each lookup is a slab's address, a row of that, and the row of `out` that gets it."""
    record, part = at(lookups, tl.int64) + 3 * tl.program_id(0), tl.program_id(1)
    row = tl.load(record + 1)
    panel = tl.load(record) + row // 16 * panel_bytes + tl.zeros((1,), tl.int64)
    values = load_tile(panel, panel_bytes // 32, part // 4, part % 4, format).to(tl.float32)
    if format == Q8 or format == Q4 or format == Q4Z:
        values = rotate_groups(values)
    lane, column = tl.arange(0, 16)[:, None], part * DEPTH + tl.arange(0, DEPTH)[None, :]
    results = at(out, tl.float32) + tl.load(record + 2) * columns + column + 0 * lane
    tl.store(results, values, (lane == row % 16) & (column < columns))
