"""Tinker's losses, as pure functions of one datum's log-probabilities. Each is a sum over tokens.

They are PPO (Schulman et al., 2017), CISPO (MiniMax, 2025), DRO (Richemond et al., 2024) and GSPO
(Zheng et al., 2025).
"""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from outsize.errors import InputError

_LARGEST_LOG_RATIO = 50  # Beyond it, a slope would overflow fp32 on its way through the model.


class Term(NamedTuple):
    """Each token's loss, and its slope in that token's log-probability."""

    losses: np.ndarray
    slopes: np.ndarray


def cross_entropy(now: np.ndarray, /, weights: np.ndarray) -> Term:
    return Term(-weights * now, -weights)


def importance_sampling(now: np.ndarray, /, logprobs: np.ndarray, advantages: np.ndarray) -> Term:
    """`logprobs` are the sampler's."""
    losses = -advantages * _ratio(now - logprobs)
    return Term(losses, losses)


def ppo(
    now: np.ndarray,
    /,
    logprobs: np.ndarray,
    advantages: np.ndarray,
    *,
    clip_low_threshold: float = 0.8,
    clip_high_threshold: float = 1.2,
) -> Term:
    return _clipped(_ratio(now - logprobs), advantages, clip_low_threshold, clip_high_threshold)


def cispo(
    now: np.ndarray,
    /,
    logprobs: np.ndarray,
    advantages: np.ndarray,
    *,
    clip_low_threshold: float = 0.0,
    clip_high_threshold: float = 4.0,
) -> Term:
    """The clipped ratio is only a weight, so every token keeps a gradient."""
    ratio = _ratio(now - logprobs).clip(clip_low_threshold, clip_high_threshold)
    return cross_entropy(now, ratio * advantages)


def dro(
    now: np.ndarray, /, logprobs: np.ndarray, advantages: np.ndarray, *, beta: float = 0.05
) -> Term:
    change = now - logprobs
    return Term(beta / 2 * change**2 - advantages * now, beta * change - advantages)


def gspo(
    now: np.ndarray,
    /,
    logprobs: np.ndarray,
    advantages: np.ndarray,
    sequence_ratio_mask: np.ndarray | None = None,
    *,
    clip_low_threshold: float = 1 - 3e-4,
    clip_high_threshold: float = 1 + 4e-4,
) -> Term:
    """The tokens share the geometric mean of the ratios of those that were sampled."""
    sampled = (logprobs != 0) | (advantages != 0)
    changes = (now - logprobs)[sampled if sequence_ratio_mask is None else sequence_ratio_mask != 0]
    mean = math.fsum(changes) / max(1, len(changes))
    ratio = _ratio(np.full_like(now, mean))
    return _clipped(ratio, advantages, clip_low_threshold, clip_high_threshold)


def stable_reinforce(now: np.ndarray, /, logprobs: np.ndarray, advantages: np.ndarray) -> Term:
    """Tinker has not published this one. It is REINFORCE on a policy's own samples, as CISPO is."""
    return cispo(now, logprobs, advantages)


LOSSES: dict[str, Callable[..., Term]] = {
    function.__name__: function
    for function in (cross_entropy, importance_sampling, ppo, cispo, dro, gspo, stable_reinforce)
}


class Loss:
    """A loss with its `loss_fn_config`. Its signature says what that and a datum may hold."""

    def __init__(self, name: str, config: Mapping[str, float | str]) -> None:
        if name not in LOSSES:
            raise InputError(f"There is no loss {name[:80]!r}. Use one of {', '.join(LOSSES)}.")
        self._name, self.function, self._config = name, LOSSES[name], config
        parameters = inspect.signature(self.function).parameters.values()
        self._inputs = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        known = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        self._check_names("loss_fn_config", config, known)
        for key, value in config.items():
            if isinstance(value, str) or not value >= 0:
                raise InputError(f"{key} must be a number, and not negative.")

    def check(self, inputs: Collection[str]) -> None:
        """Takes the names of a datum's `loss_fn_inputs`, besides its targets."""
        self._check_names("loss_fn_inputs", inputs, [each.name for each in self._inputs])
        for each in self._inputs:
            if each.default is each.empty and each.name not in inputs:
                raise InputError(f"{self._name} needs {each.name} in each datum's loss_fn_inputs.")

    def __call__(self, now: np.ndarray, inputs: Mapping[str, np.ndarray]) -> Term:
        wide = {name: values.astype(np.float64) for name, values in inputs.items()}
        return self.function(now.astype(np.float64), **wide, **self._config)

    def _check_names(self, where: str, given: Collection[str], known: list[str]) -> None:
        if stray := sorted(set(given) - set(known)):
            raise InputError(
                f"{self._name} has no use for {stray[0][:80]!r} in {where}. "
                f"It takes {', '.join(known) or 'nothing'} there."
            )


def _clipped(ratio: np.ndarray, advantages: np.ndarray, low: float, high: float) -> Term:
    free, bound = -advantages * ratio, -advantages * ratio.clip(low, high)
    return Term(np.maximum(free, bound), np.where(free >= bound, free, 0))


def _ratio(changes: np.ndarray) -> np.ndarray:
    """NumPy's own `exp` rounds by the instruction set."""
    return np.array([math.exp(min(x, _LARGEST_LOG_RATIO)) for x in changes.tolist()])
