"""The operations' gradients on the native kernels. Each weight's is added to in token order."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from outsize import _native
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.batch import Batch
from outsize.ops.cpu import lookups_by_slab
from outsize.ops.cpu_attention import attention_shape
from outsize.ops.cpu_experts import groups, ungrouped
from outsize.ops.cpu_heads import Result, multiply_heads
from outsize.ops.holdings import Factors, TrainedHoldings
from outsize.ops.interface import Linear, Norm, PerHead


class CpuBackward:
    def __init__(self, cpu: _native.Cpu, store: TrainedHoldings) -> None:
        self._cpu = cpu
        self._store = store
        self._take = store.workspace.take

    def trains(self, *weights: Weight | None) -> bool:
        store = self._store
        return any(w and (store.trains(w) or store.factors(w)) for w in weights)

    def embed(self, table: Weight, batch: Batch, gradient: Tensor) -> None:
        lookups = lookups_by_slab(table, batch)
        for slab, address, fresh in self._store.gradients(list(lookups), lookup=True):
            if fresh:
                self._cpu.copy(address, 0, slab.size)
            places, rows = zip(*lookups[slab], strict=True)
            self._cpu.embedding_gradient(gradient.data_ptr(), places, rows, table.shape[1], address)

    def linear(
        self,
        saved: Callable[[], Tensor] | None,
        layers: Sequence[Linear],
        gradients: Sequence[Tensor],
        wanted: bool,
    ) -> Tensor | None:
        """Gives the input's gradient if it is `wanted`. The input is `saved` if a layer trains."""
        pairs, out = list(zip(layers, gradients, strict=True)), None
        if wanted:
            out = self._take(len(gradients[0]), layers[0].weight.shape[1])
            for place, (layer, gradient) in enumerate(pairs):
                self._to_input(layer.weight, gradient, out, fresh=place == 0)
        if saved:
            x = saved()
            for layer, gradient in pairs:
                self._to_weights(layer, x, gradient, out)
        return out

    def grouped_linear(
        self,
        saved: Callable[[], Tensor] | None,
        routing: _native.Routing,
        kinds: Sequence[Sequence[Linear]],
        gradients: Sequence[Tensor],
    ) -> Tensor:
        views = [ungrouped(x, kind, 0) for x, kind in zip(gradients, kinds, strict=True)]
        tokens, columns = len(gradients[0]), kinds[0][0].weight.shape[1]
        out = self._take(tokens, len(views[0]) // tokens * columns)
        x = saved() if saved else out
        parts = groups(routing, ungrouped(x, kinds[0], 1), ungrouped(out, kinds[0], 1), *views)
        for (own, result, *slopes), *layers in zip(parts, *kinds, strict=True):
            for place, (layer, slope) in enumerate(zip(layers, slopes, strict=True)):
                self._to_input(layer.weight, slope, result, fresh=place == 0)
                if saved:
                    self._to_weights(layer, own, slope, None)
        return out

    def per_head(self, layer: PerHead, narrow: Tensor, wide: Tensor) -> None:
        """Adds to the weight's gradient. One of the two is an input, and the other a gradient."""
        for slab, address, fresh in self._store.gradients(layer.weight.slabs):
            multiply_heads(self._cpu, Result.WEIGHT, layer, slab, address, narrow, wide, fresh)

    def rms_norm(self, x: Tensor, norm: Norm, gradient: Tensor) -> Tensor:
        (width,), (tokens, columns) = norm.gain.shape, x.shape
        out, inverses = self._take(tokens, columns), self._take(tokens, columns // width)
        gain = self._store.vector(norm.gain)
        for sums in self._vector_sums(norm.gain) if self._store.trains(norm.gain) else [0]:
            self._cpu.rms_norm_gradient(
                x.data_ptr(), gain, norm.epsilon, inverses.numel(), width,
                gradient.data_ptr(), inverses.data_ptr(), out.data_ptr(), sums,
            )  # fmt: skip
        return out

    def attention(
        self,
        saved: Sequence[Tensor],
        cache: KVCache,
        scale: float,
        batch: Batch,
        sinks: Weight | None,
        gradient: Tensor,
    ) -> list[Tensor]:
        """`saved` holds q, k, v, the result and its softmax. Sequences must be whole."""
        assert all(segment.start == 0 for segment in batch.segments)
        outs = [self._take(*x.shape) for x in saved[:3]]
        shape = attention_shape(saved[0], cache, self._store.kv.layout.format, scale)
        buffers = [x.data_ptr() for x in (*saved, gradient, *outs)]
        bounds = list(accumulate((len(each.token_ids) for each in batch.segments), initial=0))
        scores = self._store.vector(sinks) if sinks else 0
        for sums in self._vector_sums(sinks) if sinks and self._store.trains(sinks) else [0]:
            self._cpu.attention_gradient(shape, buffers, bounds, scores, sums)
        return outs

    def swiglu(
        self, gate: Tensor, up: Tensor, gating: _native.Gating, gradient: Tensor
    ) -> list[Tensor]:
        outs = [self._take(*gate.shape), self._take(*up.shape)]
        self._cpu.swiglu_gradient(
            gating, gate.data_ptr(), up.data_ptr(), gradient.data_ptr(), gate.numel(),
            outs[0].data_ptr(), outs[1].data_ptr(),
        )  # fmt: skip
        return outs

    def label_logprobs(self, logits: Tensor, labels: Sequence[int]) -> list[float]:
        """Turns `logits` into log-probabilities in place, and gives each row's for its label."""
        (rows, columns), address = logits.shape, logits.data_ptr()
        assert len(labels) == rows
        assert all(0 <= label < columns for label in labels)
        self._cpu.log_softmax(address, rows, columns, address)
        picked = np.zeros(rows, np.float32)
        places = [row * columns + label for row, label in enumerate(labels)]
        self._cpu.copy_rows(picked.ctypes.data, range(rows), address, places, 1)
        return list(picked.tolist())

    def loss(self, logprobs: Tensor, labels: Sequence[int], weights: Sequence[float]) -> Tensor:
        """In place: the logits' gradient, for the sum of each label's -weight * logprob."""
        assert len(labels) == len(weights) == len(logprobs)
        self._cpu.loss_gradient(logprobs.data_ptr(), labels, weights, logprobs.shape[1])
        return logprobs

    def _to_input(self, weight: Weight, gradient: Tensor, out: Tensor, fresh: bool) -> None:
        assert (gradient.shape[1], out.shape[1]) == weight.shape
        for first, rows, (slab,) in self._store.lease(weight):
            self._cpu.linear_input_gradient(
                weight.format.code, slab, rows, weight.shape[1], len(out),
                gradient.data_ptr() + 4 * first, weight.shape[0], out.data_ptr(),
                fresh and first == 0,
            )  # fmt: skip

    def _to_weights(self, layer: Linear, x: Tensor, gradient: Tensor, out: Tensor | None) -> None:
        if self._store.trains(layer.weight):
            self._to_matrix(layer.weight, x, gradient)
        if layer.bias and self._store.trains(layer.bias):
            for sums in self._vector_sums(layer.bias):
                self._cpu.bias_gradient(gradient.data_ptr(), len(x), layer.bias.shape[0], sums)
        if factors := self._store.factors(layer.weight):
            self._to_factors(factors, x, gradient, out)

    def _to_matrix(self, weight: Weight, x: Tensor, gradient: Tensor) -> None:
        assert (gradient.shape[1], x.shape[1]) == weight.shape
        for slab, address, fresh in self._store.gradients(weight.slabs):
            if fresh and len(x) == 0:
                self._cpu.copy(address, 0, slab.size)
            self._cpu.linear_weight_gradient(
                address, slab.rows, weight.shape[1], len(x),
                gradient.data_ptr() + 4 * slab.first_row, weight.shape[0], x.data_ptr(), fresh,
            )  # fmt: skip

    def _to_factors(
        self, factors: Factors, x: Tensor, gradient: Tensor, out: Tensor | None
    ) -> None:
        down, up, scale = factors
        (rank, columns), tokens = down.shape, len(x)
        low, low_gradient = self._take(tokens, rank), self._take(tokens, rank)
        self._cpu.linear(
            down.format.code, x.data_ptr(), tokens, columns, [self._store.vector(down)],
            down.slab_rows, rank, 0, low.data_ptr(), rank,
        )  # fmt: skip
        self._to_input(up, gradient, low_gradient, fresh=True)
        for small in low, low_gradient:
            self._cpu.add_scaled(0, small.data_ptr(), scale, small.numel(), small.data_ptr())
        self._to_matrix(up, low, gradient)
        self._to_matrix(down, x, low_gradient)
        if out is not None:
            self._to_input(down, low_gradient, out, fresh=False)

    def _vector_sums(self, weight: Weight) -> Iterator[int]:
        for slab, address, fresh in self._store.gradients(weight.slabs):
            if fresh:
                self._cpu.copy(address, 0, slab.size)
            yield address
