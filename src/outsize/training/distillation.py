"""The loss of distillation: the generalised Jensen-Shannon divergence (Agarwal et al., 2024)."""

import math
from dataclasses import dataclass

from torch import Tensor

from outsize.models.model import Model
from outsize.ops.eager import EagerOps
from outsize.ops.elementwise import FUNCTIONS, sum_of_each_row

HEAD_COPIES = 6  # About how many matrices of the logits' size the loss holds at once.


@dataclass(frozen=True)
class Distillation:
    """A loss on the whole distribution at each label, which is `weight` times the sum of their
    divergences from the teacher's. A label's score is then minus its divergence."""

    teacher: Model
    beta: float
    temperature: float
    weight: float = 1.0

    def of_logits(self, ops: EagerOps, own: Tensor, taught: Tensor) -> tuple[list[float], Tensor]:
        """Each row's score, and the gradient of the student's logits. It overwrites both inputs.
        Where one head is padded further than the other, its last columns are left out."""
        shared = min(own.shape[1], taught.shape[1])
        student, teacher = (self._logprobs(ops, logits, shared) for logits in (own, taught))
        divergences, gradient = jensen_shannon(ops, student, teacher, self.beta)
        scores = (-ops.compute.fetch(divergences).numpy()).ravel().tolist()
        gradient = ops.scale(gradient, self.weight / self.temperature)
        if shared < own.shape[1]:
            gradient = ops.pad_columns(gradient, own.shape[1])
        return scores, gradient

    def _logprobs(self, ops: EagerOps, logits: Tensor, columns: int) -> Tensor:
        if columns < logits.shape[1]:
            logits = ops.columns(logits, 0, columns)
        if self.temperature != 1:
            scale = FUNCTIONS["scale"].with_constants(1 / self.temperature)
            ops.kernels.elementwise(scale, logits, logits, logits)
        ops.kernels.log_softmax(logits, logits)
        return logits


def jensen_shannon(
    ops: EagerOps, student: Tensor, teacher: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    """From rows of log-probabilities, each one's divergence, and its gradient in the student's
    logits. With the mixture M = beta * teacher + (1 - beta) * student, the divergence is
    beta * KL(teacher, M) + (1 - beta) * KL(student, M). That vanishes at either end, so as in TRL,
    a beta of 0 stands for KL(teacher, student), and 1 for KL(student, teacher)."""

    def minus(x: Tensor, y: Tensor) -> Tensor:
        return ops.add(x, y, -1)

    def kl(x: Tensor, y: Tensor) -> Tensor:
        return sum_of_each_row(ops, ops.multiply(ops.exp(x), minus(x, y)))

    def reverse_kl(target: Tensor) -> tuple[Tensor, Tensor]:
        value = kl(student, target)
        return value, ops.multiply(minus(minus(student, target), value), ops.exp(student))

    if beta == 0:
        return kl(teacher, student), minus(ops.exp(student), ops.exp(teacher))
    if beta == 1:
        return reverse_kl(teacher)
    mixture = _log_add_exp(
        ops, ops.offset(teacher, math.log(beta)), ops.offset(student, math.log(1 - beta))
    )
    forward = ops.scale(kl(teacher, mixture), beta)
    reverse, gradient = reverse_kl(mixture)  # The gradients that pass through M cancel.
    return ops.add(forward, reverse, 1 - beta), ops.scale(gradient, 1 - beta)


def _log_add_exp(ops: EagerOps, x: Tensor, y: Tensor) -> Tensor:
    """It starts from the larger, so that the smaller's rounding does not matter."""
    x, y = ops.maximum(x, y), ops.minimum(x, y)
    return ops.add(x, ops.softplus(ops.add(y, x, -1)))
