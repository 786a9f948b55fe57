"""Probes what a plan's forecast needs."""  # TRANSITION

from dataclasses import replace

from outsize._native import PAGE_TOKENS
from outsize.checkpoint.manifest import WEIGHTS_FILE
from outsize.formats.layouts import F32
from outsize.memory.weight import Role
from outsize.models.model import Model
from outsize.planning.demand import Demand
from outsize.planning.forecast import Forecast, Workload, forecast, in_turn
from outsize.planning.plan import Plan
from outsize.runtime.accelerator import Accelerator
from outsize.runtime.model_files import ModelFiles
from outsize.system.sizes import MIB


def on_cpu(files: ModelFiles, plan: Plan, workload: Workload) -> Forecast:
    formats = {weight.format for weight, _ in files.model.kinds if files.model.use(weight)}
    processor, spare = files.options.processor, plan.capacity - 4 * MIB
    compute = {format: files.profile.compute(processor, format, spare) for format in formats}
    floats = next((rates for format, rates in compute.items() if not format.quantised), None)
    floats = floats or files.profile.compute(processor, F32, min(spare, 32 * MIB))
    held = plan.weights + plan.workspace + workload.kv_tokens * plan.kv_page // PAGE_TOKENS
    drive = files.profile.drive(files.folder / WEIGHTS_FILE) if held > plan.capacity else None
    return forecast(
        plan,
        Demand.of(files.model, files.options.kv_format),
        workload,
        compute,
        floats.operations_per_second,
        drive.bytes_per_second if drive else None,
    )


def on_gpu(
    files: ModelFiles, placed: Model, accelerator: Accelerator, plan: Plan, workload: Workload
) -> Forecast:
    assert plan.gpu
    names, profile = plan.cpu.names if plan.cpu else frozenset(), files.profile
    own, kv_format = placed.divide(names)[0], files.options.kv_format
    formats = {weight.format for weight, _ in own.kinds if weight.role is not Role.VECTOR}
    compute = {each: accelerator.rates(profile, each, plan.capacity - 24 * MIB) for each in formats}
    drive = profile.drive(files.folder / WEIGHTS_FILE).bytes_per_second if plan.from_disk else 0
    rates = {"bus": accelerator.bus_rate(profile)}
    if plan.gpu.from_disk:
        rates["disk"] = drive * plan.streamed / plan.gpu.from_disk
    slowest = min(rates, key=rates.__getitem__)
    floats = max(each.operations_per_second for each in compute.values())
    speeds = forecast(
        plan, Demand.of(own, kv_format), workload, compute, floats, rates[slowest], slowest
    )
    if not ((cpu := plan.cpu) and names):
        return speeds
    others = files.model.divide(names)[1]
    processor, formats = files.options.processor, {weight.format for weight, _ in others.kinds}
    compute = {each: profile.compute(processor, each, cpu.capacity - 4 * MIB) for each in formats}
    host = replace(plan, weights=cpu.weights, streamed=cpu.streamed, cached_experts=plan.experts)
    return in_turn(
        speeds, forecast(host, Demand.of(others, kv_format), workload, compute, None, drive)
    )
