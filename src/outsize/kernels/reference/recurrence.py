"""A recurrent layer's kernels."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outsize._native import STATE_LAG
from outsize.kernels.reference.base import AddressedKernels, differentiate
from outsize.kernels.types import ConvolutionShape, DeltaShape, Rule, Segments, States


def tap_sums(x: Tensor, token_taps: Tensor, taps: Tensor, shape: ConvolutionShape) -> Tensor:
    """`x` begins with the rows that come before the first result's."""
    windows: Tensor = x.unfold(0, shape.reach + 1, 1)[..., :: shape.dilation]
    if not shape.heads:
        return (windows * taps.view(-1, shape.width)).sum(2)
    own = token_taps.view(len(token_taps), shape.heads, -1)
    own = own.repeat_interleave(shape.columns // shape.heads, 1)
    return (windows * (taps.view(shape.width, -1).T + own).flip(2)).sum(2)


def activated(sums: Tensor, shape: ConvolutionShape) -> Tensor:
    return functional.silu(sums) if shape.silu else sums


def delta_records(inputs: Sequence[Tensor], shape: DeltaShape, logs: bool = False) -> Tensor:
    """From qkv, a, b, the rates and the biases. With `logs`, all decays are logarithms."""
    (qkv, a, b, rates, biases), keys = inputs, shape.key_heads * shape.key_dim
    x, rate = (a + biases).unflatten(1, (shape.value_heads, -1)), rates.exp()[..., None]
    step = functional.softplus(x)
    if shape.rule is Rule.MAMBA2:
        v, k, q = qkv.split([shape.columns - 2 * keys, keys, keys], 1)
        q, k = (each.unflatten(1, (shape.key_heads, -1)) for each in (q, k))
        step = step.clamp(shape.least, shape.most)
        gates = [-rate * step, step]
    else:
        sides, v = qkv[:, : 2 * keys].unflatten(1, (2, shape.key_heads, -1)), qkv[:, 2 * keys :]
        q, k = (sides * (sides.square().sum(3, keepdim=True) + 1e-6).rsqrt()).unbind(1)
        q, strength = q / shape.key_dim**0.5, b.sigmoid()[..., None]
        decay = shape.lower_bound * (rate * x).sigmoid() if shape.lower_bound else -rate * step
        gates = [decay, strength]
        if shape.rule is Rule.KIMI:
            gates = [torch.zeros_like(strength), strength, decay if logs else decay.exp()]
    q, k = (each.repeat_interleave(shape.group, 1) for each in (q, k))
    return torch.cat([q, k, v.unflatten(1, (shape.value_heads, -1)), *gates], 2).flatten(1)


def delta_step(
    matrix: Tensor, record: Tensor, skips: Tensor, shape: DeltaShape
) -> tuple[Tensor, Tensor]:
    """Every head's next matrix, and its result."""
    sizes = [shape.key_dim, shape.key_dim, shape.value_dim, 1, 1]
    sizes.append(shape.record - sum(sizes))
    q, k, v, decay, strength, decays = record.view(shape.value_heads, 1, -1).split(sizes, 2)
    matrix = matrix * (decays.mT if shape.rule is Rule.KIMI else decay.exp())
    error = v if shape.rule is Rule.MAMBA2 else v - (k.mT * matrix).sum(1, keepdim=True)
    matrix = matrix + k.mT * (error * strength)
    return matrix, ((q.mT * matrix).sum(1) + skips[:, None] * v[:, 0]).flatten()


class _StoredState(NamedTuple):
    rows: slice
    start: int
    taken: int
    firm: int
    values: Tensor  # A copy of the layer's state.


class RecurrentKernels(AddressedKernels):
    """A short convolution, the two stages of a recurrence, and their gradients. A buffer that a
    shape has no use for has no columns, and an absent vector is at address 0."""

    def convolve(
        self,
        buffers: Sequence[Tensor],
        shape: ConvolutionShape,
        vectors: Sequence[int],
        states: States,
    ) -> None:
        """`buffers` are x, each token's taps, and room. `vectors` are the taps and the bias."""
        (x, token_taps, out), (taps, bias) = buffers, self._taps_and_bias(vectors, shape)
        if not states.pages:
            out.copy_(_sum_whole(x, token_taps, taps, shape, states.segments))
        for rows, start, _, firm, values in self._stored(states, shape.state_floats):
            ring, positions = values.view(-1, shape.columns), range(start - shape.reach, start)
            before = [ring[p % len(ring)] if p >= 0 else torch.zeros_like(x[0]) for p in positions]
            out[rows] = tap_sums(torch.stack([*before, *x[rows]]), token_taps[rows], taps, shape)
            for position, row in enumerate(x[rows], start):
                if position >= firm - shape.reach:
                    ring[position % len(ring)] = row
        out.copy_(activated(out + bias, shape))

    def delta_inputs(
        self, buffers: Sequence[Tensor], shape: DeltaShape, vectors: Sequence[int]
    ) -> None:
        """`buffers` are qkv, a, b, and room for the records. `vectors` are the rates and the
        biases."""
        buffers[3].copy_(delta_records([*buffers[:3], *self._gates(vectors, shape)], shape))

    def delta_rule(
        self, records: Tensor, shape: DeltaShape, skips: int, states: States, out: Tensor
    ) -> None:
        shares = self._or_zeros(skips, shape.value_heads, out)
        if not states.pages:
            out.copy_(_scan_whole(records, shares.expand(len(out), -1), shape, states.segments))
        heads, dim, size = shape.value_heads, shape.key_dim, shape.key_dim * shape.value_dim
        for rows, start, taken, firm, values in self._stored(states, shape.state_floats):
            kept = values.view(heads, -1)[:, :size].unflatten(1, (dim, -1))
            ring = values.view(heads, -1)[:, size:].unflatten(1, (STATE_LAG, -1))
            matrix = kept.clone() if taken else kept.zero_().clone()
            waiting = [
                functional.pad(ring[:, p % STATE_LAG], (dim, 0)) for p in range(taken, start)
            ]
            for position, record in enumerate([*waiting, *records[rows]], taken):
                if position >= firm:
                    ring[:, position % STATE_LAG] = record.view(heads, -1)[:, dim:]
                matrix, result = delta_step(matrix, record, shares, shape)
                if position + 1 == firm:
                    kept.copy_(matrix)
                if position >= start:
                    out[rows.start + position - start] = result

    def convolve_gradient(
        self,
        buffers: Sequence[Tensor],
        shape: ConvolutionShape,
        vectors: Sequence[int],
        runs: Segments,
    ) -> None:
        """`buffers` are x, each token's taps, the gradient, and room for those of the first two and
        of the sums before silu, which `heads` need. `vectors` are the taps, the bias, and the taps'
        gradient."""
        x, token_taps, gradient, *outs, to_sums = buffers
        (taps, bias), slopes = self._taps_and_bias(vectors, shape), torch.empty_like(gradient)
        sums = partial(_sum_whole, shape=shape, runs=runs)
        inputs = [x, token_taps, taps]
        differentiate(partial(activated, shape=shape), [sums(*inputs) + bias], gradient, [slopes])
        self._add_to(vectors[2], differentiate(sums, inputs, slopes, outs))
        if to_sums.numel():
            to_sums.copy_(slopes)

    def delta_inputs_gradient(
        self, buffers: Sequence[Tensor], shape: DeltaShape, vectors: Sequence[int]
    ) -> None:
        """`buffers` are qkv, a, b, the gradient, and room for three more and for each token's share
        of the rates' gradient."""
        rates, biases = self._gates(vectors, shape)
        inputs = *buffers[:3], rates.expand_as(buffers[7])
        differentiate(
            lambda *x: delta_records([*x, biases], shape, True), inputs, buffers[3], buffers[4:]
        )

    def delta_rule_gradient(
        self, buffers: Sequence[Tensor], shape: DeltaShape, skips: int, runs: Segments
    ) -> None:
        """`buffers` are the records, the gradient, room for one more and for each token's share of
        the skips', and spare room that is no smaller than the gradient. Every decay's gradient is
        that of its logarithm."""
        records, gradient, out, to_skips, _ = buffers
        inputs = records, self._or_zeros(skips, shape.value_heads, out).expand(len(out), -1)
        scan = partial(_scan_whole, shape=shape, runs=runs)
        differentiate(scan, inputs, gradient, [out, to_skips] if skips else [out])
        if shape.rule is Rule.KIMI:
            slopes, decays = (x.view(-1, shape.record)[:, -shape.key_dim :] for x in (out, records))
            slopes *= decays

    def _or_zeros(self, address: int, count: int, like: Tensor) -> Tensor:
        return self._floats(address, count) if address else like.new_zeros(count)

    def _taps_and_bias(self, vectors: Sequence[int], shape: ConvolutionShape) -> list[Tensor]:
        taps = self._floats(vectors[0], shape.columns * shape.width)
        return [taps, self._or_zeros(vectors[1], shape.columns, taps)]

    def _gates(self, vectors: Sequence[int], shape: DeltaShape) -> list[Tensor]:
        counts = shape.value_heads, shape.value_heads * shape.decays
        return [self._floats(*each) for each in zip(vectors, counts, strict=True)]

    def _stored(self, states: States, count: int) -> Iterator[_StoredState]:
        """Each sequence's state, which is written back once it has been worked on."""
        if not states.pages:
            return
        places = states.places
        assert places.page_table is not None
        size, offset = states.page_floats, states.offset
        cuts = [offset, *range(offset - offset % size + size, offset + count, size), offset + count]

        def parts(entry: int) -> list[Tensor]:
            pages = (table[entry - 2 * (at // size)] * size + at % size for at in cuts[:-1])
            lengths = (end - at for at, end in pairwise(cuts))
            pairs = zip(pages, lengths, strict=True)
            return [self._floats(states.pages + 4 * at, length) for at, length in pairs]

        table = places.page_table.tolist()
        for first, end in pairwise(places.bounds):
            entry, start = int(places.table_starts[first]), int(places.positions[first])
            values = torch.cat(parts(entry - 3))
            yield _StoredState(slice(first, end), start, table[entry - 1], table[entry - 2], values)
            for part, at in zip(parts(entry - 4), cuts, strict=False):
                part.copy_(values[at - offset :][: len(part)])


def _sum_whole(
    x: Tensor, token_taps: Tensor, taps: Tensor, shape: ConvolutionShape, runs: Segments
) -> Tensor:
    before = 0, 0, shape.reach, 0
    return torch.cat(
        [
            tap_sums(functional.pad(x[rows], before), token_taps[rows], taps, shape)[start:]
            for rows, start in runs.lineages()
        ]
    )


def _scan_whole(records: Tensor, skips: Tensor, shape: DeltaShape, runs: Segments) -> Tensor:
    results = []
    for rows, start in runs.lineages():
        matrix = records.new_zeros(shape.value_heads, shape.key_dim, shape.value_dim)
        for position, row in enumerate(rows):
            matrix, result = delta_step(matrix, records[row], skips[row], shape)
            results += [result] * (position >= start)
    return torch.stack(results)
