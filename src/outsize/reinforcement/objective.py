"""The losses, as pure functions of one completion's log-probabilities.

They are GRPO (Shao et al., 2024), Dr. GRPO (Liu et al., 2025), DAPO (Yu et al., 2025) and GSPO
(Zheng et al., 2025).
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

_LEAST_SPREAD = 1e-4
_LARGEST_LOG_RATIO = 50  # Beyond it, a weight would overflow fp32 on its way through the model.


class Totals(NamedTuple):
    """Of a step, with the completions that have no advantage."""

    completions: int
    tokens: int
    max_length: int


class LossVariant(NamedTuple):
    divisor: Callable[[Totals, int], int]  # Of each token's loss, in a completion of some length.
    epsilons: tuple[float, float]  # How far below and above 1 a ratio may go.
    standardises: bool = True  # Whether advantages are in units of their group's spread.
    whole_ratio: bool = False  # Whether a completion's tokens share their ratios' geometric mean.


VARIANTS = {
    "grpo": LossVariant(lambda step, length: step.completions * length, (0.2, 0.2)),
    "dr_grpo": LossVariant(lambda step, _: step.completions * step.max_length, (0.2, 0.2), False),
    "dapo": LossVariant(lambda step, _: step.tokens, (0.2, 0.28)),
    "gspo": LossVariant(lambda step, length: step.completions * length, (3e-4, 4e-4), True, True),
}


class Term(NamedTuple):
    """A part of the loss, and its slope in each token's log-probability."""

    loss: float
    slopes: list[float]


def advantages(rewards: Sequence[float | None], variant: LossVariant) -> list[float]:
    """For one group. A reward of None is left out, and has none."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, unit = fmean(known), stdev(known) + _LEAST_SPREAD if variant.standardises else 1
    return [0.0 if reward is None else (reward - mean) / unit for reward in rewards]


def policy_term(
    logprobs: Sequence[float], sampled: Sequence[float], advantage: float, variant: LossVariant
) -> Term:
    """The clipped surrogate, summed over the tokens. A clipped token has no slope."""
    changes = [now - then for now, then in zip(logprobs, sampled, strict=True)]
    if variant.whole_ratio:
        changes = [fmean(changes)] * len(changes)
    lowest, highest = 1 - variant.epsilons[0], 1 + variant.epsilons[1]
    free = [-advantage * _exp(change) for change in changes]
    bound = -advantage * (highest if advantage > 0 else lowest)
    return Term(math.fsum(max(x, bound) for x in free), [x if x >= bound else 0.0 for x in free])


def kl_term(
    logprobs: Sequence[float], sampled: Sequence[float], reference: Sequence[float]
) -> Term:
    """Schulman's (2020) k3 estimate, times the ratio, which makes its gradient unbiased."""
    losses, slopes = [], []
    for now, then, other in zip(logprobs, sampled, reference, strict=True):
        ratio, gap = _exp(now - then), other - now
        losses.append(ratio * (_exp(gap) - gap - 1))
        slopes.append(-ratio * gap)
    return Term(math.fsum(losses), slopes)


def share_of_step(policy: Term, kl: Term | None, beta: float, divisor: int) -> Term:
    if kl:
        slopes = [own + beta * more for own, more in zip(policy.slopes, kl.slopes, strict=True)]
        policy = Term(policy.loss + beta * kl.loss, slopes)
    return Term(policy.loss / divisor, [slope / divisor for slope in policy.slopes])


def _exp(x: float) -> float:
    return math.exp(min(x, _LARGEST_LOG_RATIO))
