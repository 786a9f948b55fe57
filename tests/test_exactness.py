"""Tokens and log-probabilities are the same bits, however they come to be computed."""

import random
from collections import Counter
from contextlib import closing

import pytest
import torch
from support import tiny
from support.bench import ISAS
from support.driving import smallest_budget
from support.jumbling import alone, jumbled, random_requests, repetitive

from outsize import LLM
from outsize.checkpoint.cache import Cache
from outsize.engine.engine import Engine
from outsize.models.families import FAMILIES
from outsize.planning import self_draft
from outsize.runtime.options import Options
from outsize.system.sizes import KIB

CONTEXT = 640
# tests/test_recurrent.py has the others.
LATER = ["gemma3_text", "glm4_moe", "phi3"]
PAGED = [name for name in FAMILIES if name not in LATER and name not in tiny.WITH_STATES] + LATER


@pytest.mark.usefixtures("miniature", "eager")
@pytest.mark.thorough  # tests/test_combinations.py is the quicker test of the same.
@pytest.mark.parametrize("seed", range(len(PAGED)))
def test_same_bits(seed, save, monkeypatch, cache_dir):
    monkeypatch.setattr(self_draft, "LEAST_GAIN", 0)
    rng, family = random.Random(seed), PAGED[seed]
    weights = ["original", "original", "q8", "q4"][seed % 4]
    dtype = [torch.bfloat16, torch.float32, torch.float16, torch.bfloat16][seed % 4]
    model = tiny.random_model(
        family,
        seed,
        dtype,
        num_hidden_layers=5,
        **({} if family in tiny.MIXTURES else {"intermediate_size": 184}),
        tie_word_embeddings=rng.random() < 0.5,
        **({"sliding_window": 37} if family == "mistral" else {}),
    )
    folder, requests, seen = save(model), random_requests(rng), Counter()
    kv_cache = ["f16", "f32", "q8"][seed % 3]
    options = {"weights": weights, "kv_cache": kv_cache, "max_model_len": CONTEXT}
    expected = [alone(folder, options, *each) for each in (*requests, *map(repetitive, (0, 0.9)))]

    tight = smallest_budget(lambda ram: LLM(folder, ram=ram, **options)) + 80 * KIB
    draft = save(tiny.random_model(num_hidden_layers=1))
    settings = [
        {"ram": rng.choice([None, max(2 * tight, 1536 * KIB)]), "draft": draft},
        {"ram": tight},
        {"ram": max(tight, rng.randrange(1200, 1300) * KIB), "compression": "off"},
    ]
    for turn, varied in enumerate(settings, seed // 3):
        monkeypatch.setenv("OUTSIZE_ISA", ISAS[turn % len(ISAS)])
        varied |= {"threads": rng.randint(1, 5), "prompt_cache": rng.random() < 0.6}
        with closing(Engine.open(str(folder), Options.parse(**varied, **options))) as engine:
            drafted = seen["drafted"]
            assert jumbled(engine, requests, rng, seen) == expected
            store = engine.runner.store
            seen["streamed"] += store.experts.misses + store.weights.streamed_bytes
            seen["evicted"] += store.experts.misses
            seen["spilled"] += store.spilled.read_bytes if store.spilled else 0
            kind = "self" if engine.runner.has_self_draft else "model"
            seen[kind if seen["drafted"] > drafted else "lookup"] += (
                engine.speculator.draft_tokens.total()
            )
    seen["compressed"] = any(
        entry.precision == "compressed" for entry in Cache(cache_dir).entries()
    )
    events = ["batched", "cached", "streamed", "lookup", "model"]
    # Mistral's layers all free what their window has left, and Gemma 4's share a few small caches.
    events += ["spilled"] * (family not in ("mistral", "gemma4_text"))
    events += ["evicted"] * (family in tiny.MIXTURES) + ["compressed"] * (seed % 4 == 0)
    events += ["self"] * (seed % 4 == 1 and family not in tiny.MIXTURES)
    assert all(seen[event] for event in events), seen
