"""Models with recurrent layers: prefix reuse, speculation, and crowds in little room."""

import random
from collections import Counter
from contextlib import closing

import pytest
from support import tiny
from support.driving import greedy, ids, smallest_budget
from support.jumbling import alone, jumbled, random_requests, repetitive
from support.marks import thorough

from outsize import LLM
from outsize.engine.engine import Engine
from outsize.planning import self_draft
from outsize.runtime.options import Options
from outsize.system.sizes import KIB

TEXT = random.Random(0).choices(range(tiny.VOCAB_SIZE), k=300)
OTHERS = ["kimi_linear", "nemotron_h", "qwen3_next", *tiny.QWEN4_TYPES]


@pytest.fixture
def family():
    return "qwen3_5_text"


@pytest.fixture
def folder(family, save):
    return save(tiny.random_model(family, num_hidden_layers=5, intermediate_size=184))


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", thorough("kimi_linear")])
def test_prefixes_are_reused_where_prompts_end_and_where_they_part(folder):
    prompts = {
        "first": (TEXT[:100], 0),
        "the same": (TEXT[:100], 96),
        "the next turn": (TEXT[:150], 96),
        "parting": (TEXT[:70] + [1] * 40, 0),
        "parting there too": (TEXT[:70] + [2] * 40, 64),
    }
    with LLM(folder) as llm:
        for name, (prompt, cached) in prompts.items():
            (result,) = llm.generate(ids(prompt), params := greedy(5, logprobs=1))
            assert result.num_cached_tokens == cached, name
            assert result.outputs == alone(folder, {}, prompt, params).outputs


def test_choices_share_their_prompt_and_a_retry_reuses_what_was_read(folder):
    with closing(Engine.open(str(folder), Options.parse())) as engine:
        engine.scheduler.step_tokens, request = 50, engine.submit(TEXT, greedy(2))
        engine.step(), engine.step()
        engine.cancel(request)
        retry, steps = engine.submit(TEXT, greedy(2, n=4)), 0
        while engine.busy:
            steps += 1
            engine.step()
        assert retry.result.num_cached_tokens == 96
        assert steps <= 8
        assert engine.scheduler.cache.held_pages == 0


@pytest.mark.usefixtures("miniature", "eager")
@pytest.mark.parametrize(
    ("seed", "family"), [thorough(*x) for x in enumerate(["qwen3_5_text"] * 8 + OTHERS)]
)
def test_same_bits(seed, folder, save, monkeypatch):
    monkeypatch.setattr(self_draft, "LEAST_GAIN", 0)
    rng, options, seen = random.Random(seed), {"max_model_len": 640}, Counter()
    requests = random_requests(rng)
    expected = [alone(folder, options, *each) for each in (*requests, *map(repetitive, (0, 0.9)))]
    tight = smallest_budget(lambda ram: LLM(folder, ram=ram, **options))
    draft = save(tiny.random_model("qwen3_5_text", num_hidden_layers=2))
    for varied in {}, {"draft": draft}, {"ram": tight}, {"ram": tight + 800 * KIB}:
        varied |= {"threads": rng.randint(1, 4), "prompt_cache": True}
        with closing(Engine.open(str(folder), Options.parse(**varied, **options))) as engine:
            assert jumbled(engine, requests, rng, seen) == expected
            assert engine.scheduler.cache.held_pages == 0
            seen += engine.speculator.draft_tokens
            seen["streamed"] += engine.runner.store.weights.streamed_bytes
    assert all(
        seen[x] for x in ("batched", "cached", "accepted", "rejected", "drafted", "streamed")
    )
