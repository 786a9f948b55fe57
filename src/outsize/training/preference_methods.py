"""The steps of DPO, KTO and ORPO. Each gives the Trainer a batch and its loss."""

import math
import os
import struct
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any, NamedTuple

from outsize.memory.written_file import cannot_write
from outsize.system.files import nearest_existing
from outsize.training import preference_losses as losses
from outsize.training.data.preference_dataset import PreferenceDataset, RatedGroup
from outsize.training.images import ImageEmbedder
from outsize.training.micro_batch import Logprobs
from outsize.training.preference_losses import Reply, RowLoss
from outsize.training.step import Progress
from outsize.training.supervised import in_batches
from outsize.training.trainer import Trainer

if TYPE_CHECKING:
    from outsize.training.preference_jobs import PreferenceJob

_REFERENCE = struct.Struct("?2d")  # Whether a row has been scored, and then its two replies.


class Sums(NamedTuple):
    """The log-probabilities of a row's parts. One that it lacks has 0."""

    prompt: float = 0.0
    chosen: float = 0.0
    rejected: float = 0.0


class _Batch(NamedTuple):
    """The rows of a step, and what their loss needs that has no gradient."""

    groups: list[RatedGroup]
    own: list[RatedGroup]  # This rank's share, with the rows of its images.
    references: Mapping[int, Sums]  # By row.
    kl: float = 0.0

    def replies(self, group: RatedGroup, sums: Sums) -> tuple[Reply, Reply]:
        _, chosen, rejected = group.label_counts
        reference = self.references.get(group.row, Sums())
        return (
            Reply(chosen, sums.chosen, reference.chosen),
            Reply(rejected, sums.rejected, reference.rejected),
        )


class _Means:
    """Running means, by name."""

    def __init__(self) -> None:
        self._totals, self._counts = defaultdict[str, float](float), defaultdict[str, int](int)

    def add(self, name: str, total: float, count: int = 1) -> None:
        self._totals[name] += total
        self._counts[name] += count

    def values(self) -> dict[str, float]:
        return {name: total / self._counts[name] for name, total in self._totals.items()}


class _References:
    """The reference's scores of a data set's rows, in a file, so that each is computed once."""

    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self._folder = folder
        self._file = stack.enter_context(TemporaryFile(dir=folder))  # noqa: SIM115

    def get(self, row: int) -> Sums | None:
        record = os.pread(self._file.fileno(), _REFERENCE.size, row * _REFERENCE.size)
        is_scored, *replies = _REFERENCE.unpack(record.ljust(_REFERENCE.size, b"\0"))
        return Sums(0.0, *replies) if is_scored else None

    def put(self, row: int, sums: Sums) -> None:
        record = _REFERENCE.pack(True, sums.chosen, sums.rejected)
        try:
            os.pwrite(self._file.fileno(), record, row * _REFERENCE.size)
        except OSError as error:
            raise cannot_write(self._folder, error) from error


class PreferenceMethod(ABC):
    """A method whose loss is a mean over rows, plus a share of the mean negative log-likelihood of
    the chosen side's tokens. Metrics have TRL's names."""

    def __init__(
        self, stack: ExitStack, job: "PreferenceJob", trainer: Trainer, images: ImageEmbedder | None
    ) -> None:
        self._job, self._trainer, self._images = job, trainer, images
        self._settings, folder = job.method_settings, nearest_existing(job.folder.path)
        self._references = {
            data: _References(stack, folder) for data in (job.data, job.eval_data) if data
        }

    def step(self, step: int, lr: float, progress: Progress) -> dict[str, Any]:
        batch = self._batch(self._job.data, self._job.schedule.rows(step), _at_start(progress))
        groups, means = batch.groups, _Means()
        nll_slope = -self._nll_weight / max(1, sum(map(_nll_labels, groups)))

        def slopes(group: RatedGroup, logprobs: Callable[[], Logprobs]) -> list[float]:
            loss = self._loss(*batch.replies(group, _sums(group, logprobs())), batch.kl)
            prompt, chosen, rejected = group.label_counts
            return (
                [nll_slope] * prompt
                + [nll_slope + loss.chosen / len(groups)] * chosen
                + [loss.rejected / len(groups)] * rejected
            )

        logprobs, grad_norm = self._trainer.step(batch.own, slopes, lr, progress)
        self._measure(batch, logprobs, means)
        return self._metrics(means) | {
            "grad_norm": grad_norm,
            "tokens": sum(group.length for group in groups),
            "trained_tokens": sum(group.labels for group in groups),
        }

    def evaluate(self, step: int, progress: Progress = lambda share: None) -> dict[str, float]:
        data, size, means = self._job.eval_data, self._job.settings.batch_size, _Means()
        assert data
        for rows, told in in_batches(data.rows, size, progress):
            batch = self._batch(data, rows, _at_start(told))
            self._measure(batch, self._trainer.score(batch.own, told), means)
        return {f"eval_{name}": value for name, value in self._metrics(means).items()}

    @abstractmethod
    def _loss(self, chosen: Reply, rejected: Reply, kl: float) -> RowLoss: ...

    @property
    def _nll_weight(self) -> float:
        return 0.0

    def _row_metrics(self, chosen: Reply, rejected: Reply, kl: float) -> dict[str, float]:
        """A reply's reward is `beta` times its log-ratio to the reference."""
        metrics = {}
        for name, reply in ("chosen", chosen), ("rejected", rejected):
            if reply.tokens:
                metrics[f"rewards/{name}"] = self._settings.beta * reply.log_ratio
                metrics[f"logps/{name}"] = reply.logprob
        return metrics

    def _batch(self, data: PreferenceDataset, rows: Sequence[int], progress: Progress) -> _Batch:
        groups = self._job.groups(data, rows)
        own = [groups[n] for n in self._trainer.own([group.inputs for group in groups])]
        own = self._images.embedded(own, progress) if self._images else own
        if not self._job.reference:
            return _Batch(groups, own, {})
        stored = self._references[data]
        references = {row: sums for row in rows if (sums := stored.get(row))}
        new = [group for group in own if group.row not in references]
        for row, sums in self._scores(new, progress, of_reference=True).items():
            stored.put(row, references.setdefault(row, sums))
        return _Batch(groups, own, references)

    def _scores(
        self, own: Sequence[RatedGroup], progress: Progress, of_reference: bool = False
    ) -> dict[int, Sums]:
        reference = self._job.reference if of_reference else None
        return self._gathered(own, self._trainer.score(own, progress, reference) if own else [])

    def _gathered(self, own: Sequence[RatedGroup], logprobs: Sequence[Logprobs]) -> dict[int, Sums]:
        """Those of every rank's groups, by row."""
        pairs = [[group.row, _sums(group, x)] for group, x in zip(own, logprobs, strict=True)]
        return {row: Sums(*sums) for row, sums in chain(*self._trainer.ranks.gather(pairs))}

    def _measure(self, batch: _Batch, logprobs: Sequence[Logprobs], means: _Means) -> None:
        scores = self._gathered(batch.own, logprobs)
        for group in batch.groups:
            sums = scores[group.row]
            chosen, rejected = batch.replies(group, sums)
            means.add("loss", self._loss(chosen, rejected, batch.kl).loss)
            if self._nll_weight:
                means.add("nll_loss", -(sums.prompt + sums.chosen), _nll_labels(group))
            metrics = self._row_metrics(chosen, rejected, batch.kl)
            for name, value in metrics.items():
                means.add(name, value)
            if chosen.tokens and rejected.tokens:
                is_right = metrics["rewards/chosen"] > metrics["rewards/rejected"]
                means.add("rewards/accuracies", is_right)

    def _metrics(self, means: _Means) -> dict[str, float]:
        metrics = means.values()
        metrics["loss"] += self._nll_weight * metrics.get("nll_loss", 0)
        if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return metrics


class Dpo(PreferenceMethod):
    """Direct preference optimisation."""

    def _loss(self, chosen: Reply, rejected: Reply, kl: float) -> RowLoss:
        return losses.dpo(chosen, rejected, self._settings)

    @property
    def _nll_weight(self) -> float:
        return self._settings.sft_weight


class Kto(PreferenceMethod):
    """Kahneman-Tversky optimisation, in which each row has one reply."""

    def _loss(self, chosen: Reply, rejected: Reply, kl: float) -> RowLoss:
        desirable = bool(chosen.tokens)
        return losses.kto(chosen if desirable else rejected, desirable, kl, self._settings)

    def _row_metrics(self, chosen: Reply, rejected: Reply, kl: float) -> dict[str, float]:
        return super()._row_metrics(chosen, rejected, kl) | {"kl": kl}

    def _batch(self, data: PreferenceDataset, rows: Sequence[int], progress: Progress) -> _Batch:
        """The divergence is estimated from each prompt with the reply of the row before it. The
        halves of a pair may be neighbours, so with pairs it is the row before that."""
        batch = super()._batch(data, rows, progress)
        back = 2 if "pairs" in data.shapes and len(rows) > 2 else 1
        others = {row: batch.groups[place - back] for place, row in enumerate(rows)}
        mismatched = [x.with_reply_of(others[x.row], self._job.max_length) for x in batch.own]
        mismatched = [group for group in mismatched if group.labels]
        policy = self._scores(mismatched, progress)
        reference = self._scores(mismatched, progress, of_reference=True)
        total = math.fsum(policy[row].chosen - reference[row].chosen for row in policy)
        return batch._replace(kl=max(total / len(rows), 0.0))


class Orpo(PreferenceMethod):
    """Odds ratio preference optimisation, which needs no reference."""

    def _loss(self, chosen: Reply, rejected: Reply, kl: float) -> RowLoss:
        return losses.odds_ratio(chosen, rejected, self._settings.beta)

    @property
    def _nll_weight(self) -> float:
        return 1.0

    def _row_metrics(self, chosen: Reply, rejected: Reply, kl: float) -> dict[str, float]:
        """These are of a reply's mean log-probability."""
        means = Reply(1, chosen.mean_logprob), Reply(1, rejected.mean_logprob)
        return super()._row_metrics(*means, kl) | {
            "log_odds_ratio": -losses.odds_ratio(chosen, rejected, 1).loss,
            "log_odds_chosen": losses.log_odds(chosen) - losses.log_odds(rejected),
        }


def _at_start(progress: Progress) -> Progress:
    """For the work before a batch's own passes, which may be stopped too."""
    return lambda _: progress(0)


def _sums(group: RatedGroup, logprobs: Logprobs) -> Sums:
    flat, (prompt, chosen, _) = list(chain(*logprobs)), group.label_counts
    parts = flat[:prompt], flat[prompt : prompt + chosen], flat[prompt + chosen :]
    return Sums(*map(math.fsum, parts))


def _nll_labels(group: RatedGroup) -> int:
    prompt, chosen, _ = group.label_counts
    return prompt + chosen
