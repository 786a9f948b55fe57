"""Pipeline and data parallel on simulated GPUs, which trade tensors without going through RAM."""

import random
import signal
from dataclasses import replace

import pytest
from support import ranked, rewarding, tiny, tuning
from support.driving import greedy
from support.jumbling import alone, random_requests, repetitive
from support.marks import thorough

from outsize.errors import RankError
from outsize.system.sizes import KIB

pytestmark = pytest.mark.usefixtures("miniature", "fixed_rates")
PIPELINE = {"parallel": "pipeline", "device": "cuda"}
ROWS = tuning.chats(9)  # The last batch has one row, so some ranks have none.
SHORT_ROWS = tuning.chats(9, longest=8)
STEPS = {"batch_size": 4, "max_steps": 3, "lr": 1e-3, "max_grad_norm": 0.5}
DATA = {"parallel": "data", "device": "cuda"}


@pytest.mark.parametrize(
    ("size", "nccl", "options"),
    [
        (2, "blocking", {}),
        thorough(2, "queued", {}),
        thorough(3, "queued", {}),
        thorough(3, "blocking", {"prompt_cache": True}),
        thorough(4, "blocking", {}),
    ],
    ids=str,
)
def test_a_full_pipeline_keeps_hidden_states_on_its_gpus(size, nccl, options, save):
    folder, plain = save(tiny.random_model(num_hidden_layers=4)), {"max_model_len": 640}
    requests = [*random_requests(random.Random(size))[:3], ([9] * 150, greedy(9))]
    requests = [(prompt, replace(params, n=1)) for prompt, params in requests]  # Forks use the bus.
    expected = [alone(folder, plain, *each) for each in (*requests, *map(repetitive, (0, 0.9)))]
    each = [(ranked.generate, folder, plain | PIPELINE | options, requests)] * size

    results, traffic = zip(
        *ranked.all_succeed(ranked.metered, *each, SIMULATED_NCCL=nccl), strict=True
    )

    found, seen = results[0]
    assert found == expected
    assert seen[size], "a step is under way on every rank"
    assert all(own["exchanges"] and not own["gloo"] for own in traffic)
    assert options or not any(own["downloaded"] for own in traffic[1:])


@pytest.mark.parametrize(
    ("devices", "shared_gpu"),
    [(("cuda", "cuda"), ""), thorough(("cuda", "cuda"), "one"), (("cuda", "cpu", "cuda"), "")],
    ids=str,
)
def test_a_pipeline_goes_through_ram_only_if_it_must(devices, shared_gpu, save):
    folder, params = save(tiny.random_model(num_hidden_layers=4)), greedy(1)
    each = [(ranked.complete, folder, PIPELINE | {"device": d}, [None], params) for d in devices]

    (found, first), *_ = ranked.all_succeed(ranked.metered, *each, SIMULATED_GPU=shared_gpu)

    assert found == [alone(folder, {}, [3] * 20, params)]
    if shared_gpu or "cpu" in devices:
        assert (first["exchanges"], first["gloo"]) == (0, 20 * 4 * tiny.SHAPE["hidden_size"])
    else:  # Only the token and its log-probability come down.
        assert (first["gloo"], first["downloaded"]) == (0, 8)


def test_rank_0_takes_steps_back_before_it_waits_for_the_others(save):
    folder = save(tiny.random_model(num_hidden_layers=4))
    each = [(folder, PIPELINE | {"prompt_cache": True})] * 2
    first, again = ranked.succeed(ranked.restoring, *each, SIMULATED_NCCL="blocking")
    assert (again.outputs, again.num_cached_tokens) == (first.outputs, 32)


def both_ways(verb, given, out, options, **variables):
    """Each rank's traffic with a GPU of its own. It also runs on a shared one, and so in RAM."""
    for name, shared_gpu in ("ram", "one"), ("direct", ""):
        each = [(ranked.learn, verb, (*given, out / name), DATA | own) for own in options]
        results = ranked.all_succeed(ranked.metered, *each, SIMULATED_GPU=shared_gpu, **variables)
        assert all(bool(seen["exchanges"]) != bool(shared_gpu) for _, seen in results)
    return [seen for _, seen in results]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("size", "nccl", "family", "config", "options"),
    [
        (3, "queued", "qwen3_moe", {"tie_word_embeddings": True}, {}),
        thorough(3, "blocking", "llama", {"tie_word_embeddings": True}, {}),
        thorough(2, "queued", "inkling2_loop_text", {}, {}),
        thorough(2, "blocking", "qwen3", {}, {"lora_rank": 4}),
    ],
    ids=str,
)
def test_gradients_and_weights_stay_on_the_gpus(
    size, nccl, family, config, options, save, tmp_path
):
    given = save(tiny.random_model(family, **config)), ROWS
    options = [STEPS | options | {"save_steps": 0}] * size

    traffic = both_ways("train", given, tmp_path, options, SIMULATED_NCCL=nccl)

    assert tuning.signature(tmp_path / "direct") == tuning.signature(tmp_path / "ram")
    assert not any(own["gloo"] for own in traffic)
    # A rank brings down its own share of the sums, for its optimiser, and little else.
    whole = sum(own["trained"] for own in traffic) / size * STEPS["max_steps"]
    assert all(own["downloaded"] < 1.25 * whole / size for own in traffic[1:])


@pytest.mark.thorough
@pytest.mark.parametrize(
    "tight",
    [thorough({"vram": 1600 * KIB}), {"vram": 3000 * KIB, "ram": 1000 * KIB}],
    ids=str,
)
def test_slabs_that_leave_any_gpu_go_through_ram(tight, save, tmp_path):
    given = save(tiny.random_model("qwen3_moe", tie_word_embeddings=True)), SHORT_ROWS
    options = STEPS | {"save_steps": 0}
    traffic = both_ways("train", given, tmp_path, [options | tight, options])
    assert tuning.signature(tmp_path / "direct") == tuning.signature(tmp_path / "ram")
    assert all(0 < own["gloo"] < 0.95 * own["trained"] * STEPS["max_steps"] for own in traffic)


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, {"vram": 2600 * KIB}], ids=str)
def test_rollouts_use_the_weights_that_came_directly(options, save, tmp_path):
    given = save(tiny.random_model("qwen3_moe")), rewarding.PROMPTS, rewarding.varied
    both_ways("rl", given, tmp_path, [rewarding.STEPS | {"max_steps": 2} | options] * 2)
    assert rewarding.signature(tmp_path / "direct") == rewarding.signature(tmp_path / "ram")
    assert {step["logprob_gap"] for step in tuning.metrics(tmp_path / "direct")} == {0}


@pytest.mark.thorough
@pytest.mark.parametrize("ram", [None, 700 * KIB])
def test_a_lost_gpu_ends_the_run_and_its_checkpoint_has_every_update(ram, tiny_folder, tmp_path):
    def work(name):
        options = STEPS | DATA | {"save_steps": 1, "ram": ram}
        return "train", (tiny_folder, ROWS, tmp_path / name), options

    first, _ = ranked.outcomes(ranked.learn, work("out"), (*work("out"), (signal.SIGKILL, 2)))
    assert isinstance(first, RankError)
    assert "Rank 1 has died" in str(first)
    assert len(tuning.metrics(tmp_path / "out")) == 2

    for name in "out", "unbroken":
        ranked.succeed(ranked.learn, work(name), work(name))
    assert tuning.signature(tmp_path / "out") == tuning.signature(tmp_path / "unbroken")
