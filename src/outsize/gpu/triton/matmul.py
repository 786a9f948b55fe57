"""Matmuls with weights, on tensor cores. Weights are unpacked on the way.

Columns are summed in ascending order, 16 at a time, whatever the tile. No kernel here is
specialised on its arguments' values, so its constants alone say which variant runs.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.dependent import await_inputs
from outsize.gpu.triton.lines import at, floats_at
from outsize.gpu.triton.prepared import prepared_at, store_prepared
from outsize.gpu.triton.tiles import (
    BF16,
    DEPTH,
    Q4,
    Q4Z,
    Q8,
    load_tile,
    only_if,
    operand,
    rotate_groups,
)
from outsize.gpu.triton.variants import unspecialised

TILE_ROWS = tl.constexpr(64)


@triton.jit
def _dealt(x, hands: tl.constexpr):
    """Each panel's rows, dealt to so many `hands` in turn: 8 undoes 2. A thread multiplies rows
    8 apart, so with 2 they are neighbours in memory, and one load gets both in bf16."""
    panels = tl.reshape(x, (x.shape[0] // 16, 16 // hands, hands, x.shape[1]))
    return tl.reshape(tl.permute(panels, (0, 2, 1, 3)), x.shape)


@triton.jit
def _sums(
    panels, size, inputs, present, columns, codebook,
    format: tl.constexpr, kind: tl.constexpr, unroll: tl.constexpr, flipped: tl.constexpr,
):  # fmt: skip
    """[tokens, rows]. `inputs` points at each token's row, or at any for one that is absent. With
    no `size`, the columns must fill whole blocks of 256.

    Weights are the left operand, which Hopper reads from registers. If `flipped` they are the
    right, of which a warp takes 8 rows rather than 16, so twice the warps can share a matrix.
    """
    rows: tl.constexpr = 16 * panels.shape[0]
    tokens: tl.constexpr = inputs.shape[0]
    deals: tl.constexpr = format == BF16 and tokens <= 128  # More would run out of registers.
    sums = tl.zeros((tokens, rows) if flipped else (rows, tokens), tl.float32)
    # If the loop might be skipped, ptxas waits for each of Hopper's `wgmma` before the next.
    for turn in range(tl.maximum(1, tl.cdiv(columns, 256) * (4 // unroll))):
        block = turn // (4 // unroll)
        for part in tl.static_range(unroll):
            quarter = turn % (4 // unroll) * unroll + part
            # The mask keeps the compiler from counting in 64 bits, which lengthens the loop.
            column = ((4 * block + quarter) & 0xFFFF) * DEPTH + tl.arange(0, DEPTH)[None, :]
            wanted = present[:, None] if size is None else present[:, None] & (column < columns)
            if size is None and tokens >= 128:  # A mask would cost more than the rows it saves.
                x = operand(tl.load(inputs[:, None] + column), kind)
            else:
                x = operand(tl.load(inputs[:, None] + column, wanted, 0), kind)
            tile = operand(load_tile(panels, size, block, quarter, codebook, format), kind)
            if flipped:
                sums = tl.dot(x, tl.trans(tile), sums, input_precision="ieee")
            else:
                tile = _dealt(tile, 2) if deals else tile
                sums = tl.dot(tile, tl.trans(x), sums, input_precision="ieee")
    if not flipped:
        sums = tl.trans(_dealt(sums, 8) if deals else sums)
    return sums


@triton.jit
def _panels(slabs, is_table, rows, slab_panels, panel_bytes, panel):
    """Their addresses. The last stands for any past it."""
    panel = tl.minimum(panel, (rows - 1) // 16)
    listed = only_if(is_table, panel >= 0)
    slab = tl.load(at(slabs, tl.int64) + panel // slab_panels, listed, 0)
    return tl.where(listed, slab, slabs) + (panel % slab_panels).to(tl.int64) * panel_bytes


@triton.jit
def _biased(sums, bias, row, rows):
    return sums + tl.load(at(bias, tl.float32) + row, only_if(bias != 0, row < rows), 0)


@triton.jit
def _halves(x):
    """The first rows, and the last."""
    return tl.split(tl.permute(tl.reshape(x, (2, x.shape[0] // 2, x.shape[1])), (1, 2, 0)))


@triton.jit
def _quarters(x):
    first, last = _halves(x)
    return _halves(first) + _halves(last)


@triton.jit
def _finish(
    sums, token, present, row, rows, biases, results, aligned: tl.constexpr,
    function: tl.constexpr, gated: tl.constexpr, to_kind: tl.constexpr, rotates: tl.constexpr,
):  # fmt: skip
    """The epilogue."""
    out, out_stride, other, other_stride, a, b, c, also = results
    width: tl.constexpr = row.shape[1]
    written = present[:, None] & (row < rows)
    if gated:
        both = tl.permute(tl.reshape(sums, (token.shape[0], width // 16, 2, 16)), (0, 1, 3, 2))
        first, sums = tl.split(tl.reshape(both, (token.shape[0], width, 2)))
        first = _biased(first, biases[1], row, rows)
    elif function is not None:
        others = floats_at(other + token * other_stride * 4, aligned)
        first = tl.load(others[:, None] + row, written, 0)
    sums = _biased(sums, biases[0], row, rows)
    if function is not None:
        sums = function(first, sums, a, b, c)
    tl.store(floats_at(out + token * out_stride * 4, aligned)[:, None] + row, sums, written)
    if to_kind is not None:
        padded = tl.cdiv(rows, 32) * 32
        values, wanted = tl.where(row < rows, sums, 0), present[:, None] & (row < padded)
        store_prepared(also + token * padded * 4, row, values, wanted, to_kind, rotates)


@triton.jit
def _multiply(
    token, source, present, tile, weights, layout, inputs, results,
    format: tl.constexpr, kind: tl.constexpr, prepared: tl.constexpr, aligned: tl.constexpr,
    even: tl.constexpr, function: tl.constexpr, gated: tl.constexpr, to_kind: tl.constexpr,
    rotates: tl.constexpr, tile_rows: tl.constexpr, unroll: tl.constexpr, flipped: tl.constexpr,
):  # fmt: skip
    """One `tile` of a matrix's rows, from the rows `source` of the input to the rows `token` of the
    result. If `gated`, half of the tile is another matrix's, which gives `function` its operand."""
    slabs, bias, gate_slabs, gate_bias = weights
    is_table, rows, slab_panels, panel_bytes, codebook = layout
    x, x_stride, columns = inputs
    if aligned:  # Tells the compiler so, which may then move 16 bytes at once.
        rows, columns = rows // 16 * 16, columns // 16 * 16
    elif prepared:
        columns = columns // 32 * 32

    width: tl.constexpr = tile_rows // 2 if gated else tile_rows
    place = tl.arange(0, tile_rows // 16)
    if gated:
        slabs, place = tl.where(place % 2 == 0, gate_slabs, slabs), place // 2
    panels = _panels(slabs, is_table, rows, slab_panels, panel_bytes, tile * (width // 16) + place)
    starts = x + tl.where(present, source, 0) * x_stride * 4
    starts = prepared_at(starts, kind) if prepared else floats_at(starts, aligned)
    size = None if even else panel_bytes // 32
    sums = _sums(panels, size, starts, present, columns, codebook, format, kind, unroll, flipped)

    row, biases = tile * width + tl.arange(0, width)[None, :], (bias, gate_bias)
    if token.shape[0] <= 128:
        _finish(
            sums, token, present, row, rows, biases, results, aligned, function, gated, to_kind,
            rotates,
        )  # fmt: skip
    else:  # In quarters, or it would run out of registers.
        parts, tokens, presents = [_quarters(x) for x in (sums, token[:, None], present[:, None])]
        for part in tl.static_range(4):
            _finish(
                parts[part], tokens[part].reshape(64), presents[part].reshape(64), row, rows,
                biases, results, aligned, function, gated, to_kind, rotates,
            )  # fmt: skip


@unspecialised
def matmul(
    x: tl.int64, x_stride: tl.int32, tokens: tl.int32, columns: tl.int32,
    slab_panels: tl.int32, panel_bytes: tl.int32, codebook: tl.int64,
    last_slab_panels: tl.int32, last_panel_bytes: tl.int32, last_codebook: tl.int64,
    last_from: tl.int32,
    other: tl.int64, other_stride: tl.int32, a: tl.float32, b: tl.float32, c: tl.float32,
    also: tl.int64,
    slabs: tl.int64, bias: tl.int64, rows: tl.int32, out: tl.int64, stride: tl.int32,
    slabs_1: tl.int64, bias_1: tl.int64, rows_1: tl.int32, out_1: tl.int64, stride_1: tl.int32,
    slabs_2: tl.int64, bias_2: tl.int64, rows_2: tl.int32, out_2: tl.int64, stride_2: tl.int32,
    slabs_3: tl.int64, bias_3: tl.int64, rows_3: tl.int32, out_3: tl.int64, stride_3: tl.int32,
    format: tl.constexpr, kind: tl.constexpr, prepared: tl.constexpr, aligned: tl.constexpr,
    even: tl.constexpr, function: tl.constexpr, gated: tl.constexpr, to_kind: tl.constexpr,
    rotates: tl.constexpr, tile_rows: tl.constexpr, tile_tokens: tl.constexpr,
    unroll: tl.constexpr, flipped: tl.constexpr, last_format: tl.constexpr,
):  # fmt: skip
    """Up to four matrices, whose tiles follow each other. If `gated`, the second is the first's
    gate. Each has `slabs`, the address of a table of theirs, or for one slab, its own.

    The tiles from `last_from` on may have another format, as a quantised model's values often do.
    With a `function`, the result is function(other, result, a, b, c).
    """
    await_inputs()
    tile = tl.program_id(1)
    if not gated:
        later = (
            (slabs_1, bias_1, rows_1, out_1, stride_1),
            (slabs_2, bias_2, rows_2, out_2, stride_2),
            (slabs_3, bias_3, rows_3, out_3, stride_3),
        )
        for number in tl.static_range(3):
            if tile * tile_rows >= rows:
                tile -= tl.cdiv(rows, tile_rows)
                slabs, bias, rows, out, stride = later[number]
    token = tl.program_id(0).to(tl.int64) * tile_tokens + tl.arange(0, tile_tokens)
    own, inputs = (slabs, bias, slabs_1, bias_1), (x, x_stride, columns)
    results = out, stride, other, other_stride, a, b, c, also
    if last_format is not None and tl.program_id(1) >= last_from:
        _multiply(
            token, token, token < tokens, tile, own,
            (rows > 16 * last_slab_panels, rows, last_slab_panels, last_panel_bytes, last_codebook),
            inputs, results, last_format, kind, prepared, aligned, even, function, gated, to_kind,
            rotates, tile_rows, unroll, flipped,
        )  # fmt: skip
    else:
        _multiply(
            token, token, token < tokens, tile, own,
            (rows > 16 * slab_panels, rows, slab_panels, panel_bytes, codebook),
            inputs, results, format, kind, prepared, aligned, even, function, gated, to_kind,
            rotates, tile_rows, unroll, flipped,
        )  # fmt: skip


@unspecialised
def grouped_matmul(
    x: tl.int64, x_stride: tl.int32, columns: tl.int32,
    slab_panels: tl.int32, panel_bytes: tl.int32, codebook: tl.int64,
    other: tl.int64, a: tl.float32, b: tl.float32, c: tl.float32, also: tl.int64,
    tiles: tl.int64, sources: tl.int64, table: tl.int64, gate_table: tl.int64,
    table_stride: tl.int32, rows: tl.int32, out: tl.int64,
    format: tl.constexpr, kind: tl.constexpr, prepared: tl.constexpr, aligned: tl.constexpr,
    even: tl.constexpr, function: tl.constexpr, gated: tl.constexpr, to_kind: tl.constexpr,
    rotates: tl.constexpr, tile_rows: tl.constexpr, tile_tokens: tl.constexpr,
    unroll: tl.constexpr, flipped: tl.constexpr,
):  # fmt: skip
    """The same for a matrix of each expert. `tiles` and `sources` are a `Grouping`'s, and the
    tables are columns of an `ExpertTable`. With no `sources`, `x` has grouped rows."""
    await_inputs()
    record = at(tiles, tl.int32) + 3 * tl.program_id(1)
    expert, first, end = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    if first < end:
        token = first.to(tl.int64) + tl.arange(0, tile_tokens)
        source = tl.load(at(sources, tl.int32) + token, only_if(sources != 0, token < end), 0)
        own, gate = table + expert * table_stride, gate_table + expert * table_stride
        bias, gate_bias = tl.load(at(own, tl.int64)), tl.load(at(gate, tl.int64))
        _multiply(
            token, tl.where(sources != 0, source, token), token < end, tl.program_id(0),
            (own + 8, bias, gate + 8, gate_bias),
            (end > 0, rows, slab_panels, panel_bytes, codebook),
            (x, x_stride, columns), (out, rows, other, rows, a, b, c, also),
            format, kind, prepared, aligned, even, function, gated, to_kind, rotates, tile_rows,
            unroll, flipped,
        )  # fmt: skip


@triton.jit
def panels_of(slab, panel_bytes, first, end):
    """Those of a tile that starts at row `first`. The last before `end` stands for any past it."""
    panel = tl.minimum(first // 16 + tl.arange(0, TILE_ROWS // 16), (end - 1) // 16)
    return slab + panel.to(tl.int64) * panel_bytes


@unspecialised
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
        sums = _sums(panels, size, wides, present, columns, codebook, format, kind, 1, False)
        tl.store(narrows[:, None] + row[None, :], sums, present[:, None] & (row < end)[None, :])


@unspecialised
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
