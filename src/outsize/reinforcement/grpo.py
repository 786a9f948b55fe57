"""A step of reinforcement learning: sample, score, learn, and report."""

import copy
import hashlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from outsize.engine.params import SamplingParams
from outsize.errors import RewardError
from outsize.reinforcement.objective import advantages
from outsize.reinforcement.policy_update import PolicyUpdate
from outsize.reinforcement.prompts import PromptSet, RlPrompt
from outsize.reinforcement.rollouts import Rollout, RolloutEngine
from outsize.training.metrics import JsonlLog
from outsize.training.step import Progress
from outsize.training.trainer import Trainer

if TYPE_CHECKING:
    from outsize.reinforcement.job import RlJob

SAMPLING_SHARE = 0.4  # Of a step, for the progress bar.
_Item = TypeVar("_Item")


class _Scored(NamedTuple):
    totals: list[float | None]
    columns: dict[str, list[Any]]  # Each function's rewards, and what they logged for each row.
    figures: dict[str, float]


class Grpo:
    """GRPO and its variants: each completion is pushed by its advantage within its group."""

    def __init__(
        self, job: "RlJob", trainer: Trainer, engine: RolloutEngine, samples: JsonlLog
    ) -> None:
        self._job, self._trainer, self._engine, self._samples = job, trainer, engine, samples

    def step(self, step: int, lr: float, progress: Progress) -> dict[str, Any]:
        job, rl, started = self._job, self._job.rl, time.perf_counter()
        prompts = [job.data[row] for row in job.schedule.rows(step)]
        tokens, size = [prompt.tokens for prompt in prompts], rl.num_generations
        params = [self._params(step, place) for place in range(len(prompts))]
        groups = self._engine.sample(tokens, params, lambda x: progress(SAMPLING_SHARE * x))
        sampling = time.perf_counter() - started
        scored = self._score(step, job.data, prompts, groups)
        rewards = [scored.totals[at : at + size] for at in range(0, len(scored.totals), size)]
        gains = [advantages(own, rl.loss) for own in rewards]
        figures = PolicyUpdate(self._trainer, rl, tokens, groups, gains).run(
            lr, job.reference, lambda x: progress(SAMPLING_SHARE + (1 - SAMPLING_SHARE) * x)
        )
        self._log(step, prompts[0], groups[0], scored, gains[0])
        rollouts = [rollout for group in groups for rollout in group]
        lengths = [len(rollout.tokens) for rollout in rollouts]
        spreads = [stdev(known) for own in rewards if len(known := _known(own)) > 1]
        return (
            scored.figures
            | figures
            | {
                "reward": _mean(scored.totals),
                "reward_std": _mean(spreads),
                "completion_length": fmean(lengths),
                "truncated": fmean(rollout.truncated for rollout in rollouts),
                "idle_groups": fmean(not any(own) for own in gains),
                "tokens": sum(map(len, tokens)) + sum(lengths),
                "sampling_seconds": sampling,
            }
        )

    def evaluate(self, step: int) -> dict[str, float]:
        """With each prompt's likeliest completion."""
        data, rl, totals = self._job.eval_data, self._job.rl, []
        assert data
        params = SamplingParams(temperature=0, seed=0, max_tokens=rl.max_completion_length)
        size = self._job.settings.batch_size * rl.num_generations
        for first in range(0, data.rows, size):
            prompts = [data[row] for row in range(first, min(first + size, data.rows))]
            tokens = [prompt.tokens for prompt in prompts]
            groups = self._engine.sample(tokens, [params] * len(prompts), lambda _: None)
            totals += self._score(step, data, prompts, groups).totals
        return {"eval_reward": _mean(totals)}

    def _params(self, step: int, place: int) -> SamplingParams:
        """The policy's logits are divided by the temperature already."""
        rl, key = self._job.rl, f"{self._job.settings.seed} {step} {place}"
        seed = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())
        return SamplingParams(
            n=rl.num_generations, top_p=rl.top_p, seed=seed, max_tokens=rl.max_completion_length
        )

    def _score(
        self,
        step: int,
        data: PromptSet,
        prompts: Sequence[RlPrompt],
        groups: Sequence[Sequence[Rollout]],
    ) -> _Scored:
        """Only rank 0 calls the rewards, so they see whole batches, and may keep state."""
        if not (ranks := self._trainer.ranks).leads:
            if (totals := ranks.broadcast(None)) is None:
                raise RewardError("A reward has failed on rank 0.")
            return _Scored(totals, {}, {})
        try:
            scored = self._call_rewards(step, data, prompts, groups)
        except RewardError:
            ranks.broadcast(None)
            raise
        ranks.broadcast(scored.totals)
        return scored

    def _call_rewards(
        self,
        step: int,
        data: PromptSet,
        prompts: Sequence[RlPrompt],
        groups: Sequence[Sequence[Rollout]],
    ) -> _Scored:
        schedule, rewards = self._job.schedule, self._job.rewards
        rows = [(p, r) for p, group in zip(prompts, groups, strict=True) for r in group]
        logged, extra = defaultdict[str, list[float]](list), dict[str, list[Any]]()
        arguments: dict[str, Any] = {
            name: [prompt.columns.get(name) for prompt, _ in rows] for name in data.columns
        }
        arguments |= {
            "prompts": [copy.deepcopy(prompt.content) for prompt, _ in rows],
            "completions": [_as_given(prompt, rollout.text) for prompt, rollout in rows],
            "completion_ids": [list(rollout.tokens) for _, rollout in rows],
            "trainer_state": SimpleNamespace(
                global_step=step, max_steps=schedule.steps, epoch=step / schedule.steps_per_epoch
            ),
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
            "log_extra": lambda name, values: extra.setdefault(str(name), []).extend(values),
        }
        scores = rewards.each(arguments)
        means: Mapping[str, Sequence[float | None]] = {f"rewards/{n}": x for n, x in scores.items()}
        figures = {name: _mean(values) for name, values in {**logged, **means}.items()}
        return _Scored(rewards.totals(scores), {**extra, **scores}, figures)

    def _log(
        self,
        step: int,
        prompt: RlPrompt,
        group: Sequence[Rollout],
        scored: _Scored,
        gains: list[float],
    ) -> None:
        completions = [
            {name: values[n] for name, values in scored.columns.items() if n < len(values)}
            | {"text": rollout.text, "reward": scored.totals[n], "advantage": gains[n]}
            for n, rollout in enumerate(group)
        ]
        self._samples.add({"step": step + 1, "prompt": prompt.content, "completions": completions})


def _as_given(prompt: RlPrompt, text: str) -> object:
    return text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]


def _known(values: Sequence[_Item | None]) -> list[_Item]:
    return [value for value in values if value is not None]


def _mean(values: Sequence[float | None]) -> float:
    return fmean(_known(values) or [float("nan")])
