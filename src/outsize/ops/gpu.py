"""The operations on a GPU's kernels. A call queues its work, and returns before that is done."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from outsize._native import PAGE_TOKENS, PANEL_ROWS, Gating
from outsize.gpu.interface import VALUE_BLOCK, Matrix, Pages, Places, Segments, States
from outsize.memory.adapters import Adapter
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.batch import Batch
from outsize.ops.gpu_experts import Gpu, GpuExperts, prepared
from outsize.ops.holdings import Holdings
from outsize.ops.interface import SILU, Linear, Norm, PerHead, Rotary
from outsize.ops.leasing import LeasingOps
from outsize.ops.tables import adapted_runs, lookups_by_slab, rope_table
from outsize.system.sizes import ceil_div, round_up

_NO_END = 1 << 30


def table_room(batch: Batch) -> int:
    """A page table has room to grow, so that a recorded step serves for long."""
    return max(1024, 1 << len(batch.page_table).bit_length())


class GpuOps(LeasingOps):
    """For one set of rows, each under its own adapter or none, as `CpuOps` is."""

    attention_seconds = 0.0  # It is not timed apart.

    def __init__(self, gpu: Gpu, store: Holdings, adapters: Sequence[Adapter | None] = ()) -> None:
        super().__init__(store, gpu.kernels)
        self._gpu, self._kernels = gpu, gpu.kernels
        self.experts = GpuExperts(gpu, store)
        self._put, self.take = gpu.device.put, self._take
        self.adapted = adapted_runs(store, adapters)
        self._rope_tables: dict[tuple[Rotary, Batch, int], Tensor] = {}
        self._places: dict[Batch, list[Places]] = {}
        self._segments: dict[Batch, Segments] = {}

    def embed(self, table: Weight, batch: Batch) -> Tensor:
        out, lookups = self._take(len(batch), table.shape[1]), lookups_by_slab(table, batch)
        for address, slab in zip(
            self._store.lease_out_of_turn(list(lookups)), lookups, strict=True
        ):
            records = np.array([(address, row, place) for place, row in lookups[slab]], np.int64)
            self._kernels.embed(table.format, records, out)
        return out

    def linear(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        self._multiply(x, layers, outs := self.outputs(x, layers))
        for layer, out in zip(layers, outs, strict=True):
            self._add_low_rank(x, layer.weight, out)
        return outs

    def per_head(self, x: Tensor, layer: PerHead, transposed: bool = False) -> Tensor:
        out, weight = self._take(len(x), layer.columns(transposed)), layer.weight
        (narrow, wide), slabs = (x, out) if transposed else (out, x), iter(weight.slabs)
        for run in self._store.lease(weight):
            for address, slab in zip(run.addresses, slabs, strict=False):
                matrix = Matrix(weight.format, slab.rows, weight.shape[1], slab.rows, [address])
                self._kernels.per_head(matrix, slab.first_row, narrow, wide, transposed)
        return out

    def split(self, x: Tensor, left: int, right: int) -> list[Tensor]:
        parts = x.view(-1, left + right).tensor_split([left], 1)
        outs = [self._take(len(x), part.numel() // len(x)) for part in parts]
        for part, out in zip(parts, outs, strict=True):
            self._kernels.add_scaled(None, part, 1.0, out.view(part.shape))
        return outs

    def join(self, left: Tensor, right: Tensor, runs: int) -> Tensor:
        out = self._take(len(left), left.shape[1] + right.shape[1])
        parts = out.view(len(out) * runs, -1).tensor_split([left.shape[1] // runs], 1)
        for x, part in zip((left, right), parts, strict=True):
            self._kernels.add_scaled(None, x.view(part.shape), 1.0, part)
        return out

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        out, gain, width = self._take(*x.shape), self._vector(norm.gain), norm.gain.shape[0]
        self._kernels.rms_norm(x.view(-1, width), gain, norm.epsilon, out.view(-1, width))
        return out

    def rope(self, x: Tensor, rotary: Rotary, batch: Batch, direction: int = 1) -> Tensor:
        self._kernels.rope(
            x, self._rope_table(rotary, batch, direction), out := self._take(*x.shape)
        )
        return out

    def room_for_softmax(self, q: Tensor, cache: KVCache) -> Tensor:
        pairs = q.shape[1] // cache.head_dim * ceil_div(cache.value_dim, VALUE_BLOCK)
        return self._take(len(q), 2 * pairs)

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
        sums = self.room_for_softmax(q, cache) if softmax is None else softmax
        out = self._take(len(q), q.shape[1] // cache.head_dim * cache.value_dim)
        self._attend((q, k, v, out, sums), cache, scale, batch, sinks)
        return out

    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating = SILU) -> Tensor:
        self._kernels.swiglu(gate, up, gating, out := self._take(*gate.shape))
        return out

    def add(self, x: Tensor, y: Tensor, factor: float = 1.0) -> Tensor:
        self._kernels.add_scaled(x, y, factor, out := self._take(*x.shape))
        return out

    def scale(self, x: Tensor, factor: float) -> Tensor:
        self._kernels.add_scaled(None, x, factor, out := self._take(*x.shape))
        return out

    def log_softmax(self, x: Tensor) -> Tensor:
        self._kernels.log_softmax(x, out := self._take(*x.shape))
        return out

    def copy_rows(self, out: Tensor, to: Sequence[int], x: Tensor, rows: Sequence[int]) -> None:
        """Rows are as wide as the narrower of the two has them."""
        if rows:
            columns = min(x.shape[1], out.shape[1])
            self._kernels.copy_rows(out.data_ptr(), to, x.data_ptr(), rows, columns)

    def copy_columns(self, out: Tensor, to: int, x: Tensor, first: int, count: int) -> None:
        if count:
            source, destination = x[:, first : first + count], out[:, to : to + count]
            self._kernels.add_scaled(None, source, 1.0, destination)

    def refill(self, batch: Batch) -> None:
        """Makes the tables of the batch that it ran those of another of the same shape."""
        put_into, ((places,),) = self._gpu.device.put_into, self._places.values()
        for (rotary, _, _), table in self._rope_tables.items():
            put_into(table, rope_table(self._gpu.cpu, rotary, batch).numpy())
        assert places.page_table is not None
        put_into(places.positions, batch.positions)
        put_into(places.table_starts, batch.table_starts)
        put_into(places.page_table, batch.page_table)

    def _attend(
        self,
        buffers: Sequence[Tensor],
        cache: KVCache,
        scale: float,
        batch: Batch,
        sinks: Weight | None,
    ) -> None:
        kv, spilled, scores = self._store.kv, self._store.spilled, self._vector(sinks)
        layout = kv.layout
        spilled = spilled if spilled and spilled.in_use else None
        until = spilled.resident_pages * PAGE_TOKENS if spilled else _NO_END
        pages = Pages(
            cache, layout.format, kv.address + layout.offsets[cache], layout.page_bytes, 0, until
        )
        spare = self._store.workspace.rest()
        for rows, places in zip(batch.turns, self._places_of(batch), strict=True):
            self._kernels.attention([x[rows] for x in buffers], pages, places, scale, scores, spare)
        for stretch, address in spilled.visit(cache) if spilled else ():
            rows = slice(stretch.rows.start, stretch.rows.stop)
            pages = Pages(cache, layout.format, address, stretch.stride, stretch.start, stretch.end)
            places = Places.of(batch.positions[rows], batch.table_starts[rows], None, self._put)
            self._kernels.attention([x[rows] for x in buffers], pages, places, scale, scores)

    def _multiply(self, x: Tensor, layers: Sequence[Linear], outs: Sequence[Tensor]) -> None:
        inputs, format = x, None
        for layer, out in zip(layers, outs, strict=True):
            weight, bias = layer.weight, self._vector(layer.bias)
            assert weight.shape[1] == x.shape[1]
            if weight.format is not format:
                inputs = prepared(self._kernels, self._store, x, format := weight.format)
            for first, rows, slabs in self._store.lease(weight):
                own = bias and bias + 4 * first
                matrix = Matrix(weight.format, rows, x.shape[1], weight.slab_rows, slabs, own)
                self._kernels.matmul(inputs, matrix, out[:, first : first + rows], 0, True)

    def _states(self, batch: Batch, offset: int) -> States:
        if batch not in self._segments:
            starts = [segment.start for segment in batch.segments]
            self._segments[batch] = Segments.of(batch.bounds, starts, self._put)
        places, kv = self._places_of(batch)[0] if batch.segments[0].state else None, self._store.kv
        return States(self._segments[batch], places, kv.address, kv.layout.page_bytes // 4, offset)

    def _vector(self, weight: Weight | None) -> int:
        return self._store.vector(weight) if weight else 0

    def _rope_table(self, rotary: Rotary, batch: Batch, direction: int) -> Tensor:
        if (key := (rotary, batch, direction)) not in self._rope_tables:
            table = rope_table(self._gpu.cpu, rotary, batch).numpy()
            if direction < 0:
                np.negative(sines := table[:, len(rotary.frequencies) :], sines)
            self._rope_tables[key] = self._put(table)
        return self._rope_tables[key]

    def _places_of(self, batch: Batch) -> list[Places]:
        if batch not in self._places:
            table = np.pad(batch.page_table, (0, table_room(batch) - len(batch.page_table)))
            self._places[batch] = [
                Places.of(batch.positions[rows], batch.table_starts[rows], table, self._put)
                for rows in batch.turns
            ]
        return self._places[batch]

    def _add_low_rank(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        for first, count, adapter, address in self.adapted:
            if (update := adapter.updates.get(weight.name)) and update.scale:
                (rows, columns), rank, own = weight.shape, update.rank, slice(first, first + count)
                part = update.up + update.format.matrix_bytes(weight.first_row, rank)
                down, up = (
                    Matrix(update.format, n, width, round_up(n, PANEL_ROWS), [address + offset])
                    for n, width, offset in ((rank, columns, update.down), (rows, rank, part))
                )
                self._kernels.matmul(x[own], down, low := self._store.workspace.borrow(count, rank))
                self._kernels.matmul(low, up, out[own], update.scale)
