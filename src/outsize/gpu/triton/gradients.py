"""The gradients of all but attention.

A weight's gradient is one chain over `blocks`: the edges of runs of at most 32 tokens, counted from
the start of each sequence. So it does not matter which sequences share a pass.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.lines import at, floats_at
from outsize.gpu.triton.matmul import TILE_ROWS, panels_of
from outsize.gpu.triton.portable import exp
from outsize.gpu.triton.rowwise import BLOCK, inverse_rms, own_columns, own_row
from outsize.gpu.triton.tiles import DEPTH, Q4, Q4Z, Q8, load_tile, only_if, operand, rotate_groups
from outsize.gpu.triton.variants import unspecialised
from outsize.kernels.types import BLOCK_TOKENS

TOKENS, WIDE = tl.constexpr(BLOCK_TOKENS), tl.constexpr(128)


@triton.jit
def block_tokens(blocks, block):
    """Also says which of them are in the block."""
    edges = at(blocks, tl.int32) + block
    token = tl.load(edges).to(tl.int64) + tl.arange(0, TOKENS)
    return token, token < tl.load(edges + 1)


@unspecialised
def copy(destination: tl.int64, source: tl.int64, count: tl.int64):
    """Of 32-bit words. A null source gives zeros."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(at(source, tl.int32) + place, only_if(source != 0, place < count), 0)
    tl.store(at(destination, tl.int32) + place, words, place < count)


@unspecialised
def copy_rows(destination: tl.int64, source: tl.int64, pairs: tl.int64, columns: tl.int32):
    pair, column = at(pairs, tl.int64) + 2 * tl.program_id(0), own_columns()
    values = tl.load(
        at(source, tl.float32) + tl.load(pair + 1) * columns + column, column < columns
    )
    tl.store(
        at(destination, tl.float32) + tl.load(pair) * columns + column, values, column < columns
    )


@triton.jit(do_not_specialize=["tokens", "slabs", "fresh"])
def input_gradient(
    gradient: tl.int64,
    stride: tl.int32,
    out: tl.int64,
    tokens: tl.int32,
    slabs: tl.int64,
    slab_rows: tl.int32,
    panel_bytes: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    fresh: tl.int32,
    codebook: tl.int64,
    format: tl.constexpr,
    kind: tl.constexpr,
    aligned: tl.constexpr,
):
    """`slabs` is as for `matmul`."""
    token, part = tl.program_id(0).to(tl.int64) * WIDE + tl.arange(0, WIDE), tl.program_id(1)
    present, column = (token < tokens)[None, :], part * DEPTH + tl.arange(0, DEPTH)[:, None]
    results = at(out, tl.float32) + token[None, :] * columns + column
    written = present & (column < columns)
    sums = tl.load(results, only_if(fresh == 0, written), 0)
    slopes = floats_at(gradient, aligned) + token[None, :] * stride
    for index in range(tl.cdiv(rows, slab_rows)):
        slab, count = slabs.to(tl.int64), tl.minimum(slab_rows, rows - index * slab_rows)
        if rows > slab_rows:
            slab = tl.load(at(slabs, tl.int64) + index)
        for start in range(0, count, TILE_ROWS):
            row = start + tl.arange(0, TILE_ROWS)
            panels = panels_of(slab, panel_bytes, start, count)
            tile = load_tile(panels, panel_bytes // 32, part // 4, part % 4, codebook, format)
            if format == Q8 or format == Q4 or format == Q4Z:
                tile = rotate_groups(tile)
            own = slopes + (index * slab_rows + row)[:, None]
            slope = operand(tl.load(own, present & (row < count)[:, None], 0), kind)
            sums = tl.dot(operand(tl.trans(tile), kind), slope, sums, input_precision="ieee")
    tl.store(results, sums, written)


@triton.jit
def _in_slab(slab, row, column, columns):
    """The f32 layout."""
    return at(slab, tl.float32) + (row // 16 * tl.cdiv(columns, 32) * 32 + column) * 16 + row % 16


@triton.jit(do_not_specialize=["count", "fresh"])
def weight_gradient(
    gradient: tl.int64,
    gradient_stride: tl.int32,
    x: tl.int64,
    x_stride: tl.int32,
    blocks: tl.int64,
    count: tl.int32,
    slab: tl.int64,
    rows: tl.int32,
    columns: tl.int32,
    fresh: tl.int32,
    kind: tl.constexpr,
    aligned: tl.constexpr,
):
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[None, :]
    results = _in_slab(slab, row, column, columns)
    written = (row < tl.cdiv(rows, 16) * 16) & (column < tl.cdiv(columns, 32) * 32)
    sums = tl.load(results, only_if(fresh == 0, written), 0)
    for block in range(count):
        token, present = block_tokens(blocks, block)
        slopes = floats_at(gradient, aligned) + token[None, :] * gradient_stride + row
        slopes = tl.load(slopes, present[None, :] & (row < rows), 0)
        inputs = floats_at(x, aligned) + token[:, None] * x_stride + column
        inputs = tl.load(inputs, present[:, None] & (column < columns), 0)
        sums = tl.dot(operand(slopes, kind), operand(inputs, kind), sums, input_precision="ieee")
    tl.store(results, sums, written)


@triton.jit(do_not_specialize=["count", "runs"])
def column_sums(
    gradient: tl.int64,
    stride: tl.int32,
    x: tl.int64,
    inverses: tl.int64,
    blocks: tl.int64,
    count: tl.int32,
    runs: tl.int32,
    width: tl.int32,
    out: tl.int64,
):
    """A token has `runs` of `width` columns. With an `x`, each is times its normalised input."""
    column = tl.program_id(0) * 32 + tl.arange(0, 32)
    sums = tl.load(at(out, tl.float32) + column, column < width, 0)
    for block in range(count):
        token, present = block_tokens(blocks, block)
        wanted = present[:, None] & (column < width)[None, :]
        for run in range(runs):
            place = token[:, None] * stride + run * width + column[None, :]
            terms = tl.load(at(gradient, tl.float32) + place, wanted, 0)
            if x != 0:
                scales = tl.load(at(inverses, tl.float32) + token * runs + run, present, 0)
                terms *= tl.load(at(x, tl.float32) + place, wanted, 0) * scales[:, None]
            sums += tl.sum(terms, 0)
    tl.store(at(out, tl.float32) + column, sums, column < width)


@triton.jit
def embedding_gradient(
    gradient: tl.int64, records: tl.int64, places: tl.int64, slab: tl.int64, columns: tl.int32
):
    """A record is a row of the slab, and the range of `places` whose tokens looked it up."""
    record, column = at(records, tl.int32) + 3 * tl.program_id(0), own_columns()
    results = _in_slab(slab, tl.load(record), column, columns)
    sums = tl.load(results, column < columns, 0)
    for turn in range(tl.load(record + 1), tl.load(record + 2)):
        token = tl.load(at(places, tl.int32) + turn).to(tl.int64)
        sums += tl.load(at(gradient, tl.float32) + token * columns + column, column < columns, 0)
    tl.store(results, sums, column < columns)


@triton.jit
def rms_norm_gradient(
    x: tl.int64,
    gain: tl.int64,
    gradient: tl.int64,
    inverses: tl.int64,
    out: tl.int64,
    epsilon: tl.float32,
    width: tl.int32,
    block: tl.constexpr,
):
    scale, products = inverse_rms(x, width, epsilon, block), tl.zeros((block,), tl.float32)
    for first in range(0, width, block):
        column = first + tl.arange(0, block)
        slopes = tl.load(own_row(gradient, width) + column, column < width, 0)
        slopes *= tl.load(at(gain, tl.float32) + column, only_if(gain != 0, column < width), 1)
        products += slopes * tl.load(own_row(x, width) + column, column < width, 0)
    pull = tl.div_rn(tl.sum(products), width.to(tl.float32)) * scale * scale
    for first in range(0, width, block):
        column = first + tl.arange(0, block)
        slopes = tl.load(own_row(gradient, width) + column, column < width, 0)
        slopes *= tl.load(at(gain, tl.float32) + column, only_if(gain != 0, column < width), 1)
        slopes -= tl.load(own_row(x, width) + column, column < width, 0) * pull
        tl.store(own_row(out, width) + column, slopes * scale, column < width)
    tl.store(own_row(inverses, 1), scale)


@triton.jit
def combine_gradient(
    grouped: tl.int64,
    places: tl.int64,
    weights: tl.int64,
    gradient: tl.int64,
    to_grouped: tl.int64,
    to_weights: tl.int64,
    columns: tl.int32,
    top_k: tl.int32,
):
    """A program takes one choice."""
    choice, products = tl.program_id(0), tl.zeros((BLOCK,), tl.float32)
    start = tl.load(at(places, tl.int32) + choice).to(tl.int64) * columns
    own, weight = (choice // top_k).to(tl.int64) * columns, tl.load(own_row(weights, 1))
    for first in range(0, columns, BLOCK):
        column = first + tl.arange(0, BLOCK)
        slopes = tl.load(at(gradient, tl.float32) + own + column, column < columns, 0)
        products += slopes * tl.load(at(grouped, tl.float32) + start + column, column < columns, 0)
        tl.store(at(to_grouped, tl.float32) + start + column, slopes * weight, column < columns)
    tl.store(own_row(to_weights, 1), tl.sum(products))


@triton.jit
def loss_gradient(logprobs: tl.int64, labels: tl.int64, weights: tl.int64, columns: tl.int32):
    column, label = own_columns(), tl.load(at(labels, tl.int32) + tl.program_id(0))
    places = own_row(logprobs, columns) + column
    chances = exp(tl.load(places, column < columns, 0)) - (column == label).to(tl.float32)
    tl.store(places, chances * tl.load(own_row(weights, 1)), column < columns)
