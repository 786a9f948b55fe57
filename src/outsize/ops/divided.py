"""The operations with each matrix's rows divided among ranks.

An output is always summed whole on one rank, so no bit depends on the division. The price is that a
product's input has to be gathered first.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from outsize._native import GROUP_COLUMNS, Gating
from outsize.formats.layouts import Format
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.batch import Batch, Segment
from outsize.ops.cpu import CpuOps
from outsize.ops.divided_experts import ExpertParallel
from outsize.ops.gpu import GpuOps
from outsize.ops.interface import (
    SILU,
    Compounds,
    Linear,
    MoE,
    Norm,
    PerHead,
    Recurrence,
    Rotary,
)
from outsize.ops.sizing import SizingOps
from outsize.ranks.group import Ranks

CHUNK_TOKENS = 256  # One chunk is multiplied while the others travel.
Edges = Sequence[int]  # Where each rank's share begins, and then their end.


class ShardedTensor(NamedTuple):
    own: Tensor  # This rank's columns, which may be none.
    edges: Edges


Held = Tensor | ShardedTensor


@dataclass
class Sharding:
    ranks: Ranks
    edges: Mapping[Weight | KVCache, Edges]  # Of rows, or of KV heads.
    parts: Mapping[Weight, Weight]  # This rank's, where it has any.
    caches: Mapping[KVCache, KVCache]
    experts: ExpertParallel
    resident: bool = False  # Whether no rank streams, so that a weight may serve chunk after chunk.


class TensorParallelOps(Compounds):
    """A model passes its results on unseen, so they need not be tensors."""

    def __init__(self, ops: CpuOps | GpuOps | SizingOps, division: Sharding) -> None:
        self._ops, self._division, self._ranks = ops, division, division.ranks

    def whole(self, x: Held, receivers: Sequence[int] | None = None) -> Tensor:
        """Ranks that are not among the `receivers` get a column of no meaning."""
        if isinstance(x, Tensor):
            return x
        wanted = receivers is None or self._ranks.rank in receivers
        out = self._ops.take(len(x.own), x.edges[-1] if wanted else 1)
        self._gather(x, out, receivers)()
        return out

    def embed(self, table: Weight, batch: Batch) -> Tensor:
        ops, ranks, columns = self._ops, self._ranks, table.shape[1]
        out, room = ops.take(len(batch), columns), ops.take(len(batch), columns)
        if isinstance(ops, SizingOps):
            return ops.embed(table, batch)
        tokens, edges = batch.token_ids, self._division.edges[table]
        places = [[n for n, t in enumerate(tokens) if a <= t < b] for a, b in pairwise(edges)]
        rows = list(room.split(list(map(len, places))))
        if ids := [tokens[place] - edges[ranks.rank] for place in places[ranks.rank]]:
            own = Batch([Segment(ids, 0, range(len(ids)))])
            rows[ranks.rank] = ops.embed(self._division.parts[table], own)
        self._trade(rows)()
        for to, source in zip(places, rows, strict=True):
            ops.copy_rows(out, to, source, range(len(to)))
        return out

    def linear(self, x: Held, *layers: Linear) -> Sequence[Held]:
        if isinstance(x, ShardedTensor) and len(layers) == 1:
            return [self._through(x, layers[0])]
        return self._multiply(self.whole(x), layers)

    def gated_linear(self, x: Held, gate: Linear, up: Linear, gating: Gating = SILU) -> Held:  # type: ignore[override]
        x, edges = self.whole(x), self._division.edges[gate.weight]
        if own := self._own([gate, up]):
            return ShardedTensor(self._ops.gated_linear(x, own[0], own[1], gating), edges)
        return ShardedTensor(self._ops.take(len(x), 0), edges)

    def per_head(self, x: Held, layer: PerHead, transposed: bool = False) -> Tensor:
        return self._ops.per_head(self.whole(x), layer, transposed)

    def split(self, x: Held, left: int, right: int) -> list[Tensor]:
        return self._ops.split(self.whole(x), left, right)

    def join(self, left: Held, right: Held, runs: int) -> Tensor:
        return self._ops.join(self.whole(left), self.whole(right), runs)

    def rms_norm(self, x: Held, norm: Norm) -> Held:
        return self._by_runs(x, norm.gain.shape[0], lambda own: self._ops.rms_norm(own, norm))

    def rope(self, x: Held, rotary: Rotary, batch: Batch) -> Held:
        head_dim = 2 * len(rotary.frequencies)
        return self._by_runs(x, head_dim, lambda own: self._ops.rope(own, rotary, batch))

    def partial_rope(self, x: Held, rotary: Rotary, head_dim: int, batch: Batch) -> Held:  # type: ignore[override]
        turn = partial(self._ops.partial_rope, rotary=rotary, head_dim=head_dim, batch=batch)
        return self._by_runs(x, head_dim, turn)

    def recur(self, qkv: Held, a: Held, b: Held, layer: Recurrence, batch: Batch) -> Tensor:
        """Every rank keeps the whole state."""
        return self._ops.recur(self.whole(qkv), self.whole(a), self.whole(b), layer, batch)

    def attention(
        self,
        q: Held,
        k: Held,
        v: Held,
        cache: KVCache,
        scale: float,
        batch: Batch,
        sinks: Weight | None = None,
    ) -> Held:
        """Latent attention has one cache for all its heads, so every rank does all of it."""
        ops, division = self._ops, self._division
        if (heads := division.edges.get(cache)) is None:
            return ops.attention(
                self.whole(q), self.whole(k), self.whole(v), cache, scale, batch, sinks
            )
        widths = [_width(x) // cache.kv_heads for x in (q, k, v)]
        queries, keys, out = (
            self._narrowed(x, [head * width for head in heads])
            for x, width in zip((q, k, v), widths, strict=True)
        )
        if (own := division.caches[cache]).kv_heads:
            out = ops.attention(
                queries, keys, out, own, scale, batch, sinks and division.parts[sinks]
            )
        return ShardedTensor(
            out, [head * widths[0] // cache.head_dim * cache.value_dim for head in heads]
        )

    def swiglu(self, gate: Held, up: Held, gating: Gating = SILU) -> Held:
        if isinstance(gate, Tensor):
            return self._ops.swiglu(gate, self.whole(up), gating)
        ups = self._narrowed(up, gate.edges)
        return self._by_runs(gate, 1, lambda own: self._ops.swiglu(own, ups, gating))

    def moe(self, x: Held, layer: MoE) -> Tensor:
        return self._division.experts.run_everywhere(self._ops, self.whole(x), layer)

    def add(self, x: Held, y: Held, factor: float = 1.0) -> Tensor:
        return self._ops.add(self.whole(x), self.whole(y), factor)

    def scale(self, x: Held, factor: float) -> Held:
        return self._by_runs(x, 1, lambda own: self._ops.scale(own, factor))

    def _by_runs(self, x: Held, width: int, work: Callable[[Tensor], Tensor]) -> Held:
        """For work on each run of `width` columns apart."""
        if isinstance(x, ShardedTensor) and not any(edge % width for edge in x.edges):
            return ShardedTensor(work(x.own) if x.own.shape[1] else x.own, x.edges)
        return work(self.whole(x))

    def _narrowed(self, x: Held, edges: Edges) -> Tensor:
        if isinstance(x, ShardedTensor) and x.edges == edges:
            return x.own
        whole, (first, end) = self.whole(x), edges[self._ranks.rank :][:2]
        out = self._ops.take(len(whole), end - first)
        self._ops.copy_columns(out, 0, whole, first, end - first)
        return out

    def _own(self, layers: Sequence[Linear]) -> list[Linear]:
        """This rank's part of each layer that it has any of."""
        parts = self._division.parts
        return [
            Linear(parts[layer.weight], layer.bias and parts[layer.bias])
            for layer in layers
            if layer.weight in parts
        ]

    def _multiply(
        self, x: Tensor, layers: Sequence[Linear], rounded: bool = False
    ) -> list[ShardedTensor]:
        parts, edges, own = self._division.parts, self._division.edges, self._own(layers)
        if rounded and isinstance(self._ops, CpuOps):
            outs = iter([self._ops.linear_prepared(x, layer) for layer in own])
        else:
            outs = iter(self._ops.linear(x, *own) if own else ())
        return [
            ShardedTensor(
                next(outs) if weight in parts else self._ops.take(len(x), 0), edges[weight]
            )
            for weight in (layer.weight for layer in layers)
        ]

    def _through(self, x: ShardedTensor, layer: Linear) -> Tensor:
        """Gathers, multiplies, and gathers again."""
        ops, rows = self._ops, len(x.own)
        inputs, out = ops.take(rows, x.edges[-1]), ops.take(rows, layer.weight.shape[0])
        plain = not (isinstance(ops, SizingOps) or ops.adapted)
        count = max(1, rows // CHUNK_TOKENS) if plain and self._division.resident else 1
        rounded = plain and isinstance(ops, CpuOps) and layer.weight.format.quantised
        rounded = rounded and not any(edge % GROUP_COLUMNS for edge in x.edges)
        cuts = [rows * n // count for n in range(1, count)]
        chunks = [each.tensor_split(cuts) if cuts else [each] for each in (x.own, inputs, out)]
        gather = partial(self._gather_rounded, layer.weight.format) if rounded else self._gather
        arrivals = [
            gather(ShardedTensor(own, x.edges), whole)
            for own, whole, _ in zip(*chunks, strict=True)
        ]
        results = []
        for arrive, _, whole, result in zip(arrivals, *chunks, strict=True):
            arrive()
            results.append(self._gather(self._multiply(whole, [layer], rounded)[0], result))
        for arrive in results:
            arrive()
        return out

    def _gather_rounded(self, format: Format, x: ShardedTensor, out: Tensor) -> Callable[[], None]:
        """Inputs to quantised weights travel as int8, which is a third of the bytes."""
        assert isinstance(self._ops, CpuOps)
        ranks, floats = self._ranks, out.view(-1)
        ends = [format.prepared_bytes(len(out), edge) // 4 for edge in x.edges]
        parts = [floats[start:end] for start, end in pairwise(ends)]
        if x.own.shape[1]:
            self._ops.prepare(x.own, format, parts[ranks.rank])
        return self._trade(parts)

    def _trade(self, parts: Sequence[Tensor]) -> Callable[[], None]:
        """Each rank's part goes to all the others."""
        ranks = self._ranks
        sends = dict.fromkeys(ranks.peers, parts[ranks.rank])
        return ranks.exchange(sends, {peer: parts[peer] for peer in ranks.peers})

    def _gather(
        self, x: ShardedTensor, out: Tensor, receivers: Sequence[int] | None = None
    ) -> Callable[[], None]:
        """Starts the transfers, and gives what completes them."""
        ops, ranks, edges = self._ops, self._ranks, x.edges
        receivers = range(ranks.size) if receivers is None else receivers
        senders = ranks.peers if ranks.rank in receivers else ()
        parts = {peer: ops.take(len(out), edges[peer + 1] - edges[peer]) for peer in senders}
        if isinstance(ops, SizingOps):
            return lambda: None
        arrive = ranks.exchange({peer: x.own for peer in ranks.peers if peer in receivers}, parts)
        parts = parts | {ranks.rank: x.own} if parts else {}

        def complete() -> None:
            arrive()
            for rank, part in parts.items():
                ops.copy_columns(out, edges[rank], part, 0, part.shape[1])

        return complete


def _width(x: Held) -> int:
    return x.shape[1] if isinstance(x, Tensor) else x.edges[-1]
