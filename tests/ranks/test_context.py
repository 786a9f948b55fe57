"""`--parallel context` gives the bits of one process, and never moves more than a ring would."""

import random
from collections import Counter
from contextlib import closing

import pytest
import torch
from support import families, ranked, tiny
from support.driving import greedy, smallest_budget
from support.jumbling import alone, outcome, random_requests, repetitive
from support.marks import thorough

from outsize import LLM
from outsize.engine.engine import Engine
from outsize.ops import context_parallel
from outsize.ops.context_parallel import Tiling
from outsize.planning.tiling import AttentionCosts, choose_tiling, tilings
from outsize.ranks.group import Ranks
from outsize.runtime.options import Options
from outsize.runtime.parallel import opening
from outsize.system.sizes import KIB

pytestmark = pytest.mark.usefixtures("miniature")
LONG = {"max_position_embeddings": 4096}


def prompts_of(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(tiny.VOCAB_SIZE), k=length) for length in lengths]


def tiled(tiling, folder, options, requests):
    """On each rank. Gives the outcomes, and what it has sent and computed."""
    found, seen, send = [], Counter(), Ranks.send
    context_parallel.CHUNK_TOKENS = 20

    def counting(ranks, x, *where):
        seen["sent"] += x.nbytes * (x.dtype == torch.float32)
        return send(ranks, x, *where)

    def choose(files, cluster):
        seen["predicted"] = sum(
            AttentionCosts.of(cluster.traces).moved_bytes(tiling, len(prompt))
            for prompt, _ in requests
        )
        Ranks.send = counting
        return tiling

    def lead(joined):
        with closing(Engine.open(str(folder), joined)) as engine:
            submitted = [engine.submit(*each) for each in requests]
            while engine.busy:
                engine.step()
            found.extend(map(outcome, submitted))
            spilled = engine.runner.store.spilled
            seen["spilled"] = spilled.read_bytes if spilled else 0

    opening._choose_tiling = choose
    ranked.lead_or_follow(str(folder), Options.parse(parallel="context", **options), lead)
    return found, seen


def on_ranks(tiling, *arguments):
    results = ranked.all_succeed(tiled, *[(tiling, *arguments)] * (tiling.rows * tiling.columns))
    return results[0][0], [seen for _, seen in results]


@pytest.mark.parametrize(
    ("tiling", "family"),
    [
        thorough(Tiling(2), "qwen3_5_text"),
        (Tiling(2, 2, 256), "gpt_oss"),
        thorough(Tiling(4), "llama"),
        thorough(Tiling(1, 2, 512), "deepseek_v3"),
        thorough(Tiling(1, 4, 256), "gemma4_text"),
        thorough(Tiling(2, 2, 256), "inkling2_loop_text"),
    ],
    ids=str,
)
def test_every_tiling_gives_the_same_bits(tiling, family, save):
    folder, options = save(tiny.random_model(family, **LONG)), {"max_model_len": 1400}
    first, second, third = prompts_of(1300, 509, 40)
    requests = [(x, greedy(6, logprobs=2)) for x in (first, second, first[:700] + third)]
    requests.append((third, greedy(2, prompt_logprobs=1)))
    found, _ = on_ranks(tiling, folder, options, requests)
    assert found == [alone(folder, options, *each) for each in requests]


@pytest.mark.thorough
@pytest.mark.parametrize("tiling", [Tiling(2), Tiling(1, 2, 256)], ids=str)
def test_spilled_pages_are_tiled_too(tiling, save):
    folder = save(tiny.random_model(num_hidden_layers=4, **LONG))
    options, params = {"max_model_len": 2048}, greedy(4, logprobs=1)
    requests = [(prompt, params) for prompt in prompts_of(1100, 800)]
    least = smallest_budget(lambda ram: LLM(folder, ram=ram, **options))
    found, seen = on_ranks(tiling, folder, options | {"ram": least + 500 * KIB}, requests)
    assert found == [alone(folder, options, *each) for each in requests]
    assert seen[0]["spilled"]


@pytest.mark.parametrize(
    "tiling", [Tiling(2), thorough(Tiling(4)), thorough(Tiling(2, 2, 512))], ids=str
)
def test_the_planner_knows_what_is_sent(tiling, save):
    folder = save(model := tiny.random_model(**LONG))
    _, seen = on_ranks(tiling, folder, {}, [(*prompts_of(1024), greedy(1))])
    sent = sum(each["sent"] for each in seen) - 4 * model.config.hidden_size  # For the head.
    predicted = seen[0]["predicted"]
    assert sent == predicted if tiling.columns == 1 else 0.7 * predicted < sent <= predicted


def test_the_chosen_tiling_never_moves_more_than_a_ring():
    rng, chosen = random.Random(0), set()
    for _ in range(400):
        ranks, tokens = rng.randint(2, 32), int(2 ** rng.uniform(6, 20))
        queries = 512 * (heads := rng.choice([8, 32, 128]))
        kv = 1024 * heads // rng.choice([1, 1, 4, 8])
        costs = AttentionCosts(queries, kv, queries + 8 * heads, queries)
        tiling = choose_tiling(
            costs, ranks, tokens, 10 ** rng.uniform(11, 15), 10 ** rng.uniform(7, 11)
        )
        assert tiling in tilings(ranks, tokens)
        for length in tokens, rng.randint(1, tokens):
            assert costs.moved_bytes(tiling, length) <= length * kv * (ranks - 1)
        chosen.add(tiling.columns)
    assert chosen > {1, 2}


@pytest.mark.parametrize("device", ["cpu", thorough("cuda")])
def test_a_jumble_of_requests(device, save):
    folder, options = save(tiny.random_model("qwen3_moe")), {"max_model_len": 640}
    requests = random_requests(random.Random(2))
    expected = [alone(folder, options, *each) for each in (*requests, *map(repetitive, (0, 0.9)))]
    options |= {"parallel": "context", "device": device}
    each = [(folder, options | {"threads": 1 + rank % 2}, requests) for rank in range(3)]
    found, seen = ranked.succeed(ranked.generate, *each, SIMULATED_NCCL="blocking")
    assert found == expected
    assert all(seen[event] for event in ("batched", "cached", "speculated")), seen


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "config"), families.VARIANTS)
def test_every_family(family, config, save):
    folder = save(tiny.random_model(family, **{"dtype": torch.bfloat16} | config))
    requests = [(prompt, greedy(3, prompt_logprobs=1)) for prompt in prompts_of(70, 33)]
    assert on_ranks(Tiling(3), folder, {}, requests)[0] == [alone(folder, {}, *x) for x in requests]
