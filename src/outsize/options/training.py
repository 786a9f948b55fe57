"""The options of `train`, most of which `rl` shares."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from outsize.errors import InputError
from outsize.options.declaring import Default, OptionGroup, Parsed, flag, option, variant
from outsize.options.kinds import (
    ABOVE_0,
    FLAG,
    SEED,
    choice,
    comma_separated,
    integer,
    names,
    number,
    repeated,
)
from outsize.options.loading import DeviceOptions, ImageOptions, ResourceOptions, StrPath
from outsize.options.methods import PREFERENCE_METHODS, MethodSettings

if TYPE_CHECKING:
    from outsize.training.data.sources import Data

MAX_RANK = 1024
DEFAULT_MAX_LENGTH = 2048
TARGET_GROUPS = "attention", "mlp", "experts", "head"
TRACKERS = "tensorboard", "trackio", "mlflow", "wandb"
GALORE_RANK, GALORE_UPDATE_STEPS = 128, 200
Variables = str | Mapping[str, Any]


class Settings(OptionGroup):
    """The options that decide what a run computes. It records them, and resumes only with them."""

    lora_rank: int | None = option(
        Default("all weights"), integer(1, MAX_RANK), "Train an adapter of this rank."
    )
    lora_alpha: float | None = option(
        Default("twice the rank", lambda o: o.lora_rank and 2.0 * o.lora_rank),
        number(ABOVE_0),
        "Scales the adapter by X / rank.",
    )
    lora_targets: Parsed[str | Sequence[str] | None, str | None] = option(
        Default("attention and a dense model's mlp"),
        names("NAME,...", *TARGET_GROUPS),
        "What the adapter changes: attention, mlp, experts, head, or modules like q_proj.",
    )
    batch_size: int = option(8, integer(1, 1 << 16), "Rows in a step, whatever the memory.")
    lr: Parsed[float | None, float] = option(
        Default("2e-5, or 2e-4 for an adapter", lambda o: 2e-4 if o.lora_rank else 2e-5),
        number(),
        "The learning rate.",
    )
    lr_scheduler: str = option("linear", choice("constant", "linear", "cosine"), "How it decays.")
    warmup_steps: int = option(0, integer(0), "Steps in which it rises from zero.")
    weight_decay: float = option(0.0, number(), "AdamW's, on every trained weight.")
    max_grad_norm: float = option(1.0, number(), "Clips the global norm; 0 does not.")
    optimizer: str = option(
        "adamw", choice("adamw", "adamw8bit", "galore"), "The last two keep less state."
    )
    galore_rank: int | None = option(
        Default(str(GALORE_RANK), lambda o: GALORE_RANK if o.optimizer == "galore" else None),
        integer(1, MAX_RANK),
        "The rank of galore's projections, where a matrix is wide enough.",
    )
    galore_update_steps: int | None = option(
        Default(
            str(GALORE_UPDATE_STEPS),
            lambda o: GALORE_UPDATE_STEPS if o.optimizer == "galore" else None,
        ),
        integer(1),
        "Steps between new projections.",
    )
    router_aux_loss_coef: float = option(
        0.0, number(), "The weight of a mixture's load-balancing loss."
    )
    epochs: float | None = option(
        Default("1, or what --max-steps needs", lambda o: None if o.max_steps else 1.0),
        number(ABOVE_0),
        "Passes over the data.",
    )
    max_steps: int | None = option(None, integer(1), "Stop after N steps.")
    max_length: int | None = option(
        Default(f"{DEFAULT_MAX_LENGTH}, or the model's context"),
        integer(2),
        "Tokens kept of a row.",
    )
    seed: int = option(0, SEED, "For the order of rows, and an adapter's start.")
    shuffle: bool = option(Default("shuffle", True), FLAG, "Whether each epoch has a new order.")

    def _check(self) -> None:
        super()._check()
        if self.lora_alpha and not self.lora_rank:
            raise InputError("--lora-alpha scales an adapter. Give --lora-rank too.")
        if self.lora_targets and not self.lora_rank:
            raise InputError("--lora-targets places an adapter. Give --lora-rank too.")
        for name in "galore_rank", "galore_update_steps":
            if getattr(self, name) and self.optimizer != "galore":
                raise InputError(f"{flag(name)} is for --optimizer galore. Give that too.")
        if self.optimizer == "galore" and self.lora_rank:
            raise InputError(
                "--optimizer galore trains all weights, and an adapter is of low rank already. "
                "Leave out --lora-rank, or use --optimizer adamw8bit."
            )

    @property
    def targets(self) -> list[str]:
        """The names in `lora_targets`, in order. There are none if it was not given."""
        return self.lora_targets.split(",") if self.lora_targets else []

    def length_limit(self, context: int, default: int = DEFAULT_MAX_LENGTH) -> int:
        if self.max_length and self.max_length > context:
            raise InputError(
                f"--max-length is {self.max_length:,}, but the model's context is {context:,} "
                "tokens. Choose that or less."
            )
        return self.max_length or min(context, default)


class Outputs(OptionGroup):
    """The options of what a run writes, and when. None of them changes the trained weights."""

    save_steps: int | None = option(
        Default("10 minutes"), integer(0), "Steps between checkpoints; 0 for none.", agreed=True
    )
    save_dtype: str = option(
        "fp32", choice("fp32", "bf16"), "bf16 halves the size, but rounds small updates away."
    )
    eval_steps: int | None = option(
        None, integer(1), "Score --eval-data every N steps instead.", agreed=True
    )
    report_to: Parsed[str | Sequence[str] | None, str | None] = option(
        None, names("|".join(TRACKERS), *TRACKERS, only=True), "Also send the metrics there."
    )
    tensorboard: bool = option(False, FLAG, "The same as --report-to tensorboard.")

    @property
    def trackers(self) -> list[str]:
        named = self.report_to.split(",") if self.report_to else []
        return sorted({*named, *["tensorboard"] * self.tensorboard})


class Scoring(Outputs):
    """Stands in for the outputs of a job that only scores, and so trains and saves nothing."""

    save_steps: int | None = 0
    reference: StrPath | None = None  # What a method compares the model with.


class TrainingDeviceOptions(DeviceOptions):
    """The options of where a run computes."""

    placement: str | None = option(
        None,
        choice("gpu"),
        "Training has only this one.",
        advice="Training does all its matmuls on the GPU. Use --placement gpu.",
    )
    parallel: str | None = option(
        None, choice("data", "auto"), "Share the rows among torchrun's ranks."
    )


class TrainOptions(TrainingDeviceOptions, Outputs, Settings):
    """The options of `train` that `rl` has too."""

    columns: str | Mapping[str, str] | None = option(
        None,
        comma_separated("ROLE=NAME,..."),
        "Other columns, like user=question,assistant=answer.",
    )
    chat_template_kwargs: Variables | Sequence[Variables] | None = option(
        None, repeated("JSON"), 'For the template, like {"enable_thinking": false}.'
    )
    eval_data: "Data | None" = option(
        None, repeated("FILE"), "Rows to score at the start, after each epoch and at the end."
    )
    max_minutes: float | None = option(
        None, number(ABOVE_0), "Save and stop after this long. The same command resumes."
    )
    dry_run: bool = option(False, FLAG, "Show the first rows and the plan, and stop.")

    def _check(self) -> None:
        super()._check()
        if self.eval_steps and self.eval_data is None:
            raise InputError("--eval-steps says how often to score --eval-data. Give that too.")
        if self.max_minutes and self.save_steps == 0:
            raise InputError("--max-minutes would lose the run with --save-steps 0. Leave one out.")


def _usual_lr(given: "SupervisedOptions") -> float:
    full, adapter = (1e-6, 1e-5) if given.method in PREFERENCE_METHODS else (2e-5, 2e-4)
    return adapter if given.lora_rank else full


class SupervisedOptions(ImageOptions, TrainOptions, MethodSettings):
    """All the options of `train`."""

    lr: Parsed[float | None, float] = variant(
        TrainOptions,
        "lr",
        default=Default("2e-5, or 2e-4 for an adapter", _usual_lr),
        help="The learning rate. For preferences, the default is a twentieth of this.",
    )


class MergeOptions(ResourceOptions):
    """The options of `merge`."""

    save_dtype: str = variant(Outputs, "save_dtype")
