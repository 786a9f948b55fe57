"""One layer's part of KV pages, in plain PyTorch. csrc/kernels/kv_pages.h has the layouts."""

import torch
from torch import Tensor
from torch.nn import functional

from outsize._native import GROUP_COLUMNS, PAGE_TOKENS
from outsize.formats.layouts import Format
from outsize.formats.unpack import DTYPES
from outsize.gpu.interface import Pages
from outsize.system.sizes import ceil_div


def write_head_pages(page: Tensor, pages: Pages, slot: int, key: Tensor, value: Tensor) -> None:
    for (codes, scales), x in zip(_parts(page[None], pages), (key, value), strict=True):
        x = x.view(pages.cache.kv_heads, -1)
        width = codes[0, 0, 0].numel()
        x = functional.pad(_saturated(x, pages.format), (0, width - x.shape[1]))
        if scales is not None:
            x, scales[0, slot] = _quantised(x)
        codes[0, slot] = x


def read_head_pages(held: Tensor, pages: Pages) -> list[Tensor]:
    """From [page, byte] to keys and values, as [position, head, column]."""
    dims = pages.cache.head_dim, pages.cache.value_dim
    return [
        (codes.float() if scales is None else codes * scales).flatten(3).flatten(0, 1)[..., :dim]
        for (codes, scales), dim in zip(_parts(held, pages), dims, strict=True)
    ]


def as_cached(x: Tensor, format: Format) -> Tensor:
    """What would be read back. The last dimension is a head's."""
    x, width = _saturated(x, format), x.shape[-1]
    if not format.quantised:
        return x.to(DTYPES[format]).float()
    codes, scales = _quantised(functional.pad(x, (0, -width % GROUP_COLUMNS)))
    return (codes * scales).flatten(-2)[..., :width]


def _saturated(x: Tensor, format: Format) -> Tensor:
    limit = 1e30 if format.quantised else torch.finfo(DTYPES[format]).max
    return x.nan_to_num(-limit).clamp(-limit, limit)


def _quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.unflatten(-1, (-1, GROUP_COLUMNS))
    largest = x.abs().amax(-1, keepdim=True)
    return (x * torch.where(largest > 1e-30, 127 / largest, 0)).round(), largest / 127


def _parts(held: Tensor, pages: Pages) -> list[tuple[Tensor, Tensor | None]]:
    """Views of the keys and of the values, and of their scales, as [page, slot, head, ...]."""
    cache, shape = pages.cache, (len(held), pages.cache.kv_heads)
    heads = held.view(*shape, -1)
    if not pages.format.quantised:
        lines = heads.view(DTYPES[pages.format]).view(*shape, -1, PAGE_TOKENS)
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
