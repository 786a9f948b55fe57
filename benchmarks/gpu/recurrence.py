"""A Gated DeltaNet layer at Qwen3.5-35B-A3B's shape: prefill, decoding and the backward pass."""

import sys
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.bench import Bench
from outsize._native import STATE_LAG
from outsize.kernels.interface import Kernels
from outsize.kernels.types import DeltaShape, Places, Segments, States
from outsize.ops.batch import State
from outsize.system.sizes import ceil_div

SHAPE, TAPS, PAGE_FLOATS = DeltaShape(16, 32, 128, 128), 4, 81 * 1024
PREFILL, BATCH, TURNS = 2048, 64, 32  # Each turn takes another state, to miss the L2 cache.

# A sequence's state, its positions' start and end, and the tokens that it has taken in and is to.
Run = tuple[int, int, int, int, int]


class Layer:
    """Inputs for each position, and the states of `BATCH` sequences."""

    def __init__(self, bench: Bench, kernels: Kernels) -> None:
        self._bench, self._kernels, self.tokens = bench, kernels, max(BATCH, bench.sized(PREFILL))
        self.shape = shape = DeltaShape(1, 2, 32, 32) if bench.simulated else SHAPE
        heads, self._ring = shape.value_heads, (STATE_LAG + TAPS - 1) * shape.columns
        self._count = ceil_div(self._ring + shape.state_floats, PAGE_FLOATS)
        self._pages = self._normal(BATCH * self._count, PAGE_FLOATS)
        self._inputs = [self._normal(self.tokens, n) for n in (shape.columns, heads, heads)]
        self._weights = [self._normal(shape.columns, TAPS), *(self._normal(2, heads) - 2)]
        widths = shape.columns, heads * shape.record, heads * shape.value_dim
        self._outs = [self._normal(self.tokens, n) for n in widths]

    def stages(self, runs: Sequence[Run], paged: bool = True) -> list[Callable[[], None]]:
        """The two calls of a step."""
        table, starts, positions = [], [], []
        for state, start, end, taken, firm in runs:
            own = [*range(state * self._count, (state + 1) * self._count)]
            table += State(own, own, taken, firm).entries()
            starts += [len(table)] * (end - start)
            positions += range(start, end)
        arrays = (np.array(x, np.int32) for x in (positions, starts, table))
        bounds = [*accumulate((end - start for _, start, end, *_ in runs), initial=0)]
        segments = Segments(bounds, [run[1] for run in runs])
        places = Places.of(*arrays, self._bench.device.put)
        states = States(segments, places, paged * self._pages.data_ptr(), PAGE_FLOATS)
        convolved, records, out = (x[: len(positions)] for x in self._outs)
        buffers = [*(x[positions] for x in self._inputs), convolved, records]
        vectors, later = [x.data_ptr() for x in self._weights], states._replace(offset=self._ring)
        return [
            lambda: self._kernels.delta_inputs(buffers, self.shape, vectors, TAPS, states),
            lambda: self._kernels.delta_rule(records, self.shape, later, out),
        ]

    def results(self, runs: Sequence[Run], paged: bool = True) -> Tensor:
        for stage in (stages := self.stages(runs, paged)):
            stage()
        self._bench.device.compute.mark().wait()
        del stages  # They hold the inputs.
        return self._outs[2][: sum(end - start for _, start, end, *_ in runs)].cpu().clone()

    def gradient_seconds(self) -> tuple[float, float]:
        """Of the delta rule's and the convolution's, after a pass over all the tokens."""
        (convolved, records, out), runs = self._outs, Segments([0, self.tokens], [0])
        slopes, spare = torch.empty_like(records), torch.empty_like(convolved)
        taps, sums = self._weights[0].data_ptr(), torch.zeros_like(self._weights[0])
        rule, convolution = [records, out, slopes, spare], [self._inputs[0], convolved, spare]
        kernels, seconds = self._kernels, self._bench.seconds
        return (
            seconds(lambda _: kernels.delta_rule_gradient(rule, self.shape, runs), 1),
            seconds(
                lambda _: kernels.convolve_gradient(convolution, taps, TAPS, runs, sums.data_ptr()),
                1,
            ),
        )

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self._bench.place)


def same_bits(layer: Layer) -> bool:
    """Whether steps, alone and in batches, give what a trainer's one pass does."""
    last = layer.tokens
    whole = layer.results([(0, 0, last, 0, 0)], paged=False)
    # Some leave tokens waiting in the ring, and one takes tokens back.
    steps = [(0, 11, 0, 0), (11, 45, 0, 32), (45, 48, 32, 32), (46, 47, 32, 47), (47, 48, 47, 48)]
    steps += [(48, last - 1, 48, last - 1), (last - 1, last, last - 1, last)]
    exact = bool(whole.isfinite().all())
    for most in 1, 5:
        for start, end, taken, firm in steps:
            states = reversed(
                range(min(most, last // (end - start)))
            )  # The first state comes last.
            found = layer.results([(state, start, end, taken, firm) for state in states])
            exact &= torch.equal(found[start - end :], whole[start:end])
    return exact


def microseconds(bench: Bench, layer: Layer, turns: Sequence[Sequence[Run]]) -> dict[str, float]:
    steps = [layer.stages(runs) for runs in turns]
    return {
        f"{name}_microseconds": 1e6 * bench.seconds(lambda turn, n=n: steps[turn][n](), len(steps))
        for n, name in enumerate(["inputs", "scan"])
    }


def measure(bench: Bench) -> None:
    layer, add = Layer(bench, bench.device.kernels()), bench.report.add
    tokens, shape, exact = layer.tokens, layer.shape, same_bits(layer)
    prefill = microseconds(bench, layer, [[(0, 0, tokens, 0, tokens)]])
    add(f"recurrence, prefill of {tokens}", **prefill, same_bits=exact)
    rule, convolution = layer.gradient_seconds()
    add(
        f"recurrence, backward over {tokens}",
        scan_microseconds=rule * 1e6,
        convolution_microseconds=convolution * 1e6,
    )
    decoding = [(state, 20, 21, 20, 21) for state in range(BATCH)]
    add("recurrence, decoding 1", **microseconds(bench, layer, [[x] for x in decoding[:TURNS]]))
    many = microseconds(bench, layer, [decoding])
    moved = 2 * 4 * BATCH * shape.value_heads * shape.key_dim * shape.value_dim
    share = moved / (many["scan_microseconds"] / 1e6) / bench.bandwidth
    add(f"recurrence, decoding {BATCH}", **many, scan_of_bandwidth=share)
    sys.exit(not exact)
