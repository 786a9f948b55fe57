"""A mixture's load-balancing loss (Fedus et al., *Switch Transformers*, 2021).

It is taken over each example apart, so it does not matter which share a pass or a rank. Over the
example's tokens in all layers, it is the number of experts times the sum, for each expert, of the
share of tokens that chose it and its mean probability. Only the second has a gradient.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
from torch import Tensor

from outsize._native import Routing
from outsize.errors import InputError
from outsize.models.model import Model
from outsize.ops import experts
from outsize.ops.autograd import Backward, SavedTensor, Tape
from outsize.ops.batch import Batch
from outsize.ops.eager import EagerOps
from outsize.ops.elementwise import sum_of_each_row
from outsize.ops.layers import MoE
from outsize.ops.operation import Operation, Saves, operation
from outsize.options.training import Settings
from outsize.ranks.group import Ranks


def check_balancing(model: Model, settings: Settings) -> None:
    """Refuses the loss for a run that trains no router."""
    if settings.router_aux_loss_coef and not model.moe_layers:
        raise InputError(
            "--router-aux-loss-coef balances a mixture's experts, and this model has none. "
            "Leave it out."
        )
    if settings.router_aux_loss_coef and settings.lora_rank:
        raise InputError(
            "--router-aux-loss-coef trains the routers, which an adapter leaves as they are. "
            "Leave it out, or train all weights."
        )


class LoadBalancing:
    """The loss of one step: `coefficient` times the mean over all ranks' `examples`."""

    def __init__(self, coefficient: float, examples: float) -> None:
        self.weight, self._examples = coefficient / examples, examples
        self.losses: list[float] = []  # Of this rank's examples so far.

    def mean(self, ranks: Ranks) -> float:
        """Without the coefficient. Every rank must ask for it."""
        return math.fsum(x for own in ranks.gather(self.losses) for x in own) / self._examples


class ExpertLoad:
    """What the routers have given each expert, for each example of one pass."""

    def __init__(self, balancing: LoadBalancing, batch: Batch, layer: MoE) -> None:
        self._balancing, self._experts, self._layers = balancing, len(layer.gates), 0
        examples = groupby(batch.segments, lambda segment: segment.pages)
        self._tokens = [sum(len(segment.token_ids) for segment in own) for _, own in examples]
        self._choices, self._probabilities = np.zeros((2, len(self._tokens), self._experts))
        self._slopes: np.ndarray | None = None

    @property
    def is_whole(self) -> bool:
        """Whether the forward pass has ended, so that any block which runs now is recomputed."""
        return self._slopes is not None

    def add(self, probabilities: np.ndarray, chosen: Sequence[int]) -> None:
        """One layer's. Each token has a row of the first, and as many of the second as it chose."""
        self._layers += 1
        choices = np.reshape(chosen, (len(probabilities), -1))
        for n, (start, end) in enumerate(pairwise(accumulate(self._tokens, initial=0))):
            self._choices[n] += np.bincount(choices[start:end].ravel(), minlength=self._experts)
            self._probabilities[n] += probabilities[start:end].sum(0, np.float64)  # Row by row.

    def finish(self) -> None:
        """Once the forward pass has ended. A dry run has added no layer, and has no loss."""
        rows = max(1, self._layers) * np.array(self._tokens, np.float64)[:, None]
        slopes = self._experts * self._choices / (rows * rows)
        if self._layers:
            self._balancing.losses += map(math.fsum, slopes * self._probabilities)
        self._slopes = (self._balancing.weight * slopes).astype(np.float32)

    def slopes(self, ops: EagerOps) -> Tensor:
        """The gradient of any layer's probabilities."""
        assert self._slopes is not None
        examples = np.repeat(range(len(self._tokens)), self._tokens).tolist()
        out = ops.take(len(examples), self._experts)
        ops.copy_rows(out, range(len(examples)), ops.compute.put(self._slopes), examples)
        return out


class BalancingTape(Tape):
    """A Tape on which each router also adds to the `load`, and gets the gradient of its loss."""

    def __init__(self, load: ExpertLoad, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._load = load

    def dispatch(self, op: Operation[..., Any], *arguments: Any) -> Any:
        result = super().dispatch(op, *arguments)
        if op is experts.route:
            logits, routing, *_ = arguments
            if not routing.hashed:  # No gradient could change choices that are given.
                return super().dispatch(balance, result, logits, routing, self._load)
        return result


@operation(saves=Saves.INPUTS)
def balance(
    ops: EagerOps, weights: Tensor, logits: Tensor, routing: Routing, load: ExpertLoad, /
) -> Tensor:
    """The choices' `weights` as they are. It is through them that the backward pass gets here."""
    if not load.is_whole:
        probabilities = ops.softmax(logits, routing.experts)
        if not ops.compute.is_null:
            load.add(ops.compute.fetch(probabilities).numpy(), routing.chosen)
    return weights


@balance.register_backward
def _(
    ctx: Backward,
    gradient: Tensor,
    weights: SavedTensor,
    logits: SavedTensor,
    routing: Routing,
    load: ExpertLoad,
) -> list[Tensor]:
    ops = ctx.ops
    probabilities, slopes = ops.softmax(logits.load(), routing.experts), load.slopes(ops)
    means = sum_of_each_row(ops, ops.multiply(probabilities, slopes))
    return [gradient, ops.multiply(probabilities, ops.add(slopes, means, -1))]
