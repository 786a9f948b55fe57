"""The operations on the native kernels, with weights leased from the Store."""

import time
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from outsize import _native
from outsize._native import BLOCKED_TOKENS, MOST_FUSED_WEIGHTS, Gating, Routing
from outsize.formats.layouts import Format
from outsize.memory.adapters import Adapter
from outsize.memory.experts import ExpertCache
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.batch import Batch
from outsize.ops.cpu_attention import attend
from outsize.ops.cpu_experts import CpuExperts
from outsize.ops.cpu_heads import Result, multiply_heads
from outsize.ops.cpu_recurrence import CpuRecurrence
from outsize.ops.holdings import Holdings
from outsize.ops.interface import SILU, Linear, MoE, Norm, PerHead, Rotary
from outsize.ops.leasing import LeasingOps
from outsize.ops.tables import adapted_runs, lookups_by_slab, rope_table


class _Epilogue(NamedTuple):
    residual: Tensor | None = None
    gate: Tensor | None = None
    factor: float = 1.0
    gating: Gating = SILU

    def from_column(self, first: int) -> tuple[int, int, float, Gating]:
        residual, gate = (0 if x is None else x.data_ptr() + 4 * first for x in self[:2])
        return residual, gate, self.factor, self.gating


class CpuOps(LeasingOps):
    """For one set of rows, each under its own adapter or none. Results lie in the Store's
    workspace. Kernels take bare addresses, so this checks shapes."""

    def __init__(
        self, cpu: _native.Cpu, store: Holdings, adapters: Sequence[Adapter | None] = ()
    ) -> None:
        super().__init__(store, CpuRecurrence(cpu))
        self.attention_seconds, self.take = 0.0, self._take
        self.experts = CpuExperts(cpu, store)
        self._cpu = cpu
        self._rope_tables: dict[Rotary, tuple[Batch, Tensor]] = {}
        self._rows, self.adapted = len(adapters), adapted_runs(store, adapters)

    def embed(self, table: Weight, batch: Batch) -> Tensor:
        columns, lookups = table.shape[1], lookups_by_slab(table, batch)
        out, slabs = self._take(len(batch), columns), list(lookups)
        for address, slab in zip(self._store.lease_out_of_turn(slabs), slabs, strict=True):
            for place, row in lookups[slab]:
                destination = out.data_ptr() + 4 * place * columns
                self._cpu.unpack_row(table.format.code, address, row, columns, destination)
        return out

    def linear(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        self._multiply(x, layers, outs := self.outputs(x, layers))
        if self.adapted:
            for layer, out in zip(layers, outs, strict=True):
                self._add_low_rank(x, layer.weight, out)
        return outs

    def gated_linear(self, x: Tensor, gate: Linear, up: Linear, gating: Gating = SILU) -> Tensor:
        if self.adapted or len(x) < BLOCKED_TOKENS:  # Few tokens gain more from one barrier less.
            return super().gated_linear(x, gate, up, gating)
        gates, out = outs = self.outputs(x, [gate, up])
        self._multiply(x, [gate, up], outs, epilogue=_Epilogue(gate=gates, gating=gating))
        return out

    def add_linear(self, residual: Tensor, x: Tensor, layer: Linear, factor: float = 1.0) -> Tensor:
        if self.adapted:
            return super().add_linear(residual, x, layer, factor)
        (out,) = self.outputs(x, [layer])
        assert residual.shape == out.shape
        self._multiply(x, [layer], [out], epilogue=_Epilogue(residual, factor=factor))
        return out

    def prepare(self, x: Tensor, format: Format, out: Tensor) -> None:
        """Groups of columns follow each other, so `x` may be some of a product's input."""
        assert out.nbytes == format.prepared_bytes(*x.shape)
        self._cpu.prepare(format.code, x.data_ptr(), len(x), x.shape[1], out.data_ptr())

    def linear_prepared(self, x: Tensor, layer: Linear) -> Tensor:
        """With no adapter. `x` has the input's shape, and begins with its prepared form."""
        self._multiply(x, [layer], outs := self.outputs(x, [layer]), x.data_ptr())
        return outs[0]

    def per_head(self, x: Tensor, layer: PerHead, transposed: bool = False) -> Tensor:
        out, slabs = self._take(len(x), layer.columns(transposed)), iter(layer.weight.slabs)
        result, narrow, wide = (Result.WIDE, x, out) if transposed else (Result.NARROW, out, x)
        for run in self._store.lease(layer.weight):
            for address in run.addresses:
                multiply_heads(self._cpu, result, layer, next(slabs), address, narrow, wide)
        return out

    def split(self, x: Tensor, left: int, right: int) -> list[Tensor]:
        runs, rest = divmod(x.shape[1], stride := left + right)
        assert rest == 0
        outs = [self._take(len(x), runs * width) for width in (left, right)]
        for out, first, width in zip(outs, (0, left), (left, right), strict=True):
            source = x.data_ptr() + 4 * first
            self._cpu.copy_columns(out.data_ptr(), width, source, stride, len(x) * runs, width)
        return outs

    def join(self, left: Tensor, right: Tensor, runs: int) -> Tensor:
        assert len(left) == len(right)
        out = self._take(len(left), left.shape[1] + right.shape[1])
        for x, first in (left, 0), (right, left.shape[1] // runs):
            width, stride = x.shape[1] // runs, out.shape[1] // runs
            destination = out.data_ptr() + 4 * first
            self._cpu.copy_columns(destination, stride, x.data_ptr(), width, len(x) * runs, width)
        return out

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        tokens, columns = x.shape
        (width,) = norm.gain.shape
        assert columns % width == 0
        out, gain = self._take(tokens, columns), self._store.vector(norm.gain)
        rows = tokens * columns // width
        self._cpu.rms_norm(x.data_ptr(), gain, norm.epsilon, rows, width, out.data_ptr())
        return out

    def rope(self, x: Tensor, rotary: Rotary, batch: Batch, direction: int = 1) -> Tensor:
        tokens, columns = x.shape
        heads, rest = divmod(columns, head_dim := 2 * len(rotary.frequencies))
        assert tokens == len(batch)
        assert rest == 0
        out, table = self._take(tokens, columns), self._rope_table(rotary, batch)
        self._cpu.rope(
            x.data_ptr(), table.data_ptr(), tokens, heads, head_dim, direction, out.data_ptr()
        )
        return out

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: KVCache,
        scale: float,
        batch: Batch,
        sinks: Weight | None = None,
        softmax: Tensor | None = None,
    ) -> Tensor:
        started, scores = time.perf_counter(), self._store.vector(sinks) if sinks else 0
        out = attend(self._cpu, self._store, (q, k, v), cache, scale, batch, scores, softmax)
        self.attention_seconds += time.perf_counter() - started
        return out

    def room_for_softmax(self, q: Tensor, cache: KVCache) -> Tensor:
        """`attention` fills it with what the backward pass needs."""
        return self._take(len(q), 2 * q.shape[1] // cache.head_dim)

    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating = SILU) -> Tensor:
        assert gate.shape == up.shape
        out = self._take(*gate.shape)
        self._cpu.swiglu(gating, gate.data_ptr(), up.data_ptr(), out.numel(), out.data_ptr())
        return out

    def add(self, x: Tensor, y: Tensor, factor: float = 1.0) -> Tensor:
        assert x.shape == y.shape
        out = self._take(*x.shape)
        self._cpu.add_scaled(x.data_ptr(), y.data_ptr(), factor, out.numel(), out.data_ptr())
        return out

    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = self._take(*x.shape)
        self._cpu.add_scaled(0, x.data_ptr(), factor, out.numel(), out.data_ptr())
        return out

    def log_softmax(self, x: Tensor) -> Tensor:
        rows, columns = x.shape
        out = self._take(rows, columns)
        self._cpu.log_softmax(x.data_ptr(), rows, columns, out.data_ptr())
        return out

    def copy_rows(self, out: Tensor, to: Sequence[int], x: Tensor, rows: Sequence[int]) -> None:
        """Rows are as wide as the narrower of the two has them."""
        self._cpu.copy_rows(out.data_ptr(), to, x.data_ptr(), rows, min(x.shape[1], out.shape[1]))

    def copy_columns(self, out: Tensor, to: int, x: Tensor, first: int, count: int) -> None:
        assert len(out) == len(x)
        if count:
            destination, source = out.data_ptr() + 4 * to, x.data_ptr() + 4 * first
            self._cpu.copy_columns(destination, out.shape[1], source, x.shape[1], len(x), count)

    def _states(self, batch: Batch, offset: int) -> tuple[int, ...]:
        (positions, starts, table), kv = batch.addresses, self._store.kv
        table *= bool(batch.segments[0].state)
        return len(batch), positions, starts, table, kv.address, kv.layout.page_bytes // 4, offset

    def _run_cached(self, x: Tensor, routing: Routing, layer: MoE, cache: ExpertCache) -> Tensor:
        if not cache.is_whole:
            return super()._run_cached(x, routing, layer, cache)
        # Nothing here depends on the routing, so it can be replayed.
        everyone = cache.whole_layer(layer.gates[0].weight, len(layer.gates))
        return self.experts.run(x, layer, routing, [everyone])

    def _multiply(
        self,
        x: Tensor,
        layers: Sequence[Linear],
        outs: Sequence[Tensor],
        given: int = 0,
        epilogue: _Epilogue | None = None,
    ) -> None:
        """Weights that are in memory whole are multiplied together, with one barrier. The
        `epilogue` is the last layer's, and may read the others' results."""
        cpu, store = self._cpu, self._store
        (tokens, columns), pairs = x.shape, zip(layers, outs, strict=True)
        for quantised, alike in groupby(pairs, lambda pair: pair[0].weight.format.quantised):
            blocked, prepared = tokens >= BLOCKED_TOKENS and not quantised, given
            fused: list[Any] = []
            for layer, out in alike:
                weight, format = layer.weight, layer.weight.format
                assert weight.shape[1] == columns
                if not (blocked or prepared):
                    prepared = store.workspace.scratch(format.prepared_bytes(tokens, columns))
                    cpu.prepare(format.code, x.data_ptr(), tokens, columns, prepared)
                last = epilogue if layer is layers[-1] else None
                if last and fused:
                    cpu.matmul(prepared, tokens, columns, fused)
                    fused = []
                bias, runs = store.vector(layer.bias) if layer.bias else 0, store.lease(weight)
                for first, rows, slabs in runs:
                    places = bias and bias + 4 * first, out.data_ptr() + 4 * first
                    ending = weight.shape[0], last.from_column(first) if last else None
                    target = format.code, slabs, weight.slab_rows, rows, *places, *ending
                    if blocked:
                        cpu.linear(x.data_ptr(), tokens, columns, target)
                    elif isinstance(runs, Sequence) and len(fused) < MOST_FUSED_WEIGHTS:
                        fused.append(target)
                    else:
                        cpu.matmul(prepared, tokens, columns, [target])
            if fused:
                cpu.matmul(prepared, tokens, columns, fused)

    def _add_low_rank(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        assert len(x) == self._rows
        updates = []
        for first, count, adapter, address in self.adapted:
            if u := adapter.updates.get(weight.name):
                up = address + u.up + u.format.matrix_bytes(weight.first_row, u.rank)
                updates.append((first, count, u.rank, u.format.code, address + u.down, up, u.scale))
        rows, columns = weight.shape
        self._cpu.add_low_rank(updates, x.data_ptr(), columns, out.data_ptr(), rows)

    def _rope_table(self, rotary: Rotary, batch: Batch) -> Tensor:
        """Made once a step, and shared by every layer."""
        known = self._rope_tables.get(rotary)
        if known and known[0] is batch:
            return known[1]
        table = rope_table(self._cpu, rotary, batch)
        self._rope_tables[rotary] = batch, table
        return table
