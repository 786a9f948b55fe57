"""A step of reinforcement learning: sample, score, learn, and report."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from outsize.engine.params import SamplingParams
from outsize.reinforcement.objective import advantages
from outsize.reinforcement.policy_update import PolicyUpdate, by_prompt
from outsize.reinforcement.prompts import RlPrompt
from outsize.reinforcement.sampling import Sampler, Scored, seed_of
from outsize.reporting.progress import log
from outsize.training.metrics import JsonlLog
from outsize.training.step import Progress
from outsize.training.trainer import Trainer

if TYPE_CHECKING:
    from outsize.reinforcement.job import RlJob

SAMPLING_SHARE = 0.4  # Of a step, for the progress bar.


class Grpo:
    """GRPO and its variants: each completion is pushed by its advantage within its group."""

    def __init__(self, job: "RlJob", trainer: Trainer, sampler: Sampler, samples: JsonlLog) -> None:
        self._job, self._trainer, self._sampler, self._samples = job, trainer, sampler, samples
        self._warned: set[str] = set()  # The tools that have raised.

    def step(self, step: int, lr: float, progress: Progress) -> dict[str, Any]:
        job, rl = self._job, self._job.rl
        prompts, size = [job.data[row] for row in job.schedule.rows(step)], rl.num_generations
        params = [self._params(step, place) for place in range(len(prompts))]
        scored, figures = self._learn(step, prompts, params, lr, progress)
        groups, totals = scored.groups, scored.totals
        rewards = [totals[at : at + size] for at in range(0, len(totals), size)]
        gains = [advantages(own, rl.loss) for own in rewards]
        self._log(step, prompts[0], scored, gains[0])
        rollouts = [rollout for group in groups for rollout in group]
        spreads = [stdev(known) for own in rewards if len(known := _known(own)) > 1]
        read = sum(len(prompt) for group in groups for prompt in by_prompt(group))
        return (
            {name: _mean(values) for name, values in _series(scored).items()}
            | figures
            | _tool_figures(self._tool_counts(scored), len(rollouts))
            | {
                "reward": _mean(totals),
                "reward_std": _mean(spreads),
                "completion_length": fmean(len(rollout.logprobs) for rollout in rollouts),
                "truncated": fmean(rollout.truncated for rollout in rollouts),
                "idle_groups": fmean(not any(own) for own in gains),
                "tokens": read + sum(len(rollout.tokens) for rollout in rollouts),
                "sampling_seconds": scored.sampling_seconds,
            }
        )

    def evaluate(self, step: int, progress: Progress = lambda share: None) -> dict[str, float]:
        """With each prompt's likeliest completion. The seeds are only for environments."""
        data, rl = self._job.eval_data, self._job.rl
        assert data
        size = self._job.settings.batch_size * rl.num_generations
        series, counts = defaultdict[str, list[float | None]](list), Counter[str]()
        for first in range(0, data.rows, size):
            rows = range(first, min(first + size, data.rows))
            params = [SamplingParams(temperature=0, seed=row) for row in rows]
            told = partial(_part_of, progress, rows, data.rows)
            scored = self._sampler.run(step, data, [data[n] for n in rows], params, told)
            for name, values in {**_series(scored), "reward": scored.totals}.items():
                series[name] += values
            counts += self._tool_counts(scored)
        figures = {name: _mean(values) for name, values in series.items()}
        figures |= _tool_figures(counts, data.rows)
        return {f"eval_{name}": value for name, value in figures.items()}

    def _learn(
        self,
        step: int,
        prompts: Sequence[RlPrompt],
        params: Sequence[SamplingParams],
        lr: float,
        progress: Progress,
    ) -> tuple[Scored, dict[str, float]]:
        """Samples, and updates the weights."""
        job, size = self._job, self._job.rl.num_generations
        scored = self._sampler.run(
            step, job.data, prompts, params, lambda x: progress(SAMPLING_SHARE * x)
        )
        firsts = range(0, len(scored.totals), size)
        gains = [advantages(scored.totals[at : at + size], job.rl.loss) for at in firsts]
        return scored, PolicyUpdate(self._trainer, job.rl, scored.groups, gains).run(
            lr, job.reference, lambda x: progress(SAMPLING_SHARE + (1 - SAMPLING_SHARE) * x)
        )

    def _params(self, step: int, place: int) -> SamplingParams:
        """The policy's logits are divided by the temperature already."""
        rl, seed = self._job.rl, seed_of(self._job.settings.seed, step, place)
        return SamplingParams(n=rl.num_generations, top_p=rl.top_p, seed=seed)

    def _tool_counts(self, scored: Scored) -> Counter[str]:
        """It also warns of each tool's first exception, which may be a fault of the tool's own."""
        counts = Counter[str]()
        for rollout in chain.from_iterable(scored.groups):
            counts.update(rollout.counts)
            for name, error in rollout.errors.items():
                if name not in self._warned and self._trainer.ranks.leads:
                    self._warned.add(name)
                    log.warning("The tool %s raised %s, which the model is told.", name, error)
        return counts

    def _log(self, step: int, prompt: RlPrompt, scored: Scored, gains: list[float]) -> None:
        columns, completions = {**scored.extra, **scored.scores}, []
        for n, rollout in enumerate(scored.groups[0]):
            own = {name: values[n] for name, values in columns.items() if n < len(values)}
            own |= {"text": rollout.text, "reward": scored.totals[n], "advantage": gains[n]}
            if self._job.tools.factories:
                own["prompt"] = scored.first_prompts[n]
            if rollout.messages:
                own["messages"] = rollout.messages
            completions.append(own)
        self._samples.add({"step": step + 1, "prompt": prompt.content, "completions": completions})


def _part_of(progress: Progress, rows: range, total: int, share: float) -> None:
    progress((rows.start + share * len(rows)) / total)


def _series(scored: Scored) -> dict[str, Sequence[float | None]]:
    return {**scored.logged, **{f"rewards/{name}": own for name, own in scored.scores.items()}}


def _tool_figures(counts: Counter[str], rollouts: int) -> dict[str, float]:
    if not counts:
        return {}
    return {
        "turns": counts["turns"] / rollouts,
        "tools/call_frequency": counts["calls"] / rollouts,
        "tools/failure_frequency": counts["failures"] / max(1, counts["calls"]),
        "tools/timeouts": counts["timeouts"],
    }


def _known(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _mean(values: Sequence[float | None]) -> float:
    return fmean(_known(values) or [float("nan")])
