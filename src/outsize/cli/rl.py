"""`outsize rl`."""

import traceback
from typing import Annotated, Any

from typer import Option

from outsize.cli.options import (
    DATA_PARALLEL,
    GPU,
    Model,
    loading_without,
    option,
    own_rank,
    repeatable,
    with_options,
)
from outsize.cli.printing import notice
from outsize.cli.train import TRAINING, Data, Out, Shuffle, Tensorboard, combined
from outsize.errors import RewardError

LEARNING = (
    {
        "reward_weights": repeatable("X,Y,...", "One for each --reward. [default: 1 each]"),
        "num_generations": option(int, "N", "Completions of each prompt. [default: 8]"),
        "max_completion_length": option(int, "N", "Their most tokens. [default: 256]"),
        "temperature": option(float, "T", "For sampler and trainer alike. [default: 1]"),
        "top_p": option(
            float, "P", "Sample from the likeliest tokens that add up to P. [default: 1]"
        ),
        "beta": option(float, "X", "The weight of the KL divergence from the start. [default: 0]"),
        "loss": option(str, "grpo|dr_grpo|dapo|gspo", "The variant. [default: dapo]"),
        "epsilon": option(float, "X", "How far a ratio may leave 1. [default: the variant's]"),
        "epsilon_high": option(
            float, "X", "The same upwards. [default: --epsilon, or the variant's]"
        ),
        "num_iterations": option(int, "N", "Updates on each batch. [default: 1]"),
    }
    | TRAINING
    | {
        "columns": repeatable("ROLE=NAME,...", "Other columns, like user=question for a chat."),
        "batch_size": option(int, "N", "Prompts in a step, whatever the memory. [default: 8]"),
        "lr": option(float, "X", "The learning rate. [default: 1e-6, or 1e-5 for an adapter]"),
        "max_length": option(
            int, "N", "Drop prompts that may end beyond this. [default: the context]"
        ),
        "seed": option(int, "N", "For sampling, the order of rows, and an adapter. [default: 0]"),
    }
)


@with_options(learning=LEARNING, loading=loading_without("max_model_len") | GPU | DATA_PARALLEL)
def rl(
    model: Model,
    data: Data,
    reward: Annotated[
        list[str],
        Option(
            metavar="SPEC",
            help="FILE.py:FUNCTION, number[:COLUMN] or regex:PATTERN. May be repeated.",
        ),
    ],
    out: Out,
    shuffle: Shuffle = True,
    tensorboard: Tensorboard = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the first prompts and the plan, and stop.")
    ] = False,
    *,
    learning: dict[str, Any],
    loading: dict[str, Any],
) -> None:
    """Train a model on rewards, with GRPO or a variant. The same command resumes."""
    from outsize.reinforcement import api

    learning |= {"shuffle": shuffle, "tensorboard": tensorboard, "dry_run": dry_run}
    try:
        folder = api.rl(model, data, reward, out, **combined(learning), **loading)
    except RewardError as error:
        if error.__cause__:
            notice("".join(traceback.format_exception(error.__cause__)).rstrip())
        raise
    if not (dry_run or own_rank(loading)):
        notice(f"The {'adapter' if 'lora_rank' in learning else 'model'} is in {folder}")
