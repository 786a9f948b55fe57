"""The speed that a Plan should reach, and the speed that nothing could pass."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from outsize.formats.layouts import F32, Format
from outsize.planning.demand import Amount, Demand, StepShape
from outsize.planning.limits import Limits
from outsize.planning.plan import Plan
from outsize.planning.probe import ComputeRates

# Attention's products are small, and run at about this share of the large ones' rate.
ATTENTION_EFFICIENCY = 0.5
ACTIVATION_PASSES = 1.5  # Between the products, an activation is moved about this often.
BLOCK_SECONDS = 25e-6  # For a block's barriers and its smallest kernels.
STREAMED_PASSES = 3  # Checksums and the OS take as long as reading a streamed byte this often.


class Workload(NamedTuple):
    """A prompt of so many tokens alone, and then a batch of sequences decoding at some context."""

    prompt_tokens: int = 512
    batch: int = 1
    context: int = 128

    @property
    def kv_tokens(self) -> int:
        return max(self.prompt_tokens, self.batch * (self.context + 1))


USUAL = Workload()


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    bottleneck: str  # "disk", "bus", "memory" or "compute".


@dataclass(frozen=True)
class Forecast:
    prefill: Speed
    decode: Speed


Seconds = dict[str, float]  # A step's, under the name of what takes longest.


def forecast(
    plan: Plan,
    demand: Demand,
    workload: Workload,
    compute: Mapping[Format, ComputeRates],
    float_operations: float | None,
    drive_bytes_per_second: float | None,
    source: str = "disk",
) -> Forecast:
    """Without `float_operations`, the rate of fp32 products, only the weights' own work counts."""
    bandwidth = max(rates.bytes_per_second for rates in compute.values())

    def seconds(step: StepShape) -> Seconds:
        parts = [
            _times(amount, compute[format].operations_per_second, compute[format].bytes_per_second)
            for format, amount in demand.products(step)
        ]
        others = 0.0
        if float_operations:
            parts += [
                _times(demand.attention(step), ATTENTION_EFFICIENCY * float_operations, bandwidth)
            ]
            others = ACTIVATION_PASSES * step.rows * demand.activation_bytes / bandwidth
            others += demand.blocks * BLOCK_SECONDS
        # Arithmetic and reading overlap, but least well where they take equally long.
        total = others + sum(
            (arithmetic**3 + reading**3) ** (1 / 3) for arithmetic, reading in parts
        )
        arithmetic, reading = (sum(part[side] for part in parts) for side in (0, 1))
        streamed = _streamed(plan, demand, step)
        total += STREAMED_PASSES * streamed / bandwidth * (plan.gpu is None)
        if drive_bytes_per_second and streamed / drive_bytes_per_second > total:
            return {source: streamed / drive_bytes_per_second}
        return {"compute" if arithmetic > reading else "memory": total}

    return _through(plan, workload, seconds)


def roofline(
    plan: Plan,
    demand: Demand,
    workload: Workload,
    limits: Limits,
    drive_bytes_per_second: float | None,
) -> Forecast:
    """As if arithmetic, memory and the drive all ran at their limits, and overlapped wholly."""

    def seconds(step: StepShape) -> Seconds:
        amounts = [*demand.products(step), (F32, demand.attention(step))]
        times = {
            "compute": sum(a.operations / limits.operations_per_second(f) for f, a in amounts),
            "memory": sum(amount.size for _, amount in amounts) / limits.bytes_per_second,
            "disk": _streamed(plan, demand, step) / (drive_bytes_per_second or 1),
        }
        return dict([max(times.items(), key=lambda item: item[1])])

    return _through(plan, workload, seconds)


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


def _times(
    amount: Amount, operations_per_second: float, bytes_per_second: float
) -> tuple[float, float]:
    return amount.operations / operations_per_second, amount.size / bytes_per_second


def _through(plan: Plan, workload: Workload, seconds: Callable[[StepShape], Seconds]) -> Forecast:
    def speed(steps: list[StepShape]) -> Speed:
        totals = Counter[str]()
        for step in steps:
            totals.update(seconds(step))
        return Speed(
            sum(step.rows for step in steps) / max(totals.total(), 1e-9),
            totals.most_common(1)[0][0],
        )

    prompt, size = min(workload.prompt_tokens, plan.max_model_len), plan.step_tokens
    chunks = [StepShape(1, min(size, prompt - done), done) for done in range(0, prompt, size)]
    decoding = StepShape(min(workload.batch, size), 1, min(workload.context, plan.max_model_len))
    return Forecast(speed(chunks), speed([decoding]))


def _streamed(plan: Plan, demand: Demand, step: StepShape) -> float:
    """On a CPU, keys, values and activations push out weights, or else stream themselves."""
    growth = 0.0
    if plan.gpu is None:
        growth = demand.attention(step).size + plan.workspace * step.rows / plan.step_tokens
        growth = max(0, growth - (plan.capacity - plan.weights) * (plan.pinned == plan.weights))
    if plan.cached_experts == plan.experts:
        return plan.streamed + growth
    use = min(use for _, use, _ in demand.parameters)
    chance, absent = 1 - (1 - use) ** step.rows, plan.weights - plan.pinned
    return (
        plan.streamed
        + (chance - use) / (1 - use or 1) * max(0, absent - plan.streamed)
        + chance * growth
    )
