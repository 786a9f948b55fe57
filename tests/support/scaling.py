"""Makes the product treat a tiny model as it would a large one."""

from outsize.checkpoint import in_place
from outsize.engine import speculation
from outsize.engine.speculation_cost import SpeculationCostModel
from outsize.memory import arena, usage, weight
from outsize.planning import planner, self_draft, training
from outsize.runtime import shared_budget
from outsize.training.job import Job


def shrink(monkeypatch):
    monkeypatch.setattr(arena, "GRANULE", 4096)
    monkeypatch.setattr(weight, "SLAB_BYTES", 12288)
    monkeypatch.setattr(in_place, "BOUNCE_BYTES", 0)
    monkeypatch.setattr(usage, "process_bytes", lambda: 0)
    for name in "RESERVE_BYTES", "THREAD_BYTES", "ADAPTER_THREAD_BYTES", "SUGGESTION_SLACK":
        monkeypatch.setattr(planner, name, 0)
    monkeypatch.setattr(shared_budget, "MODEL_BYTES", 0)
    monkeypatch.setattr(shared_budget, "KV_BYTES", 1 << 20)
    for name in "THREAD_BYTES", "PARTITION_BYTES", "TOKEN_BYTES":
        monkeypatch.setattr(training, name, 0)


def fix_rates(monkeypatch):
    monkeypatch.setattr(Job, "rates", lambda job: training.Rates(1e-3, 2e-3, 1e-3, 2e9, 1e9, 1e10))


def draft_eagerly(monkeypatch):
    monkeypatch.setattr(SpeculationCostModel, "tokens_per_second", 0.1)
    monkeypatch.setattr(SpeculationCostModel, "sequence_tokens_per_second", 0.1)
    monkeypatch.setattr(speculation, "MOST_DRAFT_TOKENS", 5)
    monkeypatch.setattr(self_draft, "LEAST_STREAMED_BYTES", 1)
