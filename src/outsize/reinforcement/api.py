"""`outsize.rl`."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from outsize.errors import InputError
from outsize.options.declaring import function_of, part
from outsize.options.keywords import advising
from outsize.options.loading import StrPath
from outsize.options.rl import RlOptions, RlSettings
from outsize.ranks.ray_cluster import require_ray
from outsize.reinforcement.job import RlJob
from outsize.reinforcement.prompts import EMPTY_PROMPT
from outsize.reinforcement.rewards import Reward, Rewards
from outsize.reinforcement.tools import Tools
from outsize.reinforcement.user_code import UserCode
from outsize.training.api import run_job, template_variables
from outsize.training.data.sources import Data
from outsize.training.start import CarryingOn


class RlArguments(CarryingOn, RlOptions, kw_only=False):
    """The arguments of `rl`. An environment may stand in for `data` and for `reward`."""

    model: StrPath
    data: Data | None
    reward: Reward | Sequence[Reward] | None
    out: StrPath


@advising({})
@function_of(RlArguments)
def rl(given: RlArguments) -> Path:
    """Trains `model` on `reward` into the folder `out`, or resumes the run there, and gives that
    folder. The options are those of the command line: see docs/rl.md.
    """
    variables, code = template_variables(given), UserCode()
    with Tools(given, code) as tools:
        rewards = Rewards(given.reward, given.reward_weights, code, tools.rewards)
        model, own = os.fspath(given.model), part(RlSettings, given)
        make_job = partial(RlJob, model, rl=own, rewards=rewards, tools=tools, variables=variables)
        if not given.workers:
            return run_job("rl", make_job, _rows(given, tools), given.out, given)
        require_ray("--workers", given.ray_address)
        from outsize.reinforcement.distributed.job import LeadingJob, for_leader, sharing_ram

        given = sharing_ram(given)
        leading = partial(LeadingJob, *make_job.args, **make_job.keywords, given=given)
        return run_job("rl", leading, _rows(given, tools), given.out, for_leader(given))


def _rows(given: RlArguments, tools: Tools) -> Data:
    if given.data is not None:
        return given.data
    if None not in tools.factories or not given.max_steps:
        raise InputError(
            "Give --data, or else --max-steps and one environment whose `reset` gives the prompt."
        )
    return [EMPTY_PROMPT] * given.batch_size
