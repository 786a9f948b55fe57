"""Several ranks give the bits of one process."""

import random
import shutil

import pytest
import torch
from support import families, ranked, tiny
from support.adapters import save_adapter
from support.driving import greedy, smallest_budget
from support.jumbling import alone, random_requests, repetitive
from support.marks import thorough

from outsize import LLM
from outsize.system.sizes import KIB

BIASED = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
CASES = [
    thorough("pipeline", 2, "llama", BIASED, "q8"),
    thorough("pipeline", 3, "qwen3_moe", {"mlp_only_layers": [0, 1]}, "original"),
    (
        "tensor",
        2,
        "qwen3",
        {"head_dim": 32, "num_key_value_heads": 3, "intermediate_size": 160},
        "q4",
    ),
    thorough("tensor", 3, "gpt_oss", {"dtype": torch.bfloat16}, "original"),
    thorough("pipeline", 3, "qwen3_5_text", {}, "original"),
    thorough("tensor", 2, "qwen3_5_moe_text", {}, "q8"),
    ("expert", 2, "deepseek_v3", {}, "original"),
    thorough("expert", 3, "granitemoe", families.GRANITE, "q8"),
    thorough("pipeline", 3, "gemma4_text", {}, "original"),
    thorough("pipeline", 2, "inkling2_loop_text", {}, "q8"),
]


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize(("mode", "size", "family", "config", "weights"), CASES)
def test_same_bits(mode, size, family, config, weights, save):
    """The ranks differ in threads, and so in their shares."""
    folder = save(tiny.random_model(family, num_hidden_layers=5, **config))
    options = {"weights": weights, "max_model_len": 640}
    requests = random_requests(random.Random(size))
    expected = [alone(folder, options, *each) for each in (*requests, *map(repetitive, (0, 0.9)))]
    options |= {"parallel": mode}
    each = [(folder, options | {"threads": 1 + rank % 2}, requests) for rank in range(size)]

    found, seen = ranked.succeed(ranked.generate, *each)

    assert found == expected
    with LLM(folder, weights=weights) as llm:
        assert seen["weights"] < 0.85 * llm._engine.runner.plan.weights
    assert all(seen[event] for event in ("batched", "cached", "speculated")), seen
    assert bool(seen[size]) == (mode == "pipeline"), "a step is under way on every rank"


@pytest.mark.thorough
@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize(
    ("mode", "size", "family", "shared_gpu"),
    [
        thorough("tensor", 2, "qwen3", ""),
        thorough("tensor", 3, "mixtral", "one"),
        thorough("expert", 3, "deepseek_v3", ""),
        ("expert", 2, "mixtral", "one"),
    ],
)
def test_same_bits_on_simulated_gpus(mode, size, family, shared_gpu, save):
    """Ranks that share a GPU cannot use NCCL, and trade through RAM."""
    folder, options = save(tiny.random_model(family)), {"max_model_len": 640}
    requests = random_requests(random.Random(size))[:4]
    expected = [alone(folder, options, *each) for each in (*requests, *map(repetitive, (0, 0.9)))]
    each = [(folder, options | {"parallel": mode, "device": "cuda"}, requests)] * size

    found, seen = ranked.succeed(ranked.generate, *each, SIMULATED_GPU=shared_gpu)

    assert found == expected
    assert bool(seen["direct"]) != bool(shared_gpu)


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("mode", [thorough(mode) for mode in ("pipeline", "tensor", "expert")])
def test_tight_budgets_stream_and_change_nothing(mode, save):
    family = "mixtral" if mode == "expert" else "llama"
    folder = save(tiny.random_model(family, num_hidden_layers=6, intermediate_size=184))
    options = {"max_model_len": 96}
    requests = [([n] * (30 + 5 * n), greedy(24, logprobs=1, ignore_eos=True)) for n in range(3, 9)]
    expected = [alone(folder, options, *each) for each in (*requests, *map(repetitive, (0, 0.9)))]
    least = smallest_budget(lambda ram: LLM(folder, ram=ram, **options))
    options |= {"parallel": mode, "ram": least + (800 if mode == "pipeline" else 60) * KIB}

    found, seen = ranked.succeed(ranked.generate, *[(folder, options, requests)] * 2)

    assert found == expected
    assert seen["streamed"]


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize(
    ("family", "config"),
    [
        pytest.param(*each, marks=[pytest.mark.thorough] * (n not in (1, 2, 13, 16)))
        for n, each in enumerate(families.VARIANTS)
    ],
)
def test_every_family_divides_by_rows(family, config, save):
    config = {"dtype": torch.bfloat16} | config  # Or wide rows would not fit these small slabs.
    folder, params = save(tiny.random_model(family, **config)), greedy(4, prompt_logprobs=2)
    found = ranked.succeed(ranked.complete, *[(folder, {"parallel": "tensor"}, [None], params)] * 3)
    assert found == [alone(folder, {}, [3] * 20, params)]


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize(
    "given",
    [
        {"parallel": "pipeline"},
        {"parallel": "tensor"},
        thorough({"parallel": "auto"}),
        thorough({"parallel": "pipeline", "placement": "gpu"}),
        thorough({"parallel": "tensor", "device": "cuda"}),
    ],
    ids=str,
)
def test_adapters_and_a_draft(given, save, tmp_path):
    """The GPUs are simulated, with the CPU's kernels."""
    folder = save(tiny.random_model())
    for seed, name in enumerate("ab"):
        targets = ["q_proj", "v_proj", "down_proj", "lm_head"]
        save_adapter(tiny.random_model(), tmp_path / name, seed, target_modules=targets)
    options = {"lora": {name: tmp_path / name for name in "ab"}}
    work = ["a", None, "b", "a", "b", None], greedy(12, logprobs=1)
    expected = ranked.complete(folder, options, *work)
    assert len({str(each.outputs) for each in expected}) == len(expected)
    options |= given | {"draft": save(tiny.random_model(num_hidden_layers=1))}
    assert ranked.succeed(ranked.complete, *[(folder, options, *work)] * 2) == expected


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("mode", ["pipeline", thorough("tensor")])
def test_prompts_come_back_from_disk_only_if_every_rank_has_its_part(mode, save, tmp_path):
    folder, params = save(tiny.random_model()), greedy(4, logprobs=1)
    expected = alone(folder, {}, [3] * 20, params).outputs
    options = {"parallel": mode, "prompt_cache": True}
    each = [(folder, options | {"cache_dir": tmp_path / rank}, [None], params) for rank in "01"]

    def after_restart():
        (result,) = ranked.succeed(ranked.complete, *((*own, True) for own in each))
        assert result.outputs == expected
        return result.num_cached_tokens

    assert after_restart() == 0
    shutil.rmtree(tmp_path / "1" / "prompts")
    assert (after_restart(), after_restart()) == (0, 16)


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("mode", ["tensor", thorough("pipeline")])
def test_ready_embeddings_reach_every_rank(mode, save):
    folder, params = save(model := tiny.random_model()), greedy(4, logprobs=1)
    rows = model.get_input_embeddings().weight.detach()[[7] * 9].numpy()
    each = [(folder, {"parallel": mode}, [None], params, False, rows)] * 2
    (result,) = ranked.succeed(ranked.complete, *each)
    assert result.outputs == alone(folder, {}, [3] * 5 + [7] * 9 + [3] * 6, params).outputs
