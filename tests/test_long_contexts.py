"""Contexts whose keys and values do not fit in memory."""

import errno
import os
import random
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from support import tiny
from support.driving import greedy, ids, prompt_logprobs
from support.marks import thorough

from outsize import LLM, OutsizeError, SamplingParams, _native
from outsize.engine.engine import Engine
from outsize.memory.arena import footprint
from outsize.runtime.options import Options

PROMPT = random.Random(0).choices(range(tiny.VOCAB_SIZE), k=1270)
RAM = "900KiB"

pytestmark = pytest.mark.usefixtures("miniature")


@pytest.fixture
def folder(save):
    return save(tiny.random_model(max_position_embeddings=2048))


def opened(folder, **options):
    return closing(Engine.open(str(folder), Options.parse(**options)))


def answer(engine, *prompts, params=None):
    params = params or greedy(24, ignore_eos=True, logprobs=1)
    requests, store = [engine.submit(prompt, params) for prompt in prompts], engine.runner.store
    while engine.busy:
        engine.step()
        held = footprint(store.weights.pinned_bytes) + store.kv.size + store.workspace.size
        assert held + (store.spilled.size if store.spilled else 0) <= store.pool.capacity
    return [request.result for request in requests]


def outputs(results):
    return [result.outputs for result in results]


@pytest.mark.parametrize(
    ("family", "config", "kv_cache"),
    [
        thorough("llama", {}, "f16"),
        thorough("llama", {"head_dim": 40, "num_attention_heads": 4}, "q8"),
        thorough("mistral", {"sliding_window": 900}, "f32"),
        ("gpt_oss", {}, "f16"),
        thorough("deepseek_v3", {}, "f16"),
    ],
)
def test_the_same_bits_as_with_no_budget(save, family, config, kv_cache):
    folder = save(tiny.random_model(family, max_position_embeddings=2048, **config))
    prompts = PROMPT, PROMPT[:40], PROMPT[:1100] + PROMPT[:70]
    params = SamplingParams(n=2, seed=1, max_tokens=20, logprobs=1, ignore_eos=True)
    with opened(folder, kv_cache=kv_cache) as engine:
        expected = outputs(answer(engine, *prompts, params=params))
        assert engine.runner.plan.spill is None
    with opened(folder, kv_cache=kv_cache, ram=RAM) as engine:
        assert outputs(answer(engine, *prompts, params=params)) == expected
        assert engine.runner.plan.max_model_len == 2048
        assert engine.runner.store.spilled.read_bytes > 0


def test_a_spilled_page_is_copied_though_its_group_has_fewer_layers(save):
    """The draft's layer joins the short window's group, and so pages have room for two."""
    shape = {"max_position_embeddings": 2048, "num_hidden_layers": 2}
    folder, params = save(tiny.random_model("gpt_oss", **shape)), greedy(3, n=2, logprobs=1)
    draft = save(tiny.random_model("mistral", **shape | {"num_hidden_layers": 1}, sliding_window=9))
    with opened(folder) as engine:
        expected = outputs(answer(engine, PROMPT[:900], params=params))
    with opened(folder, ram="1100KiB", draft=draft) as engine:
        assert outputs(answer(engine, PROMPT[:900], params=params)) == expected
        assert engine.runner.store.spilled.read_bytes > 0


def test_the_next_turn_reuses_the_pages_on_the_drive(folder):
    with opened(folder, ram=RAM) as engine:
        (first,) = answer(engine, PROMPT)
        (second,) = answer(engine, PROMPT)
    assert second.num_cached_tokens == len(PROMPT) // 16 * 16
    assert replace(second, request_id=first.request_id, num_cached_tokens=0) == first


@pytest.mark.parametrize(
    "budgets", [(RAM, RAM), thorough((RAM, None)), thorough((None, RAM))], ids=str
)
def test_the_prompt_cache_keeps_them_across_a_restart(folder, budgets):
    results = []
    for ram in budgets:
        with opened(folder, ram=ram, prompt_cache=True) as engine:
            results += answer(engine, PROMPT)
    assert results[1].num_cached_tokens == len(PROMPT) // 16 * 16
    assert results[1].outputs == results[0].outputs


@pytest.mark.thorough
def test_a_step_reads_each_page_once_and_a_window_spares_the_rest(save):
    def pages_read(window):
        model = tiny.random_model("mistral", max_position_embeddings=2048, sliding_window=window)
        with opened(save(model), ram="600KiB", speculation="off") as engine:
            request, spilled = engine.submit(PROMPT, greedy(3)), engine.runner.store.spilled
            while not request.result.outputs[0].token_ids:
                engine.step()
            before = spilled.read_bytes
            engine.step()
            return (spilled.read_bytes - before) / (3 * 4096), spilled.resident_pages

    read, resident = pages_read(None)
    assert read == 80 - resident
    assert pages_read(700)[0] == 45 < read


def test_the_context_is_limited_by_the_room_on_the_drive(folder, monkeypatch, cache_dir):
    def context(**options):
        with opened(folder, **options) as engine:
            return engine.runner.plan.max_model_len

    assert context(ram=RAM) == 2048
    assert not list(cache_dir.glob(".outsize*"))
    in_memory = context(ram=RAM, disk="64KiB")
    assert in_memory < context(ram=RAM, disk="1MiB") < 2048
    with pytest.raises(OutsizeError, match="smallest budget"):
        context(ram=RAM, disk="1MiB", max_model_len=2048)
    monkeypatch.setattr(_native, "is_memory_backed", lambda path: True)
    assert context(ram="1200KiB") < 2048


@pytest.mark.parametrize(
    ("fault", "complaint"), [("full", "No space left"), ("flipped", "did not come back whole")]
)
def test_a_fault_of_the_drive_is_an_error_and_the_next_request_works(
    folder, fault, complaint, monkeypatch
):
    def faulty(descriptor, data, offset):
        if fault == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        data[9] ^= 1
        count = write(descriptor, data, offset)
        data[9] ^= 1
        return count

    write = os.pwrite
    with LLM(folder, ram=RAM) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", lambda d, data, at: faulty(d, data.cast("B"), at))
            with pytest.raises(OutsizeError, match=complaint):
                llm.generate(ids(PROMPT), greedy())
        (result,) = llm.generate(ids(PROMPT), greedy())
    with LLM(folder) as llm:
        assert result.outputs == llm.generate(ids(PROMPT), greedy())[0].outputs


def test_q8_keys_and_values_lose_little_and_take_about_half(save):
    folder = save(tiny.random_model(head_dim=64, num_attention_heads=3, num_key_value_heads=3))
    logprobs, sizes = [], []
    for kv_cache in "f16", "q8":
        with LLM(folder, kv_cache=kv_cache) as llm:
            logprobs.append(prompt_logprobs(llm, PROMPT[:100], tiny.VOCAB_SIZE))
        with opened(folder, kv_cache=kv_cache) as engine:
            sizes.append(engine.runner.plan.kv_page)
    assert 0 < torch.kl_div(logprobs[1], logprobs[0], log_target=True).sum(-1).mean() < 2e-3
    assert sizes[1] <= 9 / 16 * sizes[0] + 8192  # Pages are padded.
