"""From a batch of prompts to their rollouts and rewards, on however many ranks."""

import copy
import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from outsize.engine.params import SamplingParams
from outsize.errors import ContextError, InputError, RewardError, brief
from outsize.reinforcement.episodes import Conversation, Episode, Rollout, as_text
from outsize.reinforcement.prompts import PromptSet, RlPrompt
from outsize.reinforcement.rollouts import RolloutEngine
from outsize.reinforcement.tools import SELECTOR, Toolbox
from outsize.reinforcement.turns import TurnFormat
from outsize.reinforcement.user_code import blaming
from outsize.text.chat import Prompt
from outsize.text.messages import Turn, text_of
from outsize.training.step import Progress
from outsize.training.trainer import Trainer

if TYPE_CHECKING:
    from outsize.reinforcement.job import RlJob

Groups = Mapping[int, Sequence[Episode]]  # By the place of their prompt in the batch.
_Result = TypeVar("_Result")


class Scored(NamedTuple):
    """A batch's rollouts, and their rewards, which are in one list for all the groups."""

    groups: list[list[Rollout]]
    scores: dict[str, list[float | None]]  # Of each function.
    totals: list[float | None]
    logged: dict[str, list[float]]  # With `log_metric`.
    extra: dict[str, list[Any]]  # With `log_extra`, for the first group.
    first_prompts: list[Any]  # Of each rollout of the first group, as rewards got them.
    sampling_seconds: float = 0.0

    @classmethod
    def joined(cls, parts: Sequence["Scored"], seconds: float) -> "Scored":
        """Of groups that were scored one at a time."""
        scores, logged = defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)
        for part in parts:
            for whole, own in (scores, part.scores), (logged, part.logged):
                for name, values in own.items():
                    whole[name] += values
        groups = [group for part in parts for group in part.groups]
        totals = [total for part in parts for total in part.totals]
        return cls(groups, scores, totals, logged, parts[0].extra, parts[0].first_prompts, seconds)


class Sampler(Protocol):
    """What turns a step's prompts into scored rollouts."""

    def run(
        self,
        step: int,
        data: PromptSet,
        prompts: Sequence[RlPrompt],
        params: Sequence[SamplingParams],
        progress: Progress,
    ) -> Scored: ...


class BatchSampler:
    """Samples and scores. Ranks each sample some of the groups, and all get them all."""

    def __init__(self, job: "RlJob", trainer: Trainer, engine: RolloutEngine) -> None:
        self._job, self._trainer, self._engine = job, trainer, engine

    def run(
        self,
        step: int,
        data: PromptSet,
        prompts: Sequence[RlPrompt],
        params: Sequence[SamplingParams],
        progress: Progress,
    ) -> Scored:
        started = time.perf_counter()
        places, episodes = self._trainer.own([1] * len(prompts)), dict[int, Sequence[Episode]]()
        self._each_rank(lambda: episodes.update(self._begin(places, prompts, params, progress)))

        def sample() -> list[tuple[int, list[dict[str, Any]]]]:
            self._engine.sample(episodes, params, progress)
            return [(n, [vars(each.rollout) for each in own]) for n, own in episodes.items()]

        known = dict(pair for pairs in self._each_rank(sample) for pair in pairs)
        groups = [[Rollout(**fields) for fields in known[n]] for n in range(len(prompts))]
        seconds = time.perf_counter() - started
        return self._score(step, data, prompts, groups, episodes)._replace(sampling_seconds=seconds)

    def stream(
        self,
        step: int,
        data: PromptSet,
        prompts: Sequence[RlPrompt],
        params: Sequence[SamplingParams],
        progress: Progress,
    ) -> Iterator[tuple[int, Scored]]:
        """For a process alone. Each group is scored by itself, as soon as it ends."""
        episodes = self._begin(range(len(prompts)), prompts, params, progress)
        for n in self._engine.stream(episodes, params, progress):
            rollouts = [each.rollout for each in episodes[n]]
            yield n, self._score(step, data, [prompts[n]], [rollouts], {0: episodes[n]})

    def _each_rank(self, work: Callable[[], _Result]) -> list[_Result]:
        """Every rank's result. If the user's code fails on one, they all stop."""
        ranks = self._trainer.ranks
        try:
            own = work()
        except RewardError as error:
            cause = error.__cause__ and f" Its message was: {brief(error.__cause__)}."
            ranks.gather([f"{error}{cause or ''}", None])
            raise
        faults, results = zip(*ranks.gather([None, own]), strict=True)
        for rank, fault in enumerate(faults):
            if fault:
                raise RewardError(f"On rank {rank}: {fault}")
        return list(results)

    def _begin(
        self,
        places: Sequence[int],
        prompts: Sequence[RlPrompt],
        params: Sequence[SamplingParams],
        progress: Progress,
    ) -> Groups:
        tools, length = self._job.tools, self._job.rl.max_completion_length
        if not tools:
            return {
                n: [Episode(prompts[n].tokens, length) for _ in range(params[n].n)] for n in places
            }
        names = {n: tools.environment_of(prompts[n].columns) for n in places}
        boxes = iter(tools.lend([names[n] for n in places for _ in range(params[n].n)]))
        return {
            n: self._conversations(
                prompts[n], [next(boxes) for _ in range(params[n].n)], params[n].seed, progress
            )
            for n in places
        }

    def _conversations(
        self, prompt: RlPrompt, boxes: Sequence[Toolbox], seed: int | None, progress: Progress
    ) -> list[Conversation]:
        job, name = self._job, self._job.tools.environment_of(prompt.columns)
        form = TurnFormat(job.tokenizer, job.template, job.tools.schemas[name], prompt.variables)
        opening = cache(partial(self._opening, prompt, form))
        if not job.tools.factories:
            return [Conversation(*opening(""), form, box, job.rl) for box in boxes]
        row = {key: x for key, x in prompt.columns.items() if name is None or key != SELECTOR}
        row["prompt"], conversations = prompt.content, []
        for index, box in enumerate(boxes):
            outcome = box.reset(copy.deepcopy(row), seed_of(seed, index), lambda: progress(0))
            with blaming(f"{type(box.environment).__name__}.reset"):
                observation = outcome.result()
                messages, first = opening("" if observation is None else as_text(observation))
            conversations.append(Conversation(messages, first, form, box, job.rl))
        return conversations

    def _opening(
        self, prompt: RlPrompt, form: TurnFormat, observation: str
    ) -> tuple[list[Turn], Prompt]:
        """The messages, with what `reset` gave at the end of the last, and their rendering."""
        assert not isinstance(prompt.content, str)
        *messages, last = prompt.content
        if observation:
            last = last | {"content": text_of(last["content"]) + observation}
        most = self._job.longest_prompt(len(prompt.tokens))
        try:
            if len((first := form.prompt([*messages, last])).tokens) <= most:
                return [*messages, last], first
        except ContextError:
            pass
        raise InputError(
            f"its text makes a prompt of more than {most:,} tokens. Shorten it, or raise "
            "--max-observation-length, within --max-length."
        )

    def _score(
        self,
        step: int,
        data: PromptSet,
        prompts: Sequence[RlPrompt],
        groups: list[list[Rollout]],
        episodes: Groups,
    ) -> Scored:
        """Only rank 0 calls the rewards, so they see whole batches, and may keep state. But an
        environment cannot leave its rank, so with those, each scores what it has sampled."""
        job, size = self._job, len(groups[0])
        places = range(len(prompts)) if self._trainer.ranks.leads else range(0)
        own = list(episodes if job.tools.factories else places)

        def call() -> dict[str, Any] | None:
            rows = [(prompts[n], rollout) for n in own for rollout in groups[n]]
            if not rows:
                return None
            arguments = _arguments(data, rows)
            if job.tools.factories:
                held: Any = [each for n in own for each in episodes[n]]
                arguments["environments"] = [each.toolbox.environment for each in held]
                arguments["prompts"] = [copy.deepcopy(each.prompt_messages) for each in held]
            first = copy.deepcopy(arguments["prompts"][:size])
            scores, logged, extra = self._call_rewards(step, arguments)
            shown = [first, {name: values[:size] for name, values in extra.items()}]
            plain = json.loads(json.dumps(shown, default=str))
            return {"places": own, "scores": scores, "logged": logged, "shown": plain}

        unscored: list[float | None] = [None] * (len(prompts) * size)
        scores = {name: unscored.copy() for name in job.rewards.names}
        logged, parts = defaultdict[str, list[float]](list), [*filter(None, self._each_rank(call))]
        for part in parts:
            rows = [n * size + index for n in part["places"] for index in range(size)]
            for name, values in part["scores"].items():
                for row, value in zip(rows, values, strict=True):
                    scores[name][row] = value
            for name, values in part["logged"].items():
                logged[name] += values
        first, extra = next(part["shown"] for part in parts if part["places"][0] == 0)
        return Scored(groups, scores, job.rewards.totals(scores), logged, extra, first)

    def _call_rewards(
        self, step: int, arguments: Mapping[str, Any]
    ) -> tuple[dict[str, list[float | None]], dict[str, list[float]], dict[str, list[Any]]]:
        """Each function's rewards, and the metrics and columns that they have logged."""
        schedule = self._job.schedule
        logged, extra = defaultdict[str, list[float]](list), dict[str, list[Any]]()
        more = {
            "trainer_state": SimpleNamespace(
                global_step=step, max_steps=schedule.steps, epoch=step / schedule.steps_per_epoch
            ),
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
            "log_extra": lambda name, values: extra.setdefault(str(name), []).extend(values),
        }
        return self._job.rewards.each({**arguments, **more}), logged, extra


def seed_of(*parts: object) -> int:
    key = " ".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())


def _arguments(data: PromptSet, rows: Sequence[tuple[RlPrompt, Rollout]]) -> dict[str, Any]:
    columns = {name: [prompt.columns.get(name) for prompt, _ in rows] for name in data.columns}
    return columns | {
        "prompts": [copy.deepcopy(prompt.content) for prompt, _ in rows],
        "completions": [_as_given(*row) for row in rows],
        "completion_ids": [list(rollout.tokens) for _, rollout in rows],
    }


def _as_given(prompt: RlPrompt, rollout: Rollout) -> object:
    if isinstance(prompt.content, str):
        return rollout.text
    return copy.deepcopy(rollout.messages) or [{"role": "assistant", "content": rollout.text}]
