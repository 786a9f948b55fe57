"""An oracle: whole operations in plain PyTorch, with no slabs, pages or addresses.

Unlike the kernels' own reference, it rounds activations as the CPU does.
"""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from outsize._native import GROUP_COLUMNS, PAGE_TOKENS
from outsize.formats.layouts import Format
from outsize.formats.unpack import hadamard
from outsize.kernels.reference.recurrence import activated, delta_records, delta_step, tap_sums
from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.ops.batch import Batch
from outsize.ops.elementwise import FUNCTIONS
from outsize.ops.interface import Ops
from outsize.ops.layers import Convolution, Heads, Linear, MoE, Norm, PerHead, Recurrence, Rotary


def round_activations(x: Tensor, format: Format) -> Tensor:
    """What weights in that format are multiplied by."""
    if format.rotated:
        return _round_rotated(x)
    return _round_groups(x) if format.takes_int8 else x


def _round_groups(x: Tensor) -> Tensor:
    padded = functional.pad(x, (0, -x.shape[-1] % GROUP_COLUMNS))
    groups = padded.view(*x.shape[:-1], -1, GROUP_COLUMNS)
    largest = groups.abs().amax(-1, keepdim=True)
    codes = (groups * torch.where(largest > 1e-30, torch.tensor(127.0).div(largest), 0)).round()
    return (codes * (largest / 127)).flatten(-2)[..., : x.shape[-1]]


def _round_rotated(x: Tensor) -> Tensor:
    """csrc/kernels/activations.h explains the scale."""

    def four(values: Tensor) -> Tensor:
        return values.view(-1, 4, 2, 2, 2).sum(4).sum(2).flatten(1)

    groups = hadamard(functional.pad(x, (0, -x.shape[1] % GROUP_COLUMNS))).view(-1, GROUP_COLUMNS)
    largest = ((four(groups.abs()) + four(groups).abs()) / 2).amax(1, keepdim=True)
    codes = (groups * torch.where(largest > 1e-30, torch.tensor(126.0).div(largest), 0)).round()
    return hadamard(codes * (largest / (126 * GROUP_COLUMNS))).view(len(x), -1)


def round_kv(x: Tensor, format: Format) -> Tensor:
    """What the cache holds for heads that lie along the last dimension."""
    if not format.rotated:
        limit = torch.finfo(format.dtype).max
        return x.clamp(-limit, limit).to(format.dtype).float()
    return _round_groups(x.clamp(-1e30, 1e30))


class ReferenceOps(Ops):
    """The `values` of a quantised matrix include the columns that pad it to whole groups."""

    def __init__(self, values: Mapping[str, Tensor], kv_format: Format) -> None:
        self._values = values
        self._kv_format = kv_format
        self._slots: dict[tuple[KVCache, int, int], Tensor] = {}
        self._inputs: dict[tuple[Convolution | Recurrence, int], Tensor] = {}

    def dispatch(self, op, *arguments):
        """For those that are defined by others, or by their own declarations."""
        if op.decomposition:
            return op.decompose(self, *arguments)
        values = (self._values[x.name] if isinstance(x, Weight) else x for x in arguments)
        return FUNCTIONS[op.forward.__name__].reference(*values)

    def embed(self, table: Weight, batch: Batch) -> Tensor:
        return self._values[table.name][batch.token_ids, : table.shape[1]]

    def linear(self, x: Tensor, *layers: Linear) -> list[Tensor]:
        return [
            functional.linear(
                round_activations(x, layer.weight.format),
                self._values[layer.weight.name],
                self._values[layer.bias.name] if layer.bias else None,
            )
            for layer in layers
        ]

    def per_head(self, x: Tensor, layer: PerHead, transposed: bool = False) -> Tensor:
        matrices = self._values[layer.weight.name].reshape(layer.heads, -1, layer.weight.shape[1])
        heads = x.view(len(x), layer.heads, 1, -1)
        return (heads @ (matrices if transposed else matrices.mT)).flatten(1)

    def split(self, x: Tensor, left: int, right: int) -> list[Tensor]:
        runs = x.view(len(x), -1, left + right)
        return [part.flatten(1).contiguous() for part in runs.tensor_split([left], dim=2)]

    def join(self, left: Tensor, right: Tensor, runs: int) -> Tensor:
        return torch.cat([x.view(len(x), runs, -1) for x in (left, right)], dim=2).flatten(1)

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

    def convolve(self, x: Tensor, layer: Convolution, batch: Batch, token_taps=None) -> Tensor:
        shape, outs = layer.shape, []
        inputs = [x, x[:, :0] if token_taps is None else token_taps]
        for start, (seen, own) in self._histories(layer, batch, inputs):
            padded = functional.pad(seen, (0, 0, shape.reach, 0))
            outs.append(tap_sums(padded, own, self._values[layer.taps.name], shape)[start:])
        bias = self._values[layer.bias.name] if layer.bias else 0
        return activated(torch.cat(outs) + bias, shape)

    def recur(self, qkv: Tensor, a: Tensor, b, layer: Recurrence, batch: Batch) -> Tensor:
        shape, outs = layer.shape, []
        vectors = [self._values[w.name] for w in (layer.rates, layer.biases)]
        skips = self._values[layer.skips.name] if layer.skips else 0 * vectors[0]
        for start, inputs in self._histories(layer, batch, [qkv, a, a if b is None else b]):
            matrix = qkv.new_zeros(shape.value_heads, shape.key_dim, shape.value_dim)
            for position, record in enumerate(delta_records([*inputs, *vectors], shape)):
                matrix, result = delta_step(matrix, record, skips, shape)
                outs += [result] * (position >= start)
        return torch.stack(outs)

    def _histories(self, layer, batch: Batch, inputs: list[Tensor]):
        """Each sequence's start, and all its inputs from the first on, which are kept."""
        for segment, rows in zip(batch.segments, pairwise(batch.bounds), strict=True):
            key, new = (layer, segment.pages[0]), torch.cat(inputs, 1)[slice(*rows)]
            self._inputs[key] = x = torch.cat([self._inputs.get(key, new)[: segment.start], new])
            yield segment.start, x.split([each.shape[1] for each in inputs], 1)

    def encoder_attention(self, q, k, v, head_dim, scale, bounds=()):
        q, k, v = (x.view(len(x), -1, head_dim).transpose(0, 1) for x in (q, k, v))
        attend = partial(functional.scaled_dot_product_attention, scale=scale, enable_gqa=True)
        parts = zip(*(x.tensor_split(bounds[1:-1] or 1, 1) for x in (q, k, v)), strict=True)
        return torch.cat([attend(*each) for each in parts], 1).transpose(0, 1).flatten(1)

    def attention(self, q, k, v, layer: Heads, batch: Batch, *biases: Tensor) -> Tensor:
        cache, scale, sinks, causal = layer
        spans = [
            [range(x.start, x.start + len(x.rows)) for x in each.embeddings if x.bidirectional]
            for each in batch.segments
            for _ in each.token_ids
        ]

        def slot(token: int, position: int) -> tuple[KVCache, int, int]:
            page = batch.page_tables[0][batch.table_starts[token] + position // PAGE_TOKENS]
            return cache, int(page), position % PAGE_TOKENS

        heads = [round_kv(x.view(len(x), cache.kv_heads, -1), self._kv_format) for x in (k, v)]
        positions = batch.positions.tolist()
        for token, position in enumerate(positions):
            self._slots[slot(token, position)] = torch.cat([x[token] for x in heads], dim=1)
        outs = []
        for token, position in enumerate(positions):
            seen = range(position + 1)[-(cache.window or 0) :]
            for span in spans[token]:
                if position in span and not causal:
                    seen = range(seen.start, span.stop)
            both = torch.stack([self._slots[slot(token, p)] for p in seen], dim=1)
            keys, values = both.tensor_split([cache.head_dim], dim=2)
            scores = q[token].view(cache.kv_heads, -1, cache.head_dim) @ keys.mT * scale
            if biases:
                own, relative = (x[token].view(*scores.shape[:2], -1) for x in biases)
                near = [p for p in seen if 0 <= position - p < relative.shape[2]]
                added = torch.zeros_like(scores)
                added[..., [p - seen.start for p in near]] = relative[
                    ..., [position - p for p in near]
                ]
                scores = torch.cat([scores + added, own], 2)
            if sinks:
                scores = torch.cat([scores, self._values[sinks.name].view(len(scores), -1, 1)], 2)
            outs.append((scores.softmax(-1)[..., : len(seen)] @ values).flatten())
        return torch.stack(outs)

    def moe(self, x: Tensor, layer: MoE) -> Tensor:
        (logits,) = self.linear(x, layer.router)
        scores, merits = logits.softmax(1), logits
        if groups := layer.groups:
            scores = logits.sigmoid()
            merits = (scores + self._values[groups.offsets.name]).view(len(x), groups.number, -1)
            order = merits.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)
            dropped = order.argsort(dim=1)[..., None] >= groups.kept
            merits = merits.masked_fill(dropped, -torch.inf).flatten(1)
        chosen = merits.argsort(dim=1, descending=True, stable=True)[:, : layer.top_k]
        weights = torch.zeros_like(logits).scatter(1, chosen, scores.gather(1, chosen))
        weights = weights / weights.sum(1, keepdim=True) if layer.normalise else weights
        weights = weights * groups.scale if groups else weights
        results = [
            self.linear(
                self.swiglu(self.linear(x, gate)[0], self.linear(x, up)[0], layer.gating), down
            )[0]
            for gate, up, down in zip(layer.gates, layer.ups, layer.downs, strict=True)
        ]
        return (torch.stack(results, dim=1) * weights[..., None]).sum(1)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return factor * x

    def log_softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(-1)
