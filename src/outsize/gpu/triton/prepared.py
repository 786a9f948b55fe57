"""A matmul's input, rounded once rather than in every tile.

A row has room for fp32, and is padded to whole groups. The kernel that computes an input may write
it in this form too, which saves a launch.
"""

import triton
import triton.language as tl

from outsize.gpu.triton.dependent import await_inputs
from outsize.gpu.triton.lines import aligned_at, at
from outsize.gpu.triton.tiles import operand, rotate_groups
from outsize.gpu.triton.variants import unspecialised


@triton.jit
def prepared_at(address, kind: tl.constexpr):
    return aligned_at(
        address, tl.bfloat16 if kind == "bf16" else tl.float16 if kind == "f16" else tl.float32
    )


@triton.jit
def store_prepared(rows, column, values, wanted, kind: tl.constexpr, rotates: tl.constexpr):
    """`values` are whole groups of some rows, whose addresses are `rows`. With no `kind`, nothing
    is written."""
    if kind is not None:
        if rotates:
            values = rotate_groups(values)
        tl.store(prepared_at(rows, kind)[:, None] + column, operand(values, kind), wanted)


@unspecialised
def prepare(
    x: tl.int64, out: tl.int64, columns: tl.int32, to_kind: tl.constexpr, rotates: tl.constexpr
):
    await_inputs()
    token, padded = tl.program_id(0).to(tl.int64), tl.cdiv(columns, 32) * 32
    column = tl.program_id(1) * 1024 + tl.arange(0, 1024)[None, :]
    values = tl.load(at(x, tl.float32) + token * columns + column, column < columns, 0)
    rows = out + token * padded * 4 + tl.zeros((1,), tl.int64)
    store_prepared(rows, column, values, column < padded, to_kind, rotates)
