"""What `/status` reports: where each model's bytes lie, and what sets its speed."""

import psutil

from outsize.engine.engine import Engine
from outsize.engine.group import EngineGroup
from outsize.memory.inference_store import InferenceStore
from outsize.server.encoding import Json
from outsize.server.processor import RequestProcessor
from outsize.server.served import ServedModels


def status(served: ServedModels, group: EngineGroup) -> Json:
    """The engines' counters are read as they stand, from another thread."""
    ram = {"budget": group.budget.ram, "used": psutil.Process().memory_info().rss}
    models = [_model(each, group) for each in served.processors]
    return {"ram": ram, "models": [each for each in models if each]}


def placement(engine: Engine) -> dict[str, dict[str, int]]:
    """Bytes, by tier and by content. The drive's are the weights that are in no memory."""
    runner, plan = engine.runner, engine.runner.plan
    gpu, ram = dict.fromkeys(("weights", "kv", "other"), 0), _held(runner.store)
    if plan.gpu:
        host = runner.backend.host
        gpu, ram = ram, _held(host.store) if host else dict(gpu)
        ram["weights"] += plan.gpu.kept_bytes
    absent = engine.planner.files.model.total(lambda weight: weight.size)
    absent -= gpu["weights"] + ram["weights"]
    spilled = runner.store.spilled.used * plan.kv_page if runner.store.spilled else 0
    in_ram = min(spilled, plan.spill.ram_pages * plan.kv_page) if plan.spill else 0
    ram["kv"] += in_ram
    drive = {"weights": max(0, absent), "kv": spilled - in_ram, "other": 0}
    return {"gpu": gpu, "ram": ram, "drive": drive}


def _held(store: InferenceStore) -> dict[str, int]:
    weights = store.weights.pinned_bytes + store.experts.held_bytes
    drafts = sum(each.size for each in store.in_use if each is not store.weights)
    other = store.workspace.size + store.adapters.size + drafts
    return {"weights": weights, "kv": store.kv_store.size, "other": other}


def _model(processor: RequestProcessor, group: EngineGroup) -> Json | None:
    if not (member := group.members.get(engine := processor.engine)):
        return None
    scheduler = engine.scheduler
    return {
        "name": processor.name,
        "aliases": processor.own_names[1:],
        "adapters": list(engine.input_processor.adapters),
        "capabilities": processor.capabilities,
        "max_model_len": processor.context,
        "running": len(scheduler.running),
        "waiting": len(scheduler.waiting),
        **member.steps.throughput()._asdict(),
        **placement(engine),
    }
