"""Finds the user's reward functions, and calls them as TRL does."""

import asyncio
import importlib
import importlib.machinery
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from outsize.errors import InputError, RewardError
from outsize.options.kinds import MAX_COUNT
from outsize.reinforcement.builtin_rewards import number_reward, regex_reward

Reward = str | Callable[..., Any]
_FORMS = "FILE.py:FUNCTION, MODULE:FUNCTION, number, number:COLUMN or regex:PATTERN"


class Rewards:
    """A run's reward functions, with their names and weights."""

    def __init__(
        self, given: Reward | Sequence[Reward], weights: str | Sequence[float] | None
    ) -> None:
        listed = given if isinstance(given, list | tuple) else [given]
        if not listed:
            raise InputError(f"Give at least one --reward: {_FORMS}.")
        load = cache(_load)
        self._functions = [_find(each, load) for each in listed]
        names = [getattr(f, "__name__", type(f).__name__) for f in self._functions]
        self.names = [
            name + f"_{names[: place + 1].count(name)}" * (names.count(name) > 1)
            for place, name in enumerate(names)
        ]
        self.weights = _weights(weights, len(names))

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


def _find(reward: object, load: Callable[[str], ModuleType]) -> Callable[..., Any]:
    if callable(reward):
        return reward
    kind, _, rest = str(reward).partition(":")
    if kind == "number":
        return number_reward(rest or "answer")
    if kind == "regex" and rest:
        return regex_reward(rest)
    place, _, name = str(reward).rpartition(":")
    if not (isinstance(reward, str) and place and name):
        raise InputError(f"--reward must be one of {_FORMS}, not {reward!r}.")
    if not callable(function := getattr(load(place), name, None)):
        raise InputError(f"{place} has no function named {name}.")
    return function  # type: ignore[no-any-return]


def _load(place: str) -> ModuleType:
    """A file may import its neighbours, as when it is run."""
    path = Path(place).expanduser().absolute()
    is_file = place.lower().endswith(".py")
    if is_file and not path.is_file():
        raise InputError(f"There is no file {path}. Check its name.")
    if (folder := str(path.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        if not is_file:
            return importlib.import_module(place)
        loader = importlib.machinery.SourceFileLoader(f"outsize_rewards_{path.stem}", str(path))
        spec = importlib.util.spec_from_loader(loader.name, loader)
        assert spec
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    except SystemExit as error:
        raise RewardError(
            f"{place} called sys.exit({error.code!r}) while it was imported. Put that code under "
            '`if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise InputError(f"There is no module {place}. --reward must be {_FORMS}.") from None
        raise RewardError(f"{place} cannot be imported. Mend it, and try again.") from error
    return module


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
    """A function without **kwargs gets only the arguments that it names."""
    try:
        named = inspect.signature(function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in named.values()):
            arguments = {key: value for key, value in arguments.items() if key in named}
        result = function(**arguments)
        if inspect.iscoroutine(result):
            with ThreadPoolExecutor(1) as thread:  # In a notebook, this one has a loop already.
                result = thread.submit(asyncio.run, result).result()
        return list(result) if isinstance(result, Iterator) else result
    except InputError as error:
        raise RewardError(f"The reward {name} failed: {error}") from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # An exit, even with status 0, must not pass for success.
        is_exit = isinstance(error, SystemExit)
        deed = f"called sys.exit({error})" if is_exit else f"raised {type(error).__name__}"
        raise RewardError(
            f"The reward {name} {deed}. Mend it, and run the same command to carry on."
        ) from error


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
