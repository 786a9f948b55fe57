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
    bottleneck: str  # "disk", "bus", "memory" or "compute".


@dataclass(frozen=True)
class Forecast:
    prefill: Speed
    decode: Speed


def forecast(
    plan: Plan,
    model: Model,
    compute: Mapping[Format, ComputeRates],
    drive_bytes_per_second: float | None,
    source: str = "disk",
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
            source: streamed / drive_bytes_per_second if drive_bytes_per_second else 0,
        }
        bottleneck = max(seconds, key=seconds.__getitem__)
        return Speed(tokens / max(seconds[bottleneck], 1e-9), bottleneck)

    tokens = min(plan.step_tokens, plan.max_model_len)
    absent = plan.weights - plan.pinned if plan.cached_experts < plan.experts else plan.streamed
    displaced = plan.workspace if plan.streamed else 0
    return Forecast(speed(tokens, min(plan.weights, absent + displaced)), speed(1, plan.streamed))


def in_turn(gpu: Forecast, cpu: Forecast) -> Forecast:
    """Each waits for the other's share of a pass."""

    def both(first: Speed, second: Speed) -> Speed:
        rates = first.tokens_per_second, second.tokens_per_second
        limit = (
            second.bottleneck if second.bottleneck == "disk" else f"the CPU's {second.bottleneck}"
        )
        return Speed(
            1 / sum(1 / rate for rate in rates), first.bottleneck if rates[0] < rates[1] else limit
        )

    return Forecast(both(gpu.prefill, cpu.prefill), both(gpu.decode, cpu.decode))
