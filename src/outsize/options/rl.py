"""The options of `rl`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from outsize.errors import InputError
from outsize.options.declaring import Default, OptionGroup, Parsed, declared, flag, option, variant
from outsize.options.fleet import MAX_WORKERS, RayOptions
from outsize.options.kinds import ABOVE_0, Kind, choice, comma_separated, integer, number, repeated
from outsize.options.training import TrainOptions

MAX_CHOICES = 1024  # Of one request to an engine.
# For each loss, how far below and above 1 its paper lets a ratio go.
EPSILONS = {"grpo": (0.2, 0.2), "dr_grpo": (0.2, 0.2), "dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}
_Code = str | Callable[..., Any]  # Itself, or where it is found.


class RlSettings(OptionGroup):
    """The options that reinforcement learning adds to a run's `Settings`, and to its record."""

    num_generations: int = option(8, integer(2, MAX_CHOICES), "Completions of each prompt.")
    max_completion_length: int = option(256, integer(1), "Their most tokens.")
    temperature: float = option(
        1.0,
        number(0.01, 100, "T"),
        "For sampler and trainer alike.",
        advice="A prompt's completions have to differ.",
    )
    top_p: float = option(
        1.0, number(1e-6, 1, "P"), "Sample from the likeliest tokens that add up to P."
    )
    beta: float = option(0.0, number(), "The weight of the KL divergence from the start.")
    loss: str = option("dapo", choice(*EPSILONS), "The variant.")
    epsilon: Parsed[float | None, float] = option(
        Default("the variant's", lambda o: EPSILONS[o.loss][0]),
        number(),
        "How far a ratio may leave 1.",
    )
    epsilon_high: Parsed[float | None, float] = option(
        Default(
            "--epsilon, or the variant's",
            lambda o: EPSILONS[o.loss][1] if o.epsilon is None else o.epsilon,
        ),
        number(),
        "The same upwards.",
    )
    num_iterations: int = option(1, integer(1, 1000), "Updates on each batch.")
    max_tool_calling_iterations: int | None = option(
        Default("no limit"), integer(0), "The most turns of a completion whose calls are run."
    )
    max_tool_result_chars: int = option(16384, integer(1), "A longer result is cut.")


class ToolOptions(RlSettings):
    """Those, and the tools and environments that completions may call."""

    tools: _Code | Sequence[_Code] | None = option(
        None, repeated("FILE.py:FUNCTION"), "A function that the model may call.", flag="--tool"
    )
    environment_factory: _Code | Mapping[str, _Code] | None = option(
        None, Kind("FILE.py:CLASS"), "An environment as in TRL, whose methods are tools."
    )
    tool_timeout: float = option(
        60.0, number(ABOVE_0, 10**6, "SECONDS"), "A call that takes longer gives an error."
    )
    max_observation_length: int = option(
        512, integer(0), "The most tokens that an environment's `reset` adds to a prompt."
    )

    def _check(self) -> None:
        super()._check()
        needs = {"max_observation_length": "--environment-factory"}
        if not self.tools:
            limits = "tool_timeout", "max_tool_calling_iterations", "max_tool_result_chars"
            needs |= dict.fromkeys(limits, "--tool or --environment-factory")
        for name, needed in needs.items() if self.environment_factory is None else ():
            if getattr(self, name) != declared(self)[name].initial:
                raise InputError(f"{flag(name)} needs {needed}.")


class RlOptions(RayOptions, TrainOptions, ToolOptions):
    """All the options of `rl`."""

    reward_weights: str | Sequence[float] | None = option(
        Default("1 each"), comma_separated("X,Y,..."), "One for each --reward."
    )
    columns: str | Mapping[str, str] | None = variant(
        TrainOptions, "columns", help="Other columns, like user=question for a chat."
    )
    batch_size: int = variant(
        TrainOptions, "batch_size", help="Prompts in a step, whatever the memory."
    )
    lr: Parsed[float | None, float] = variant(
        TrainOptions,
        "lr",
        default=Default("1e-6, or 1e-5 for an adapter", lambda o: 1e-5 if o.lora_rank else 1e-6),
    )
    max_length: int | None = option(
        Default("the context"), integer(2), "Drop prompts that may end beyond this."
    )
    seed: int = variant(
        TrainOptions, "seed", help="For sampling, the order of rows, and an adapter."
    )
    workers: int | None = option(
        None, integer(1, MAX_WORKERS), "Sample, score and train on so many Ray actors."
    )
    samplers: int | None = option(
        Default("they move"),
        integer(1, MAX_WORKERS),
        "Keep so many workers to sampling, and the rest to training.",
    )

    def _check(self) -> None:
        super()._check()
        if not self.workers:
            return self._refuse_without("--workers", "samplers", "ray_address")
        if (self.samplers or 0) >= self.workers:
            raise InputError(
                "--samplers must be less than --workers, so that one is left to train."
            )
        if self.parallel:
            raise InputError("--workers cannot go with --parallel. Choose Ray or torchrun.")
        if self.router_aux_loss_coef:
            raise InputError(
                "--router-aux-loss-coef is shared among a step's examples, which workers do not "
                "know in advance. Leave out one of it and --workers."
            )
        return None
