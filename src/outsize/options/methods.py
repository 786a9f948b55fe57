"""The options that choose what `train` learns from its rows."""

from typing import Any

from outsize.errors import InputError
from outsize.options.declaring import Default, OptionGroup, Parsed, declared, flag, option
from outsize.options.kinds import ABOVE_0, Kind, choice, number
from outsize.options.loading import StrPath

# Each method's own options, with their defaults, which are TRL's.
METHODS: dict[str, dict[str, Any]] = {
    "sft": {},
    "dpo": {"beta": 0.1, "loss": "sigmoid", "label_smoothing": 0.0, "sft_weight": 0.0},
    "kto": {"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0},
    "orpo": {"beta": 0.1},
    "distill": {"beta": 0.5, "temperature": 1.0, "teacher": None, "teacher_weights": None},
}
PREFERENCE_METHODS = "dpo", "kto", "orpo"


def _default(name: str, words: str) -> Default:
    """The method's default. The option stays None for a method that does not have it."""
    return Default(words, lambda o: METHODS[o.method].get(name))


class MethodSettings(OptionGroup):
    """The options that a training method adds to a run's `Settings`, and to its record."""

    method: str = option("sft", choice(*METHODS), "Learn from replies, preferences or a teacher.")
    beta: Parsed[float | None, float] = option(
        _default("beta", "0.1, or 0.5 for distill"),
        number(),
        "dpo, kto: higher stays closer to the start. orpo: the odds ratio's weight. "
        "distill: 0 is forward KL, and 1 reverse KL.",
    )
    loss: Parsed[str | None, str] = option(
        _default("loss", "sigmoid"),
        choice("sigmoid", "hinge", "ipo", "robust"),
        "dpo: the variant.",
    )
    label_smoothing: Parsed[float | None, float] = option(
        _default("label_smoothing", "0"),
        number(0, 0.49),
        "dpo with --loss robust: the share of pairs that are the wrong way round.",
    )
    sft_weight: Parsed[float | None, float] = option(
        _default("sft_weight", "0"), number(), "dpo: the weight of sft's loss on chosen replies."
    )
    desirable_weight: Parsed[float | None, float] = option(
        _default("desirable_weight", "1"), number(ABOVE_0), "kto: the weight of good replies."
    )
    undesirable_weight: Parsed[float | None, float] = option(
        _default("undesirable_weight", "1"), number(ABOVE_0), "kto: the weight of bad replies."
    )
    teacher: StrPath | None = option(
        None, Kind("MODEL"), "distill: the model whose distributions to learn."
    )
    teacher_weights: str | None = option(
        Default("original"),
        choice("original", "q8", "q4"),
        "distill: how to store the teacher, as --weights.",
    )
    temperature: Parsed[float | None, float] = option(
        _default("temperature", "1"),
        number(0.01, 100, "T"),
        "distill: divides the logits of student and teacher.",
    )

    def _check(self) -> None:
        super()._check()
        for name in declared(MethodSettings):
            users = [method for method, own in METHODS.items() if name in own]
            if users and self.method not in users and getattr(self, name) is not None:
                raise InputError(
                    f"{flag(name)} is for --method {' or '.join(users)}, not {self.method}. "
                    "Change --method, or leave it out."
                )
        if self.method in PREFERENCE_METHODS and self.beta == 0:
            raise InputError(f"--beta must be above 0 for --method {self.method}. 0.1 is usual.")
        if self.method == "distill" and not self.teacher:
            raise InputError("--method distill needs a model to learn from. Give --teacher MODEL.")
        if self.method == "distill" and (self.beta or 0) > 1:
            raise InputError("--beta must be from 0 to 1 for --method distill.")
        if self.label_smoothing and self.loss != "robust":
            raise InputError("--label-smoothing is for --loss robust. Give that too.")

    @property
    def method_identity(self) -> dict[str, Any]:
        """The method and its own options, as a run records them. It knows a teacher by its
        weights instead, so that one may be moved."""
        own = [name for name in METHODS[self.method] if name not in ("teacher", "teacher_weights")]
        return {name: getattr(self, name) for name in ("method", *own)}
