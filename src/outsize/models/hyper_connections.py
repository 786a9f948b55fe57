"""Several residual streams, mixed by manifold-constrained hyper-connections (Xie et al., 2025)."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from outsize._native import MAX_RESIDUAL_STREAMS
from outsize.memory.stack import Stack
from outsize.memory.weight import Role, Weight
from outsize.models.config import Config
from outsize.models.model import Weights
from outsize.models.variant import Dimensions, Residual
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Linear


def stream_count(config: Config) -> int:
    return config.count("hc_mult", limit=MAX_RESIDUAL_STREAMS)


class StreamWeights:
    """Each token's logits for reading and writing the streams, in parts of those `widths`."""

    def __init__(self, config: Config, weights: Weights, prefix: str, widths: Sequence[int]):
        self.hidden, self.widths = config.count("hidden_size"), widths
        self.epsilon, self._norm_epsilon = config.number("hc_eps"), config.number("rms_norm_eps")
        columns = stream_count(config) * self.hidden
        # Like a router, it is small, and the whole layer hangs on it.
        self._matrix = Linear(weights.declare(f"{prefix}fn", Role.ROUTER, sum(widths), columns))
        self._bases = _in_parts(weights, f"{prefix}base", widths)
        self._scales = _in_parts(weights, f"{prefix}scale", [1] * len(widths))

    def logits(self, ops: Ops, streams: Tensor) -> list[Tensor]:
        unit = ops.normalise(streams, streams.shape[1], self._norm_epsilon)
        (whole,), start, parts = ops.linear(unit, self._matrix), 0, []
        for width, scale, base in zip(self.widths, self._scales, self._bases, strict=True):
            parts.append(ops.add(ops.multiply(ops.columns(whole, start, width), scale), base))
            start += width
        return parts

    def read(self, ops: Ops, logits: Tensor, streams: Tensor) -> Tensor:
        """One weighted sum of the streams."""
        return ops.mix_runs(ops.offset(ops.sigmoid(logits), self.epsilon), streams, self.hidden)


class Branch(NamedTuple):
    """Half a block's input, and what is needed to add its result to the streams."""

    x: Tensor
    streams: Tensor
    shares: Tensor  # For each stream and then for the result, its share of each new stream.

    def merged(self, ops: Ops, result: Tensor) -> Tensor:
        return ops.mix_runs(self.shares, ops.join(self.streams, result, 1), result.shape[1])


class HyperConnection:
    """What stands for the residual connection around half a block."""

    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        self._count = count = stream_count(config)
        self._rounds = config.count("hc_sinkhorn_iters", limit=1000)
        self._weights = StreamWeights(config, weights, f"{name}.", [count, count, count * count])

    def __call__(self, ops: Ops, streams: Tensor) -> Branch:
        reading, writing, mixing = self._weights.logits(ops, streams)
        count, epsilon = self._count, self._weights.epsilon
        mixing = ops.offset(ops.softmax(mixing, count), epsilon)
        mixing = ops.sinkhorn(mixing, count, self._rounds, epsilon)
        shares = ops.join(mixing, ops.scale(ops.sigmoid(writing), 2), 1)
        return Branch(self._weights.read(ops, reading, streams), streams, shares)


class Streams(Residual):
    """Copies of the embedding, whose mean goes to the head."""

    def __init__(self, weights: Weights, size: Dimensions) -> None:
        super().__init__(weights, size)
        self.count, self.hidden = stream_count(size.config), size.hidden
        self.width *= self.count

    def expand(self, ops: Ops, embedded: Tensor, batch: Batch) -> Tensor:
        return ops.repeat(embedded, self.count, self.hidden)

    def collapse(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.rms_norm(self.reduce(ops, hidden), self.norm)

    def reduce(self, ops: Ops, streams: Tensor) -> Tensor:
        return ops.scale(ops.sum_runs(streams, self.count, self.hidden), 1 / self.count)


def _in_parts(weights: Weights, name: str, widths: Sequence[int]) -> list[Weight]:
    parts = [weights.declare(f"{name}.{n}", Role.VECTOR, width) for n, width in enumerate(widths)]
    weights.stacks[name] = Stack((sum(widths),), parts, widths)
    return parts
