"""A Gated DeltaNet layer at Qwen3.5-35B-A3B's shape: prefill, decoding and the backward pass."""

import sys
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.bench import Bench
from outsize.kernels.interface import Kernels
from outsize.kernels.types import ConvolutionShape, DeltaShape, Places, Segments, States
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
        self._convolution = ConvolutionShape(shape.columns, TAPS, silu=True)
        heads, self._ring = shape.value_heads, self._convolution.state_floats
        self._count = ceil_div(self._ring + shape.state_floats, PAGE_FLOATS)
        self._pages = self._normal(BATCH * self._count, PAGE_FLOATS)
        self._inputs = [self._normal(self.tokens, n) for n in (shape.columns, heads, heads)]
        self._weights = [self._normal(shape.columns, TAPS), *(self._normal(2, heads) - 2)]
        widths = shape.columns, heads * shape.record, heads * shape.value_dim
        self._outs = [self._normal(self.tokens, n) for n in widths]

    def stages(self, runs: Sequence[Run], paged: bool = True) -> list[Callable[[], None]]:
        """A step's two stages."""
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
        x, a, b = (each[positions] for each in self._inputs)
        taps, *gates = (each.data_ptr() for each in self._weights)
        kernels, later = self._kernels, states._replace(offset=self._ring)

        def inputs() -> None:
            kernels.convolve([x, x[:, :0], convolved], self._convolution, [taps, 0], states)
            kernels.delta_inputs([convolved, a, b, records], self.shape, gates)

        return [inputs, lambda: kernels.delta_rule(records, self.shape, 0, later, out)]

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
        none, vectors = out[:, :0], [taps, 0, sums.data_ptr()]
        rule = [records, out, slopes, none, spare]
        buffers = [self._inputs[0], none, convolved, spare, none, none]
        kernels, seconds, shape = self._kernels, self._bench.seconds, self._convolution
        return (
            seconds(lambda _: kernels.delta_rule_gradient(rule, self.shape, 0, runs), 1),
            seconds(lambda _: kernels.convolve_gradient(buffers, shape, vectors, runs), 1),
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
