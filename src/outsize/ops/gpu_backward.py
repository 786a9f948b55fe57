"""The operations' gradients on a GPU's kernels."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from outsize._native import Gating, Routing
from outsize.formats.layouts import F32
from outsize.gpu.interface import Matrix, Segments
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.backward import Backward, label_places
from outsize.ops.batch import Batch
from outsize.ops.gpu_experts import Gpu
from outsize.ops.holdings import TrainedHoldings
from outsize.ops.interface import Norm, PerHead
from outsize.ops.tables import lookups_by_slab


class GpuBackward(Backward):
    def __init__(
        self, gpu: Gpu, store: TrainedHoldings, bounds: Sequence[int], starts: Sequence[int]
    ) -> None:
        self._gpu, self._kernels = gpu, gpu.kernels
        self._segments = Segments.of(bounds, starts, gpu.device.put)
        super().__init__(store, gpu.kernels, gpu.kernels, self._segments)

    def embed(self, table: Weight, batch: Batch, gradient: Tensor) -> None:
        lookups = lookups_by_slab(table, batch)
        for slab, address, fresh in self._store.gradients(list(lookups), lookup=True):
            if fresh:
                self._kernels.copy(address, 0, slab.size)
            places, rows = zip(*lookups[slab], strict=True)
            self._kernels.embedding_gradient(gradient, places, rows, address)

    def per_head(self, layer: PerHead, narrow: Tensor, wide: Tensor) -> None:
        size, columns = layer.weight.shape[0] // layer.heads, layer.weight.shape[1]
        for slab, address, fresh in self._store.gradients(layer.weight.slabs):
            start, end = slab.first_row, slab.first_row + slab.rows
            for first, last in pairwise(
                [start, *range(start - start % size + size, end, size), end]
            ):
                x = wide[:, first // size * columns :][:, :columns]
                panels = address + F32.matrix_bytes(first - start, columns)
                self._kernels.weight_gradient(
                    narrow[:, first:last], x, self._segments.blocks, panels, fresh
                )

    def rms_norm(self, x: Tensor, norm: Norm, gradient: Tensor) -> Tensor:
        out, inverses = self._take(*x.shape), self._take(len(x), x.shape[1] // norm.gain.shape[0])
        gain, blocks = self._store.vector(norm.gain), self._segments.blocks
        for sums in self._vector_sums(norm.gain):
            buffers = x, gradient, inverses, out
            self._kernels.rms_norm_gradient(buffers, gain, norm.epsilon, blocks, sums)
        return out

    def attention(
        self,
        saved: Sequence[Tensor],
        cache: KVCache,
        scale: float,
        sinks: Weight | None,
        gradient: Tensor,
    ) -> list[Tensor]:
        outs, format = [self._take(*x.shape) for x in saved[:3]], self._store.kv.layout.format
        means = self._take(len(gradient), 2 * gradient.shape[1] // cache.value_dim)
        buffers, scores = (
            [*saved, gradient, *outs, means],
            self._store.vector(sinks) if sinks else 0,
        )
        for sums in self._vector_sums(sinks):
            self._kernels.attention_gradient(
                buffers, cache, format, self._segments, scale, scores, sums
            )
        return outs

    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating, gradient: Tensor) -> list[Tensor]:
        outs = [self._take(*gate.shape), self._take(*up.shape)]
        self._kernels.swiglu_gradient([gate, up, gradient, *outs], gating)
        return outs

    def label_logprobs(self, logits: Tensor, labels: Sequence[int]) -> list[float]:
        picked, places = self._take(len(logits), 1), label_places(logits, labels)
        self._kernels.log_softmax(logits, logits)
        self._kernels.copy_rows(picked.data_ptr(), range(len(places)), logits.data_ptr(), places, 1)
        return list(self._gpu.link.fetch(picked).numpy().ravel().tolist())

    def loss(self, logprobs: Tensor, labels: Sequence[int], weights: Sequence[float]) -> Tensor:
        assert len(labels) == len(weights) == len(logprobs)
        self._kernels.loss_gradient(logprobs, labels, weights)
        return logprobs

    def _for_experts(self, routing: Routing) -> list["GpuBackward"]:
        sources, bounds = np.array(routing.sources), self._segments.bounds
        own = (np.searchsorted(sources[a:b], bounds) for a, b in pairwise(routing.starts))
        return [GpuBackward(self._gpu, self._store, each.tolist(), ()) for each in own]

    def _to_input(self, weight: Weight, gradient: Tensor, out: Tensor, fresh: bool) -> None:
        assert (gradient.shape[1], out.shape[1]) == weight.shape
        for first, rows, slabs in self._store.lease(weight):
            matrix = Matrix(weight.format, rows, weight.shape[1], weight.slab_rows, slabs)
            own = gradient[:, first : first + rows]
            self._kernels.input_gradient(own, matrix, out, fresh and first == 0)

    def _to_matrix(self, weight: Weight, x: Tensor, gradient: Tensor) -> None:
        assert (gradient.shape[1], x.shape[1]) == weight.shape
        for slab, address, fresh in self._store.gradients(weight.slabs):
            own = gradient[:, slab.first_row : slab.first_row + slab.rows]
            self._kernels.weight_gradient(own, x, self._segments.blocks, address, fresh)

    def _to_bias(self, gradient: Tensor, sums: int) -> None:
        self._kernels.bias_gradient(gradient, self._segments.blocks, sums)

    def _project(self, factor: Weight, x: Tensor, out: Tensor) -> None:
        (rows, columns), slabs = factor.shape, [self._store.vector(factor)]
        self._kernels.matmul(x, Matrix(F32, rows, columns, factor.slab_rows, slabs), out)

    def _scale(self, x: Tensor, factor: float) -> None:
        self._kernels.add_scaled(None, x, factor, x)
