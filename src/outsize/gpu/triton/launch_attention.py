"""Starts attention's kernels."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor
from triton import next_power_of_2

from outsize._native import PAGE_TOKENS, SEGMENT_TOKENS
from outsize.formats.layouts import F16, F32, Format
from outsize.gpu.triton import attention, kv_pages
from outsize.gpu.triton.launcher import Launcher, are_aligned
from outsize.gpu.triton.tuning import attention_tile
from outsize.kernels.types import VALUE_BLOCK, Pages, Places, Prepared, Turning
from outsize.system.sizes import ceil_div


class AttentionLauncher(Launcher):
    """One launch writes the new keys and values, and a second attends."""

    def attention(
        self,
        buffers: Sequence[Tensor],
        pages: Pages,
        places: Places,
        scale: float,
        sinks: int,
        spare: Tensor | None = None,
    ) -> None:
        self.rotary_attention(buffers, pages, places, scale, sinks, spare, None, None)

    def rotary_attention(
        self,
        buffers: Sequence[Tensor],
        pages: Pages,
        places: Places,
        scale: float,
        sinks: int,
        spare: Tensor | None,
        turning: Turning | None,
        also: Prepared | None,
    ) -> None:
        (q, k, v, out, softmax, *biases), cache, format = buffers, pages.cache, pages.format
        group, (key_dim, value_dim) = q.shape[1] // k.shape[1], (cache.head_dim, cache.value_dim)
        arrays, tokens = (places.positions, places.table_starts, places.page_table), q.shape[0]
        where = *arrays, pages.address, pages.stride, pages.start, pages.until
        table, gains, epsilon, turned = turning or (None, (), 0.0, q)
        self.launch(
            kv_pages.write_kv, (tokens, cache.kv_heads), k, v, *where, q, turned, table,
            *([gain.address for gain in gains] or [0, 0]), epsilon,
            key_dim=key_dim, value_dim=value_dim, format=format.code,
            dims=max(32, next_power_of_2(max(key_dim, value_dim))),
            half=0 if table is None else table.shape[1] // 2, normed=bool(gains), group=group,
            group_block=next_power_of_2(group), **self._dependent,
        )  # fmt: skip

        kind, parts = self._kind_for_scores(format), ceil_div(value_dim, VALUE_BLOCK)
        width = max(32, min(VALUE_BLOCK, next_power_of_2(value_dim)))
        dims = max(32, next_power_of_2(key_dim))
        dims = dims if dims <= (64 if kind == "f32" else 256) else attention.DIMS.value
        sequences, shares = len(places.bounds) - 1, cache.kv_heads * parts
        programs = max(sequences, tokens * group // 64) * shares
        tile = attention_tile(self._card, kind, key_dim, programs)
        bounds = self._table_for(places, _query_tiles, group, tile.queries)
        # A recorded step must serve any context that its table has room for.
        entries = 0 if places.page_table is None else places.page_table.shape[0]
        segments = ceil_div(entries * PAGE_TOKENS, SEGMENT_TOKENS)
        room = tokens * group * shares * segments * (width + attention.PARTIAL_TAIL.value)
        splits = min(tile.splits, segments) if spare is not None and room <= spare.shape[0] else 0
        arrivals = splits and self._table_for(places, _zeros, bounds.shape[0] * shares)
        last_seen = places.positions if places.last_seen is None else places.last_seen
        own_sinks, relative, extent = biases_or(sinks, biases)
        self.launch(
            attention.attend, (bounds.shape[0], shares, splits or 1),
            turned, out, softmax, also and also.address, own_sinks, bounds, spare, arrivals,
            segments, *where, group, cache.window, scale, last_seen, relative, extent,
            key_dim=key_dim, value_dim=value_dim, format=format.code, kind=kind,
            biased=bool(biases),
            tile_queries=tile.queries, dims=dims, width=width, split=bool(splits),
            aligned=key_dim % 4 == value_dim % 4 == 0 and are_aligned(turned, out),
            **self._form(also), num_warps=tile.warps, num_stages=tile.stages, **self._dependent,
        )  # fmt: skip

    def _kind_for_scores(self, format: Format) -> str:
        return "f32" if format is F32 else self._kind_for(F16)


def biases_or(sinks: int, biases: Sequence[Tensor]) -> tuple[Tensor | int, Tensor | None, int]:
    """The queries' sinks or else the heads', and any relative biases with their extent."""
    if not biases:
        return sinks, None, 0
    return biases[0], biases[1], biases[1].shape[1] // biases[0].shape[1]


def _query_tiles(places: Places, group: int, size: int) -> list[tuple[int, int]]:
    return [
        (first, min(first + size, end * group))
        for begin, end in pairwise(places.bounds)
        for first in range(begin * group, end * group, size)
    ]


def _zeros(places: Places, count: int) -> list[int]:
    return [0] * count
