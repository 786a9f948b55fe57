"""What `outsize plan` prints."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from outsize._native import PAGE_TOKENS
from outsize.checkpoint.source import Source
from outsize.cli.options import Given
from outsize.errors import BudgetError, InputError
from outsize.memory.weight import Role
from outsize.models.families import unknown_settings
from outsize.options.loading import PLACEMENTS
from outsize.planning.forecast import Workload
from outsize.planning.plan import Plan
from outsize.runtime.image_memory import ImageBudget
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options
from outsize.runtime.what_if import sweep
from outsize.system.sizes import format_rate, format_size
from outsize.text.images import decoding_bytes
from outsize.text.tokenizer import likely_bytes

SCREEN = 1920, 1080


def report(source: Source, options: Options, given: Given[Any]) -> dict[str, Any]:
    workload = Workload(**asdict(given.parsed))
    vocab_size = ModelFiles(source, options).model.vocab_size
    options = with_tokenizer(options, vocab_size)
    chosen = (planner := ModelPlanner.open(source, options)).plan()
    options = planner.files.options  # With the device that was chosen.
    if max(given.get("prompt_tokens", 0), given.get("context", 0)) > chosen.max_model_len:
        raise InputError(
            f"Only {chosen.max_model_len:,} tokens fit. Lower --prompt-tokens or --context."
        )
    found = _placement(planner, chosen, workload)

    def predict(other: Options) -> dict[str, Any]:
        planner = ModelPlanner.open(source, other)
        return asdict(planner.forecast(planner.plan(), workload))

    def by_budget(name: str, enough: int) -> list[dict[str, Any]]:
        speeds = sweep(options, name, enough, predict)
        # `enough` is generous, so the next size down may already hold all that matters.
        if len(speeds) > 1 and speeds[-1] | {name: 0} == speeds[-2] | {name: 0}:
            del speeds[-1]
        return speeds

    model = planner.files.model
    whole = model.total_held(lambda w: 2 * w.parameters if w.format.compresses else w.size)
    whole += chosen.workspace + workload.kv_bytes(chosen)
    off_gpu = whole - chosen.pinned if chosen.gpu else whole
    found["budgets"] = by_budget("ram", chosen.process + off_gpu)
    if chosen.gpu:
        found["budgets"] += by_budget("vram", whole)
        found["placements"] = {}
        for name in PLACEMENTS:
            with suppress(BudgetError):
                found["placements"][name] = predict(replace(options, placement=name))
        with suppress(BudgetError):
            plain = replace(options, placement=None, reserve=0)
            found["without_gpu"] = predict(with_tokenizer(plain, vocab_size))
    return found


def with_tokenizer(options: Options, vocab_size: int) -> Options:
    """With memory kept for a tokenizer, which a plan does not load."""
    return replace(options, reserve=options.reserve + likely_bytes(vocab_size))


def machine(options: Options) -> dict[str, Any]:
    hardware = options.hardware and (options.hardware.name or "As described")
    return asdict(options.processor) | {"hardware": hardware}


def tables(report: dict[str, Any]) -> list[list[list[str]]]:
    def speeds(each: dict[str, Any]) -> list[str]:
        return [_speed(each[phase]) for phase in ("prefill", "decode")]

    rows = [*_memory_rows(report), *_speed_rows(report)]
    return [rows, *budget_table(report["budgets"], ["Prefill", "Decode"], speeds)]


def budget_table(
    swept: list[dict[str, Any]], columns: list[str], cells: Callable[[dict[str, Any]], list[str]]
) -> list[list[list[str]]]:
    rows = [
        [f"--{name} {each[name] / 2**30:g}GiB", *cells(each)]
        for each in swept
        for name in each.keys() & {"ram", "vram"}
    ]
    return [[["With", *columns], *rows]] if rows else []


def _speed(speed: dict[str, Any]) -> str:
    return f"{format_rate(speed['tokens_per_second'])} tokens/s, limited by {speed['bottleneck']}"


def _placement(planner: ModelPlanner, chosen: Plan, workload: Workload) -> dict[str, Any]:
    files, spill = planner.files, chosen.spill
    options = files.options
    experts = sum(len(layer.gates) for layer in files.model.moe_layers)
    speeds = planner.forecast(chosen, workload)
    buffers = sum(weight.parameters for weight in set(files.model.buffers))
    draft = "the model in q4" if planner.draft else "prompt lookup"
    draft = "its layer for multi-token prediction" if planner.other_draft else draft
    draft = files.draft.source.name if files.draft else draft
    report: dict[str, Any] = {
        "model": files.source.name,
        "weights": files.precision,
        "compressed": files.packed_as != files.precision,
        "in_place": files.is_in_place,
        "parameters": files.model.total(lambda weight: weight.parameters) - buffers,
        "unknown_settings": unknown_settings(files.config, files.cache.root),
        **machine(options),
        "workload": workload._asdict(),
        "max_model_len": chosen.max_model_len,
        "tokens_in_memory": spill.resident_pages * PAGE_TOKENS if spill else chosen.max_model_len,
        "step_tokens": chosen.step_tokens,
        "draft": draft if options.speculation else None,
        "experts": {"all": experts, "in_memory": chosen.cached_experts},
        "bytes": {
            "ram": chosen.ram,
            "process": chosen.process,
            "weights": chosen.weights,
            "tables": files.model.total(lambda weight: weight.size * (weight.role is Role.TABLE)),
            "pinned": chosen.pinned,
            "streamed": chosen.streamed,
            "ring": chosen.ring if chosen.pinned < chosen.weights else 0,
            "activations": chosen.workspace,
            "to_pack": files.bytes_to_pack(),
            "kv_cache": chosen.kv_pages * chosen.kv_page,
        },
        **asdict(speeds),
    }
    if vision := files.vision:
        report["images"] = _images(ImageBudget(vision, planner, chosen))
    if chosen.gpu and planner.accelerator:
        report["gpu"] = planner.accelerator.name
        report["bytes"] |= {
            "vram": chosen.gpu.vram,
            "in_ram": chosen.cpu.pinned
            if chosen.cpu and chosen.cpu.shared
            else chosen.gpu.kept_bytes,
            "read_in_ram": chosen.gpu.in_place.size if chosen.gpu.in_place else 0,
            "on_cpu": chosen.cpu.weights if chosen.cpu else 0,
            "from_disk": chosen.from_disk,
            "kv_for_cpu": chosen.cpu.kv_pages * chosen.kv_page if chosen.cpu else 0,
        }
        report["bytes"]["pinned"] -= report["bytes"]["read_in_ram"]
        report["bytes"]["weights"] += report["bytes"]["on_cpu"]
        report["placement"] = options.placement
        report["experts"]["in_ram"] = chosen.cpu.cached_experts if chosen.cpu else 0
    return report


def _images(budget: ImageBudget) -> dict[str, Any]:
    """For a screenshot."""
    width, height = SCREEN
    tiles, decoding = budget.vision.processor.layout(*SCREEN).tiles, decoding_bytes(SCREEN, "PNG")
    tokens, refusal = sum(tile.tokens for tile in tiles), None
    try:
        budget.check("It", tiles, decoding, tokens)
    except InputError as error:
        refusal = str(error)
    return {
        "tower": budget.vision.tower.total(lambda weight: weight.size),
        "width": width,
        "height": height,
        "tokens": tokens,
        "ram": budget.work_bytes(tiles, decoding),
        "refusal": refusal,
    }


def _memory_rows(report: dict[str, Any]) -> Iterator[list[str]]:
    size = {name: format_size(count) for name, count in report["bytes"].items()}
    streamed = f"{size['streamed']} for each pass, through a ring of {size['ring']}"
    streamed = streamed if report["bytes"]["streamed"] else "nothing streams"
    yield ["Model", f"{report['model']}, {report['parameters'] / 1e9:.2f} billion parameters"]
    if unknown := report["unknown_settings"]:
        yield ["  unknown", f"these settings have no effect: {', '.join(unknown)}"]
    yield ["Processor", f"{report['threads']} threads, {report['hardware'] or report['isa']}"]
    if gpu := "gpu" in report:
        yield ["GPU", f"{report['gpu']}, up to {size['vram']}, --placement {report['placement']}"]
    yield ["Budget", f"{size['ram']}, of which {size['process']} for Python and its libraries"]
    compressed = ", compressed" * report["compressed"]
    yield ["Weights", f"{size['weights']}, {report['weights']}{compressed}"]
    copy = f"a packed copy, for which {size['to_pack']} will be written to the cache"
    copy = copy if report["bytes"]["to_pack"] else "a packed copy"
    yield ["  read from", "the model's own files, with no copy" if report["in_place"] else copy]
    if gpu:
        yield ["  on the GPU", size["pinned"]]
        if report["bytes"]["read_in_ram"]:
            yield ["  beside it", f"{size['read_in_ram']} in RAM, which the GPU reads in place"]
        yield ["  on the CPU", size["on_cpu"]]
        dynamic = report["placement"] == "dynamic"
        use = "to copy from" + ", or for the CPU to multiply" * dynamic
        streamed += ", if the CPU took none" * (dynamic and report["bytes"]["streamed"] > 0)
        yield ["  in RAM", f"{size['in_ram']} more, {use}"]
        yield ["  over the bus", streamed]
        yield ["  from disk", f"{size['from_disk']} for each pass"]
    else:
        yield ["  in memory", size["pinned"]]
        yield ["  from disk", streamed]
    if report["experts"]["all"]:
        counts = "{in_memory:,} of {all:,}".format(**report["experts"])
        counts += " on the GPU" if gpu else " in memory"
        in_ram = report["experts"].get("in_ram")
        yield ["  experts", f"{counts}, and {in_ram:,} in RAM for the CPU" if in_ram else counts]
    if report["bytes"]["tables"]:
        yield ["Tables", f"{size['tables']} more, of which only the rows that are needed are read"]
    yield ["Activations", f"up to {size['activations']}, for {report['step_tokens']} tokens a step"]
    kv_cache = size["kv_cache"]
    yield ["KV cache", kv_cache if gpu else f"up to {kv_cache}, taken as it is needed"]
    if report["bytes"].get("kv_for_cpu"):
        yield ["  in RAM", f"up to {size['kv_for_cpu']} more, which the CPU attends to"]
    yield ["Context", f"{report['max_model_len']:,} tokens"]
    if (near := report["tokens_in_memory"]) < report["max_model_len"]:
        yield ["  off the GPU" if gpu else "  on disk", f"keys and values after the first {near:,}"]
    if images := report.get("images"):
        yield ["Images", f"a tower of {format_size(images['tower'])}, read only when one comes"]
        cost = f"{images['tokens']:,} tokens, and {format_size(images['ram'])} of RAM for a while"
        yield ["  {width} x {height}".format(**images), images["refusal"] or cost]


def _speed_rows(report: dict[str, Any]) -> Iterator[list[str]]:
    work, placements = report["workload"], report.get("placements", {})
    yield ["Prefill", f"for {work['prompt_tokens']:,} tokens: {_speed(report['prefill'])}"]
    batch = f"of {work['batch']:,} after {work['context']:,} tokens"
    speculation = f", before speculation by {report['draft']}" * bool(report["draft"])
    yield ["Decode", f"{batch}: {_speed(report['decode'])}{speculation}"]
    others = {f"if {name}": each for name, each in placements.items()}
    if "without_gpu" in report:
        others["with no GPU"] = report["without_gpu"]
    for name, each in others.items():
        yield [f"  {name}", f"prefill {_speed(each['prefill'])}; decode {_speed(each['decode'])}"]
