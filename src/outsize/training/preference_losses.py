"""The losses of preferences, as pure functions of whole replies' log-probabilities.

They are DPO (Rafailov et al., 2023), KTO (Ethayarajh et al., 2024) and ORPO (Hong et al., 2024).
DPO's variants are the hinge (Zhao et al., 2023), IPO (Azar et al., 2023) and robust DPO (Chowdhury
et al., 2024).
"""

import math
from typing import NamedTuple

from outsize.options.methods import MethodSettings

_LIKELIEST = -1e-12  # The odds of a reply that is certain would be infinite.


class Reply(NamedTuple):
    """What a loss knows of a reply. Log-probabilities are sums over its tokens."""

    tokens: int
    logprob: float
    reference: float = 0.0  # Under the reference model.

    @property
    def log_ratio(self) -> float:
        return self.logprob - self.reference

    @property
    def mean_logprob(self) -> float:
        return self.logprob / self.tokens


class RowLoss(NamedTuple):
    """A row's loss, and its slope in the log-probability of each token of either reply."""

    loss: float
    chosen: float = 0.0
    rejected: float = 0.0


def dpo(chosen: Reply, rejected: Reply, settings: MethodSettings) -> RowLoss:
    beta = settings.beta
    if settings.loss == "ipo":
        gap = chosen.log_ratio / chosen.tokens - rejected.log_ratio / rejected.tokens - 0.5 / beta
        return RowLoss(gap * gap, 2 * gap / chosen.tokens, -2 * gap / rejected.tokens)
    margin = beta * (chosen.log_ratio - rejected.log_ratio)
    if settings.loss == "hinge":
        return RowLoss(0.0) if margin >= 1 else RowLoss(1 - margin, -beta, beta)
    flipped = settings.label_smoothing  # With none, the robust loss is the sigmoid one.
    loss = flipped * _log_sigmoid(-margin) - (1 - flipped) * _log_sigmoid(margin)
    slope = -beta * (flipped * _sigmoid(margin) + (1 - flipped) * _sigmoid(-margin))
    scale = 1 / (1 - 2 * flipped)
    return RowLoss(scale * loss, scale * slope, -scale * slope)


def kto(reply: Reply, desirable: bool, kl: float, settings: MethodSettings) -> RowLoss:
    """`kl` is the batch's estimate of the divergence from the reference. It has no gradient."""
    gain = settings.beta * (reply.log_ratio - kl)
    slope = settings.beta * _sigmoid(gain) * _sigmoid(-gain)
    if desirable:
        weight = settings.desirable_weight
        return RowLoss(weight * _sigmoid(-gain), chosen=-weight * slope)
    weight = settings.undesirable_weight
    return RowLoss(weight * _sigmoid(gain), rejected=weight * slope)


def odds_ratio(chosen: Reply, rejected: Reply, beta: float) -> RowLoss:
    """What ORPO adds to the negative log-likelihood."""
    ratio = log_odds(chosen) - log_odds(rejected)
    slope = beta * _sigmoid(-ratio)
    return RowLoss(
        -beta * _log_sigmoid(ratio),
        -slope / (chosen.tokens * _complement(chosen)),
        slope / (rejected.tokens * _complement(rejected)),
    )


def log_odds(reply: Reply) -> float:
    """Of the geometric mean of its tokens' probabilities."""
    return reply.mean_logprob - math.log(_complement(reply))


def _complement(reply: Reply) -> float:
    return -math.expm1(min(reply.mean_logprob, _LIKELIEST))


def _log_sigmoid(x: float) -> float:
    return min(x, 0) - math.log1p(math.exp(-abs(x)))


def _sigmoid(x: float) -> float:
    return math.exp(_log_sigmoid(x))
