"""The losses, as pure functions of one completion's log-probabilities.

They are GRPO (Shao et al., 2024), Dr. GRPO (Liu et al., 2025), DAPO (Yu et al., 2025) and GSPO
(Zheng et al., 2025).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from outsize.options.rl import RlSettings

_LEAST_SPREAD = 1e-4
_LARGEST_LOG_RATIO = 50  # Beyond it, a weight would overflow fp32 on its way through the model.


@dataclass
class Sample:
    """What a loss knows of a completion, besides its present log-probabilities."""

    logprobs: list[float]  # When it was sampled.
    advantage: float
    reference: Sequence[float] = ()  # Under the reference model.


class Term(NamedTuple):
    """A part of the loss, and its slope in each token's log-probability."""

    loss: float
    slopes: list[float]


class Objective(NamedTuple):
    """A step's loss. Its completions and tokens include those that have no advantage."""

    settings: RlSettings
    completions: int
    tokens: int

    def loss(self, sample: Sample, logprobs: Sequence[float]) -> Term:
        """One completion's share."""
        (loss, slopes), beta = self.policy(sample, logprobs), self.settings.beta
        if beta:
            kl = self.kl(sample, logprobs)
            loss += beta * kl.loss
            slopes = [own + beta * more for own, more in zip(slopes, kl.slopes, strict=True)]
        divisor = {
            "dr_grpo": self.completions * self.settings.max_completion_length,
            "dapo": self.tokens,
        }.get(self.settings.loss, self.completions * len(logprobs))
        return Term(loss / divisor, [slope / divisor for slope in slopes])

    def policy(self, sample: Sample, logprobs: Sequence[float]) -> Term:
        """The clipped surrogate, summed over the tokens. A clipped token has no slope."""
        settings, advantage = self.settings, sample.advantage
        changes = [now - then for now, then in zip(logprobs, sample.logprobs, strict=True)]
        if settings.loss == "gspo":  # The tokens share their ratios' geometric mean.
            changes = [fmean(changes)] * len(changes)
        free = [-advantage * _exp(change) for change in changes]
        bound = -advantage * (1 + settings.epsilon_high if advantage > 0 else 1 - settings.epsilon)
        slopes = [x if x >= bound else 0.0 for x in free]
        return Term(math.fsum(max(x, bound) for x in free), slopes)

    @staticmethod
    def kl(sample: Sample, logprobs: Sequence[float]) -> Term:
        """Schulman's (2020) k3 estimate, times the ratio, which makes its gradient unbiased."""
        losses, slopes = [], []
        for now, then, other in zip(logprobs, sample.logprobs, sample.reference, strict=True):
            ratio, gap = _exp(now - then), other - now
            losses.append(ratio * (_exp(gap) - gap - 1))
            slopes.append(-ratio * gap)
        return Term(math.fsum(losses), slopes)


def advantages(rewards: Sequence[float | None], loss: str) -> list[float]:
    """For one group. A reward of None is left out, and has none."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, unit = fmean(known), 1 if loss == "dr_grpo" else stdev(known) + _LEAST_SPREAD
    return [0.0 if reward is None else (reward - mean) / unit for reward in rewards]


def _exp(x: float) -> float:
    return math.exp(min(x, _LARGEST_LOG_RATIO))
