"""What a step asks of a GPU: its launches, its waits, and the variants of its kernels."""

from contextlib import closing, contextmanager

import pytest
import torch
from support import tiny
from support.driving import greedy
from support.launching import Launches
from support.marks import thorough
from support.replies import TOKENS, replies

from outsize import SamplingParams
from outsize.engine.engine import Engine
from outsize.runtime.options import Options
from outsize.system.sizes import KIB

ON_GPU = {"device": "cuda", "placement": "gpu", "speculation": "off", "max_model_len": 640}
# In whole groups of 32 columns, as real models' are.
WIDTHS = "hidden", "intermediate", "moe_intermediate", "shared_expert_intermediate"
SHAPE = {f"{name}_size": 96 for name in WIDTHS} | {"head_dim": 32, "linear_value_head_dim": 32}


@contextmanager
def decoding(folder, params, sequences=1, **options):
    """An engine whose next step is a replay."""
    with closing(Engine.open(str(folder), Options.parse(**ON_GPU | options))) as engine:
        for number in range(sequences):
            engine.submit([number + 1], params)
        for _ in range(3):
            engine.step()
        yield engine


@pytest.mark.parametrize(
    ("family", "weights", "sequences", "most"),
    [
        ("qwen3", "q4", 1, 8),
        ("qwen3_moe", "q4", 4, 12),
        thorough("llama", "original", 4, 8),
        thorough("qwen3_moe", "original", 1, 11),
        thorough("gpt_oss", "q8", 4, 12),
        thorough("glm4_moe", "q8", 4, 16),
        thorough("qwen3_5_moe_text", "q8", 1, 19),
    ],
)
def test_a_decoding_layer_takes_few_launches(family, weights, sequences, most, save, simulate):
    counts = []
    for layers in 2, 4:
        folder = save(tiny.random_model(family, num_hidden_layers=layers, **SHAPE))
        simulate(delays=0).implementation = launches = Launches()
        with decoding(folder, greedy(9, ignore_eos=True), sequences, weights=weights) as engine:
            launches.clear()
            engine.step()
            counts.append(len(launches))
    assert 0 < (counts[1] - counts[0]) / 2 <= most, " ".join(each.kernel for each in launches)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", thorough("qwen3_5_moe_text")])
def test_a_resident_step_is_one_replay_and_one_wait(family, save, simulate):
    folder, device = save(tiny.random_model(family)), simulate(delays=0)
    params = SamplingParams(top_p=0.9, top_k=20, seed=1, max_tokens=9, ignore_eos=True)
    with decoding(folder, params, 3) as engine:
        device.waits = device.replays = 0
        assert len(engine.step()) == 3
        assert (device.replays, device.waits) == (1, 1)


def test_batches_share_a_few_graphs(tiny_folder, simulate, monkeypatch):
    prompts = [TOKENS[n : n + 3] for n in range(8)]

    def outputs(**options):
        with closing(Engine.open(str(tiny_folder), Options.parse(**options))) as engine:
            lengths = range(4, 28, 3)  # So the batch has every size for three steps.
            params = [greedy(length, ignore_eos=True, logprobs=1) for length in lengths]
            results = [engine.submit(*each).result for each in zip(prompts, params, strict=True)]
            while engine.busy:
                engine.step()
        return [result.outputs for result in results]

    device, recorded = simulate(), []
    record = device.record
    monkeypatch.setattr(device, "record", lambda work: recorded.append(work) or record(work))
    assert outputs(**ON_GPU) == outputs(device="cpu")
    assert len(recorded) == 4  # Of 8, 4, 2 and 1.


@pytest.mark.parametrize("placement", ["gpu", thorough("hybrid"), thorough("dynamic")])
def test_a_mixture_with_missing_experts_is_replayed_around_them(placement, save, simulate):
    folder, device = save(tiny.random_model("olmoe")), simulate()
    options = ON_GPU | {"placement": placement, "vram": 900 * KIB, "max_model_len": 64}
    results, engine = replies(folder, [TOKENS[:9], TOKENS[9:12]], **options)
    plan = engine.runner.plan
    assert plan.cached_experts < plan.experts or plan.cpu.weights
    assert device.replays > 0
    assert results == replies(folder, [TOKENS[:9], TOKENS[9:12]], max_model_len=64)[0]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_moe_text", {"weights": "q8"}),
        thorough("llama", {"vram": "900KiB"}),
        thorough("llama", {"vram": "900KiB", "placement": "hybrid"}),
        thorough("gpt_oss", {"kv_cache": "q8"}),
        thorough("deepseek_v3", {"vram": "1100KiB"}),
        thorough("gemma3_text", {"weights": "q4"}),
    ],
)
def test_the_check_at_the_start_runs_every_variant_that_is_then_used(
    family, options, save, simulate, caplog
):
    folder = save(tiny.random_model(family, dtype=torch.bfloat16))
    simulate(checked=True, delays=0).implementation = launches = Launches()
    with closing(Engine.open(str(folder), Options.parse(**ON_GPU | options))) as engine:
        checked = set(launches)
        for length, limits in (300, {"top_p": 0.9}), (70, {"top_k": 5}), (20, {}), (2, {}):
            engine.submit(TOKENS[-length:], SamplingParams(max_tokens=3, **limits))
            while engine.busy:
                engine.step()
    assert "stands in" not in caplog.text
    assert set(launches) - checked == set()
