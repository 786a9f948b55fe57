"""A dry run of part of a model: which weights it uses, and what room and arithmetic it takes."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import repeat
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from outsize.memory.kv import EntryCache, KVCache
from outsize.memory.store import Store
from outsize.memory.weight import Weight
from outsize.memory.workspace import allocation_bytes
from outsize.ops.batch import ONE_TOKEN, Batch
from outsize.ops.compute import NULL, null_compute
from outsize.ops.eager import EagerOps
from outsize.ops.interface import Ops
from outsize.ops.layers import Convolution, Linear, Recurrence
from outsize.ops.lookup import Table
from outsize.ops.operation import Operation, weights_in
from outsize.ops.paged_attention import attention, rotary_attention


class _Tally:
    """A workspace that only counts."""

    top = peak = 0

    def take(self, rows: int, columns: int) -> Tensor:
        self.top += allocation_bytes(4 * rows * columns)
        self.scratch(0)
        return torch.empty(rows, columns, device="meta")

    def scratch(self, size: int) -> int:
        self.peak = max(self.peak, self.top + size)
        return 0


def _empty_store(workspace: _Tally) -> Store:
    """Everything in it is at address 0."""
    zeros = defaultdict[object, int](int)
    layout = SimpleNamespace(
        format=None, page_bytes=0, offsets=zeros, group_of=zeros, state_offsets=zeros
    )
    weights = SimpleNamespace(
        experts=NULL,
        lease=lambda weight: (),
        lease_out_of_turn=lambda slabs: repeat(0, len(slabs)),
        vector=lambda weight: 0,
    )
    return Store(*cast(Any, [weights, workspace, SimpleNamespace(address=0, layout=layout)]))


class Trace(EagerOps):
    """The record of a dry run, in which the real forwards run over kernels that do nothing."""

    is_dry = True

    def __init__(self) -> None:
        self._room = _Tally()
        super().__init__(null_compute(on_gpu=False), _empty_store(self._room))
        self.fuses = False  # As under an adapter, which takes more room.
        self.attention_operations = Counter[KVCache]()  # For a token and each position in sight.
        self.prepared_bytes = 0  # What a GPU takes beyond `peak`, mostly for prepared forms.
        # A token's floats at each dense attention: its query, its key and value, and its sums.
        self.attention_floats: list[tuple[int, int, int]] = []
        self.layers: list[Linear] = []  # Without a MoE's.
        self.recurrences: list[Convolution | Recurrence] = []
        self.tables: list[Table] = []
        self.by_head: dict[KVCache, list[Weight]] = {}  # Whose rows are in order of its KV heads.
        self._calls: list[tuple[Any, ...]] = []
        self._makers: dict[Tensor, Weight] = {}  # Whose rows a tensor's columns still follow.
        self._is_inside = False

    @classmethod
    def of(cls, block: Callable[[Ops, Tensor, Batch], Any], width: int) -> "Trace":
        trace = cls()
        block(trace, trace.take(1, width), ONE_TOKEN)
        return trace

    @property
    def peak(self) -> int:
        """The most bytes of workspace."""
        return self._room.peak

    @property
    def is_sparse(self) -> bool:
        return any(isinstance(cache, EntryCache) for cache in self.attention_operations)

    @cached_property
    def weights(self) -> dict[Weight, None]:
        """A set that keeps the order of use."""
        return dict.fromkeys(each for call in self._calls for each in weights_in(call))

    def dispatch(self, op: Operation[..., Any], *arguments: Any) -> Any:
        if self._is_inside or op is rotary_attention:  # Its parts show whose rows go by head.
            return op.forward(self, *arguments)
        self._is_inside = True
        result = op.forward(self, *arguments)
        self._is_inside = False
        self._note(op, arguments, result)
        return result

    def _note(self, op: Operation[..., Any], arguments: tuple[Any, ...], result: Any) -> None:
        self._calls.append(arguments)
        self.layers += (layers := [each for each in arguments if isinstance(each, Linear)])
        self.recurrences += (x for x in arguments if isinstance(x, Convolution | Recurrence))
        self.tables += (each for each in arguments if isinstance(each, Table))
        makers = [self._makers.get(x) for x in arguments if isinstance(x, Tensor)]
        if op.prepares:
            self.prepared_bytes += allocation_bytes(result.nbytes)
        if op.flops_per_position:
            self.attention_operations.update(op.flops_per_position(*arguments))
        if op.gpu_floats:
            self.prepared_bytes += allocation_bytes(4 * op.gpu_floats(*arguments))
        if op is attention:
            q, k, v, layer, _, *biases = arguments
            queries = sum(x.shape[1] for x in (q, *biases))
            sums = result.shape[1] + 2 * q.shape[1] // layer.cache.head_dim
            self.attention_floats.append((queries, k.shape[1] + v.shape[1], sums))
        if op is attention and all(makers):
            self.by_head[arguments[3].cache] = [*filter(None, makers), *weights_in(arguments)]
        elif op.run_width and makers[0]:
            self._makers[result] = makers[0]
        elif layers and isinstance(result, list):
            self._makers.update(zip(result, (layer.weight for layer in layers), strict=True))
