"""`outsize.rl`."""

import os
from collections.abc import Sequence
from pathlib import Path

from outsize.options.declaring import function_of, part
from outsize.options.keywords import advising
from outsize.options.loading import Location
from outsize.options.rl import RlOptions, RlSettings
from outsize.options.training import Outputs, Settings
from outsize.reinforcement.job import RlJob
from outsize.reinforcement.rewards import Reward, Rewards
from outsize.training.api import carry_out, taking_part, template_variables
from outsize.training.data.sources import Data


class RlArguments(RlOptions, kw_only=False):
    """The arguments of `rl`."""

    model: Location
    data: Data
    reward: Reward | Sequence[Reward]
    out: Location


@advising({})
@function_of(RlArguments)
def rl(given: RlArguments) -> Path:
    """Trains `model` on `reward` into the folder `out`, or resumes the run there, and gives that
    folder. The options are those of the command line: see docs/rl.md.
    """
    settings, outputs, own = part(Settings, given), part(Outputs, given), part(RlSettings, given)
    variables, rewards = template_variables(given), Rewards(given.reward, given.reward_weights)
    with taking_part(given.out, given, "rl") as (folder, options):
        model = os.fspath(given.model)
        job = RlJob(model, folder, options, settings, outputs, own, rewards, variables)
        carry_out(job, given.data, given)
    return Path(given.out).expanduser().absolute()
