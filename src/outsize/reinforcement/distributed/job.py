"""The leader of a run on workers. It has the data, the optimiser and the checkpoints, and never
runs the model."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from outsize.engine.params import SamplingParams
from outsize.memory import usage
from outsize.ranks.ray_cluster import RAM_SHARE, Share, connected
from outsize.reinforcement.distributed.pool import WorkerPool
from outsize.reinforcement.distributed.rounds import Prompts, Round
from outsize.reinforcement.distributed.slabs import TrainedSlabs
from outsize.reinforcement.distributed.split import Split
from outsize.reinforcement.distributed.worker import DataSummary, Spec
from outsize.reinforcement.grpo import Grpo
from outsize.reinforcement.job import RlJob
from outsize.reinforcement.objective import Objective
from outsize.reinforcement.prompts import PromptSet, RlPrompt
from outsize.reinforcement.sampling import Scored
from outsize.training.metrics import JsonlLog
from outsize.training.step import Progress
from outsize.training.trainer import Trainer

if TYPE_CHECKING:
    from outsize.reinforcement.api import RlArguments


def sharing_ram(given: "RlArguments") -> "RlArguments":
    """On one machine, the leader, each worker and Ray get equal parts by default."""
    if given.ram or given.ray_address:
        return given
    return replace(
        given, ram=int(RAM_SHARE * usage.available_bytes()) // ((given.workers or 0) + 2)
    )


def for_leader(given: "RlArguments") -> "RlArguments":
    return replace(given, device="cpu", vram=None, placement=None, portable_math=False)


class LeadingJob(RlJob):
    """A run whose passes are all made by workers."""

    computes = False

    def __init__(self, *arguments: Any, given: "RlArguments", **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._given = given

    def method(self, stack: ExitStack, trainer: Trainer, done: int) -> Grpo:
        given, count = self._given, self._given.workers or 1
        # The weights, and a gradient from each worker. Ray spills to disk what does not fit.
        travelling = (count + 1) * sum(weight.size for weight in self.layout.trained)
        store = min(travelling, usage.available_bytes() // (count + 2))
        threads = stack.enter_context(connected(given.ray_address, given.threads, count, store))
        share = Share.of(threads, "cuda" if given.gpu_flags else given.device, count)
        summaries = (
            DataSummary.of(self.data),
            DataSummary.of(self.eval_data) if self.eval_data else None,
        )
        spec = Spec(
            replace(given, data=None, eval_data=None, eval_steps=None),
            self.identity,
            *summaries,
            share,
        )
        slabs = TrainedSlabs(trainer)
        pool = stack.enter_context(closing(WorkerPool(spec, count, slabs)))
        return _GrpoOnWorkers(
            self, trainer, pool, slabs, given.samplers, self.open_samples(stack, done)
        )


class _GrpoOnWorkers(Grpo):
    """It is its own sampler, for evaluations."""

    def __init__(
        self,
        job: RlJob,
        trainer: Trainer,
        pool: WorkerPool,
        slabs: TrainedSlabs,
        samplers: int | None,
        samples: JsonlLog,
    ) -> None:
        super().__init__(job, trainer, self, samples)
        self._pool, self._slabs, self._fixed = pool, slabs, samplers
        self._split, self._has_gathered = Split(len(pool.members)), False

    def run(
        self,
        step: int,
        data: PromptSet,
        prompts: Sequence[RlPrompt],
        params: Sequence[SamplingParams],
        progress: Progress,
    ) -> Scored:
        batch = Prompts(step, True, prompts, params)
        return _joined(self._round(batch, None, len(self._pool.members), progress))

    def _learn(
        self,
        step: int,
        prompts: Sequence[RlPrompt],
        params: Sequence[SamplingParams],
        lr: float,
        progress: Progress,
    ) -> tuple[Scored, dict[str, float]]:
        """The step's tokens are not known until its last group ends. So gradients are made as if
        every completion had its full length, and their sum is then scaled."""
        rl, sent, samplers = self._job.rl, self._pool.sent_bytes, self._split.samplers
        completions = len(prompts) * rl.num_generations
        objective = Objective(rl, completions, completions * rl.max_completion_length)
        work = self._round(Prompts(step, False, prompts, params), objective, samplers, progress)
        scored, firsts = _joined(work), [work.trained[n].sums for n in sorted(work.trained)]
        lengths = [[len(each.logprobs) for each in group] for group in scored.groups]
        seconds = [work.trained[n].seconds if n in work.trained else 0 for n in range(len(lengths))]
        self._split.observe(lengths, seconds, work.step_times)

        tokens = sum(map(sum, lengths))
        figures: dict[str, float] = {"loss": 0.0, "grad_norm": 0.0}
        figures["trained_tokens"] = sum(each.trained_tokens for each in firsts)
        figures["logprob_gap"] = max(each.gap for each in firsts)
        if figures["trained_tokens"]:
            figures |= self._update(work, objective.tokens / tokens if rl.loss == "dapo" else 1, lr)
            figures["clipped"] /= tokens
            figures |= {"kl": math.fsum(each.kl for each in firsts) / tokens} if rl.beta else {}
        own = {"samplers": self._fixed or samplers, "weights_sent": self._pool.sent_bytes - sent}
        return scored, figures | own

    def _round(
        self, batch: Prompts, objective: Objective | None, samplers: int, progress: Progress
    ) -> Round:
        if not self._has_gathered:
            self._pool.gather(lambda: progress(0))
            self._has_gathered = True
        self._trainer.finish_update()  # It begins any checkpoint of the last step.
        fixed = self._fixed
        work = Round(self._pool, self._slabs, batch, objective, fixed or samplers, bool(fixed))
        work.run(progress)
        return work

    def _update(self, work: Round, scale: float, lr: float) -> dict[str, float]:
        """Gives the means over the step's updates."""
        losses, norms, clipped = [], [], []
        for turn in range(self._job.rl.num_iterations):
            if turn:  # It cannot be cut short, since a checkpoint is of a whole step.
                work.train_again(lambda _: None)
            losses.append(scale * math.fsum(each.sums.loss for each in work.trained.values()))
            clipped.append(sum(each.sums.clipped for each in work.trained.values()))
            norms.append(self._slabs.scale_gradients(scale))
            self._trainer.update(norms[-1], lr)
            self._trainer.finish_update()
            self._pool.publish()
        return {"loss": fmean(losses), "grad_norm": fmean(norms), "clipped": fmean(clipped)}


def _joined(work: Round) -> Scored:
    return Scored.joined([work.scored[n] for n in sorted(work.scored)], work.sampling_seconds)
