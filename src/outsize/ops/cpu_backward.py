"""The operations' gradients on the native kernels."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from outsize import _native
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.backward import Backward, label_places
from outsize.ops.batch import Batch
from outsize.ops.cpu_attention import attention_shape
from outsize.ops.cpu_heads import Result, multiply_heads
from outsize.ops.cpu_recurrence import CpuRecurrence, Runs
from outsize.ops.holdings import TrainedHoldings
from outsize.ops.interface import Norm, PerHead
from outsize.ops.tables import lookups_by_slab


class CpuBackward(Backward):
    """`bounds` are each segment's first row and then the end, and `starts` their positions."""

    def __init__(
        self, cpu: _native.Cpu, store: TrainedHoldings, bounds: Sequence[int], starts: Sequence[int]
    ) -> None:
        super().__init__(store, cpu, CpuRecurrence(cpu), Runs(bounds, starts))
        self._cpu, self._bounds, self._starts = cpu, bounds, starts

    def embed(self, table: Weight, batch: Batch, gradient: Tensor) -> None:
        lookups = lookups_by_slab(table, batch)
        for slab, address, fresh in self._store.gradients(list(lookups), lookup=True):
            if fresh:
                self._cpu.copy(address, 0, slab.size)
            places, rows = zip(*lookups[slab], strict=True)
            self._cpu.embedding_gradient(gradient.data_ptr(), places, rows, table.shape[1], address)

    def per_head(self, layer: PerHead, narrow: Tensor, wide: Tensor) -> None:
        for slab, address, fresh in self._store.gradients(layer.weight.slabs):
            multiply_heads(self._cpu, Result.WEIGHT, layer, slab, address, narrow, wide, fresh)

    def rms_norm(self, x: Tensor, norm: Norm, gradient: Tensor) -> Tensor:
        (width,), (tokens, columns) = norm.gain.shape, x.shape
        out, inverses = self._take(tokens, columns), self._take(tokens, columns // width)
        gain = self._store.vector(norm.gain)
        for sums in self._vector_sums(norm.gain):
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
        sinks: Weight | None,
        gradient: Tensor,
    ) -> list[Tensor]:
        outs = [self._take(*x.shape) for x in saved[:3]]
        shape = attention_shape(saved[0], cache, self._store.kv.layout.format, scale)
        buffers = [x.data_ptr() for x in (*saved, gradient, *outs)]
        scores = self._store.vector(sinks) if sinks else 0
        for sums in self._vector_sums(sinks):
            self._cpu.attention_gradient(shape, buffers, self._bounds, self._starts, scores, sums)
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
        (rows, columns), address = logits.shape, logits.data_ptr()
        picked, places = np.zeros(rows, np.float32), label_places(logits, labels)
        self._cpu.log_softmax(address, rows, columns, address)
        self._cpu.copy_rows(picked.ctypes.data, range(rows), address, places, 1)
        return list(picked.tolist())

    def loss(self, logprobs: Tensor, labels: Sequence[int], weights: Sequence[float]) -> Tensor:
        assert len(labels) == len(weights) == len(logprobs)
        self._cpu.loss_gradient(logprobs.data_ptr(), labels, weights, logprobs.shape[1])
        return logprobs

    def _for_experts(self, routing: _native.Routing) -> list["CpuBackward"]:
        return [self] * (len(routing.starts) - 1)

    def _to_input(self, weight: Weight, gradient: Tensor, out: Tensor, fresh: bool) -> None:
        assert (gradient.shape[1], out.shape[1]) == weight.shape
        for address, slab in zip(
            self._store.lease_out_of_turn(weight.slabs), weight.slabs, strict=True
        ):
            self._cpu.linear_input_gradient(
                weight.format.code, address, slab.rows, weight.shape[1], len(out),
                gradient.data_ptr() + 4 * slab.first_row, weight.shape[0], out.data_ptr(),
                fresh and slab.index == 0,
            )  # fmt: skip

    def _to_matrix(self, weight: Weight, x: Tensor, gradient: Tensor) -> None:
        assert (gradient.shape[1], x.shape[1]) == weight.shape
        for slab, address, fresh in self._store.gradients(weight.slabs):
            if fresh and len(x) == 0:
                self._cpu.copy(address, 0, slab.size)
            self._cpu.linear_weight_gradient(
                address, slab.rows, weight.shape[1], len(x),
                gradient.data_ptr() + 4 * slab.first_row, weight.shape[0], x.data_ptr(), fresh,
            )  # fmt: skip

    def _to_bias(self, gradient: Tensor, sums: int) -> None:
        self._cpu.bias_gradient(gradient.data_ptr(), len(gradient), gradient.shape[1], sums)

    def _project(self, factor: Weight, x: Tensor, out: Tensor) -> None:
        rank, columns = factor.shape
        slabs = [self._store.vector(factor)]
        target = factor.format.code, slabs, factor.slab_rows, rank, 0, out.data_ptr(), rank, None
        self._cpu.linear(x.data_ptr(), len(x), columns, target)

    def _scale(self, x: Tensor, factor: float) -> None:
        self._cpu.add_scaled(0, x.data_ptr(), factor, x.numel(), x.data_ptr())
