"""The kernels that see each token's row alone."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torch.nn import functional

from outsize._native import Routing
from outsize.kernels.reference.base import AddressedKernels, differentiate
from outsize.kernels.types import ElementwiseFunction, Operand, Segments, Vector


class RowwiseKernels(AddressedKernels):
    """Copies, element-wise functions, norms and softmaxes, and their gradients."""

    def copy(self, destination: int, source: int, size: int) -> None:
        """A `source` of 0 gives zeros."""
        self._view(destination, size)[:] = self._view(source, size) if source else 0

    def copy_rows(
        self, destination: int, to: Sequence[int], source: int, rows: Sequence[int], columns: int
    ) -> None:
        out = self._matrix(destination, columns, max(to) + 1, columns)
        out[list(to)] = self._matrix(source, columns, max(rows) + 1, columns)[list(rows)]

    def copy_columns(
        self, destination: int, to_stride: int, source: int, stride: int, rows: int, columns: int
    ) -> None:
        out = self._matrix(destination, to_stride, rows, columns)
        out.copy_(self._matrix(source, stride, rows, columns))

    def elementwise(
        self, function: ElementwiseFunction, x: Operand, y: Operand, out: Tensor
    ) -> None:
        """`out` may be an operand. The rows of all three may lie apart."""
        out.copy_(function.in_torch(self._operand(x), self._operand(y)))

    def elementwise_gradient(
        self, function: ElementwiseFunction, operands: Sequence[Operand], buffers: Sequence[Tensor]
    ) -> None:
        """`buffers` are the gradient, and room for each operand's as if it were not broadcast."""
        gradient, *outs = buffers
        inputs = [self._operand(x).expand_as(gradient) for x in operands]
        differentiate(function.in_torch, inputs, gradient, outs)

    def bias_gradient(self, gradient: Tensor, segments: Segments, sums: int) -> None:
        """Adds every row to `sums`."""
        self._add_to(sums, gradient.sum(0))

    def rms_norm(self, x: Tensor, gain: Vector, epsilon: float, out: Tensor) -> None:
        """Normalises each run of columns that is as long as the gain. One at 0 is all ones."""
        out.copy_(_normalised(x, self._gain(gain, x), epsilon))

    def rms_norm_gradient(
        self, buffers: Sequence[Tensor], gain: Vector, epsilon: float, segments: Segments, sums: int
    ) -> None:
        """`buffers` are x, the gradient, room for a float for each run, and the result. `sums` are
        the gain's gradient."""
        x, gradient, _, out = buffers
        inputs = x, self._gain(gain, x)
        found = differentiate(partial(_normalised, epsilon=epsilon), inputs, gradient, [out])
        self._add_to(sums, found)

    def rope(self, x: Tensor, table: Tensor, direction: int, out: Tensor) -> None:
        """A row of `table` is a token's cosines, then its sines. A `direction` of -1 turns back."""
        cosine, sine = table[:, None].chunk(2, 2)
        first, second = x.view(len(x), -1, 2, table.shape[1] // 2).unbind(2)
        turned = out.view(len(x), -1, 2, table.shape[1] // 2)
        turned[:, :, 0] = first * cosine - second * sine * direction
        turned[:, :, 1] = second * cosine + first * sine * direction

    def mix_runs(self, weights: Tensor | None, x: Tensor, run: int, out: Tensor) -> None:
        """Each run of a row of `out` is a sum of that row's runs in `x`, each times its weight if
        there are any. Up to 16 runs are added in order, with every product rounded."""
        shape = len(x), x.shape[1] // run, out.shape[1] // run
        shares = x.new_ones(shape) if weights is None else weights.view(shape)
        out.copy_((shares[..., None] * x.view(len(x), -1, 1, run)).sum(1).flatten(1))

    def sinkhorn(self, x: Tensor, size: int, rounds: int, epsilon: float, out: Tensor) -> None:
        """As ops/runs.py defines it, with the same bits."""
        x = x.view(-1, size, size)
        for turn in range(2 * rounds - 1):
            x = x / (x.sum(1 + turn % 2, keepdim=True) + epsilon)
        out.copy_(x.flatten(1))

    def combine(
        self, grouped: Tensor, routing: Routing, weights: Tensor | None, out: Tensor
    ) -> None:
        """Sums each token's grouped rows, each times its weight if there are any."""
        ones = out.new_ones(len(out), grouped.shape[1] // out.shape[1])
        out.copy_(_combined(grouped, ones if weights is None else weights, routing))

    def combine_gradient(self, buffers: Sequence[Tensor], routing: Routing) -> None:
        """`buffers` are the grouped rows, the weights, the gradient, and then room for two more."""
        differentiate(partial(_combined, routing=routing), buffers[:2], buffers[2], buffers[3:])

    def log_softmax(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x.log_softmax(1))

    def loss_gradient(
        self, logprobs: Tensor, labels: Sequence[int], weights: Sequence[float]
    ) -> None:
        """In place: the logits' gradient, for the sum of each label's -weight * logprob."""
        logprobs.exp_()[range(len(labels)), list(labels)] -= 1
        logprobs *= logprobs.new_tensor(weights)[:, None]

    def _operand(self, x: Operand) -> Tensor:
        return self._floats(*x) if isinstance(x, Vector) else x

    def _gain(self, gain: Vector, like: Tensor) -> Tensor:
        return self._operand(gain) if gain.address else like.new_ones(gain.size)

    def _matrix(self, address: int, stride: int, rows: int, columns: int) -> Tensor:
        return self._floats(address, (rows - 1) * stride + columns).unfold(0, columns, stride)


def _normalised(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(x.view(-1, len(gain)), [len(gain)], gain, epsilon).view_as(x)


def _combined(grouped: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    chosen = grouped.view(weights.numel(), -1)[routing.places].view(*weights.shape, -1)
    return (chosen * weights[..., None]).sum(1)
