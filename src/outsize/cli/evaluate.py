"""`outsize eval`."""

import math
from typing import Annotated

from typer import Option

import outsize
from outsize.cli.options import Given, Model, own_rank
from outsize.cli.printing import print_report
from outsize.cli.train import Data, Reward
from outsize.options.evaluation import EvalOptions


def evaluate(
    model: Model,
    data: Data,
    given: Given[EvalOptions],
    reward: Reward = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every digit.")] = False,
) -> None:
    """Score a model or an adapter on some rows: its loss and perplexity, or its mean reward."""
    scores = outsize.evaluate(model, data, reward, **given)
    if not own_rank(given):
        finite = {name: x if math.isfinite(x) else None for name, x in scores.items()}
        rows = [[name, f"{x:,}" if type(x) is int else f"{x:.4f}"] for name, x in scores.items()]
        print_report(finite, [rows], as_json)
