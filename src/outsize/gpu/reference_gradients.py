"""Adds training's kernels to the reference. Autograd derives those that it can."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from outsize._native import GROUP_COLUMNS, PANEL_ROWS, Gating, Routing
from outsize.formats.layouts import F32, Format
from outsize.gpu.interface import Matrix, Segments
from outsize.gpu.reference import ForwardTorchKernels, gated
from outsize.gpu.reference_pages import as_cached
from outsize.memory.kv import KVCache
from outsize.system.sizes import round_up


class TorchKernels(ForwardTorchKernels):
    def copy(self, destination: int, source: int, size: int) -> None:
        self._view(destination, size)[:] = self._view(source, size) if source else 0

    def copy_rows(
        self, destination: int, to: Sequence[int], source: int, rows: Sequence[int], columns: int
    ) -> None:
        out, x = (
            self._floats(address, (max(used) + 1) * columns).view(-1, columns)
            for address, used in ((destination, to), (source, rows))
        )
        out[list(to)] = x[list(rows)]

    def input_gradient(self, gradient: Tensor, matrix: Matrix, out: Tensor, fresh: bool) -> None:
        if fresh:
            out.zero_()
        for slab, part in zip(matrix.slabs, gradient.split(matrix.slab_rows, 1), strict=True):
            out += part @ self._values(matrix.format, slab, part.shape[1], matrix.columns)

    def weight_gradient(
        self, gradient: Tensor, x: Tensor, blocks: Tensor, slab: int, fresh: bool
    ) -> None:
        self._add_to_slab(slab, gradient.T @ x, fresh)

    def bias_gradient(self, gradient: Tensor, blocks: Tensor, sums: int) -> None:
        self._floats(sums, gradient.shape[1]).add_(gradient.sum(0))

    def embedding_gradient(
        self, gradient: Tensor, places: Sequence[int], rows: Sequence[int], slab: int
    ) -> None:
        chosen = functional.one_hot(torch.tensor(rows, device=gradient.device)).float()
        self._add_to_slab(slab, chosen.T @ gradient[list(places)], fresh=False)

    @torch.enable_grad()
    def rms_norm_gradient(
        self, buffers: Sequence[Tensor], gain: int, epsilon: float, blocks: Tensor, sums: int
    ) -> None:
        x, gradient, inverses, out = buffers
        width = x.shape[1] // inverses.shape[1]
        x, gains = _leaves(x.view(-1, width), self._floats(gain, width))
        functional.rms_norm(x, [width], gains, epsilon).backward(gradient.view(-1, width))
        _take_gradients([x], [out])
        if sums:
            self._floats(sums, width).add_(_gradient(gains))

    @torch.enable_grad()
    def swiglu_gradient(self, buffers: Sequence[Tensor], gating: Gating) -> None:
        gate, up = _leaves(*buffers[:2])
        gated(gate, up, gating).backward(buffers[2])
        _take_gradients([gate, up], buffers[3:])

    @torch.enable_grad()
    def combine_gradient(self, buffers: Sequence[Tensor], routing: Routing) -> None:
        grouped, weights = _leaves(*buffers[:2])
        chosen = grouped.view(weights.numel(), -1)[routing.places].view(*weights.shape, -1)
        (chosen * weights[..., None]).sum(1).backward(buffers[2])
        _take_gradients([grouped, weights], buffers[3:])

    def loss_gradient(
        self, logprobs: Tensor, labels: Sequence[int], weights: Sequence[float]
    ) -> None:
        logprobs.exp_()[range(len(labels)), list(labels)] -= 1
        logprobs *= logprobs.new_tensor(weights)[:, None]

    @torch.enable_grad()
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
        tokens, heads = len(buffers[0]), buffers[0].shape[1] // cache.head_dim
        q, k, v, extra = _leaves(
            buffers[0].view(tokens, cache.kv_heads, -1, cache.head_dim),
            *(as_cached(x.view(tokens, cache.kv_heads, -1), format) for x in buffers[1:3]),
            self._floats(sinks, heads) if sinks else buffers[0].new_full([heads], -torch.inf),
        )
        trunk: list[int] = []
        for start, (begin, end) in zip(segments.starts, pairwise(segments.bounds), strict=True):
            trunk = trunk if start else [*range(begin, end)]
            rows = [*trunk[:start], *range(begin, end)]
            positions = torch.arange(len(rows), device=q.device)
            ahead = (positions[start:, None] - positions)[:, None, None]
            scores = torch.einsum("qhgd,khd->qhgk", q[begin:end] * scale, k[rows])
            hidden = (ahead < 0) | (ahead >= (cache.window or len(rows)))
            scores = scores.masked_fill(hidden, -torch.inf)
            more = extra.view(cache.kv_heads, -1, 1).expand(end - begin, -1, -1, -1)
            weights = torch.cat([scores, more], -1).softmax(-1)[..., :-1]
            out = torch.einsum("qhgk,khd->qhgd", weights, v[rows])
            out.flatten(1).backward(buffers[5][begin:end])
        _take_gradients([q, k, v], buffers[6:9])
        if sums:
            self._floats(sums, heads).add_(_gradient(extra))

    def _add_to_slab(self, slab: int, values: Tensor, fresh: bool) -> None:
        rows, columns = values.shape
        padding = 0, -columns % GROUP_COLUMNS, 0, -rows % PANEL_ROWS
        panels = functional.pad(values, padding).view(
            -1, PANEL_ROWS, round_up(columns, GROUP_COLUMNS)
        )
        sums = self._floats(slab, F32.matrix_bytes(rows, columns) // 4)
        sums.copy_(panels.mT.flatten() + (0 if fresh else sums))


def _leaves(*tensors: Tensor) -> list[Tensor]:
    return [x.clone().requires_grad_() for x in tensors]


def _gradient(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None
    return leaf.grad


def _take_gradients(leaves: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
    for leaf, out in zip(leaves, outs, strict=True):
        out.copy_(_gradient(leaf).reshape(out.shape))
