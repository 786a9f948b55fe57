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
from outsize.kernels.types import DeltaShape, Segments, States


def convolved(x: Tensor, taps: Tensor) -> Tensor:
    """`x` begins with the rows that come before the first result's."""
    return functional.silu((x.unfold(0, taps.shape[1], 1) * taps).sum(2))


def delta_records(inputs: Sequence[Tensor], shape: DeltaShape) -> Tensor:
    """From qkv, a, b, the rates and the biases."""
    (qkv, a, b, rates, biases), keys = inputs, shape.key_heads * shape.key_dim
    q, k = (
        (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(shape.group, 1)
        for x in qkv[:, : 2 * keys].unflatten(1, (2, shape.key_heads, -1)).unbind(1)
    )
    values = qkv[:, 2 * keys :].unflatten(1, (shape.value_heads, -1))
    gates = torch.stack([-rates.exp() * functional.softplus(a + biases), b.sigmoid()], 2)
    return torch.cat([q / shape.key_dim**0.5, k, values, gates], 2).flatten(1)


def delta_step(matrix: Tensor, record: Tensor, shape: DeltaShape) -> tuple[Tensor, Tensor]:
    """Every head's next matrix, and its result."""
    sizes = [shape.key_dim, shape.key_dim, shape.value_dim, 1, 1]
    q, k, v, decay, strength = record.view(shape.value_heads, 1, -1).split(sizes, 2)
    matrix = matrix * decay.exp()
    matrix = matrix + k.mT * ((v - (k.mT * matrix).sum(1, keepdim=True)) * strength)
    return matrix, (q.mT * matrix).sum(1).flatten()


class _StoredState(NamedTuple):
    rows: slice
    start: int
    taken: int
    firm: int
    values: Tensor  # A copy of the layer's state.


class RecurrentKernels(AddressedKernels):
    """The two stages of a Gated DeltaNet layer, and their gradients."""

    def delta_inputs(
        self,
        buffers: Sequence[Tensor],
        shape: DeltaShape,
        vectors: Sequence[int],
        width: int,
        states: States,
    ) -> None:
        """`buffers` are qkv, a, b, and room for the convolution's result and for the records.
        `vectors` are the taps, the rates and the biases."""
        (x, a, b, convolved, out), (taps, *gates) = buffers, vectors
        self._convolve(x, taps, width, states, convolved)
        rates, biases = (self._floats(address, shape.value_heads) for address in gates)
        out.copy_(delta_records([convolved, a, b, rates, biases], shape))

    def delta_rule(self, records: Tensor, shape: DeltaShape, states: States, out: Tensor) -> None:
        if not states.pages:
            out.copy_(_scan_whole(records, shape, states.segments))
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
                matrix, result = delta_step(matrix, record, shape)
                if position + 1 == firm:
                    kept.copy_(matrix)
                if position >= start:
                    out[rows.start + position - start] = result

    def convolve_gradient(
        self, buffers: Sequence[Tensor], taps: int, width: int, runs: Segments, sums: int
    ) -> None:
        """`buffers` are x, the gradient, and room for one more. `sums` are the taps' gradient."""
        x, gradient, out = buffers
        convolve = partial(_convolve_whole, runs=runs)
        self._add_to(
            sums, differentiate(convolve, [x, self._taps(taps, x, width)], gradient, [out])
        )

    def delta_inputs_gradient(
        self, buffers: Sequence[Tensor], shape: DeltaShape, rates: int, biases: int
    ) -> None:
        """`buffers` are qkv, a, b, the gradient, and room for three more and for each token's share
        of the rates' gradient."""
        own, shifts = (self._floats(address, shape.value_heads) for address in (rates, biases))
        inputs = *buffers[:3], own.expand_as(buffers[1])
        differentiate(
            lambda *x: delta_records([*x, shifts], shape), inputs, buffers[3], buffers[4:]
        )

    def delta_rule_gradient(
        self, buffers: Sequence[Tensor], shape: DeltaShape, runs: Segments
    ) -> None:
        """`buffers` are the records, the gradient, room for one more, and spare room that is no
        smaller than the gradient."""
        records, gradient, out, _ = buffers
        differentiate(lambda x: _scan_whole(x, shape, runs), [records], gradient, [out])

    def _convolve(self, x: Tensor, taps: int, width: int, states: States, out: Tensor) -> None:
        weights, slots = self._taps(taps, x, width), STATE_LAG + width - 1
        if not states.pages:
            out.copy_(_convolve_whole(x, weights, states.segments))
        for rows, start, _, firm, values in self._stored(states, slots * x.shape[1]):
            ring, positions = values.view(slots, -1), range(start + 1 - width, start)
            before = [ring[p % slots] if p >= 0 else torch.zeros_like(x[0]) for p in positions]
            out[rows] = convolved(torch.stack([*before, *x[rows]]), weights)
            for position, row in enumerate(x[rows], start):
                if position > firm - width:
                    ring[position % slots] = row

    def _taps(self, address: int, x: Tensor, width: int) -> Tensor:
        return self._floats(address, x.shape[1] * width).view(-1, width)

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


def _convolve_whole(x: Tensor, taps: Tensor, runs: Segments) -> Tensor:
    before = 0, 0, taps.shape[1] - 1, 0
    return torch.cat(
        [convolved(functional.pad(x[rows], before), taps)[at:] for rows, at in runs.lineages()]
    )


def _scan_whole(records: Tensor, shape: DeltaShape, runs: Segments) -> Tensor:
    results = []
    for rows, start in runs.lineages():
        matrix = records.new_zeros(shape.value_heads, shape.key_dim, shape.value_dim)
        for position, row in enumerate(rows):
            matrix, result = delta_step(matrix, records[row], shape)
            results += [result] * (position >= start)
    return torch.stack(results)
