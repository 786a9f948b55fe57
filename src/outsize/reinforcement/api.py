"""`outsize.rl`."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from outsize.options.declaring import function_of, part
from outsize.options.keywords import advising
from outsize.options.loading import StrPath
from outsize.options.rl import RlOptions, RlSettings
from outsize.reinforcement.job import RlJob
from outsize.reinforcement.rewards import Reward, Rewards
from outsize.training.api import run_job, template_variables
from outsize.training.data.sources import Data


class RlArguments(RlOptions, kw_only=False):
    """The arguments of `rl`."""

    model: StrPath
    data: Data
    reward: Reward | Sequence[Reward]
    out: StrPath


@advising({})
@function_of(RlArguments)
def rl(given: RlArguments) -> Path:
    """Trains `model` on `reward` into the folder `out`, or resumes the run there, and gives that
    folder. The options are those of the command line: see docs/rl.md.
    """
    variables, rewards = template_variables(given), Rewards(given.reward, given.reward_weights)
    model, own = os.fspath(given.model), part(RlSettings, given)
    make_job = partial(RlJob, model, rl=own, rewards=rewards, variables=variables)
    return run_job("rl", make_job, given.data, given.out, given)
