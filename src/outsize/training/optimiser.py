"""AdamW with PyTorch's defaults, clipped by the global norm."""

from collections.abc import Iterable

from outsize._native import AdamRule
from outsize.memory.weight import Slab
from outsize.training.settings import Settings

BETAS = 0.9, 0.999
EPSILON = 1e-8


class OptimiserUpdate:
    """One step of the optimiser. Each slab takes it just before it is next read."""

    def __init__(self, rule: AdamRule, stale: Iterable[Slab]) -> None:
        self.rule = rule
        self.stale = dict.fromkeys(stale)  # A set that keeps its order.


def adam_rule(settings: Settings, lr: float, count: int, grad_norm: float) -> AdamRule:
    """For the `count`th update, from 1."""
    first, second = BETAS
    limit = settings.max_grad_norm
    return AdamRule(
        clip=min(1.0, limit / (grad_norm + 1e-6)) if limit else 1.0,
        first_rate=1 - first,
        second_rate=1 - second,
        second_decay=second,
        second_correction=(1 - second**count) ** -0.5,
        epsilon=EPSILON,
        weight_decay=1 - lr * settings.weight_decay,
        step=lr / (1 - first**count),
    )
