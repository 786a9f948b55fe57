"""From a step's rollouts and their advantages to updates of the weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from outsize.models.model import Model
from outsize.options.rl import RlSettings
from outsize.reinforcement.episodes import Rollout
from outsize.reinforcement.objective import Objective, Sample
from outsize.training.data.example import PromptGroup
from outsize.training.micro_batch import Logprobs
from outsize.training.step import Progress
from outsize.training.trainer import Trainer

# A pass holds a prompt with all its completions, up to this many of their tokens. Beyond that the
# prompt is computed again, so that the smallest budget does not grow with the group.
MAX_GROUP_TOKENS = 2048


@dataclass(frozen=True)
class _ScoredGroup(PromptGroup):
    samples: Sequence[Sample]  # One for each completion.


class Sums(NamedTuple):
    """What one pass over some completions adds to a step's figures."""

    loss: float
    clipped: int
    gap: float
    kl: float = 0.0
    trained_tokens: int = 0


class PolicyUpdate:
    """One step's updates. Without a KL term, a completion with no advantage has no gradient, and
    is left out. An `objective` is that of a larger step, of which these groups are a part."""

    def __init__(
        self,
        trainer: Trainer,
        settings: RlSettings,
        groups: Sequence[Sequence[Rollout]],
        advantages: Sequence[Sequence[float]],
        objective: Objective | None = None,
    ) -> None:
        self._trainer, self._iterations = trainer, settings.num_iterations
        lengths = [len(rollout.logprobs) for group in groups for rollout in group]
        self._objective = objective or Objective(settings, len(lengths), sum(lengths))
        trained = [
            [pair for pair in zip(group, own, strict=True) if pair[1] or settings.beta]
            for group, own in zip(groups, advantages, strict=True)
        ]
        self._has_gradient = any(trained)
        if not self._has_gradient:  # One completion is still scored, to measure the gap.
            trained[0] = [(groups[0][0], 0)]
        examples = list(chain.from_iterable(map(_examples, trained)))
        self._examples = [examples[n] for n in trainer.own([each.slots for each in examples])]
        self._samples = [sample for example in self._examples for sample in example.samples]

    def run(self, lr: float, reference: Model | None, progress: Progress) -> dict[str, float]:
        """Gives the figures of the first update, with the mean loss and clipping of them all."""
        trainer, objective, count = self._trainer, self._objective, self._iterations
        total = trainer.ranks.total
        if not self._has_gradient:
            gap = self._gap(trainer.score(self._examples, progress))
            return {"loss": 0.0, "grad_norm": 0.0, "trained_tokens": 0, "logprob_gap": gap}
        figures: dict[str, float] = {"trained_tokens": int(total(self._tokens))}
        if reference:
            figures["kl"] = total(self._kl(reference, lambda _: progress(0))) / objective.tokens
        losses, norms, clipped = [], [], 0
        for turn in range(count):
            # Only the first update may be cut short, since a checkpoint is of a whole step.
            told = (lambda _: None) if turn else lambda share: progress(share / count)
            loss = self._later_loss if turn else self._first_loss
            result = trainer.step(self._examples, loss, lr, told)
            figures.setdefault("logprob_gap", (sums := self._sums(result.logprobs)).gap)
            losses.append(total(sums.loss))
            clipped += sums.clipped
            norms.append(result.grad_norm)
        figures["clipped"] = total(clipped) / count / objective.tokens
        return {"loss": sum(losses) / count, "grad_norm": sum(norms) / count} | figures

    def gradient(self, reference: Model | None, is_first: bool) -> Sums:
        """Leaves that of one update in the trainer, and changes no weight."""
        trainer = self._trainer
        if not self._has_gradient:
            return Sums(0, 0, self._gap(trainer.score(self._examples, lambda _: None)))
        kl = self._kl(reference, lambda _: None) if reference else 0
        loss = self._first_loss if is_first else self._later_loss
        result = trainer.gradient(self._examples, loss, lambda _: None)
        return self._sums(result.logprobs)._replace(kl=kl, trained_tokens=self._tokens)

    @property
    def _tokens(self) -> int:
        return sum(len(sample.logprobs) for sample in self._samples)

    def _kl(self, reference: Model, progress: Progress) -> float:
        """It also gives each sample its log-probabilities under the reference."""
        scores = self._trainer.score(self._examples, progress, reference)
        for sample, logprobs in self._paired(scores):
            sample.reference = logprobs
        return math.fsum(self._objective.kl(each, each.logprobs).loss for each in self._samples)

    def _sums(self, scores: Sequence[Logprobs]) -> Sums:
        objective, pairs = self._objective, self._paired(scores)
        clipped = sum(objective.policy(*x).slopes.count(0) for x in pairs if x[0].advantage)
        return Sums(math.fsum(objective.loss(*x).loss for x in pairs), clipped, self._gap(scores))

    def _first_loss(self, group: _ScoredGroup, logprobs: Callable[[], Logprobs]) -> list[float]:
        """The sampler has given the very log-probabilities already."""
        return self._later_loss(group, lambda: [sample.logprobs for sample in group.samples])

    def _later_loss(self, group: _ScoredGroup, logprobs: Callable[[], Logprobs]) -> list[float]:
        terms = map(self._objective.loss, group.samples, logprobs())
        return [slope for term in terms for slope in term.slopes]

    def _paired(self, scores: Sequence[Logprobs]) -> list[tuple[Sample, list[float]]]:
        return list(zip(self._samples, chain.from_iterable(scores), strict=True))

    def _gap(self, scores: Sequence[Logprobs]) -> float:
        gaps = [np.subtract(ours, sample.logprobs) for sample, ours in self._paired(scores)]
        own = np.max([np.abs(gap).max() for gap in gaps], initial=0)
        return float(np.max(self._trainer.ranks.gather(float(own))))


def group_sizes(lengths: Sequence[int]) -> Iterator[int]:
    """How many completions of these lengths each copy of their prompt has."""
    count = tokens = 0
    for length in lengths:
        if count and tokens + length > MAX_GROUP_TOKENS:
            yield count
            count = tokens = 0
        count, tokens = count + 1, tokens + length
    if count:
        yield count


def by_prompt(group: Iterable[Rollout]) -> dict[tuple[int, ...], list[Rollout]]:
    """A group has one prompt, unless its environments have each added something else to it."""
    alike = defaultdict(list)
    for rollout in group:
        alike[tuple(rollout.prompt)].append(rollout)
    return alike


def _examples(scored: Sequence[tuple[Rollout, float]]) -> Iterator[_ScoredGroup]:
    advantages = dict(scored)
    for prompt, rollouts in by_prompt(advantages).items():
        first = 0
        for count in group_sizes([len(each.tokens) for each in rollouts]):
            own = rollouts[first : (first := first + count)]
            yield _ScoredGroup(
                np.array(prompt),
                [np.array(each.tokens) for each in own],
                [Sample(each.logprobs, advantages[each]) for each in own],
                trained=[np.array(each.sampled) for each in own],
            )
