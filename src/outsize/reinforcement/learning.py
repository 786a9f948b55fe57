"""From a step's rollouts and their advantages to updates of the weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from outsize.models.model import Model
from outsize.reinforcement.objective import (
    VARIANTS,
    Term,
    Totals,
    kl_term,
    policy_term,
    share_of_step,
)
from outsize.reinforcement.rollouts import Rollout
from outsize.reinforcement.settings import RlSettings
from outsize.training.data.example import PromptGroup
from outsize.training.passes import Pass
from outsize.training.trainer import Progress, Trainer

# A pass holds a prompt with all its completions, up to this many of their tokens. Beyond that the
# prompt is computed again, so that the smallest budget does not grow with the group.
FAMILY_TOKENS = 2048


@dataclass(eq=False)
class _Lesson:
    rollout: Rollout
    advantage: float
    reference: Sequence[float] = ()


class Learning:
    """For one step. Without a KL term, a completion with no advantage has no gradient, and is
    left out."""

    def __init__(
        self,
        trainer: Trainer,
        settings: RlSettings,
        prompts: Sequence[list[int]],
        groups: Sequence[Sequence[Rollout]],
        advantages: Sequence[Sequence[float]],
    ) -> None:
        self._trainer, self._settings = trainer, settings
        epsilons = settings.epsilon, settings.epsilon_high
        self._variant = VARIANTS[settings.loss]._replace(epsilons=epsilons)
        lengths = [len(rollout.logprobs) for group in groups for rollout in group]
        self._totals = Totals(len(lengths), sum(lengths), settings.max_completion_length)
        lessons = [
            [_Lesson(*pair) for pair in zip(group, own, strict=True) if pair[1] or settings.beta]
            for group, own in zip(groups, advantages, strict=True)
        ]
        self._has_gradient = any(lessons)
        lessons[0] = lessons[0] if self._has_gradient else [_Lesson(groups[0][0], 0)]
        taught = [f for pair in zip(prompts, lessons, strict=True) for f in _families(*pair)]
        taught = [taught[n] for n in trainer.own([family.slots for family, _ in taught])]
        families, self._lessons = [f for f, _ in taught], [x for _, own in taught for x in own]
        self._passes, remaining = trainer.divide(families), iter(self._lessons)
        self._of_pass = {p: [next(remaining) for _ in p.label_bounds[1:]] for p in self._passes}

    def run(self, lr: float, reference: Model | None, progress: Progress) -> dict[str, float]:
        """Gives the figures of the first update, with the mean loss and clipping of them all."""
        total, trainer, count = (
            self._trainer.ranks.total,
            self._trainer,
            self._settings.num_iterations,
        )
        sampled = [x for lesson in self._lessons for x in lesson.rollout.logprobs]
        if not self._has_gradient:  # One completion is still scored, to measure the gap.
            gap = self._gap(trainer.score(self._passes, progress), sampled)
            return {"loss": 0.0, "grad_norm": 0.0, "trained_tokens": 0, "logprob_gap": gap}
        figures: dict[str, float] = {"trained_tokens": int(total(len(sampled)))}
        if reference:
            figures["kl"] = self._score_reference(reference, progress)
        losses, norms, clipped = [], [], 0
        for turn in range(count):
            # Only the first update may be cut short, since a checkpoint is of a whole step.
            told = (lambda _: None) if turn else lambda share: progress(share / count)
            outcome = trainer.update(self._passes, partial(self._weigh, turn), lr, told)
            figures.setdefault("logprob_gap", self._gap(outcome.logprobs, sampled))
            pairs = list(_shared_out(self._lessons, outcome.logprobs))
            losses.append(total(math.fsum(self._term(*pair).loss for pair in pairs)))
            clipped += sum(self._policy(*p).slopes.count(0) for p in pairs if p[0].advantage)
            norms.append(outcome.grad_norm)
        figures["clipped"] = total(clipped) / count / self._totals.tokens
        return {"loss": sum(losses) / count, "grad_norm": sum(norms) / count} | figures

    def _score_reference(self, model: Model, progress: Progress) -> float:
        """Gives the mean KL divergence from it."""
        scores = self._trainer.score(self._passes, lambda _: progress(0), model)
        for lesson, own in _shared_out(self._lessons, scores):
            lesson.reference = own
        terms = (
            kl_term(x.rollout.logprobs, x.rollout.logprobs, x.reference) for x in self._lessons
        )
        return (
            self._trainer.ranks.total(math.fsum(term.loss for term in terms)) / self._totals.tokens
        )

    def _gap(self, ours: Sequence[float], sampled: Sequence[float]) -> float:
        own = float(np.abs(np.subtract(ours, sampled)).max(initial=0))
        return float(np.max(self._trainer.ranks.gather(own)))

    def _weigh(self, turn: int, each: Pass, score: Callable[[], list[float]]) -> list[float]:
        """In the first update, the sampler has given the very log-probabilities already."""
        lessons = self._of_pass[each]
        logprobs = score() if turn else [x for own in lessons for x in own.rollout.logprobs]
        return [-x for pair in _shared_out(lessons, logprobs) for x in self._term(*pair).slopes]

    def _policy(self, lesson: _Lesson, logprobs: Sequence[float]) -> Term:
        return policy_term(logprobs, lesson.rollout.logprobs, lesson.advantage, self._variant)

    def _term(self, lesson: _Lesson, logprobs: Sequence[float]) -> Term:
        beta, divisor = self._settings.beta, self._variant.divisor(self._totals, len(logprobs))
        kl = kl_term(logprobs, lesson.rollout.logprobs, lesson.reference) if beta else None
        return share_of_step(self._policy(lesson, logprobs), kl, beta, divisor)


def family_sizes(lengths: Sequence[int]) -> Iterator[int]:
    """How many completions of these lengths each copy of their prompt has."""
    count = tokens = 0
    for length in lengths:
        if count and tokens + length > FAMILY_TOKENS:
            yield count
            count = tokens = 0
        count, tokens = count + 1, tokens + length
    if count:
        yield count


def _families(
    prompt: list[int], lessons: Sequence[_Lesson]
) -> Iterator[tuple[PromptGroup, Sequence[_Lesson]]]:
    completions, first = [np.array(each.rollout.output.token_ids) for each in lessons], 0
    for count in family_sizes([len(each) for each in completions]):
        own = slice(first, first := first + count)
        yield PromptGroup(np.array(prompt), completions[own]), lessons[own]


def _shared_out(
    lessons: Sequence[_Lesson], logprobs: Sequence[float]
) -> Iterator[tuple[_Lesson, Sequence[float]]]:
    ends = np.cumsum([0, *(len(lesson.rollout.logprobs) for lesson in lessons)]).tolist()
    return zip(lessons, (logprobs[start:end] for start, end in pairwise(ends)), strict=True)
