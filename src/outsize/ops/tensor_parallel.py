"""Tensor parallelism: each matrix's rows are divided among ranks.

An output is always summed whole on one rank, so no bit depends on the division. The price is that a
matmul's input has to be gathered first.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, cast

from torch import Tensor

from outsize._native import GROUP_COLUMNS
from outsize.formats.layouts import Format
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.eager import EagerOps
from outsize.ops.expert_parallel import ExpertParallel
from outsize.ops.interface import Ops
from outsize.ops.layers import Linear
from outsize.ops.matmul import room_for_results, run_matmuls
from outsize.ops.operation import Operation, R
from outsize.ranks.group import Ranks

CHUNK_TOKENS = 256  # One chunk is multiplied while the others travel.
Edges = Sequence[int]  # Where each rank's share begins, and then their end.


class ShardedTensor(NamedTuple):
    """Activations whose columns are divided among ranks."""

    own: Tensor  # This rank's, which may be none.
    edges: Edges

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.own), self.edges[-1]


Held = Tensor | ShardedTensor


@dataclass
class Sharding:
    """How a model is divided among ranks."""

    ranks: Ranks
    edges: Mapping[Weight | KVCache, Edges]  # Of rows, or of KV heads.
    parts: Mapping[Weight, Weight]  # This rank's, where it has any.
    caches: Mapping[KVCache, KVCache]
    experts: ExpertParallel
    resident: bool = False  # Whether no rank streams, so that a weight may serve chunk after chunk.


class TensorParallelOps(Ops):
    """Runs each operation by its rule for ranks, on the `local` operations. A model passes results
    on unseen, so they need not be tensors."""

    shard = ShardedTensor

    def __init__(self, local: EagerOps, sharding: Sharding) -> None:
        self.local, self.sharding, self.ranks = local, sharding, sharding.ranks

    def dispatch(self, op: Operation[..., Any], *arguments: Any) -> Any:
        if op.sharded:
            return op.sharded(self, *arguments)
        if op.run_width and isinstance(x := arguments[0], ShardedTensor):
            width = op.run_width(*arguments)
            if width and not any(edge % width for edge in x.edges):
                own = [self.narrowed(y, x.edges) if isinstance(y, Held) else y for y in arguments]
                result = self.local.dispatch(op, *own) if x.own.shape[1] else x.own
                return ShardedTensor(result, x.edges)
        if op.decomposition and not op.run_width:
            return op.decomposition(self, *arguments)
        return self.replicated(op, *arguments)

    def replicated(self, op: Operation[..., R], *arguments: Any) -> R:
        """Every rank gathers the inputs, and does all the work."""
        gathered = [self.whole(x) if isinstance(x, ShardedTensor) else x for x in arguments]
        return cast(R, self.local.dispatch(op, *gathered))

    def whole(self, x: Held, receivers: Sequence[int] | None = None) -> Tensor:
        """Ranks that are not among the `receivers` get a column of no meaning."""
        if isinstance(x, Tensor):
            return x
        wanted = receivers is None or self.ranks.rank in receivers
        out = self.local.take(len(x.own), x.edges[-1] if wanted else 1)
        self._gather(x, out, receivers)()
        return out

    def narrowed(self, x: Held, edges: Edges) -> Tensor:
        """This rank's columns, by those `edges`."""
        if isinstance(x, ShardedTensor) and x.edges == edges:
            return x.own
        whole, (first, end) = self.whole(x), edges[self.ranks.rank :][:2]
        out = self.local.take(len(whole), end - first)
        self.local.copy_columns(out, 0, whole, first, end - first)
        return out

    def own_layers(self, layers: Sequence[Linear]) -> list[Linear]:
        """This rank's part of each layer that it has any of."""
        parts = self.sharding.parts
        return [
            Linear(parts[layer.weight], layer.bias and parts[layer.bias])
            for layer in layers
            if layer.weight in parts
        ]

    def own_rows(
        self, x: Tensor, layers: Sequence[Linear], rounded: bool = False
    ) -> list[ShardedTensor]:
        """Multiplies by this rank's rows. If `rounded`, `x` begins with its prepared form."""
        ops, parts, own = self.local, self.sharding.parts, self.own_layers(layers)
        if rounded:
            run_matmuls(ops, x, own, outs := room_for_results(ops, x, *own), given=x.data_ptr())
        else:
            outs = ops.linear(x, *own)
        return [
            ShardedTensor(
                outs.pop(0) if weight in parts else ops.take(len(x), 0), self.sharding.edges[weight]
            )
            for weight in (layer.weight for layer in layers)
        ]

    def gather_matmul_gather(self, x: ShardedTensor, layer: Linear) -> Tensor:
        """Gives the whole result, in chunks that overlap transfers with arithmetic."""
        ops, rows = self.local, len(x.own)
        inputs, out = ops.take(rows, x.edges[-1]), ops.take(rows, layer.weight.shape[0])
        plain = not (ops.is_dry or ops.adapted)
        count = max(1, rows // CHUNK_TOKENS) if plain and self.sharding.resident else 1
        rounded = plain and not ops.compute.on_gpu and layer.weight.format.takes_int8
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
            results.append(self._gather(self.own_rows(whole, [layer], rounded)[0], result))
        for arrive in results:
            arrive()
        return out

    def _gather_rounded(self, format: Format, x: ShardedTensor, out: Tensor) -> Callable[[], None]:
        """Inputs to quantised weights travel as int8, which is a third of the bytes."""
        ranks, floats = self.ranks, out.view(-1)
        ends = [format.prepared_bytes(len(out), edge) // 4 for edge in x.edges]
        parts = [floats[start:end] for start, end in pairwise(ends)]
        if x.own.shape[1]:
            self.local.kernels.prepare(x.own, format, parts[ranks.rank].data_ptr())
        return self.all_gather(parts)

    def all_gather(self, parts: Sequence[Tensor]) -> Callable[[], None]:
        """Each rank's part goes to all the others."""
        ranks = self.ranks
        sends = dict.fromkeys(ranks.peers, parts[ranks.rank])
        return ranks.exchange(sends, {peer: parts[peer] for peer in ranks.peers})

    def _gather(
        self, x: ShardedTensor, out: Tensor, receivers: Sequence[int] | None = None
    ) -> Callable[[], None]:
        """Starts the transfers, and gives what completes them."""
        ops, ranks, edges = self.local, self.ranks, x.edges
        receivers = range(ranks.size) if receivers is None else receivers
        senders = ranks.peers if ranks.rank in receivers else ()
        parts = {peer: ops.take(len(out), edges[peer + 1] - edges[peer]) for peer in senders}
        if ops.is_dry:
            return lambda: None
        arrive = ranks.exchange({peer: x.own for peer in ranks.peers if peer in receivers}, parts)
        parts = parts | {ranks.rank: x.own} if parts else {}

        def complete() -> None:
            arrive()
            for rank, part in parts.items():
                ops.copy_columns(out, edges[rank], part, 0, part.shape[1])

        return complete
