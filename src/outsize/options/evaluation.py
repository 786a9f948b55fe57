"""The options of `eval`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from outsize.errors import InputError
from outsize.options.declaring import Default, OptionGroup, option, variant
from outsize.options.kinds import Kind, integer
from outsize.options.loading import ImageOptions, StrPath
from outsize.options.methods import MethodSettings
from outsize.options.rl import RlOptions
from outsize.options.training import (
    DEFAULT_MAX_LENGTH,
    TrainingDeviceOptions,
    TrainOptions,
    Variables,
)

_Code = str | Callable[..., Any]


class RewardOptions(OptionGroup):
    """The options of `rl` that its evaluation depends on."""

    reward_weights: str | Sequence[float] | None = variant(RlOptions, "reward_weights")
    max_completion_length: int = variant(
        RlOptions, "max_completion_length", help="The most tokens of a completion to reward."
    )
    tools: _Code | Sequence[_Code] | None = variant(RlOptions, "tools")
    environment_factory: _Code | Mapping[str, _Code] | None = variant(
        RlOptions, "environment_factory"
    )
    tool_timeout: float = variant(RlOptions, "tool_timeout")
    max_tool_calling_iterations: int | None = variant(RlOptions, "max_tool_calling_iterations")
    max_tool_result_chars: int = variant(RlOptions, "max_tool_result_chars")
    max_observation_length: int = variant(RlOptions, "max_observation_length")


class EvalOptions(ImageOptions, TrainingDeviceOptions, RewardOptions, MethodSettings):
    """All the options of `eval`."""

    method: str = variant(MethodSettings, "method", help="Whose loss to give.")
    reference: StrPath | None = option(
        Default("an adapter's own model"),
        Kind("MODEL"),
        "dpo, kto: the model or adapter that the training started from.",
    )
    batch_size: int = variant(TrainOptions, "batch_size", help="Rows to score at a time.")
    max_length: int | None = option(
        Default(f"{DEFAULT_MAX_LENGTH}, or with --reward the context"),
        integer(2),
        "Tokens kept of a row.",
    )
    columns: str | Mapping[str, str] | None = variant(TrainOptions, "columns")
    chat_template_kwargs: Variables | Sequence[Variables] | None = variant(
        TrainOptions, "chat_template_kwargs"
    )

    def _check(self) -> None:
        super()._check()
        if self.reference is not None and self.method not in ("dpo", "kto"):
            raise InputError("--reference is for --method dpo or kto. Give one, or leave it out.")
