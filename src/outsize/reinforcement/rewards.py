"""Finds the user's reward functions, and calls them as TRL does."""

import asyncio
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from outsize.errors import InputError, RewardError
from outsize.options.kinds import MAX_COUNT
from outsize.reinforcement.builtin_rewards import number_reward, regex_reward
from outsize.reinforcement.user_code import UserCode, accepted, blaming

Reward = str | Callable[..., Any]
_FORMS = "FILE.py:FUNCTION, MODULE:FUNCTION, number, number:COLUMN or regex:PATTERN"


class Rewards:
    """A run's reward functions, with their names and weights."""

    def __init__(
        self,
        given: Reward | Sequence[Reward] | None,
        weights: str | Sequence[float] | None,
        code: UserCode | None = None,
        environments: Sequence[Callable[..., Any]] = (),
    ) -> None:
        """The rewards of `environments` come last, and weigh 1."""
        listed = given if isinstance(given, list | tuple) else [given] * (given is not None)
        if not listed and not environments:
            raise InputError(f"Give at least one --reward: {_FORMS}.")
        code = code or UserCode()
        self._functions = [*(_find(each, code) for each in listed), *environments]
        names = [getattr(f, "__name__", type(f).__name__) for f in self._functions]
        self.names = [
            name + f"_{names[: place + 1].count(name)}" * (names.count(name) > 1)
            for place, name in enumerate(names)
        ]
        self.weights = _weights(weights, len(listed)) + [1.0] * len(environments)

    def each(self, arguments: Mapping[str, Any]) -> dict[str, list[float | None]]:
        """Every function's reward for every completion."""
        return {
            name: _checked(name, _call(name, function, arguments), len(arguments["completions"]))
            for name, function in zip(self.names, self._functions, strict=True)
        }

    def totals(self, scores: Mapping[str, Sequence[float | None]]) -> list[float | None]:
        """None for a completion that no function scored."""
        parts = (
            [weight * x for weight, x in zip(self.weights, own, strict=True) if x is not None]
            for own in zip(*scores.values(), strict=True)
        )
        return [math.fsum(own) if own else None for own in parts]


def _find(reward: object, code: UserCode) -> Callable[..., Any]:
    if callable(reward):
        return reward
    kind, _, rest = str(reward).partition(":")
    if kind == "number":
        return number_reward(rest or "answer")
    if kind == "regex" and rest:
        return regex_reward(rest)
    return code.find(reward, "--reward", _FORMS)  # type: ignore[no-any-return]


def _weights(given: str | Sequence[float] | None, count: int) -> list[float]:
    values: Any = [1] * count if given is None else given
    try:
        weights = [float(x) for x in (values.split(",") if isinstance(values, str) else values)]
    except (TypeError, ValueError):
        weights = []
    if len(weights) != count or not all(abs(weight) <= MAX_COUNT for weight in weights):
        raise InputError(
            f"--reward-weights must be {count} numbers, one for each reward, like 1,0.5."
        )
    return weights


def _call(name: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    with blaming(f"The reward {name}"):
        result = function(**accepted(function, arguments))
        if inspect.iscoroutine(result):
            with ThreadPoolExecutor(1) as thread:  # In a notebook, this one has a loop already.
                result = thread.submit(asyncio.run, result).result()
        return list(result) if isinstance(result, Iterator) else result


def _checked(name: str, result: Any, count: int) -> list[float | None]:
    """As in TRL, NaN means None."""
    try:
        values = [math.nan if x is None else float(x + 0) for x in result]
    except (TypeError, ValueError, OverflowError):
        values = []
    if len(values) != count or any(abs(x) > MAX_COUNT for x in values):
        raise RewardError(
            f"The reward {name} must give a list of {count} finite numbers or None, one for each "
            f"completion, but gave {repr(result)[:80]}."
        )
    return [None if math.isnan(x) else x for x in values]
