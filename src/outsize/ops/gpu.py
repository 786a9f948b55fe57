"""The operations on a GPU's kernels. A call queues its work, and returns before that is done."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from outsize import _native
from outsize._native import GROUP_COLUMNS, PAGE_TOKENS, PANEL_ROWS, Gating, Routing
from outsize.gpu.interface import VALUE_BLOCK, Device, Group, Kernels, Matrix, Pages, Places
from outsize.gpu.link import Link
from outsize.memory.adapters import Adapter
from outsize.memory.experts import Wave
from outsize.memory.guest import Guest
from outsize.memory.kv import KVCache
from outsize.memory.store import Store
from outsize.memory.weight import Weight
from outsize.ops.batch import Batch
from outsize.ops.cpu import adapted_runs, lookups_by_slab, rope_table
from outsize.ops.interface import SILU, Linear, Mixture, Norm, PerHead, Rotary
from outsize.sizes import ceil_div, round_up

_NO_END = 1 << 30


class Gpu(NamedTuple):
    device: Device
    kernels: Kernels
    link: Link
    cpu: _native.Cpu  # For RoPE's tables and for routing, which are the same bits as on a CPU.


class GpuOps:
    """For one set of rows, each under its own adapter or none, as `CpuOps` is."""

    attention_seconds = 0.0  # It is not timed apart.

    def __init__(
        self, gpu: Gpu, store: Store | Guest, adapters: Sequence[Adapter | None] = ()
    ) -> None:
        self._gpu, self._kernels, self._store = gpu, gpu.kernels, store
        self._take = store.workspace.take
        self._adapted = adapted_runs(store, adapters)
        self._rope_tables: dict[tuple[Rotary, Batch], Tensor] = {}
        self._places: dict[Batch, Places] = {}

    def embed(self, table: Weight, batch: Batch) -> Tensor:
        out, lookups = self._take(len(batch), table.shape[1]), lookups_by_slab(table, batch)
        for address, slab in zip(
            self._store.lease_out_of_turn(list(lookups)), lookups, strict=True
        ):
            records = np.array([(address, row, place) for place, row in lookups[slab]], np.int64)
            self._kernels.embed(table.format, records, out)
        return out

    def linear(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        outs = [self._take(len(x), layer.weight.shape[0]) for layer in layers]
        self._multiply(x, list(zip(layers, outs, strict=True)))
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

    def rope(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        if (rotary, batch) not in self._rope_tables:
            table = rope_table(self._gpu.cpu, rotary, batch).numpy()
            self._rope_tables[rotary, batch] = self._gpu.device.put(table)
        self._kernels.rope(x, self._rope_tables[rotary, batch], out := self._take(*x.shape))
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
    ) -> Tensor:
        kv, spilled, scores = self._store.kv, self._store.spilled, self._vector(sinks)
        heads, layout = q.shape[1] // cache.head_dim, kv.layout
        sums = self._take(len(q), 2 * heads * ceil_div(cache.value_dim, VALUE_BLOCK))
        out = self._take(len(q), heads * cache.value_dim)
        buffers = q, k, v, out, sums
        spilled = spilled if spilled and spilled.in_use else None
        until = spilled.resident_pages * PAGE_TOKENS if spilled else _NO_END
        pages = Pages(
            cache, layout.format, kv.address + layout.offsets[cache], layout.page_bytes, 0, until
        )
        places = self._places.setdefault(
            batch, Places(batch.positions, batch.table_starts, batch.page_table)
        )
        self._kernels.attention(buffers, pages, places, scale, scores)
        for stretch, address in spilled.visit(cache) if spilled else ():
            rows = slice(stretch.rows.start, stretch.rows.stop)
            pages = Pages(cache, layout.format, address, stretch.stride, stretch.start, stretch.end)
            places = Places(batch.positions[rows], batch.table_starts[rows], None)
            self._kernels.attention([x[rows] for x in buffers], pages, places, scale, scores)
        return out

    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating = SILU) -> Tensor:
        self._kernels.swiglu(gate, up, gating, out := self._take(*gate.shape))
        return out

    def mixture(self, x: Tensor, layer: Mixture) -> Tensor:
        """The host has to know the choices, to bring those experts."""
        cache, kernels, tokens = self._store.experts, self._kernels, len(x)
        assert cache
        routing, weights = self._route(x, layer, layer.top_k)
        cache.request(layer.gates[0].weight, routing.used())
        if not cache.is_whole:
            cache.observe(routing.starts, tokens)
            if following := layer.following:
                guess, _ = self._route(x, following, following.sure_k)
                cache.prefetch(following.gates[0].weight, guess.used())
        (inner, columns), rows = layer.gates[0].weight.shape, tokens * layer.top_k
        quantised = layer.gates[0].weight.format.quantised
        padded = round_up(inner, GROUP_COLUMNS)
        widths = inner, inner, padded * quantised, columns
        gate, up, spare, grouped = (
            self._take(tokens, layer.top_k * n).view(rows, n) for n in widths
        )
        inputs = self._rotated(x) if quantised else x
        for wave in cache.waves():
            gates, ups, downs = self._groups(layer, routing.starts, wave)
            kernels.grouped_matmul(inputs, routing, gates, gate)
            kernels.grouped_matmul(inputs, routing, ups, up)
            kernels.swiglu(gate, up, layer.gating, gate)
            if quantised:
                kernels.rotate(gate, spare)
            kernels.grouped_matmul(spare if quantised else gate, None, downs, grouped)
        kernels.combine(
            grouped, routing, self._gpu.device.put(weights), out := self._take(*x.shape)
        )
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

    def _multiply(self, x: Tensor, pairs: Sequence[tuple[Linear, Tensor]]) -> None:
        quantised = any(layer.weight.format.quantised for layer, _ in pairs)
        rotated = self._rotated(x) if quantised else x
        for layer, out in pairs:
            weight, bias = layer.weight, self._vector(layer.bias)
            assert weight.shape[1] == x.shape[1]
            inputs = rotated if weight.format.quantised else x
            for first, rows, slabs in self._store.lease(weight):
                own = bias and bias + 4 * first
                matrix = Matrix(weight.format, rows, x.shape[1], weight.slab_rows, slabs, own)
                self._kernels.matmul(inputs, matrix, out[:, first : first + rows])

    def _vector(self, weight: Weight | None) -> int:
        return self._store.vector(weight) if weight else 0

    def _rotated(self, x: Tensor) -> Tensor:
        """Good until the next `take`."""
        out = self._store.workspace.borrow(len(x), round_up(x.shape[1], GROUP_COLUMNS))
        self._kernels.rotate(x, out)
        return out

    def _route(self, x: Tensor, layer: Mixture, top_k: int) -> tuple[Routing, np.ndarray]:
        logits, offsets = self._gpu.link.fetch(self.linear(x, layer.router)[0]), None
        if layer.groups:
            address = self._vector(layer.groups.offsets)
            offsets = self._gpu.link.fetch(self._gpu.device.view(address, 4 * len(layer.gates)))
        routing, weights = layer.routing(top_k), np.empty((len(x), top_k), np.float32)
        address = 0 if offsets is None else offsets.data_ptr()
        self._gpu.cpu.route(routing, logits.data_ptr(), address, len(x), weights.ctypes.data)
        return routing, weights

    def _groups(self, layer: Mixture, starts: Sequence[int], wave: Wave) -> Iterator[list[Group]]:
        """Those of the gates, of the ups and of the downs."""
        for kind, offsets in zip((layer.gates, layer.ups, layer.downs), layer.offsets, strict=True):
            weight, groups = kind[0].weight, []
            for expert, address in wave:
                slabs, bias = (
                    [address + at for at in offsets[expert]],
                    self._vector(kind[expert].bias),
                )
                matrix = Matrix(
                    weight.format, weight.shape[0], weight.shape[1], weight.slab_rows, slabs, bias
                )
                groups.append(Group(matrix, starts[expert], starts[expert + 1]))
            yield groups

    def _add_low_rank(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        for first, count, adapter, address in self._adapted:
            if (update := adapter.updates.get(weight.name)) and update.scale:
                (rows, columns), rank, own = weight.shape, update.rank, slice(first, first + count)
                down, up = (
                    Matrix(update.format, n, width, round_up(n, PANEL_ROWS), [address + offset])
                    for n, width, offset in ((rank, columns, update.down), (rows, rank, update.up))
                )
                self._kernels.matmul(x[own], down, low := self._store.workspace.borrow(count, rank))
                self._kernels.matmul(low, up, out[own], update.scale)
