"""Sparse attention, with its pooling and its indexers. csrc/kernels/entries.h has the layout."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from outsize._native import GROUP_COLUMNS, PAGE_TOKENS
from outsize.formats.layouts import Format
from outsize.kernels.reference.attention import as_cached, quantised, saturated
from outsize.kernels.reference.base import differentiate
from outsize.kernels.reference.recurrence import RecurrentKernels
from outsize.kernels.sparse_types import PoolShape, Ranking, Selection, SparseQueries, ring_slots
from outsize.kernels.types import Pages, Places, Segments, States
from outsize.memory.kv import EntryCache

_LARGEST = torch.finfo(torch.float32).max


class SparseKernels(RecurrentKernels):
    """An entry stands for a group of positions, and is in the row of the last of them."""

    def keep_latest(self, x: Tensor, reach: int, states: States) -> None:
        """Adds a step's rows to each state's ring, in which position p has slot p % slots."""
        slots = ring_slots(reach)
        for rows, start, _, _, values in self._stored(states, slots * x.shape[1]):
            for position, row in enumerate(x[rows], start):
                values.view(slots, -1)[position % slots] = row

    def pool(self, x: Tensor, shape: PoolShape, bias: int, states: States, out: Tensor) -> None:
        """Rows that complete no group get zeros. It reads the states and leaves them alone."""
        offsets = self._pool_bias(bias, shape, x)
        for row, position, seen in self._latest(x, shape.reach, states):
            out[row] = _pooled(seen, offsets, shape) if (position + 1) % shape.ratio == 0 else 0

    def pool_gradient(
        self, buffers: Sequence[Tensor], shape: PoolShape, bias: int, runs: Segments, sums: int
    ) -> None:
        """`buffers` are the inputs, the gradient, and room for one more. `sums` are the bias's."""

        def pool(x: Tensor, offsets: Tensor) -> Tensor:
            return torch.stack([
                _pooled(x[rows[max(0, end - shape.reach) : end]], offsets, shape)
                if end % shape.ratio == 0
                else 0 * x[0, : shape.width]
                for rows, start in runs.lineages()
                for end in range(start + 1, len(rows) + 1)
            ])  # fmt: skip

        inputs = buffers[0], self._pool_bias(bias, shape, buffers[0])
        self._add_to(sums, differentiate(pool, inputs, buffers[1], buffers[2:]))

    def rope_pairs(
        self, x: Tensor, table: Tensor, head_dim: int, first: int, direction: int, out: Tensor
    ) -> None:
        """Rotates column first + 2i of each head with the next. `table` is as for `rope`."""
        (cosines, sines), end = table[:, None].chunk(2, -1), first + table.shape[1]
        heads, turned = (each.view(len(x), -1, head_dim) for each in (x, out.copy_(x)))
        evens, odds = heads[..., first:end:2], heads[..., first + 1 : end : 2]
        turned[..., first:end:2] = evens * cosines - odds * sines * direction
        turned[..., first + 1 : end : 2] = odds * cosines + evens * sines * direction

    def write_entries(self, rows: Tensor, pages: Pages, places: Places) -> None:
        """Those of the tokens before `pages.until` that complete a group."""
        cache, format = _cache(pages), pages.format
        for token, position in enumerate(places.positions.tolist()):
            if position < pages.until and (position + 1) % cache.ratio == 0:
                parts = _keys_and_values(rows[token].view(cache.kv_heads, -1), cache)
                coded = [_encoded(x, format) for x in parts[: 1 + cache.own_values]]
                self._entry(pages, places, token, position).copy_(torch.cat(coded, 1))

    def choose_entries(self, ranking: Ranking, pages: Pages, places: Places) -> None:
        """Merges these pages' entries into each token's best. The first call is from position 0."""
        (q, weights, chosen, best, top_k), cache = ranking, _cache(pages)
        low = pages.start // cache.ratio
        for token, position in enumerate(places.positions.tolist()):
            visible, kept = (position + 1) // cache.ratio, min(top_k, low)
            if pages.start == 0:
                first = [*range(min(top_k, visible)), visible, *[-1] * top_k]
                first[min(top_k, visible)] = visible if chosen.shape[1] > top_k else -1
                chosen[token] = q.new_tensor(first[: chosen.shape[1]])
            entries = range(low, min(visible, pages.until // cache.ratio))
            if visible <= top_k or not entries:
                continue
            keys = self._read_entries(pages, places, token, entries)[0][:, 0]
            products = (q[token].view(-1, cache.head_dim) @ keys.T).relu()
            scores = products.sum(0) if weights is None else weights[token] @ products
            scores = torch.cat([best[token, :kept], scores.nan_to_num(-_LARGEST)])
            candidates = torch.cat([chosen[token, :kept], q.new_tensor(entries)])
            taken = scores.argsort(descending=True, stable=True)[:top_k].sort().values
            chosen[token, : len(taken)] = candidates[taken]
            best[token, : len(taken)] = scores[taken]

    def attend_to_entries(
        self, queries: SparseQueries, selection: Selection, pages: Pages, places: Places
    ) -> None:
        """A query that lies beyond `pages.until` is not finished: a later call carries on."""
        ratio = _cache(pages).ratio
        for token, position in enumerate(places.positions.tolist()):
            within = range(pages.start // ratio, min(position + 1, pages.until) // ratio)
            entries = _seen(selection, token, within)
            rows = self._read_entries(pages, places, token, entries) if entries else []
            self._merge(queries, token, rows, position < pages.until)

    def attend_to_window(
        self, queries: SparseQueries, rows: Tensor, reach: int, states: States
    ) -> None:
        """The last `reach` rows are both keys and values, for all heads, and are not rounded."""
        for token, _, seen in self._latest(rows, reach, states):
            self._merge(queries, token, [seen[:, None]] * 2, True)

    def sparse_attention_gradient(
        self,
        queries: SparseQueries,
        selection: Selection,
        buffers: Sequence[Tensor],
        cache: EntryCache,
        format: Format,
        runs: Segments,
        sums: int,
    ) -> None:
        """The part for one cache or window of a finished softmax. `buffers` are its rows, the
        gradient, the queries' gradient, which is added to unless they are `fresh`, room for the
        rows' gradient, and room for two floats for each query. `sums` are the sinks' gradient."""
        rows, gradient, to_q, to_rows, _ = buffers
        heads = len(rows), cache.kv_heads, queries.heads // cache.kv_heads
        q, out, slopes, softmax = (x.view(*heads, -1) for x in (*queries[:2], gradient, queries[2]))
        parts = _keys_and_values(rows.view(*heads[:2], -1), cache)
        keys = as_cached(parts[0], format)
        values = as_cached(parts[1], format) if cache.own_values else keys[..., : cache.value_dim]
        to_keys, to_values = _keys_and_values(to_rows.zero_().view(*heads[:2], -1), cache)
        means, to_q = (out * slopes).sum(-1, keepdim=True), to_q.view(q.shape)
        if queries.fresh:
            to_q.zero_()
        for lineage, start in runs.lineages():
            for end, token in enumerate(lineage[start:], start + 1):
                within = range(max(0, end - (cache.window or end)), end // cache.ratio)
                seen = [lineage[(n + 1) * cache.ratio - 1] for n in _seen(selection, token, within)]
                scores = torch.einsum("hgd,khd->hgk", q[token], keys[seen]) * queries.scale
                weights = (scores - softmax[token, ..., :1]).exp() / softmax[token, ..., 1:]
                to_weights = torch.einsum("hgd,khd->hgk", slopes[token], values[seen])
                to_scores = weights * (to_weights - means[token]) * queries.scale
                to_q[token] += torch.einsum("hgk,khd->hgd", to_scores, keys[seen])
                to_keys[seen] += torch.einsum("hgk,hgd->khd", to_scores, q[token])
                to_values[seen] += torch.einsum("hgk,hgd->khd", weights, slopes[token])
        if sums:
            sinks = self._floats(queries.sinks, queries.heads).view(*heads[1:], 1)
            shares = (sinks - softmax[..., :1]).exp() / softmax[..., 1:]
            self._add_to(sums, -(shares * means).sum(0))

    def _pool_bias(self, bias: int, shape: PoolShape, x: Tensor) -> Tensor:
        size = shape.reach * shape.width
        return self._floats(bias, size) if bias else x.new_zeros(size)

    def _latest(self, x: Tensor, reach: int, states: States) -> Iterator[tuple[int, int, Tensor]]:
        """Each token's row and position, and the last `reach` rows up to its own."""
        slots = ring_slots(reach)
        for rows, start in () if states.pages else states.segments.lineages():
            for end in range(start + 1, len(rows) + 1):
                yield rows[end - 1], end - 1, x[rows[max(0, end - reach) : end]]
        for own, start, _, _, values in self._stored(states, slots * x.shape[1]):
            before = [position % slots for position in range(max(0, start + 1 - reach), start)]
            known = torch.cat([values.view(slots, -1)[before], x[own]])
            for n in range(own.stop - own.start):
                yield own.start + n, start + n, known[: len(before) + n + 1][-reach:]

    def _entry(self, pages: Pages, places: Places, token: int, position: int) -> Tensor:
        """The bytes of each head's row, for the entry that ends at `position`."""
        assert places.page_table is not None
        cache, (number, within) = _cache(pages), divmod(position, PAGE_TOKENS)
        page = int(places.page_table[int(places.table_starts[token]) + number])
        size = cache.kv_heads * cache.slots * cache.row_bytes(pages.format)
        held = self._view(pages.address + page * pages.stride, size)
        return held.view(cache.kv_heads, cache.slots, -1)[:, within // cache.ratio]

    def _read_entries(
        self, pages: Pages, places: Places, token: int, entries: Sequence[int]
    ) -> list[Tensor]:
        """Their keys and their values, as [entry, head, column]."""
        cache, format = _cache(pages), pages.format
        held = [self._entry(pages, places, token, (n + 1) * cache.ratio - 1) for n in entries]
        row, unit = _decoded(torch.stack(held), format), GROUP_COLUMNS if format.rotated else 16
        first = cache.own_values * (cache.head_dim + -cache.head_dim % unit)
        return [row[..., : cache.head_dim], row[..., first : first + cache.value_dim]]

    def _merge(
        self, queries: SparseQueries, token: int, rows: Sequence[Tensor], is_last: bool
    ) -> None:
        """Adds some keys and values, if any, to a token's sums."""
        heads = queries.heads
        q, out, softmax = (x[token].view(heads, -1) for x in queries[:3])
        if queries.fresh:
            out.zero_()
            softmax[:, 0] = self._floats(queries.sinks, heads) if queries.sinks else -torch.inf
            softmax[:, 1] = bool(queries.sinks)
        if rows:
            keys, values = (x.repeat_interleave(heads // x.shape[1], 1) for x in rows)
            scores = torch.einsum("hd,khd->hk", q, keys) * queries.scale
            largest = torch.maximum(softmax[:, :1], scores.amax(1, keepdim=True))
            weights, kept = (scores - largest).exp(), (softmax[:, :1] - largest).exp()
            out.copy_(out * kept + torch.einsum("hk,khd->hd", weights, values))
            total = softmax[:, 1:] * kept + weights.sum(1, keepdim=True)
            softmax.copy_(torch.cat([largest, total], 1))
        if queries.finishes and is_last:
            out /= torch.where(softmax[:, 1:] == 0, 1, softmax[:, 1:])


def _cache(pages: Pages) -> EntryCache:
    assert isinstance(pages.cache, EntryCache)
    return pages.cache


def _pooled(rows: Tensor, bias: Tensor, shape: PoolShape) -> Tensor:
    """The entry of the last few groups' rows. Near a sequence's start there are fewer groups."""
    groups = rows.view(-1, shape.ratio, 1 + shape.gated, shape.parts, shape.width)
    parts = list(enumerate(groups, shape.parts - len(groups)))
    values = torch.cat([group[:, 0, part] for part, group in parts])
    if not shape.gated:
        return values.mean(0)
    offsets = bias.view(shape.ratio, shape.parts, -1)
    gates = torch.cat([group[:, 1, part] + offsets[:, part] for part, group in parts])
    return (gates.softmax(0) * values).sum(0)


def _seen(selection: Selection, token: int, within: range) -> Sequence[int]:
    if selection.chosen is None:
        return within
    firsts = (int(choice) * selection.span for choice in selection.chosen[token].tolist())
    return [n for first in firsts for n in range(first, first + selection.span) if n in within]


def _keys_and_values(rows: Tensor, cache: EntryCache) -> list[Tensor]:
    first = cache.own_values * cache.head_dim
    return [rows[..., : cache.head_dim], rows[..., first : first + cache.value_dim]]


def _encoded(x: Tensor, format: Format) -> Tensor:
    """From [head, column] to [head, byte]."""
    unit = GROUP_COLUMNS if format.rotated else 16
    x = functional.pad(saturated(x, format), (0, -x.shape[1] % unit))
    if not format.rotated:
        return x.to(format.dtype).view(torch.uint8)
    codes, scales = quantised(x)
    parts = scales.view(torch.uint8), codes.to(torch.int8).view(torch.uint8)
    return torch.cat(parts, -1).flatten(1)


def _decoded(held: Tensor, format: Format) -> Tensor:
    if format.dtype and not format.rotated:
        return held.view(format.dtype).float()
    groups = held.view(*held.shape[:-1], -1, 4 + GROUP_COLUMNS)
    return (groups[..., 4:].view(torch.int8) * groups[..., :4].view(torch.float32)).flatten(-2)
