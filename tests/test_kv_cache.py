"""Every kind of cache forks, saves and restores; windows free their pages; ready embeddings."""

import random
from contextlib import closing
from dataclasses import replace

import pytest
from support import tiny
from support.driving import flip_byte, greedy

from outsize import SamplingParams
from outsize.engine.engine import Engine
from outsize.memory.kv import UNBOUNDED, KVCache, group_windows
from outsize.ops.batch import InputEmbeddings
from outsize.runtime.options import Options

TEXT = random.Random(0).choices(range(tiny.VOCAB_SIZE), k=3000)
KINDS = {"full": "llama", "windowed": "gemma3_text", "latent": "deepseek_v3"}
KINDS["recurrent"] = "qwen3_5_text"


@pytest.fixture(params=KINDS)
def folder(request, save):
    return save(tiny.random_model(KINDS[request.param]))


def opened(folder, **options):
    return closing(Engine.open(str(folder), Options.parse(speculation="off", **options)))


def answer(engine, prompt, params, embeddings=()):
    request = engine.input_processor.prepare(prompt, params)
    request.embeddings = embeddings
    engine.add(request)
    while engine.busy:
        engine.step()
    return request.result


def test_sequences_compute_their_prompt_once(folder, monkeypatch):
    params = SamplingParams(n=4, seed=1, max_tokens=3, logprobs=1, ignore_eos=True)
    with opened(folder) as engine:
        steps, run = [], engine.runner.run
        monkeypatch.setattr(engine.runner, "run", lambda x, *a: steps.append(len(x)) or run(x, *a))
        for length in 5, 32, 33, 47:
            steps.clear()
            forked = answer(engine, prompt := TEXT[length : 2 * length], params)
            assert (sum(steps[:-2]), steps[-2:]) == (length, [4, 4])
            assert not engine.scheduler.cache.in_use
            for output in forked.outputs:  # Scored in one piece, with no cache.
                whole = answer(engine, prompt + output.token_ids, greedy(1, prompt_logprobs=0))
                pairs = zip(whole.prompt_logprobs[length:], output.logprobs, strict=True)
                for token, (scored, sampled) in zip(output.token_ids, pairs, strict=True):
                    assert scored[token].logprob == sampled[token].logprob


def test_prompts_come_back_from_disk_and_damage_costs_only_time(folder, cache_dir):
    def after_restart(prompt):
        with opened(folder, prompt_cache=True) as engine:
            result = answer(engine, prompt, greedy(4, logprobs=1))
        return result.num_cached_tokens, result.outputs

    with opened(folder) as engine:
        first, longer = (
            answer(engine, TEXT[:n], greedy(4, logprobs=1)).outputs for n in (200, 230)
        )
    assert after_restart(TEXT[:200]) == (0, first)
    assert after_restart(TEXT[:200]) == (192, first)
    assert after_restart(TEXT[:230]) == (192, longer)
    for path in cache_dir.glob("prompts/*"):
        flip_byte(path, path.stat().st_size - 1)
    cached, outputs = after_restart(TEXT[:230])
    assert cached < 224
    assert outputs == longer


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize(("family", "full_groups"), [("mistral", 0), ("gpt_oss", 1)])
def test_a_long_sequence_holds_only_what_it_can_see(family, full_groups, save):
    shape = {"num_hidden_layers": 4, "max_position_embeddings": 4096, "sliding_window": 23}
    with opened(save(tiny.random_model(family, **shape))) as engine:
        plan, request = engine.runner.plan, engine.submit(TEXT, greedy(40, ignore_eos=True))
        while len(request.result.outputs[0].token_ids) < 39:
            engine.step()
        assert engine.scheduler.cache.held_pages <= full_groups * 3040 // 16 + 3
        assert plan.kv_groups.pages_for(4096) == full_groups * 256 + 11
        assert answer(engine, TEXT[:2000], greedy(1)).num_cached_tokens == 1984


@pytest.mark.usefixtures("miniature")
def test_a_windowed_model_s_context_is_not_limited_by_memory(save):
    folder = save(tiny.random_model("mistral", max_position_embeddings=4096, sliding_window=23))
    results = []
    for budget in {}, {"ram": "400KiB"}:
        with opened(folder, **budget) as engine:
            results.append(answer(engine, TEXT[:700], greedy(20, logprobs=1, ignore_eos=True)))
            plan = engine.runner.plan
    assert (plan.max_model_len, plan.spill) == (4096, None)
    assert plan.kv_pages < 700 // 16
    assert results[0].outputs == results[1].outputs


@pytest.mark.parametrize(
    ("windowed", "full", "context", "groups"),
    [
        (29, 5, 131072, (6, 1)),
        (18, 18, 131072, (1, 1)),
        (32, 0, 32768, (1, 0)),
        (9, 3, 1024, (0, 1)),
    ],
)
def test_layers_are_grouped_by_window(windowed, full, context, groups):
    caches = [KVCache(4, 64, 1024)] * windowed + [KVCache(4, 64)] * full
    windows = group_windows(caches, context)
    assert (windows.count(1024), windows.count(UNBOUNDED)) == groups


def test_ready_embeddings_stand_for_tokens_and_are_cached_by_their_hash(save):
    model, params = tiny.random_model(), greedy(4, logprobs=1)
    table = model.get_input_embeddings().weight.detach()
    placeholders = TEXT[:20] + [0] * 30 + TEXT[50:70]
    with opened(save(model)) as engine:
        engine.scheduler.step_tokens = 24
        for start, cached in (20, 0), (20, 64), (100, 16):
            tokens = TEXT[start : start + 30]
            given = [InputEmbeddings(20, table[tokens], bytes([start]))]
            found = answer(engine, placeholders, params, given)
            assert found.num_cached_tokens == cached
            plain = replace(params, prompt_logprobs=0)
            expected = answer(engine, [*TEXT[:20], *tokens, *TEXT[50:70]], plain)
            assert found.outputs == expected.outputs
