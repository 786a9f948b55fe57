"""The operations without their arithmetic, to learn how much workspace a model takes."""

import torch
from torch import Tensor

from outsize._native import Gating
from outsize.gpu.interface import VALUE_BLOCK
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.memory.workspace import allocation_bytes
from outsize.ops.batch import Batch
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
from outsize.system.sizes import ceil_div


class SizingOps(Compounds):
    """Counts what `CpuOps` would take."""

    def __init__(self) -> None:
        self.peak = 0
        self.attention_operations = 0  # For a token and each position that it sees.
        self._top = 0

    def take(self, rows: int, columns: int) -> Tensor:
        self._top += allocation_bytes(4 * rows * columns)
        self.peak = max(self.peak, self._top)
        return torch.empty(rows, columns, device="meta")

    def embed(self, table: Weight, batch: Batch) -> Tensor:
        return self.take(len(batch), table.shape[1])

    def linear(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        outs = [self.take(len(x), layer.weight.shape[0]) for layer in layers]
        scratch = max(layer.weight.format.prepared_bytes(*x.shape) for layer in layers)
        self.peak = max(self.peak, self._top + scratch)
        return outs

    def per_head(self, x: Tensor, layer: PerHead, transposed: bool = False) -> Tensor:
        return self.take(len(x), layer.columns(transposed))

    def split(self, x: Tensor, left: int, right: int) -> list[Tensor]:
        return [self.take(len(x), x.shape[1] // (left + right) * width) for width in (left, right)]

    def join(self, left: Tensor, right: Tensor, runs: int) -> Tensor:
        return self.take(len(left), left.shape[1] + right.shape[1])

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self.take(*x.shape)

    def rope(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        return self.take(*x.shape)

    def recur(self, qkv: Tensor, a: Tensor, b: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
        shape = layer.shape
        self.take(len(qkv), shape.columns)
        self.take(len(qkv), shape.value_heads * shape.record)
        return self.take(len(qkv), shape.value_heads * shape.value_dim)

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
        heads = q.shape[1] // cache.head_dim
        self.attention_operations += 2 * heads * (cache.head_dim + cache.value_dim)
        self.take(len(q), 2 * heads * ceil_div(cache.value_dim, VALUE_BLOCK))
        return self.take(len(q), heads * cache.value_dim)

    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating = SILU) -> Tensor:
        return self.take(*gate.shape)

    def moe(self, x: Tensor, layer: MoE) -> Tensor:
        for routed in filter(None, [layer, layer.following]):
            self.linear(x, routed.router)
            self.take(len(x), routed.top_k)
        self.take(len(x), layer.top_k * x.shape[1])
        self.take(len(x), layer.top_k * layer.shape.row_floats)
        return self.take(*x.shape)

    def add(self, x: Tensor, y: Tensor, factor: float = 1.0) -> Tensor:
        return self.take(*x.shape)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self.take(*x.shape)

    def copy_columns(self, out: Tensor, to: int, x: Tensor, first: int, count: int) -> None:
        pass

    def log_softmax(self, x: Tensor) -> Tensor:
        return self.take(*x.shape)
