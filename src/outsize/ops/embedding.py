"""The lookup of tokens in an embedding table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

from torch import Tensor

from outsize.formats.layouts import Format
from outsize.memory.weight import Slab, Weight
from outsize.memory.weight_cache import WeightCache
from outsize.ops.batch import Batch, Segment
from outsize.ops.operation import operation

if TYPE_CHECKING:
    from outsize.ops.autograd import Backward
    from outsize.ops.eager import EagerOps
    from outsize.ops.tensor_parallel import TensorParallelOps

# For each slab, the rows that are wanted of it: each one's place in the result, and in the slab.
Lookups = dict[Slab, list[tuple[int, int]]]


@operation()
def embed(ops: EagerOps, table: Weight, batch: Batch, /) -> Tensor:
    """The table's row for each token."""
    out = ops.take(len(batch), table.shape[1])
    gather_rows(ops, table.format, by_slab((table, token) for token in batch.token_ids), out)
    return out


@embed.register_backward
def _(ctx: Backward, gradient: Tensor, table: Weight, batch: Batch) -> list[Tensor]:
    add_row_gradients(ctx, gradient, by_slab((table, token) for token in batch.token_ids))
    return []


@embed.register_sharded
def _(parallel: TensorParallelOps, table: Weight, batch: Batch) -> Tensor:
    """Each rank looks up the tokens whose rows it has, and sends them to the others."""
    ops, rank, columns = parallel.local, parallel.ranks.rank, table.shape[1]
    out, room = ops.take(len(batch), columns), ops.take(len(batch), columns)
    if ops.is_dry:
        return ops.embed(table, batch)
    tokens, edges = batch.token_ids, parallel.sharding.edges[table]
    places = [[n for n, t in enumerate(tokens) if a <= t < b] for a, b in pairwise(edges)]
    rows = list(room.split(list(map(len, places))))
    if ids := [tokens[place] - edges[rank] for place in places[rank]]:
        own = Batch([Segment(ids, 0, range(len(ids)))])
        rows[rank] = ops.embed(parallel.sharding.parts[table], own)
    parallel.all_gather(rows)()
    for to, source in zip(places, rows, strict=True):
        ops.copy_rows(out, to, source, range(len(to)))
    return out


def by_slab(rows: Iterable[tuple[Weight, int]]) -> Lookups:
    lookups = defaultdict(list)
    for place, (weight, wanted) in enumerate(rows):
        assert 0 <= wanted < weight.shape[0]
        slab, row = weight.locate(wanted)
        lookups[slab].append((place, row))
    return lookups


def gather_rows(ops: EagerOps, format: Format, lookups: Lookups, out: Tensor) -> None:
    if ops.fuses_on_gpu and isinstance(cache := ops.store.weights, WeightCache):
        at_hand = {slab: address for slab in lookups if (address := cache.find(slab))}
        if together := [(address, lookups.pop(slab)) for slab, address in at_hand.items()]:
            ops.kernels.embed_all(format, together, out)
    leased = ops.store.lease_out_of_turn(list(lookups))
    for address, own in zip(leased, lookups.values(), strict=True):
        ops.kernels.embed(format, address, own, out)


def add_row_gradients(ctx: Backward, gradient: Tensor, lookups: Lookups) -> None:
    for slab, address, fresh in ctx.store.gradients(list(lookups), lookup=True):
        if fresh:
            ctx.kernels.copy(address, 0, slab.size)
        places, rows = zip(*lookups[slab], strict=True)
        ctx.kernels.embedding_gradient(gradient, places, rows, address)
