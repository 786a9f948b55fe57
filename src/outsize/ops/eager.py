"""Runs each operation as it is called, on any device's kernels."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from outsize._native import GROUP_COLUMNS, Routing, at_each_replay
from outsize.formats.layouts import Format
from outsize.kernels.types import Places, Prepared, Segments, Vector
from outsize.memory.adapters import Adapter
from outsize.memory.expert_blocks import Blocks
from outsize.memory.store import Store
from outsize.memory.weight import Weight
from outsize.ops import expert_adapters, experts, matmul
from outsize.ops.batch import Batch
from outsize.ops.compute import Compute, Gpu
from outsize.ops.expert_adapters import AdaptedTokens
from outsize.ops.interface import Ops
from outsize.ops.layers import Linear, MoE, Rotary
from outsize.ops.operation import Operation, R


class AdaptedRun(NamedTuple):
    """Consecutive rows under one adapter, and where that lies."""

    first: int
    tokens: int
    adapter: Adapter
    address: int
    blocks: Blocks | None  # Those for experts.


def table_room(batch: Batch) -> int:
    """A GPU's page table has room to grow, so that a recorded step serves for long."""
    return max(1024, 1 << len(batch.page_tables[0]).bit_length())


class EagerOps(Ops):
    """The operations for one set of rows, each under its own adapter or none, with weights and room
    from a Store. It is what a forward is given, and keeps the tables that layers share."""

    is_dry = False  # Whether it only traces.

    def __init__(
        self, compute: Compute, store: Store, adapters: Sequence[Adapter | None] = ()
    ) -> None:
        self.compute, self.kernels, self.store = compute, compute.kernels, store
        self.take = store.workspace.take
        self.adapted = _adapted_runs(store, adapters)
        self.fuses = not self.adapted  # An adapter adds to a result before any epilogue could.
        self.attention_seconds = 0.0  # The CPU's.
        self.prepared: dict[int, Prepared] = {}  # Results' prepared forms, by their addresses.
        self._input_format: Format | None = None
        self._rope_tables: dict[tuple[Rotary, Batch], Tensor] = {}
        self._places: dict[tuple[Batch, int, int, int], Places] = {}
        self._segments: dict[Batch, Segments] = {}

    def dispatch(self, op: Operation[..., Any], *arguments: Any) -> Any:
        return op.forward(self, *arguments)

    @property
    def fuses_on_gpu(self) -> bool:
        """Whether to use the kernels that save a GPU launches."""
        return self.fuses and self._input_format is not None

    def fuse_for(self, format: Format) -> None:
        """For inference on a GPU. Likely inputs of matmuls will be prepared for weights in `format`
        by the kernels that make them."""
        self._input_format, take = format, self.take

        def take_unprepared(rows: int, columns: int) -> Tensor:
            self.prepared.pop((out := take(rows, columns)).data_ptr(), None)
            return out

        self.take = take_unprepared

    def room_to_prepare(self, out: Tensor) -> Prepared | None:
        """For the kernel that writes `out`, which must then fill it."""
        if not (self.fuses and self._input_format) or out.shape[1] % GROUP_COLUMNS:
            return None
        room = Prepared(self._input_format, self.take(*out.shape).data_ptr())
        self.prepared[out.data_ptr()] = room
        return room

    def with_host(self, work: Callable[[], R]) -> R:
        """Runs work that needs the host, and so is done anew whenever the step is replayed. It must
        take the same room each time."""
        if not isinstance(self.compute, Gpu) or not self.compute.on_gpu:
            return work()
        workspace, top, prepared = self.store.workspace, self.store.workspace.top, self.prepared

        def again() -> R:
            workspace.top, self.prepared = top, dict(prepared)
            return work()

        return self.compute.device.between_graphs(again)

    def at_each_replay(self, work: Callable[[], None]) -> None:
        """Runs Python that a replay must run again, on the CPU too."""
        (self.with_host if self.compute.on_gpu else at_each_replay)(work)

    def run_matmuls(self, x: Tensor, layers: Sequence[Linear], outs: Sequence[Tensor]) -> None:
        """A placement may override this and the next, to have some of the work done elsewhere."""
        matmul.run_matmuls(self, x, layers, outs)

    def run_cached_experts(
        self, x: Tensor, layer: MoE, routing: Routing, router_input: Tensor
    ) -> Tensor:
        """The experts' grouped results, with their weights from the expert cache."""
        experts.request_experts(self, router_input, layer, routing)
        return experts.run_requested(self, x, layer, routing)

    def expert_adapters(self, layer: MoE, routing: Routing) -> Sequence[AdaptedTokens]:
        """The adapters on a layer's cached experts, with the chosen ones' blocks at hand."""
        return expert_adapters.fetch_blocks(self, layer, routing)

    def address(self, weight: Weight | None) -> int:
        """Of a weight that is always in memory."""
        return self.store.vector(weight) if weight else 0

    def vector(self, weight: Weight) -> Vector:
        return Vector(self.store.vector(weight), weight.shape[0])

    def copy_rows(self, out: Tensor, to: Sequence[int], x: Tensor, rows: Sequence[int]) -> None:
        """Rows are as wide as the narrower of the two has them."""
        if rows:
            columns = min(x.shape[1], out.shape[1])
            self.kernels.copy_rows(out.data_ptr(), to, x.data_ptr(), rows, columns)

    def copy_columns(
        self, out: Tensor, to: int, x: Tensor, first: int, count: int, runs: int = 1
    ) -> None:
        """Within each of the equal `runs` that the rows of both are cut into."""
        assert out.shape[0] == x.shape[0]
        if count:
            destination = out.data_ptr() + 4 * to, out.shape[1] // runs
            source = x.data_ptr() + 4 * first, x.shape[1] // runs
            self.kernels.copy_columns(*destination, *source, x.shape[0] * runs, count)

    def rope_table(self, rotary: Rotary, batch: Batch) -> Tensor:
        if (key := (rotary, batch)) not in self._rope_tables:
            self._rope_tables[key] = self.compute.put(self._cosines_and_sines(rotary, batch))
        return self._rope_tables[key]

    def places(self, batch: Batch, group: int, rows: slice) -> Places:
        """Of some rows, in the pages of a group of layers."""
        if (key := (batch, group, rows.start, rows.stop)) not in self._places:
            table = batch.page_tables[group]
            if self.compute.on_gpu:
                table = np.pad(table, (0, table_room(batch) - len(table)))
            own = batch.positions[rows], batch.table_starts[rows]
            self._places[key] = Places.of(*own, table, self.compute.put)
        return self._places[key]

    def segments(self, batch: Batch) -> Segments:
        if batch not in self._segments:
            self._segments[batch] = Segments(batch.bounds, [each.start for each in batch.segments])
        return self._segments[batch]

    def refill(self, batch: Batch) -> None:
        """Makes the tables of the batch that a GPU ran those of another of the same shape."""
        assert isinstance(self.compute, Gpu)
        put_into = self.compute.device.put_into
        for (rotary, _), table in self._rope_tables.items():
            put_into(table, self._cosines_and_sines(rotary, batch))
        for (_, group, _, _), places in self._places.items():
            assert places.page_table is not None
            put_into(places.positions, batch.positions)
            put_into(places.table_starts, batch.table_starts)
            put_into(places.page_table, batch.page_tables[group])

    def _cosines_and_sines(self, rotary: Rotary, batch: Batch) -> np.ndarray:
        table = np.empty((len(batch), 2 * len(rotary.frequencies)), np.float32)
        self.compute.cpu.rope_table(
            batch.addresses[0], batch.grid_table, len(batch), rotary.frequencies, rotary.amplitude,
            rotary.axes, rotary.group, *rotary.growth, table.ctypes.data,
        )  # fmt: skip
        return table


def _adapted_runs(store: Store, adapters: Sequence[Adapter | None]) -> list[AdaptedRun]:
    runs, first = [], 0
    for adapter, run in groupby(adapters) if any(adapters) else ():
        count = len(list(run))
        if adapter:
            blocks = store.adapters.blocks(adapter) if store.adapters else None
            runs.append(AdaptedRun(first, count, adapter, store.adapter_address(adapter), blocks))
        first += count
    return runs
