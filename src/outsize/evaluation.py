"""`outsize.evaluate`: scores a model as a run scores its `--eval-data`, by the same code."""

import math
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from outsize.checkpoint.cache import Cache
from outsize.errors import DamagedError, InputError
from outsize.gpu.cuda import default_context
from outsize.options.declaring import declared, flag, function_of, part, shared
from outsize.options.evaluation import EvalOptions, RewardOptions
from outsize.options.keywords import advising
from outsize.options.loading import StrPath
from outsize.options.methods import MethodSettings
from outsize.options.rl import RlSettings, ToolOptions
from outsize.options.training import Scoring, Settings
from outsize.planning.training_plan import TrainingPlan
from outsize.ranks.joining import joined
from outsize.reinforcement.job import RlJob
from outsize.reinforcement.rewards import Reward, Rewards
from outsize.reinforcement.tools import Tools
from outsize.reinforcement.user_code import UserCode
from outsize.reporting.progress import bar, log
from outsize.reporting.terminal import table
from outsize.reporting.timeline import Span
from outsize.runtime.options import Options
from outsize.system.files import nearest_existing
from outsize.system.sizes import format_size
from outsize.training import methods
from outsize.training.api import template_variables
from outsize.training.data.shapes import parse_columns
from outsize.training.data.sources import Data
from outsize.training.job import Job
from outsize.training.opening import open_trainer
from outsize.training.run_folder import Checkpoint, TemporaryFolder
from outsize.training.start import check_finished
from outsize.training.supervised import SupervisedJob

_LARGEST_LOSS = math.log(sys.float_info.max)  # That has a perplexity.


class EvalArguments(EvalOptions, kw_only=False):
    """The arguments of `evaluate`."""

    model: StrPath
    data: Data
    reward: Reward | Sequence[Reward] | None = None

    @property
    def is_rewarded(self) -> bool:
        return bool(self.reward or self.environment_factory)

    def _check(self) -> None:
        super()._check()
        if self.is_rewarded:
            if self.method != "sft":
                raise InputError(f"--method {self.method} gives a loss, not a --reward. Keep one.")
            if self.image_flags:
                raise InputError(
                    f"{self.image_flags[0]} cannot go with --reward, which is of text."
                )
            return
        for name, each in declared(RewardOptions).items():
            if getattr(self, name) != each.initial:
                raise InputError(f"{each.flag or flag(name)} needs --reward.")


@advising({})
@function_of(EvalArguments)
def evaluate(given: EvalArguments) -> dict[str, float]:
    """Scores `model` on `data`, and gives `loss` and `perplexity`, or the mean `reward`.

    The options are those of `outsize eval`: see docs/evaluation.md.
    """
    for model in filter(None, [given.model, given.reference]):
        check_finished(model)
    options = Options.of(given)
    settings = Settings(batch_size=given.batch_size, max_length=given.max_length)
    with ExitStack() as stack:
        make_job = _job_maker(stack, given)
        stack.enter_context(default_context())
        ranks = stack.enter_context(joined(options.launch, options.processor.threads, "eval"))
        folder, scoring = TemporaryFolder(_scratch_path(options)), part(Scoring, given)
        job = make_job(folder, replace(options, ranks=ranks), settings, scoring)
        job.read(stack, given.data, None, parse_columns(given.columns))
        job.eval_data = job.data
        job.choose_device()
        if not all(each.is_ready for each in job.loaders):
            job.plan()  # A refusal comes before any download.
        job.prepare_model()
        plan = job.plan()
        log.info("%s", table(_summary(job, plan)))
        scores = _score(job, plan, folder)
    if given.method == "sft" and isinstance(job, SupervisedJob):
        loss = scores["loss"]
        scores["perplexity"] = math.inf if loss > _LARGEST_LOSS else math.exp(loss)
        scores["tokens"] = job.data.labels
    return scores | {"rows": job.data.rows}


def _job_maker(stack: ExitStack, given: EvalArguments) -> Callable[..., Job]:
    model, variables = os.fspath(given.model), template_variables(given)
    if not given.is_rewarded:
        return partial(methods.make_job, part(MethodSettings, given), model, variables=variables)
    own, code = ToolOptions(**shared(ToolOptions, part(RewardOptions, given))), UserCode()
    tools = stack.enter_context(Tools(own, code))
    rewards = Rewards(given.reward, given.reward_weights, code, tools.rewards)
    rl = part(RlSettings, own)
    return partial(RlJob, model, rl=rl, rewards=rewards, tools=tools, variables=variables)


def _scratch_path(options: Options) -> Path:
    """On the cache's drive, since the temporary folder is often in memory."""
    place = nearest_existing(Cache(options.cache_dir).root)
    place = place if os.access(place, os.W_OK) else Path(tempfile.gettempdir())
    return place / f".outsize-eval-{uuid.uuid4().hex}"


def _summary(job: Job, plan: TrainingPlan) -> list[list[str]]:
    adapter = f", with the adapter in {job.model_name}" * bool(job.start)
    memory = f"up to {format_size(plan.memory)} of {format_size(plan.ram)}"
    streamed = plan.on_disk["weights"]
    return [
        ["Scoring", f"{job.loader.source.name}: {job.loader.precision}{adapter}"],
        *[row for row in job.describe() if row[0] not in ("Evaluation", "Steps")],
        ["Memory", memory + f"; {format_size(streamed)} of weights on disk" * bool(streamed)],
    ]


def _advance(rows: "tqdm[Any]", share: float) -> None:
    rows.update(int(share * (rows.total or 0)) - rows.n)


def _score(job: Job, plan: TrainingPlan, folder: TemporaryFolder) -> dict[str, float]:
    try:
        with folder.claimed(job.identity), ExitStack() as stack:
            with Span("phase", "loading"):
                method = job.method(stack, open_trainer(stack, job, plan, Checkpoint()), 0)
            folder.remove()  # Its files are open by now, so not even a kill leaves them behind.
            with Span("phase", "evaluation"), bar("Scoring", job.data.rows, "row") as rows:
                scores = method.evaluate(0, partial(_advance, rows))
    except DamagedError as error:
        raise job.loader.damaged(error) from error
    return {name.removeprefix("eval_"): value for name, value in scores.items()}
