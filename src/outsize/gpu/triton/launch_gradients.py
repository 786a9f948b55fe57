"""Adds the kernels that only training needs."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor
from triton import next_power_of_2

from outsize._native import Routing
from outsize.formats.layouts import F32, Format
from outsize.gpu.triton import attention_gradients, gradients, plain_factors
from outsize.gpu.triton.launch_attention import biases_or
from outsize.gpu.triton.launch_matmul import DEPTH, TILE_ROWS, panel_bytes
from outsize.gpu.triton.launch_sparse import SparseTritonKernels
from outsize.gpu.triton.launcher import BLOCK, are_aligned, row_blocks
from outsize.kernels.types import (
    BLOCK_TOKENS,
    VALUE_BLOCK,
    ElementwiseFunction,
    Matrix,
    Operand,
    Segments,
    Vector,
    strided,
)
from outsize.memory.kv import KVCache
from outsize.system.sizes import ceil_div

_WIDE = gradients.WIDE.value


class TritonKernels(SparseTritonKernels):
    """All of a GPU's kernels. Gradients are never rounded to f16, whose range is too small."""

    def input_gradient(self, gradient: Tensor, matrix: Matrix, out: Tensor, fresh: bool) -> None:
        gradient = gradient[:, matrix.span]
        self.launch(
            gradients.input_gradient, (ceil_div(len(out), _WIDE), ceil_div(matrix.columns, DEPTH)),
            gradient, gradient.stride(0), out, len(out), self._slabs(matrix),
            min(matrix.slab_rows, matrix.rows), panel_bytes(matrix.format, matrix.columns),
            matrix.rows, matrix.columns, int(fresh), self._codebook(matrix.format),
            format=matrix.format.code, kind=self._kind, aligned=are_aligned(gradient),
            num_stages=self._stages,
        )  # fmt: skip

    def weight_gradient(
        self, gradient: Tensor, x: Tensor, segments: Segments, slab: int, fresh: bool
    ) -> None:
        rows, columns = gradient.shape[1], x.shape[1]
        blocks = self._table_for(segments, _block_edges)
        self.launch(
            gradients.weight_gradient, (ceil_div(rows, TILE_ROWS), ceil_div(columns, _WIDE)),
            gradient, gradient.stride(0), x, x.stride(0), blocks, len(blocks) - 1, slab, rows,
            columns, int(fresh), kind=self._kind, aligned=are_aligned(gradient, x),
            num_stages=self._stages,
        )  # fmt: skip

    def project(self, x: Tensor, factor: int, scale: float, low: Tensor, fresh: bool) -> None:
        (tokens, columns), rank = x.shape, low.shape[1]
        operands = x, columns, 1, factor, 1, columns
        self._product(operands, low, (tokens, rank, columns), scale, fresh)

    def add_expanded(self, low: Tensor, factor: int, out: Tensor) -> None:
        (tokens, rank), columns = low.shape, out.shape[1]
        self._product((low, rank, 1, factor, columns, 1), out, (tokens, columns, rank), 1, False)

    def factor_gradient(
        self, low: Tensor, x: Tensor, segments: Segments, sums: int, fresh: bool
    ) -> None:
        """A sequence at a time, so that it does not matter which share a pass."""
        rank, columns = low.shape[1], x.shape[1]
        for first, end in pairwise(dict.fromkeys(segments.bounds)):
            operands = low[first:], 1, rank, x[first:], columns, 1
            self._product(operands, sums, (rank, columns, end - first), 1, fresh and first == 0)

    def _product(
        self,
        operands: Sequence[Tensor | int],
        out: Tensor | int,
        shape: Sequence[int],
        scale: float,
        fresh: bool,
    ) -> None:
        rows, columns = plain_factors.ROWS.value, plain_factors.COLUMNS.value
        grid = ceil_div(shape[0], rows), ceil_div(shape[1], columns)
        self.launch(plain_factors.product, grid, *operands, out, *shape, float(scale), int(fresh))

    def bias_gradient(self, gradient: Tensor, segments: Segments, sums: int) -> None:
        self._sum_columns(gradient, None, None, segments, 1, sums)

    def embedding_gradient(
        self, gradient: Tensor, places: Sequence[int], rows: Sequence[int], slab: int
    ) -> None:
        distinct, counts = np.unique(rows, return_counts=True)
        records = np.stack([distinct, counts.cumsum() - counts, counts.cumsum()], 1)
        ordered = np.array(places)[np.argsort(rows, kind="stable")]
        self.launch(
            gradients.embedding_gradient, (len(records), ceil_div(gradient.shape[1], BLOCK)),
            gradient, *(self._put(x.astype(np.int32)) for x in (records, ordered)), slab,
            gradient.shape[1],
        )  # fmt: skip

    def rms_norm_gradient(
        self, buffers: Sequence[Tensor], gain: Vector, epsilon: float, segments: Segments, sums: int
    ) -> None:
        x, gradient, inverses, out = buffers
        self.launch(
            gradients.rms_norm_gradient, [inverses.numel()], x, gain.address, gradient, inverses,
            out, epsilon, gain.size, block=min(BLOCK, next_power_of_2(gain.size)),
        )  # fmt: skip
        if sums:
            self._sum_columns(gradient, x, inverses, segments, inverses.shape[1], sums)

    def elementwise_gradient(
        self, function: ElementwiseFunction, operands: Sequence[Operand], buffers: Sequence[Tensor]
    ) -> None:
        (x, y), (gradient, to_x, to_y) = operands, buffers
        matrices = *strided(x), *strided(y), to_x, to_x.stride(0), gradient, to_y
        self._apply(f"{function.name}_gradient", gradient.shape, matrices, function.floats)

    def combine_gradient(self, buffers: Sequence[Tensor], routing: Routing) -> None:
        grouped, weights, gradient, *outs = buffers
        self.launch(
            gradients.combine_gradient, [weights.numel()], grouped,
            self._put(np.array(routing.places, np.int32)), weights, gradient, *outs,
            gradient.shape[1], weights.shape[1],
        )  # fmt: skip

    def loss_gradient(
        self, logprobs: Tensor, labels: Sequence[int], weights: Sequence[float]
    ) -> None:
        tables = self._put(np.array(labels, np.int32)), self._put(np.array(weights, np.float32))
        self.launch(
            gradients.loss_gradient, row_blocks(logprobs), logprobs, *tables, logprobs.shape[1]
        )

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
        q, k, v, out, softmax, gradient, to_q, to_k, to_v, means, *biases = buffers
        own_sinks, relative, extent = biases_or(sinks, biases)
        to_sinks, to_relative = biases[2:] or (None, None)
        if to_relative is not None:
            self.copy(to_relative.data_ptr(), 0, to_relative.nbytes)
        last_seen = None if segments.last_seen is None else self._table_for(segments, _last_seen)
        heads, dims = q.shape[1] // cache.head_dim, (cache.head_dim, cache.value_dim)
        state = softmax, softmax.shape[1] // heads
        self.launch(
            attention_gradients.attention_means, (len(q), heads),
            out, gradient, *state, own_sinks, means, cache.value_dim, to_sinks,
        )  # fmt: skip
        if sums:
            self._sum_columns(means[:, heads:], None, None, segments, 1, sums)
        blocks, records = (self._table_for(segments, f) for f in (_block_edges, _block_records))
        width = max(32, min(VALUE_BLOCK, next_power_of_2(max(dims))))
        for of_keys, count in (False, heads), (True, cache.kv_heads):
            self.launch(
                attention_gradients.attention_gradient,
                (len(blocks) - 1, count, ceil_div(max(dims), width)),
                q, k, v, *state, gradient, means, to_q, to_k, to_v, blocks,
                records, heads, heads // cache.kv_heads, *dims, cache.window, scale,
                last_seen, relative, to_relative, extent, biased=bool(biases),
                format=format.code, score_kind=self._kind_for_scores(format),
                kind="f32" if format is F32 else self._kind, width=width, of_keys=of_keys,
                num_stages=1,
            )  # fmt: skip

    def _sum_columns(
        self,
        gradient: Tensor,
        x: Tensor | None,
        inverses: Tensor | None,
        segments: Segments,
        runs: int,
        sums: int,
    ) -> None:
        width, blocks = gradient.shape[1] // runs, self._table_for(segments, _block_edges)
        self.launch(
            gradients.column_sums, [ceil_div(width, 32)],
            gradient, gradient.stride(0), x, inverses, blocks, len(blocks) - 1, runs, width, sums,
        )  # fmt: skip


def _block_edges(segments: Segments) -> list[int]:
    firsts = (row for pair in pairwise(segments.bounds) for row in range(*pair, BLOCK_TOKENS))
    return [*firsts, segments.bounds[-1]]


def _last_seen(segments: Segments) -> np.ndarray | None:
    return segments.last_seen


def _block_records(segments: Segments) -> list[list[int]]:
    records: list[list[int]] = []
    trunk = range(0)
    for start, (begin, end) in zip(segments.starts, pairwise(segments.bounds), strict=True):
        own = range(len(records), len(records) + ceil_div(end - begin, BLOCK_TOKENS))
        trunk = trunk if start else own
        behind = (trunk.start, trunk.stop) if start else (0, 0)
        seen = np.arange(1, len(own) + 1)  # How many of its own blocks each one sees.
        if segments.last_seen is not None:
            last_rows = np.minimum(begin + BLOCK_TOKENS * seen, end) - 1
            seen = (segments.last_seen[last_rows] - start) // BLOCK_TOKENS + 1
        seers = own.start + np.searchsorted(seen, np.arange(len(own)), "right")
        records += [
            [start + BLOCK_TOKENS * n, *behind, own.start, own.start + seen[n], seers[n], own.stop]
            for n in range(len(own))
        ]
        for block in trunk:
            records[block][-1] = own.stop
    return records
