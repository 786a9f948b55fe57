"""Attention over pages of keys and values. csrc/kernels/kv_pages.h has their layouts."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from outsize._native import GROUP_COLUMNS, PAGE_TOKENS
from outsize.formats.layouts import Format
from outsize.kernels.reference.base import AddressedKernels, differentiate
from outsize.kernels.types import Pages, Places, Segments
from outsize.memory.kv import KVCache
from outsize.system.sizes import ceil_div


class AttentionKernels(AddressedKernels):
    """Paged attention, and its gradient."""

    def attention(
        self,
        buffers: Sequence[Tensor],
        pages: Pages,
        places: Places,
        scale: float,
        sinks: int,
        spare: Tensor | None = None,
    ) -> None:
        """Adds k and v to the pages, and attends to them. `buffers` are q, k, v, the result and the
        softmax's sums, and perhaps the queries' sinks and relative biases. A query that sees beyond
        `pages.until` leaves its result unfinished, and the next call carries on from that. `spare`
        floats let a few queries' work be spread over a GPU, and change no bit."""
        (q, k, v, out, softmax, *biases), cache = buffers, pages.cache
        heads = q.shape[1] // cache.head_dim
        state = softmax.view(len(q), heads, -1)[..., :2]
        if pages.start == 0:
            out.zero_()
            state[..., 0] = self._floats(sinks, heads) if sinks else -torch.inf
            state[..., 1] = bool(sinks or biases)
            if biases:
                state[..., 0] = biases[0]
        last_seen = places.positions if places.last_seen is None else places.last_seen
        runs = [slice(*pair) for pair in pairwise(places.bounds)]
        for token, position in enumerate(places.positions.tolist()):
            if pages.start <= position < pages.until:
                page = self._page(pages, places, token, position)
                _write_page(page, pages, position % PAGE_TOKENS, k[token], v[token])
        for run in runs:
            own, ends = places.positions[run, None], last_seen[run, None] + 1
            first = max(pages.start, int(own[0]) + 1 - cache.window if cache.window else 0)
            if first < (last := min(pages.until, int(ends[-1]))):
                origins = range(first - first % PAGE_TOKENS, last, PAGE_TOKENS)
                held = torch.stack([self._page(pages, places, run.start, at) for at in origins])
                keys, values = (
                    x[first - origins[0] : last - origins[0]] for x in _read_pages(held, pages)
                )
                seen = torch.arange(first, last, device=q.device)
                relative = biases[1][run].view(len(own), heads, -1) if biases else None
                mask = _mask(own, seen, ends, cache, relative)
                _merge(q[run] * scale, keys, values, mask, out[run], state[run])
            done = (ends <= pages.until)[..., None]
            out[run].view(len(ends), heads, -1).div_(torch.where(done, state[run, :, 1:], 1))

    def attention_gradient(
        self,
        buffers: Sequence[Tensor],
        cache: KVCache,
        format: Format,
        segments: Segments,
        scale: float,
        sinks: int,
        sums: int,
    ) -> None:
        """`buffers` are the first five of `attention`, the gradient, room for three more, room for
        two floats for each query, and perhaps the queries' two biases and room for their gradients.
        `sums` are the gradient of the heads' sinks."""
        tokens, heads = len(buffers[0]), buffers[0].shape[1] // cache.head_dim

        def attend(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Tensor:
            results, (extra, *relative) = [], others
            for rows, start in segments.lineages():
                positions = torch.arange(len(rows), device=q.device)
                own, last = rows[start:], positions[start:, None]
                if segments.last_seen is not None:
                    last = last.new_tensor(segments.last_seen[own])[:, None]
                bias = relative[0][own].view(len(own), heads, -1) if relative else None
                scores = torch.einsum("qhgd,khd->qhgk", q[own] * scale, k[rows])
                scores = scores + _mask(positions[start:, None], positions, last + 1, cache, bias)
                more = extra.expand(tokens, heads)[own].view(len(own), cache.kv_heads, -1, 1)
                weights = torch.cat([scores, more], -1).softmax(-1)[..., :-1]
                results.append(torch.einsum("qhgk,khd->qhgd", weights, v[rows]))
            return torch.cat(results)

        scores = self._floats(sinks, heads) if sinks else buffers[0].new_full([heads], -torch.inf)
        inputs = (
            buffers[0].view(tokens, cache.kv_heads, -1, cache.head_dim),
            *(as_cached(x.view(tokens, cache.kv_heads, -1), format) for x in buffers[1:3]),
            *(buffers[10:12] or [scores]),
        )
        outs = [*buffers[6:9], *buffers[12:]]
        self._add_to(sums, differentiate(attend, inputs, buffers[5], outs))

    def _page(self, pages: Pages, places: Places, token: int, position: int) -> Tensor:
        number = (position - pages.start) // PAGE_TOKENS
        if places.page_table is not None:
            number = int(places.page_table[places.table_starts[token] + position // PAGE_TOKENS])
        size = pages.cache.page_bytes(pages.format)
        return self._view(pages.address + number * pages.stride, size)


def _mask(
    own: Tensor, seen: Tensor, ends: Tensor, cache: KVCache, relative: Tensor | None
) -> Tensor:
    """What is added to the scores of the positions `seen`: [query, KV head, group, position]."""
    distance = own - seen
    hidden = (seen >= ends) | (distance >= (cache.window or torch.inf))
    mask = torch.where(hidden, -torch.inf, 0.0)[:, None]
    if relative is None:
        return mask[:, None]
    column = distance.where(distance >= 0, extent := relative.shape[2]).clamp(max=extent)
    columns = column[:, None].expand(-1, relative.shape[1], -1).long()
    mask = mask + functional.pad(relative, (0, 1)).gather(2, columns)
    return mask.view(len(own), cache.kv_heads, -1, len(seen))


def _merge(
    q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, out: Tensor, state: Tensor
) -> None:
    """Adds some positions to each query's unscaled result, its largest score and its sum."""
    grouped = q.view(len(q), keys.shape[1], -1, keys.shape[2])
    scores = torch.einsum("qhgd,khd->qhgk", grouped, keys)
    scores = torch.where(mask > -torch.inf, scores + mask, -torch.inf)
    before, total = state.reshape(*scores.shape[:3], 2).chunk(2, -1)
    largest = torch.maximum(before, scores.amax(-1, keepdim=True))
    shift = largest.nan_to_num(neginf=0)
    weights, kept = (scores - shift).exp(), (before - shift).exp()
    merged = out.view(*scores.shape[:3], -1) * kept + torch.einsum(
        "qhgk,khd->qhgd", weights, values
    )
    out.copy_(merged.flatten(1))
    state.copy_(
        torch.cat([largest, total * kept + weights.sum(-1, keepdim=True)], -1).flatten(1, 2)
    )


def _write_page(page: Tensor, pages: Pages, slot: int, key: Tensor, value: Tensor) -> None:
    for (codes, scales), x in zip(_parts(page[None], pages), (key, value), strict=True):
        x = x.view(pages.cache.kv_heads, -1)
        width = codes[0, 0, 0].numel()
        x = functional.pad(saturated(x, pages.format), (0, width - x.shape[1]))
        if scales is not None:
            x, scales[0, slot] = quantised(x)
        codes[0, slot] = x


def _read_pages(held: Tensor, pages: Pages) -> list[Tensor]:
    """From [page, byte] to keys and values, as [position, head, column]."""
    dims = pages.cache.head_dim, pages.cache.value_dim
    return [
        (codes.float() if scales is None else codes * scales).flatten(3).flatten(0, 1)[..., :dim]
        for (codes, scales), dim in zip(_parts(held, pages), dims, strict=True)
    ]


def as_cached(x: Tensor, format: Format) -> Tensor:
    """What would be read back. The last dimension is a head's."""
    x, width = saturated(x, format), x.shape[-1]
    if not format.rotated:
        return x.to(_dtype(format)).float()
    codes, scales = quantised(functional.pad(x, (0, -width % GROUP_COLUMNS)))
    return (codes * scales).flatten(-2)[..., :width]


def _dtype(format: Format) -> torch.dtype:
    assert format.dtype
    return format.dtype


def saturated(x: Tensor, format: Format) -> Tensor:
    limit = 1e30 if format.rotated else torch.finfo(_dtype(format)).max
    return x.nan_to_num(-limit).clamp(-limit, limit)


def quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.unflatten(-1, (-1, GROUP_COLUMNS))
    largest = x.abs().amax(-1, keepdim=True)
    return (x * torch.where(largest > 1e-30, 127 / largest, 0)).round(), largest / 127


def _parts(held: Tensor, pages: Pages) -> list[tuple[Tensor, Tensor | None]]:
    """Views of the keys and of the values, and of their scales, as [page, slot, head, ...]."""
    cache, shape = pages.cache, (len(held), pages.cache.kv_heads)
    heads = held.view(*shape, -1)
    if not pages.format.rotated:
        lines = heads.view(_dtype(pages.format)).view(*shape, -1, PAGE_TOKENS)
        rows = lines[:, :, cache.head_dim :].view(*shape, PAGE_TOKENS, -1)
        return [(lines[:, :, : cache.head_dim].movedim(3, 1), None), (rows.movedim(2, 1), None)]
    size, count = 4 + GROUP_COLUMNS, ceil_div(cache.head_dim, GROUP_COLUMNS)
    groups = heads.view(torch.int8).view(*shape, -1, size * PAGE_TOKENS)
    keys, rows = groups[:, :, :count], groups[:, :, count:].view(*shape, PAGE_TOKENS, -1, size)
    key_codes = keys[..., 4 * PAGE_TOKENS :].view(*shape, count, GROUP_COLUMNS, PAGE_TOKENS)
    key_scales = keys[..., : 4 * PAGE_TOKENS].view(torch.float32)[..., None, :]
    return [
        (key_codes.movedim(4, 1), key_scales.movedim(4, 1)),
        (rows[..., 4:].movedim(2, 1), rows[..., :4].view(torch.float32).movedim(2, 1)),
    ]
