"""The operations without their arithmetic, to learn which weights a block uses, and for what."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.batch import ONE_TOKEN, Batch
from outsize.ops.interface import Linear, MoE, Norm, Ops, PerHead, Recurrence, Rotary
from outsize.ops.sizing import SizingOps


class Trace(SizingOps):
    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[Weight, None] = {}  # A set that keeps its order.
        self.layers: list[Linear] = []  # Without a mixture's.
        self.by_head: list[Weight] = []  # Those whose rows are in order of KV head, if any are.
        self._makers: dict[Tensor, Weight] = {}

    @classmethod
    def of(cls, block: Callable[[Ops, Tensor, Batch], Any], width: int) -> "Trace":
        trace = cls()
        block(trace, trace.take(1, width), ONE_TOKEN)
        return trace

    def embed(self, table: Weight, batch: Batch) -> Tensor:
        self._note(table)
        return super().embed(table, batch)

    def linear(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        self.layers += layers
        for out, layer in zip(outs := super().linear(x, *layers), layers, strict=True):
            self._note(layer.weight, layer.bias)
            self._makers[out] = layer.weight
        return outs

    def per_head(self, x: Tensor, layer: PerHead, transposed: bool = False) -> Tensor:
        self._note(layer.weight)
        return super().per_head(x, layer, transposed)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        self._note(norm.gain)
        return x

    def rope(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        return x

    def partial_rope(self, x: Tensor, rotary: Rotary, head_dim: int, batch: Batch) -> Tensor:
        return x

    def recur(self, qkv: Tensor, a: Tensor, b: Tensor, layer: Recurrence, batch: Batch) -> Tensor:
        self._note(layer.taps, layer.rates, layer.biases)
        return super().recur(qkv, a, b, layer, batch)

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
        self._note(sinks)
        if all(x in self._makers for x in (q, k, v)):
            self.by_head += [*(self._makers[x] for x in (q, k, v)), *filter(None, [sinks])]
        return super().attention(q, k, v, cache, scale, batch, sinks)

    def moe(self, x: Tensor, layer: MoE) -> Tensor:
        self._note(layer.groups and layer.groups.offsets)
        for each in layer.router, *layer.gates, *layer.ups, *layer.downs:
            self._note(each.weight, each.bias)
        return x

    def _note(self, *weights: Weight | None) -> None:
        self.weights |= dict.fromkeys(filter(None, weights))
