"""Attention on the native kernels, over pages in memory and on the drive."""

from collections.abc import Sequence

from torch import Tensor

from outsize import _native
from outsize._native import PAGE_TOKENS, AttentionShape
from outsize.formats.layouts import Format
from outsize.memory.kv import KVCache
from outsize.ops.batch import Batch
from outsize.ops.holdings import Holdings

_NO_END = 1 << 40


def attention_shape(q: Tensor, cache: KVCache, format: Format, scale: float) -> AttentionShape:
    heads, rest = divmod(q.shape[1], cache.head_dim)
    assert rest == heads % cache.kv_heads == 0
    window = cache.window or 0
    return AttentionShape(
        heads, cache.kv_heads, cache.head_dim, cache.value_dim, format.code, window, scale
    )


def attend(
    cpu: _native.Cpu,
    store: Holdings,
    qkv: tuple[Tensor, Tensor, Tensor],
    cache: KVCache,
    scale: float,
    batch: Batch,
    sinks: int,
    softmax: Tensor | None,
) -> Tensor:
    """`softmax` has two floats for each query."""
    (q, k, v), kv, spilled = qkv, store.kv, store.spilled
    tokens, heads = len(batch), q.shape[1] // cache.head_dim
    assert q.shape[0] == tokens
    assert k.shape == (tokens, cache.kv_heads * cache.head_dim)
    assert v.shape == (tokens, cache.kv_heads * cache.value_dim)
    shape = attention_shape(q, cache, kv.layout.format, scale)
    out, until = store.workspace.take(tokens, heads * cache.value_dim), _NO_END
    if spilled and spilled.in_use:
        softmax = store.workspace.take(tokens, 2 * heads)
        until = spilled.resident_pages * PAGE_TOKENS
    positions, table_starts, page_table = batch.addresses
    sums = 0 if softmax is None else softmax.data_ptr()
    rows = q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), sums, positions, table_starts
    pages = kv.address + kv.layout.offsets[cache]
    widths = *(x.shape[1] for x in (q, k, v, out)), 2 * heads * bool(sums), 1, 1

    def from_row(first: int) -> Sequence[int]:
        return [row + 4 * first * n for row, n in zip(rows, widths, strict=True)] if first else rows

    for turn in batch.turns:
        cpu.attention(
            shape, sinks, turn.stop - turn.start, from_row(turn.start), page_table, pages,
            kv.layout.page_bytes, 0, until,
        )  # fmt: skip
    for stretch, pages in spilled.visit(cache) if spilled and spilled.in_use else ():
        cpu.attention(
            shape, sinks, len(stretch.rows), from_row(stretch.rows.start), 0, pages,
            stretch.stride, stretch.start, stretch.end,
        )  # fmt: skip
    return out
