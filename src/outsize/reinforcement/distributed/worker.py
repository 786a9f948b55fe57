"""A worker: a trainer and its engine in a Ray actor, with no optimiser and no data of its own."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import ray
from filelock import FileLock, Timeout

from outsize.checkpoint.cache import Cache
from outsize.engine.params import SamplingParams
from outsize.errors import InputError, RewardError, brief
from outsize.options.declaring import part
from outsize.options.rl import RlSettings
from outsize.options.training import Outputs, Settings
from outsize.ranks.ray_cluster import Share
from outsize.reinforcement.distributed.slabs import TrainedSlabs
from outsize.reinforcement.episodes import Rollout
from outsize.reinforcement.job import RlJob
from outsize.reinforcement.objective import Objective
from outsize.reinforcement.policy_update import PolicyUpdate, Sums
from outsize.reinforcement.prompts import PromptSet, RlPrompt
from outsize.reinforcement.rewards import Rewards
from outsize.reinforcement.sampling import BatchSampler, Scored
from outsize.reinforcement.tools import Tools
from outsize.reinforcement.user_code import UserCode
from outsize.runtime.options import Options
from outsize.training.api import template_variables
from outsize.training.opening import open_trainer
from outsize.training.run_folder import Checkpoint, TemporaryFolder
from outsize.training.schedule import Schedule

if TYPE_CHECKING:
    from outsize.reinforcement.api import RlArguments

Changes = Mapping[int, Any]  # References to the weights that have changed, by the slab's number.


class DataSummary(NamedTuple):
    """All that planning and rewards need of a `PromptSet`."""

    rows: int
    tokens: int
    longest: int
    columns: Mapping[str, None]
    digest: str

    @classmethod
    def of(cls, data: PromptSet) -> "DataSummary":
        return cls(data.rows, data.tokens, data.longest, data.columns, data.digest)


class Spec(NamedTuple):
    """What every worker is given."""

    given: "RlArguments"
    identity: Mapping[str, Any]
    data: DataSummary
    eval_data: DataSummary | None
    share: Share


class Opened(NamedTuple):
    """What a worker begins with."""

    checksums: list[int]  # Of its trained slabs.
    numerics: str


class Trained(NamedTuple):
    """A group's figures, and the numbers of the slabs whose gradients follow."""

    sums: Sums
    slabs: Sequence[int]
    seconds: float


class _WorkerJob(RlJob):
    updates = False


class _WorkerFolder(TemporaryFolder):
    """It holds scratch files, and stands for the leader's run."""

    def __init__(self, path: Path, identity: Mapping[str, Any]) -> None:
        super().__init__(path)
        self._identity = identity

    def check(self, identity: Mapping[str, Any]) -> None:
        for name in "model", "adapter", "tools":
            if identity.get(name, (theirs := self._identity.get(name))) != theirs:
                raise InputError(f"A worker has another {name}. Give every machine the same files.")

    def _stored(self) -> dict[str, Any]:
        return {"identity": self._identity}


class Worker:
    """Its methods yield their results, so that the leader gets each as soon as it is made."""

    def open(self, spec: Spec) -> Iterator[Opened]:
        """Follows every start of the actor."""
        self._stack, share = ExitStack(), spec.share
        device = "cuda" if share.gpus else "cpu"  # Or workers would round differently.
        own: dict[str, Any] = share.settle(spec.given.ram, device) | {"device": device}
        given = replace(spec.given, **own)
        with _with_cause():
            tools = self._stack.enter_context(Tools(given, code := UserCode()))
            rewards = Rewards(given.reward, given.reward_weights, code, tools.rewards)
        folder = _WorkerFolder(self._claim_scratch(Cache(given.cache_dir).root), spec.identity)
        self._stack.enter_context(folder.claimed({}))
        settings, outputs = part(Settings, given), replace(part(Outputs, given), save_steps=0)
        self._job = job = _WorkerJob(
            *(os.fspath(given.model), folder, Options.of(given), settings, outputs),
            *(part(RlSettings, given), rewards, tools, template_variables(given)),
        )
        job.data, job.eval_data = cast(Any, (spec.data, spec.eval_data))
        job.schedule = Schedule(settings, spec.data.rows)
        job.tokenizer.limit = job.max_length - job.rl.max_completion_length
        job.prepare_model()
        self._trainer = trainer = open_trainer(self._stack, job, job.plan(), Checkpoint())
        self._engine = job.open_engine(self._stack, trainer)
        self._sampler, self._slabs = BatchSampler(job, trainer, self._engine), TrainedSlabs(trainer)
        yield Opened(self._slabs.checksums(), job.accelerator.numerics if job.accelerator else "")

    def sample(
        self,
        changes: Changes,
        step: int,
        is_eval: bool,
        prompts: Sequence[RlPrompt],
        params: Sequence[SamplingParams],
    ) -> Iterator[tuple[int, Scored] | dict[int, float]]:
        """Yields each group as it ends, and then the usual time of a step, by its streams."""
        self._take(changes)
        times, last = defaultdict[int, list[float]](list), [0, time.perf_counter()]

        def before_step(_: float) -> None:
            times[int(last[0])].append(time.perf_counter() - last[1])
            last[:] = len(self._engine.stepper.scheduler.running), time.perf_counter()

        data = cast(PromptSet, self._job.eval_data if is_eval else self._job.data)
        with _with_cause():
            yield from self._sampler.stream(step, data, prompts, params, before_step)
        yield {streams: median(own) for streams, own in times.items() if streams and len(own) > 1}

    def train(
        self,
        changes: Changes,
        group: Sequence[Rollout],
        advantages: Sequence[float],
        objective: Objective,
        is_first: bool,
    ) -> Iterator[Trained | np.ndarray | None]:
        self._take(changes)
        job, started = self._job, time.perf_counter()
        update = PolicyUpdate(self._trainer, job.rl, [group], [advantages], objective)
        sums, numbers = update.gradient(job.reference, is_first), self._slabs.with_gradients()
        yield Trained(sums, numbers, time.perf_counter() - started)
        for number in numbers:
            yield self._slabs.take_gradient(number)
        # In place of a fault, which the leader can thus find without fetching a gradient.
        yield None

    def close(self) -> None:
        if hasattr(self, "_stack"):
            self._stack.close()

    def _take(self, changes: Changes) -> None:
        for number, reference in changes.items():
            self._slabs.set_values(number, ray.get(reference))

    def _claim_scratch(self, cache: Path) -> Path:
        """The first folder that no other has, so a killed worker's files are soon replaced."""
        (cache / "workers").mkdir(parents=True, exist_ok=True)
        number = 0
        while True:
            try:
                self._stack.enter_context(FileLock(cache / "workers" / f"{number}.lock", timeout=0))
            except Timeout:
                number += 1
            else:
                return cache / "workers" / str(number)


@contextmanager
def _with_cause() -> Iterator[None]:
    """An error's cause does not travel with it."""
    try:
        yield
    except RewardError as error:
        cause = f" Its message was: {brief(error.__cause__)}." if error.__cause__ else ""
        raise RewardError(f"On a worker: {error}{cause}") from None
