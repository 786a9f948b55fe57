"""The speed that a Plan should reach, and the speed that nothing could pass."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from outsize.formats.layouts import F32, Format
from outsize.planning.demand import Demand, StepShape
from outsize.planning.limits import Limits
from outsize.planning.plan import InPlace, Plan
from outsize.planning.probe import ComputeRates, Overheads
from outsize.planning.profile import HardwareProfile
from outsize.system.processor import Processor
from outsize.system.sizes import MIB

ACTIVATION_PASSES = 1.5  # Between the matmuls, a block moves an activation about this often.
INTERLEAVING_PASSES = 3  # Interleaving a byte takes about as long as reading it this often.
# A CPU's `Overheads` are measured. A GPU's and a described machine's are taken to be these: the
# share of a large matmul's rate that attention reaches, and a block's time with nothing to do.
ATTENTION_EFFICIENCY, BLOCK_SECONDS = 0.5, 25e-6
# These are assumed too: Python's time to launch a block's kernels in a step that is not one graph,
# and to start the copy of an expert and learn that it has landed.
LAUNCH_SECONDS, COPY_SECONDS = 500e-6, 100e-6


class Workload(NamedTuple):
    """A prompt of so many tokens alone, and then a batch of sequences decoding at some context."""

    prompt_tokens: int = 512
    batch: int = 1
    context: int = 128

    def kv_bytes(self, plan: Plan) -> int:
        return max(
            plan.kv_bytes(1, self.prompt_tokens), plan.kv_bytes(self.batch, self.context + 1)
        )


USUAL, REPLY_TOKENS = Workload(), 256


@dataclass(frozen=True)
class Speed:
    """A rate, and what limits it."""

    tokens_per_second: float
    bottleneck: str  # "disk", "bus", "memory", "compute" or "launches".


@dataclass(frozen=True)
class Forecast:
    """The speeds of a Workload's two parts."""

    prefill: Speed
    decode: Speed

    @property
    def reply_seconds(self) -> float:
        """For a usual prompt and its reply: one figure to compare devices by."""
        prompt = USUAL.prompt_tokens / self.prefill.tokens_per_second
        return prompt + REPLY_TOKENS / self.decode.tokens_per_second


class GpuRates(Protocol):
    """A GPU, present or described, that can say how fast it is."""

    def rates(self, profile: HardwareProfile, format: Format, spare_bytes: int) -> ComputeRates: ...

    def bus_rate(self, profile: HardwareProfile) -> float: ...


class Machine(NamedTuple):
    """Where a Plan would run. Only what a forecast needs of it is probed."""

    profile: HardwareProfile
    processor: Processor
    weights_file: Path
    gpu: GpuRates | None = None
    in_place: bool = False  # Whether what streams has to be interleaved on arrival.


class _Link(NamedTuple):
    """The way by which a tier's streamed bytes arrive."""

    name: str
    bytes_per_second: float = math.inf
    busy_seconds_per_byte: float = 0  # Taken from the kernels.


Seconds = dict[str, float]  # A step's, under the name of what takes longest.
Timing = Callable[[StepShape], Seconds]


def step_timing(
    plan: Plan, workload: Workload, machine: Machine, demand: Demand, beside: Demand | None = None
) -> Timing:
    """`demand` is on the processor that the plan is for, and `beside` on a CPU beside a GPU."""
    profile, processor, weights_file, gpu, in_place = machine
    held = plan.weights + plan.workspace + workload.kv_bytes(plan)
    disk = _Link("disk")
    if plan.from_disk or (not gpu and held > plan.capacity):
        drive = profile.drive(weights_file)
        disk = _Link("disk", drive.bytes_per_second, drive.cpu_seconds_per_byte / processor.threads)

    def on_cpu(demand: Demand, room: int) -> dict[Format, ComputeRates]:
        return {each: profile.compute(processor, each, room - 4 * MIB) for each in demand.formats}

    if not (gpu and plan.gpu):
        overheads = profile.overheads(processor) or _assumed(profile.compute(processor, F32, 0))
        own = on_cpu(demand, plan.capacity)
        if in_place and own:
            extra = INTERLEAVING_PASSES / max(each.bytes_per_second for each in own.values())
            disk = disk._replace(busy_seconds_per_byte=disk.busy_seconds_per_byte + extra)
        return _seconds(plan, demand, own, overheads, disk)
    rates = {each: gpu.rates(profile, each, plan.capacity - 24 * MIB) for each in demand.formats}
    overheads = _assumed(*rates.values() or [gpu.rates(profile, F32, 0)])
    link = _Link("bus", gpu.bus_rate(profile))
    is_whole = not (plan.streamed or (beside and beside.parameters))
    if in_ram := plan.gpu.in_place:
        rates = {each: _with_ram(own, in_ram, demand, link) for each, own in rates.items()}
    if beside and (cpu := plan.cpu) and cpu.shared:
        resident = replace(plan, streamed=0, cached_experts=plan.experts)
        on_gpu = _launched(demand, is_whole, _seconds(resident, demand, rates, overheads, link))
        own = on_cpu(beside, cpu.capacity)
        return _shared(plan, beside, own, on_gpu, link, disk)
    on_gpu = _launched(demand, is_whole, _seconds(plan, demand, rates, overheads, link))
    if plan.gpu.from_disk:
        on_gpu = _behind_drive(plan, demand, on_gpu, plan.gpu.from_disk / plan.streamed, disk)
    if not (beside and (cpu := plan.cpu) and cpu.names):
        return on_gpu
    host = replace(plan, weights=cpu.weights, pinned=cpu.pinned, streamed=cpu.streamed)
    host = replace(host, experts=cpu.experts, cached_experts=cpu.cached_experts)
    on_host = _seconds(host, beside, on_cpu(beside, cpu.capacity), None, disk)

    def in_turn(step: StepShape) -> Seconds:
        """Each waits for the other's share of a pass."""
        return _added(on_gpu(step), {_of_cpu(name): each for name, each in on_host(step).items()})

    return in_turn


def roofline(
    plan: Plan,
    demand: Demand,
    workload: Workload,
    limits: Limits,
    drive_bytes_per_second: float | None,
) -> Forecast:
    """As if arithmetic, memory and the drive all ran at their limits, and overlapped wholly."""

    def seconds(step: StepShape) -> Seconds:
        amounts = [*demand.matmuls(step), (F32, demand.attention(step))]
        times = {
            "compute": sum(a.operations / limits.operations_per_second(f) for f, a in amounts),
            "memory": sum(amount.size for _, amount in amounts) / limits.bytes_per_second,
            "disk": _streamed(plan, demand, step) / (drive_bytes_per_second or 1),
        }
        return dict([max(times.items(), key=lambda item: item[1])])

    return predict(plan, workload, seconds)


def _assumed(*rates: ComputeRates) -> Overheads:
    fastest = max(each.operations_per_second for each in rates)
    return Overheads(ATTENTION_EFFICIENCY * fastest, BLOCK_SECONDS)


def _seconds(
    plan: Plan,
    demand: Demand,
    rates: Mapping[Format, ComputeRates],
    overheads: Overheads | None,
    link: _Link,
) -> Timing:
    """For one processor. Without `overheads`, it only multiplies."""
    bandwidth = max((each.bytes_per_second for each in rates.values()), default=math.inf)

    def seconds(step: StepShape) -> Seconds:
        parts = [
            (operations / rates[each].operations_per_second, size / rates[each].bytes_per_second)
            for each, (operations, size) in demand.matmuls(step)
        ]
        total = (streamed := _streamed(plan, demand, step)) * link.busy_seconds_per_byte
        if overheads:
            operations, size = demand.attention(step)
            parts.append((operations / overheads.attention_operations_per_second, size / bandwidth))
            total += ACTIVATION_PASSES * step.rows * demand.activation_bytes / bandwidth
            total += demand.blocks * overheads.block_seconds
        total += sum(_overlapped(*part) for part in parts)
        # An expert is known a layer ahead at best, so a CPU hides little of its read.
        waited = min(streamed, _missed(plan, demand, step)) * (not (plan.gpu and overheads))
        if (arriving := streamed / link.bytes_per_second) > total:
            return {link.name: max(arriving, total + waited / link.bytes_per_second)}
        total += waited / link.bytes_per_second
        arithmetic, reading = (sum(part[side] for part in parts) for side in (0, 1))
        return {"compute" if arithmetic > reading else "memory": total}

    return seconds


def _with_ram(own: ComputeRates, in_ram: InPlace, demand: Demand, bus: _Link) -> ComputeRates:
    """A coherent GPU's rates. A kernel is done when the slower of its two memories is."""
    matrices, experts = (demand.part(each).token_bytes for each in (False, True))
    parts = (matrices, in_ram.matrix_bytes), (experts, in_ram.experts * experts)
    seconds = sum(
        max((size - far) / own.bytes_per_second, far / bus.bytes_per_second) for size, far in parts
    )
    return replace(own, bytes_per_second=(matrices + experts) / seconds)


def _overlapped(arithmetic: float, reading: float) -> float:
    """The two overlap, but least well where they take equally long."""
    return float((arithmetic**3 + reading**3) ** (1 / 3))


def _launched(demand: Demand, is_whole: bool, on_gpu: Timing) -> Timing:
    """A GPU cannot run ahead of Python. Decoding is one graph only if no weight has to move."""
    launching = demand.blocks * LAUNCH_SECONDS

    def seconds(step: StepShape) -> Seconds:
        own = on_gpu(step)
        if (is_whole and step.tokens == 1) or sum(own.values()) >= launching:
            return own
        return {"launches": launching}

    return seconds


def _behind_drive(plan: Plan, demand: Demand, on_gpu: Timing, share: float, disk: _Link) -> Timing:
    """The drive gives a `share` of what crosses the bus. A token waits for its experts' reads."""

    def seconds(step: StepShape) -> Seconds:
        own, rate = on_gpu(step), disk.bytes_per_second / share
        if step.tokens == 1:
            own = _added(own, {"disk": _missed(plan, demand, step) / rate})
        arriving = _streamed(plan, demand, step) / rate
        return {"disk": arriving} if arriving > sum(own.values()) else own

    return seconds


def _shared(
    plan: Plan,
    lacking: Demand,
    rates: Mapping[Format, ComputeRates],
    on_gpu: Timing,
    bus: _Link,
    disk: _Link,
) -> Timing:
    """For a GPU whose `lacking` weights are multiplied by the CPU or copied, as ops/hybrid.py
    chooses. Matrices all go one way, and experts both ways at once."""
    cpu = plan.cpu
    assert cpu
    missed = 1 - plan.cached_experts / plan.experts if cpu.experts else 0
    absent = max(0, missed - cpu.cached_experts / cpu.experts) if cpu.experts else 0
    matrices, experts = lacking.part(experts=False), lacking.part(experts=True)
    expert_bytes = experts.sizes.total() / max(1, cpu.experts)
    matrices_from_disk = max(0, cpu.streamed - absent * experts.token_bytes) / disk.bytes_per_second

    def on_cpu(demand: Demand, step: StepShape, share: float) -> tuple[float, float, float]:
        """The seconds of arithmetic and of reading, and the bytes."""
        amounts = [(rates[each], amount) for each, amount in demand.matmuls(step)]
        return (
            share * sum(a.operations / rate.operations_per_second for rate, a in amounts),
            share * sum(a.size / rate.bytes_per_second for rate, a in amounts),
            share * sum(a.size for _, a in amounts),
        )

    def longest(**times: float) -> Seconds:
        name = max(times, key=times.__getitem__)
        return {name if name == "bus" else _of_cpu(name): times[name]}

    def seconds(step: StepShape) -> Seconds:
        total, (arithmetic, reading, size) = on_gpu(step), on_cpu(matrices, step, 1)
        if max(arithmetic, reading) < (copying := size / bus.bytes_per_second):
            own = longest(compute=arithmetic, memory=reading, disk=matrices_from_disk)
            total = _added(total, own)
        elif max(copying, matrices_from_disk) > sum(total.values()):
            total = longest(bus=copying, disk=matrices_from_disk)
        arithmetic, reading, size = on_cpu(experts, step, missed)
        if not size:
            return total
        copying = size / bus.bytes_per_second + size / expert_bytes * COPY_SECONDS
        alone, arriving = _overlapped(arithmetic, reading), size * absent / missed
        arriving /= disk.bytes_per_second
        own = {_of_cpu("memory"): alone}
        if not arithmetic <= reading < copying:  # They share the work, and RAM's bandwidth.
            own = longest(bus=1 / (1 / alone + 1 / copying), memory=min(reading, copying))
        if step.tokens == 1:
            return _added(total, own | {"disk": arriving})
        return _added(total, {"disk": arriving} if arriving > sum(own.values()) else own)

    return seconds


def _of_cpu(limit: str) -> str:
    return limit if limit == "disk" else f"the CPU's {limit}"


def _added(first: Seconds, second: Seconds) -> Seconds:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}


def predict(plan: Plan, workload: Workload, seconds: Timing) -> Forecast:
    def speed(steps: list[StepShape]) -> Speed:
        totals = Counter[str]()
        for step in steps:
            totals.update(seconds(step))
        rate = sum(step.rows for step in steps) / max(totals.total(), 1e-9)
        return Speed(rate, totals.most_common(1)[0][0])

    prompt, size = min(workload.prompt_tokens, plan.max_model_len), plan.step_tokens
    chunks = [StepShape(1, min(size, prompt - done), done) for done in range(0, prompt, size)]
    decoding = StepShape(min(workload.batch, size), 1, min(workload.context, plan.max_model_len))
    return Forecast(speed(chunks), speed([decoding]))


def _missed(plan: Plan, demand: Demand, step: StepShape) -> float:
    """The bytes of the chosen experts that are not in memory, if all are as likely."""
    sizes = [(use, size) for (_, use, _), size in demand.sizes.items() if use < 1]
    chosen = sum((1 - (1 - use) ** step.rows) * size for use, size in sizes)
    return chosen * (1 - plan.cached_experts / plan.experts) if plan.experts else 0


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
    more_experts = (chance - use) / (1 - use or 1) * max(0, absent - plan.streamed)
    return plan.streamed + more_experts + chance * growth
