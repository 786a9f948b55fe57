"""The speed that a Plan should reach, for one sequence with a short context."""

from collections.abc import Mapping
from dataclasses import dataclass

from outsize.formats.layouts import Format
from outsize.memory.weight import Role, Weight
from outsize.models.model import Model
from outsize.planning.planner import Plan
from outsize.planning.probe import ComputeRates


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    bottleneck: str  # "disk", "memory" or "compute".


@dataclass(frozen=True)
class Forecast:
    prefill: Speed
    decode: Speed


def forecast(
    plan: Plan,
    model: Model,
    compute: Mapping[Format, ComputeRates],
    drive_bytes_per_second: float | None,
) -> Forecast:
    scanned = [weight for weight in model.weights if model.use(weight)]

    def speed(tokens: int, streamed: int) -> Speed:
        def arithmetic(weight: Weight) -> float:
            rows = 1 if weight.role is Role.HEAD else tokens * model.use(weight)
            return 2 * rows * weight.parameters / compute[weight.format].operations_per_second

        def reading(weight: Weight) -> float:
            chance = 1 - (1 - model.use(weight)) ** tokens
            return chance * weight.size / compute[weight.format].bytes_per_second

        # The three overlap, so a step takes as long as the slowest.
        seconds = {
            "memory": sum(map(reading, scanned)),
            "compute": sum(map(arithmetic, scanned)),
            "disk": streamed / drive_bytes_per_second if drive_bytes_per_second else 0,
        }
        bottleneck = max(seconds, key=seconds.__getitem__)
        return Speed(tokens / seconds[bottleneck], bottleneck)

    tokens = min(plan.step_tokens, plan.max_model_len)
    absent = plan.weights - plan.pinned if plan.cached_experts < plan.experts else plan.streamed
    displaced = plan.workspace if plan.streamed else 0
    return Forecast(speed(tokens, min(plan.weights, absent + displaced)), speed(1, plan.streamed))
