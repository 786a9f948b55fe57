"""What `outsize plan` prints."""

from dataclasses import asdict
from typing import Any

from outsize._native import PAGE_TOKENS
from outsize.planning.planner import Plan
from outsize.runtime.gpu_loader import GpuLoader
from outsize.runtime.loader import Loader
from outsize.runtime.options import Options
from outsize.sizes import format_size


def plan_report(loader: Loader, options: Options, chosen: Plan) -> dict[str, Any]:
    spill, experts = chosen.spill, sum(len(mixture.gates) for mixture in loader.model.mixtures)
    speeds = loader.forecast(chosen)
    draft = "the model in q4" if loader.substitute(chosen) else "prompt lookup"
    draft = loader.draft.source.name if loader.draft else draft
    report: dict[str, Any] = {
        "model": loader.source.name,
        "weights": loader.precision,
        "compressed": loader.packed_as != loader.precision,
        "parameters": sum(weight.parameters for weight in loader.model.weights),
        **asdict(options.processor),
        "max_model_len": chosen.max_model_len,
        "tokens_in_memory": spill.resident_pages * PAGE_TOKENS if spill else chosen.max_model_len,
        "step_tokens": chosen.step_tokens,
        "draft": draft if options.speculation else None,
        "experts": {"all": experts, "in_memory": chosen.cached_experts},
        "bytes": {
            "ram": chosen.ram,
            "process": chosen.process,
            "weights": chosen.weights,
            "pinned": chosen.pinned,
            "streamed": chosen.streamed,
            "ring": chosen.ring if chosen.pinned < chosen.weights else 0,
            "activations": chosen.workspace,
            "kv_cache": chosen.kv_pages * chosen.kv_page,
        },
        **asdict(speeds),
    }
    if chosen.gpu and isinstance(loader, GpuLoader):
        report["gpu"] = loader.accelerator.device.name
        report["bytes"] |= {
            "vram": chosen.gpu.vram,
            "in_ram": chosen.gpu.kept_bytes,
            "on_cpu": chosen.cpu.weights if chosen.cpu else 0,
            "from_disk": chosen.from_disk,
            "kv_for_cpu": chosen.cpu.kv_pages * chosen.kv_page if chosen.cpu else 0,
        }
        report["bytes"]["weights"] += report["bytes"]["on_cpu"]
        placements = loader.placements().items()
        report["placements"] = {name: asdict(loader.forecast(each)) for name, each in placements}
    return report


def plan_rows(report: dict[str, Any]) -> list[list[str]]:
    size = {name: format_size(count) for name, count in report["bytes"].items()}
    streamed = f"{size['streamed']} for each pass, through a ring of {size['ring']}"

    def speed(phase: str, source: dict[str, Any] = report) -> str:
        rate, bottleneck = source[phase]["tokens_per_second"], source[phase]["bottleneck"]
        return f"{rate:.{2 if rate < 10 else 0}f} tokens/s, limited by {bottleneck}"

    streamed = streamed if report["bytes"]["streamed"] else "nothing streams"
    placements = report.get("placements", {})
    gpu, places = [], [["  in memory", size["pinned"]], ["  from disk", streamed]]
    if "gpu" in report:
        gpu = [["GPU", f"{report['gpu']}, up to {size['vram']}"]]
        places = [
            ["  on the GPU", size["pinned"]],
            ["  on the CPU", size["on_cpu"]],
            ["  in RAM", f"{size['in_ram']} more, to copy from"],
            ["  over the bus", streamed],
            ["  from disk", f"{size['from_disk']} for each pass"],
        ]
    weights = f"{size['weights']}, {report['weights']}" + ", compressed" * report["compressed"]
    rows = [
        ["Model", f"{report['model']}, {report['parameters'] / 1e9:.2f} billion parameters"],
        ["Processor", f"{report['threads']} threads, {report['isa']}"],
        *gpu,
        ["Budget", f"{size['ram']}, of which {size['process']} for Python and its libraries"],
        ["Weights", weights],
        *places,
    ]
    if report["experts"]["all"]:
        counts = "{in_memory:,} of {all:,}".format(**report["experts"])
        rows += [["  experts", f"{counts} {'on the GPU' if gpu else 'in memory'}"]]
    rows += [
        ["Activations", f"up to {size['activations']}, for {report['step_tokens']} tokens a step"],
        [
            "KV cache",
            size["kv_cache"] if gpu else f"up to {size['kv_cache']}, taken as it is needed",
        ],
        *[["  in RAM", f"up to {size.get('kv_for_cpu')} more, which the CPU attends to"]]
        * bool(report["bytes"].get("kv_for_cpu")),
        ["Context", f"{report['max_model_len']:,} tokens"],
    ]
    if (near := report["tokens_in_memory"]) < report["max_model_len"]:
        rows += [
            ["  off the GPU" if gpu else "  on disk", f"keys and values after the first {near:,}"]
        ]
    guesses = f", before guesses by {report['draft']}" * bool(report["draft"])
    rows += [["Prefill", speed("prefill")], ["Decode", speed("decode") + guesses]]
    for name, each in placements.items() if len(placements) > 1 else ():
        rows += [
            [f"  if {name}", f"prefill {speed('prefill', each)}; decode {speed('decode', each)}"]
        ]
    return rows
