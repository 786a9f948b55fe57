"""Families with sparse attention, where their caches differ from others'."""

import random
from collections import Counter
from contextlib import closing

import pytest
import torch
from support import tiny
from support.driving import edit_json, greedy, smallest_budget
from support.jumbling import alone, jumbled, random_requests, repetitive
from support.marks import thorough

from outsize import LLM, OutsizeError, SamplingParams
from outsize.engine.engine import Engine
from outsize.formats.layouts import F16
from outsize.planning.demand import Demand, StepShape
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.system.sizes import KIB

PROMPT = random.Random(0).choices(range(tiny.VOCAB_SIZE), k=1270)
LONG = {"max_position_embeddings": 2048}


def opened(folder, **options):
    return closing(Engine.open(str(folder), Options.parse(**options)))


def answers(engine, prompts, params):
    requests = [engine.submit(prompt, params) for prompt in prompts]
    while engine.busy:
        engine.step()
    return [request.result.outputs for request in requests]


@pytest.mark.usefixtures("miniature")
def test_a_step_reads_only_the_spilled_pages_that_transformers_chooses(save):
    model = tiny.random_model("deepseek_v32", index_topk=6, num_hidden_layers=2, **LONG)
    with opened(save(model), ram="900KiB", kv_cache="f32", speculation="off") as engine:
        request, spilled = engine.submit(PROMPT, greedy(3)), engine.runner.store.spilled
        while not request.result.outputs[0].token_ids:
            engine.step()
        before = spilled.read_bytes
        engine.step()
        read, resident = spilled.read_bytes - before, spilled.resident_pages
        tokens = PROMPT + request.result.outputs[0].token_ids[:1]
    choices = []
    for layer in model.model.layers:
        layer.self_attn.indexer.register_forward_hook(lambda *call: choices.append(call[2][0, -1]))
    with torch.no_grad():
        model(torch.tensor([tokens]))
    on_drive, last = set(range(resident, len(PROMPT) // 16 + 1)), len(PROMPT) // 16
    chosen = [on_drive & {last, *(each // 16).tolist()} for each in choices]
    assert all(1 < len(pages) < len(on_drive) / 4 for pages in chosen)
    # Every key of the indexer's is read. A layer's part of a page is one block of the drive's.
    assert read == 4096 * sum(len(on_drive) + len(pages) for pages in chosen)


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize(
    ("family", "config", "kv_cache"),
    [
        thorough("deepseek_v32", {"index_topk": 150}, "f16"),
        thorough("glm_moe_dsa", {"index_topk_pattern": "FSF"}, "q8"),
        thorough("qwen4_text", {"num_hidden_layers": 2}, "f32"),
        thorough("deepseek_v4", {"dtype": torch.bfloat16}, "f16"),
    ],
)
def test_a_spilled_cache_and_the_prompt_cache_change_no_bit(save, family, config, kv_cache):
    folder = save(tiny.random_model(family, **LONG, **config))
    prompts = PROMPT, PROMPT[:40], PROMPT[:1100] + PROMPT[:70]
    params = SamplingParams(n=2, seed=1, max_tokens=20, logprobs=1, ignore_eos=True)
    with opened(folder, kv_cache=kv_cache, speculation="off") as engine:
        expected = answers(engine, prompts, params)
        assert engine.runner.plan.spill is None
    options = {"kv_cache": kv_cache, "max_model_len": 2048, "prompt_cache": True}
    tight = smallest_budget(lambda ram: LLM(folder, ram=ram, **options)) + 100 * KIB
    for restarted in False, True:
        with opened(folder, ram=tight, **options) as engine:
            assert answers(engine, prompts, params) == expected
            assert engine.runner.store.spilled.read_bytes > 0
            assert (engine.scheduler.cache.prompt_tokens["disk"] > 1000) == restarted


@pytest.mark.thorough
@pytest.mark.usefixtures("miniature", "eager")
@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next_text"])
def test_groups_and_windows_outlast_chunks_snapshots_and_rejected_drafts(family, save):
    folder = save(tiny.random_model(family, dtype=torch.bfloat16))
    rng, options, seen = random.Random(0), {"max_model_len": 640, "kv_cache": "q8"}, Counter()
    requests = random_requests(rng)
    expected = [alone(folder, options, *each) for each in (*requests, *map(repetitive, (0, 0.9)))]
    tight = smallest_budget(lambda ram: LLM(folder, ram=ram, **options)) + 80 * KIB
    draft = save(tiny.random_model(num_hidden_layers=1))
    for varied in {"draft": draft, "threads": 3}, {"ram": tight, "threads": 2}:
        with opened(folder, prompt_cache=True, **varied, **options) as engine:
            assert jumbled(engine, requests, rng, seen) == expected
            seen += engine.speculator.draft_tokens
    assert all(seen[event] for event in ("batched", "cached", "accepted", "rejected"))


def test_the_planner_counts_every_key_of_the_indexer_and_only_the_chosen_latents(save):
    folder = save(tiny.random_model("glm_moe_dsa", index_topk_pattern="FSF"))
    demand = Demand.of(ModelFiles(str(folder), Options.parse()).model, F16)
    operations, size = demand.attention(StepShape(sequences=1, tokens=1, context=499))
    assert operations == 2 * (2 * 20 * 18 * 500) + 3 * (2 * 6 * (36 + 24) * 21)
    assert size == 2 * (64 * 500) + 3 * (96 * 21)  # Rows are padded to 16 values.


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"indexer_types": ["shared", "full", "full"]}, "indexer_types"),
        ({"indexer_types": ["full", "some", "full"]}, "indexer_types"),
        ({"index_head_dim": 8}, "index_head_dim"),
        ({"index_topk": 0}, "index_topk"),
        ({"rope_interleave": False}, "rope_interleave"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave"),
    ],
)
def test_an_indexer_that_cannot_run_is_refused_by_name(save, changes, named):
    edit_json((folder := save(tiny.random_model("glm_moe_dsa"))) / "config.json", **changes)
    with pytest.raises(OutsizeError, match=named):
        LLM(folder)
