"""The options of a run that do not decide what it computes."""

from dataclasses import dataclass
from typing import Any

from outsize.checkpoint.export import SAVE_DTYPES
from outsize.errors import InputError
from outsize.options.checks import choose, whole
from outsize.training.metrics import tensorboard_writer


@dataclass(frozen=True)
class Outputs:
    """What a run writes, and when. None of it changes the trained weights."""

    save_steps: int | None = None  # None is by the clock.
    save_dtype: str = "fp32"
    eval_steps: int | None = None
    tensorboard: Any = None  # The writer's class, if one is wanted.

    @classmethod
    def parse(
        cls,
        save_steps: int | None,
        dtype: str,
        eval_steps: int | None,
        evaluates: bool,
        events: bool,
    ) -> "Outputs":
        if eval_steps is not None and not evaluates:
            raise InputError("--eval-steps says how often to score --eval-data. Give that too.")
        return cls(
            None if save_steps is None else whole("--save-steps", save_steps, 0),
            choose("--save-dtype", dtype, tuple(SAVE_DTYPES)),
            None if eval_steps is None else whole("--eval-steps", eval_steps, 1),
            tensorboard_writer() if events else None,
        )
