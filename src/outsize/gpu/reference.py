"""The kernels in plain PyTorch. Each checks its counterpart, and stands in if that fails."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outsize._native import GROUP_COLUMNS, PAGE_TOKENS, PANEL_ROWS, Gating, Routing
from outsize.formats.layouts import Format
from outsize.formats.unpack import expand, hadamard, unpack
from outsize.gpu.draws import Draw, mix
from outsize.gpu.interface import ExpertRows, Matrix, Pages, Places
from outsize.gpu.reference_pages import read_head_pages, write_head_pages
from outsize.gpu.reference_recurrence import TorchRecurrence


class ForwardTorchKernels(TorchRecurrence):
    """`view` gives the bytes at an address."""

    def expand(self, source: int, size: int, out: int, rows: int, columns: int) -> None:
        plain = expand(self._view(source, size).cpu(), rows, columns)
        self._view(out, len(plain)).copy_(plain)

    def prepare(self, x: Tensor, format: Format, out: Tensor) -> None:
        padded = functional.pad(x, (0, out.shape[1] - x.shape[1]))
        out.copy_(hadamard(padded) / GROUP_COLUMNS if format.quantised else padded)

    def matmul(
        self, x: Tensor, matrix: Matrix, out: Tensor, scale: float = 0, prepared: bool = False
    ) -> None:
        x = hadamard(x.contiguous()) if matrix.format.quantised else x
        parts = [
            x @ self._values(matrix.format, slab, len(rows), x.shape[1]).T
            for slab, rows in zip(
                matrix.slabs, torch.arange(matrix.rows).split(matrix.slab_rows), strict=True
            )
        ]
        product = torch.cat(parts, 1) + (
            self._floats(matrix.bias, matrix.rows) if matrix.bias else 0
        )
        out.copy_(out + scale * product if scale else product)

    def grouped_matmul(
        self, x: Tensor, routing: Routing | None, groups: Sequence[ExpertRows], out: Tensor
    ) -> None:
        x = x[routing.sources] if routing else x
        for matrix, start, end in groups:
            self.matmul(x[start:end], matrix, out[start:end])

    def per_head(
        self, slab: Matrix, first_row: int, narrow: Tensor, wide: Tensor, transposed: bool
    ) -> None:
        values = self._values(slab.format, slab.slabs[0], slab.rows, slab.columns)
        heads, end = wide.view(len(wide), -1, slab.columns), first_row + slab.rows
        size = narrow.shape[1] // heads.shape[1]
        for first, last in pairwise(
            [first_row, *range((first_row // size + 1) * size, end, size), end]
        ):
            matrix, head = values[first - first_row : last - first_row], heads[:, first // size]
            if transposed:
                head.copy_(narrow[:, first:last] @ matrix + (head if first % size else 0))
            else:
                narrow[:, first:last] = head @ matrix.T

    def embed(self, format: Format, lookups: np.ndarray, out: Tensor) -> None:
        for slab, row, place in lookups.tolist():
            panel = slab + format.matrix_bytes(row - row % PANEL_ROWS, out.shape[1])
            out[place] = self._values(format, panel, PANEL_ROWS, out.shape[1])[row % PANEL_ROWS]

    def rms_norm(self, x: Tensor, gain: int, epsilon: float, out: Tensor) -> None:
        out.copy_(functional.rms_norm(x, x.shape[1:], self._floats(gain, x.shape[1]), epsilon))

    def rope(self, x: Tensor, table: Tensor, out: Tensor) -> None:
        cosine, sine = table[:, None].chunk(2, 2)
        first, second = x.view(len(x), -1, table.shape[1]).chunk(2, 2)
        turned = first * cosine - second * sine, second * cosine + first * sine
        out.copy_(torch.cat(turned, 2).flatten(1))

    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating, out: Tensor) -> None:
        out.copy_(gated(gate, up, gating))

    def add_scaled(self, x: Tensor | None, y: Tensor, factor: float, out: Tensor) -> None:
        out.copy_(factor * y if x is None else x + factor * y)

    def combine(self, grouped: Tensor, routing: Routing, weights: Tensor, out: Tensor) -> None:
        out.copy_((grouped[routing.places].view(*weights.shape, -1) * weights[..., None]).sum(1))

    def log_softmax(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x.log_softmax(1))

    def sample(self, logits: Tensor, logprobs: Tensor, draws: Sequence[Draw], out: Tensor) -> None:
        tokens = np.arange(logits.shape[1], dtype=np.uint64)
        for scores, own, draw, result in zip(logits, logprobs, draws, out, strict=True):
            if draw.temperature:
                noise = -np.log(((mix(draw.key, tokens) >> np.uint64(12)) + 0.5) / 2**52)
                scores = scores / draw.temperature - scores.new_tensor(np.log(noise))
            result[0], result[1] = (token := scores.argmax()), own[token]

    def attention(
        self,
        buffers: Sequence[Tensor],
        pages: Pages,
        places: Places,
        scale: float,
        sinks: int,
        spare: Tensor | None = None,
    ) -> None:
        (q, k, v, out, softmax), cache = buffers, pages.cache
        heads = q.shape[1] // cache.head_dim
        state = softmax.view(len(q), heads, -1)[..., :2]
        if pages.start == 0:
            out.zero_()
            state[..., 0] = self._floats(sinks, heads) if sinks else -torch.inf
            state[..., 1] = bool(sinks)
        runs = [slice(*pair) for pair in pairwise(places.bounds)]
        for token, position in enumerate(places.positions.tolist()):
            if position < pages.until:
                page = self._page(pages, places, token, position)
                write_head_pages(page, pages, position % PAGE_TOKENS, k[token], v[token])
        for run in runs:
            ends = places.positions[run, None] + 1
            first = max(pages.start, int(ends[0]) - cache.window if cache.window else 0)
            if first < (last := min(pages.until, int(ends[-1]))):
                origins = range(first - first % PAGE_TOKENS, last, PAGE_TOKENS)
                held = torch.stack([self._page(pages, places, run.start, at) for at in origins])
                keys, values = (
                    x[first - origins[0] : last - origins[0]] for x in read_head_pages(held, pages)
                )
                seen = torch.arange(first, last, device=q.device)
                hidden = (seen >= ends) | (seen < ends - (cache.window or last + int(ends[-1])))
                _merge(q[run] * scale, keys, values, hidden, out[run], state[run])
            done = (ends <= pages.until)[..., None]
            out[run].view(len(ends), heads, -1).div_(torch.where(done, state[run, :, 1:], 1))

    def _page(self, pages: Pages, places: Places, token: int, position: int) -> Tensor:
        number = (position - pages.start) // PAGE_TOKENS
        if places.page_table is not None:
            number = int(places.page_table[places.table_starts[token] + position // PAGE_TOKENS])
        size = pages.cache.page_bytes(pages.format)
        return self._view(pages.address + number * pages.stride, size)

    def _values(self, format: Format, slab: int, rows: int, columns: int) -> Tensor:
        return unpack(self._view(slab, format.matrix_bytes(rows, columns)), format, rows, columns)


def gated(gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
    if limit := gating.limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    bent = gate + gating.cubic * gate**3 if gating.cubic else gate
    return (1 if gating.bare else gate) * (gating.steepness * bent).sigmoid() * up


def _merge(
    q: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, out: Tensor, state: Tensor
) -> None:
    """Adds some positions to each query's unscaled result, its largest score and its sum."""
    grouped = q.view(len(q), keys.shape[1], -1, keys.shape[2])
    scores = torch.einsum("qhgd,khd->qhgk", grouped, keys)
    scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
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
