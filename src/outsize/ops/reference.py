"""The operations in plain PyTorch: what the kernels are tested against."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from outsize._native import GROUP_COLUMNS, PAGE_TOKENS
from outsize.formats.unpack import hadamard
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.batch import Batch
from outsize.ops.interface import Linear, Mixture, Norm, Rotary


def round_activations(x: Tensor) -> Tensor:
    """What quantised weights are multiplied by. csrc/kernels/activations.h explains the scale."""

    def four(values: Tensor) -> Tensor:
        return values.view(-1, 4, 2, 2, 2).sum(4).sum(2).flatten(1)

    groups = hadamard(functional.pad(x, (0, -x.shape[1] % GROUP_COLUMNS))).view(-1, GROUP_COLUMNS)
    largest = ((four(groups.abs()) + four(groups).abs()) / 2).amax(1, keepdim=True)
    codes = (groups * torch.where(largest > 1e-30, torch.tensor(126.0).div(largest), 0)).round()
    return hadamard(codes * (largest / (126 * GROUP_COLUMNS))).view(len(x), -1)


class ReferenceOps:
    """The `values` of a quantised matrix include the columns that pad it to whole groups."""

    def __init__(self, values: Mapping[str, Tensor], kv_dtype: torch.dtype) -> None:
        self._values = values
        self._kv_dtype = kv_dtype
        self._slots: dict[tuple[KVCache, int, int], Tensor] = {}

    def embed(self, table: Weight, batch: Batch) -> Tensor:
        return self._values[table.name][batch.token_ids, : table.shape[1]]

    def linear(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        return [
            functional.linear(
                round_activations(x) if layer.weight.format.quantised else x,
                self._values[layer.weight.name],
                self._values[layer.bias.name] if layer.bias else None,
            )
            for layer in layers
        ]

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        gain = self._values[norm.gain.name]
        runs = x.view(-1, len(gain))
        return functional.rms_norm(runs, [len(gain)], gain, norm.epsilon).view_as(x)

    def rope(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        angles = torch.from_numpy(batch.positions)[:, None, None] * torch.tensor(rotary.frequencies)
        cosine, sine = angles.cos() * rotary.amplitude, angles.sin() * rotary.amplitude
        first, second = x.view(len(x), -1, 2, len(rotary.frequencies)).unbind(2)
        rotated = [first * cosine - second * sine, second * cosine + first * sine]
        return torch.stack(rotated, dim=2).view_as(x)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: KVCache, scale: float, batch: Batch
    ) -> Tensor:
        def slot(token: int, position: int) -> tuple[KVCache, int, int]:
            page = batch.page_table[batch.table_starts[token] + position // PAGE_TOKENS]
            return cache, int(page), position % PAGE_TOKENS

        limit = torch.finfo(self._kv_dtype).max
        rounded = torch.stack([k, v], dim=1).clamp(-limit, limit).to(self._kv_dtype).float()
        positions = batch.positions.tolist()
        for token, position in enumerate(positions):
            self._slots[slot(token, position)] = rounded[token].view(2, cache.kv_heads, -1)
        outs = []
        for token, position in enumerate(positions):
            seen = range(position + 1)[-(cache.window or 0) :]
            keys, values = torch.stack([self._slots[slot(token, p)] for p in seen], dim=2)
            queries = q[token].view(cache.kv_heads, -1, cache.head_dim)
            outs.append(((queries @ keys.mT * scale).softmax(-1) @ values).flatten())
        return torch.stack(outs)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def mixture(self, x: Tensor, layer: Mixture) -> Tensor:
        (logits,) = self.linear(x, layer.router)
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : layer.top_k]
        weights = torch.zeros_like(logits).scatter(1, chosen, logits.softmax(1).gather(1, chosen))
        weights = weights / weights.sum(1, keepdim=True) if layer.normalise else weights
        results = [
            self.linear(self.swiglu(*self.linear(x, gate, up)), down)[0]
            for gate, up, down in zip(layer.gates, layer.ups, layer.downs, strict=True)
        ]
        return (torch.stack(results, dim=1) * weights[..., None]).sum(1)

    def add(self, x: Tensor, y: Tensor, factor: float = 1.0) -> Tensor:
        return x + factor * y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return factor * x

    def log_softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(-1)
