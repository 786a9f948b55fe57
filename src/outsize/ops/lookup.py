"""Lookups in the tables that blocks use. A step's rows follow from its tokens, so they are all
requested as it begins, and only the block that uses them waits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from outsize import _native
from outsize.memory.row_readers import RowReader, RowRequest, locate_rows
from outsize.memory.weight import Role, Weight
from outsize.ops.batch import Batch
from outsize.ops.embedding import add_row_gradients, by_slab, gather_rows
from outsize.ops.operation import operation
from outsize.ops.training_store import TrainingStore
from outsize.system.sizes import MIB

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward
    from outsize.ops.eager import EagerOps

# One request is for at most so many tokens, and bytes of floats. A longer step makes several.
REQUEST_TOKENS, REQUEST_BYTES = 2048, 32 * MIB


def token_rows(batch: Batch) -> np.ndarray:
    return np.array(batch.token_ids, np.int64)


@dataclass(frozen=True, eq=False)
class Table:
    """A table whose rows are those of its `weights`, end to end, and stay on the drive. A small one
    of integers is instead a single vector, which is in memory."""

    weights: Sequence[Weight]
    columns: int
    rows_of: Callable[[Batch], np.ndarray] = token_rows  # Gives int64, token by token.
    rows_per_token: int = 1
    padding: int | None = None  # A row that gets no gradient, as with PyTorch's `padding_idx`.

    @property
    def on_drive(self) -> bool:
        return self.weights[0].role is Role.TABLE

    @property
    def width(self) -> int:
        return self.rows_per_token * self.columns

    @property
    def request_tokens(self) -> int:
        return max(1, min(REQUEST_TOKENS, REQUEST_BYTES // (4 * self.width)))

    @property
    def buffer_bytes(self) -> int:
        """What its reads hold in RAM, beside the pool."""
        floats = 4 * self.request_tokens * self.width
        return floats + _native.ROW_BUFFER_BYTES if self.on_drive else 0


class Lookup:
    """A batch's rows of one table. Making it starts the first request."""

    def __init__(self, ops: EagerOps, table: Table, batch: Batch) -> None:
        self._table = table
        self._rows = table.rows_of(batch).reshape(len(batch), table.rows_per_token)
        self._reader: RowReader | None = None
        self._first: RowRequest | None = None
        if table.on_drive:
            self._reader = ops.store.weights.row_reader(table.weights)
            self._first = self._request(ops, 0)

    def write(self, ops: EagerOps, out: Tensor) -> None:
        if not self._reader:
            (address, size), rows = ops.vector(self._table.weights[0]), self._rows.ravel().tolist()
            assert max(rows) < size // out.shape[1]
            ops.kernels.copy_rows(out.data_ptr(), range(len(out)), address, rows, out.shape[1])
            return
        for first in range(0, len(out), count := self._table.request_tokens):
            request, self._first = self._first or self._request(ops, first), None
            own = out[first : first + count]
            ops.compute.send(own, torch.from_numpy(request.result().reshape(own.shape)))
            del request

    def _request(self, ops: EagerOps, first: int) -> RowRequest:
        assert self._reader
        rows = self._rows[first : first + self._table.request_tokens]
        return self._reader.request(ops.compute.cpu, rows.ravel())


def request_rows(ops: EagerOps, tables: Sequence[Table], batch: Batch) -> None:
    """As a pass begins. A recorded one then finds this batch's rows, in place of its own."""
    ops.store.lookups.clear()
    for table in tables:
        if not (ops.compute.is_null or _trains(ops, table)):
            ops.store.lookups[table] = Lookup(ops, table, batch)


@operation()
def look_up(ops: EagerOps, table: Table, batch: Batch, /) -> Tensor:
    """Each token's rows, side by side."""
    out, lookups = ops.take(len(batch), table.width), ops.store.lookups
    if _trains(ops, table):  # Then it changes, and its slabs are leased as an embedding's are.
        located = locate_rows(table.weights, table.rows_of(batch).ravel())
        gather_rows(ops, table.weights[0].format, by_slab(located), out.view(-1, table.columns))
    elif table in lookups:  # Not by `batch`, which in a recording may be an earlier step's.
        ops.at_each_replay(lambda: lookups[table].write(ops, out))
    elif not ops.compute.is_null:
        Lookup(ops, table, batch).write(ops, out)
    return out


@look_up.register_backward
def _(ctx: Backward, gradient: Tensor, table: Table, batch: Batch) -> list[Tensor]:
    lookups = by_slab(locate_rows(table.weights, rows := table.rows_of(batch).ravel()))
    if table.padding is not None:
        kept = {
            slab: [x for x in own if rows[x[0]] != table.padding] for slab, own in lookups.items()
        }
        lookups = {slab: own for slab, own in kept.items() if own}
    add_row_gradients(ctx, gradient.view(-1, table.columns), lookups)
    return []


def _trains(ops: EagerOps, table: Table) -> bool:
    return isinstance(ops.store, TrainingStore) and ops.store.trains(table.weights[0])
