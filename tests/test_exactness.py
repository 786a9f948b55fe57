"""Tokens and log-probabilities are the same bits, however they come to be computed."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from support import tiny
from support.bench import ISAS

from outsize import SamplingParams
from outsize.engine.engine import Engine
from outsize.models.families import FAMILIES
from outsize.runtime.options import Options
from outsize.sizes import KIB

CONTEXT = 320


def random_requests(rng):
    """Prompts that share beginnings, and reach across pages and attention's segments."""
    stems = [rng.choices(range(tiny.VOCAB_SIZE), k=290) for _ in range(2)]
    requests = []
    for length in 1, 16, 33, rng.randrange(250, 290), *rng.sample(range(40, 200), 4):
        prompt = rng.choice(stems)[:length] + rng.choices(range(200), k=rng.randrange(3))
        params = SamplingParams(
            n=rng.choice([1, 1, 3]),
            temperature=rng.choice([0, 0.8, 1.5]),
            top_k=rng.choice([0, 20]),
            top_p=rng.choice([1, 0.9]),
            repetition_penalty=rng.choice([1, 1.2]),
            seed=rng.getrandbits(32),
            max_tokens=rng.randrange(1, 28),
            logprobs=3,
            prompt_logprobs=rng.choice([None, None, 1]),
        )
        requests.append((prompt, params))
    return requests


def outcome(request):
    return replace(request.result, request_id="", num_cached_tokens=0)


def alone(folder, options, prompt, params):
    with closing(
        Engine.open(str(folder), Options.parse(threads=1, speculation="off", **options))
    ) as engine:
        request = engine.submit(prompt, params)
        while engine.busy:
            engine.step()
        return outcome(request)


def jumbled(engine, requests, rng, seen):
    """Requests arrive at random steps of random sizes, among others that are cancelled."""
    engine.pace.target = rng.choice([None, 1e-3])
    queue, submitted = rng.sample(list(enumerate(requests)), len(requests)), {}
    while queue or engine.busy:
        while queue and rng.random() < 0.6:
            number, (prompt, params) = queue.pop()
            submitted[number] = engine.submit(prompt, params, priority=rng.randint(-1, 1))
        intruder = engine.submit(*rng.choice(requests)) if rng.random() < 0.1 else None
        engine.scheduler.step_tokens = rng.randint(1, engine.runner.plan.step_tokens)
        engine.step()
        seen["batched"] += len(engine.scheduler.running) > 1
        if intruder:
            engine.cancel(intruder)
    seen["cached"] += sum(request.result.num_cached_tokens for request in submitted.values())
    return [outcome(submitted[number]) for number in range(len(requests))]


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("seed", range(14))
def test_same_bits(seed, save, monkeypatch):
    rng, family = random.Random(seed), list(FAMILIES)[seed % len(FAMILIES)]
    model = tiny.random_model(
        family,
        seed,
        rng.choice([torch.float32, torch.float16, torch.bfloat16]),
        num_hidden_layers=5,
        **({} if family in tiny.MIXTURES else {"intermediate_size": 184}),
        tie_word_embeddings=rng.random() < 0.5,
        **({"sliding_window": 37} if family == "mistral" else {}),
    )
    folder, requests, seen = save(model), random_requests(rng), Counter()
    options = {
        "weights": ["original", "q8", "q4"][(seed + seed // len(FAMILIES)) % 3],
        "kv_cache": (kv_cache := rng.choice(["f16", "f32"])),
        "max_model_len": CONTEXT,
    }
    expected = [alone(folder, options, *request) for request in requests]

    tight = {"f16": 600 * KIB, "f32": 800 * KIB}[kv_cache]
    budgets = [tight, None, rng.randrange(tight, 3 * tight), tight]
    for turn, ram in enumerate(budgets, seed // 3):
        monkeypatch.setenv("OUTSIZE_ISA", ISAS[turn % len(ISAS)])
        varied = {"ram": ram, "threads": rng.randint(1, 5), "prompt_cache": rng.random() < 0.6}
        with closing(Engine.open(str(folder), Options.parse(**varied, **options))) as engine:
            assert jumbled(engine, requests, rng, seen) == expected
            store = engine.runner.store
            seen["streamed"] += (
                store.experts.misses if family in tiny.MIXTURES else store.streamed_bytes
            )
    assert all(seen[event] for event in ("batched", "cached", "streamed")), seen
