"""On a real GPU, with nothing installed that `make gpu-check` does not ask for.

With OUTSIZE_SIMULATE=1 they run on the simulated accelerator instead, which keeps them ready.
"""

import os
import random
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from support import tiny, tuning
from support.driving import greedy

import outsize
from outsize import SamplingParams
from outsize.engine.engine import Engine
from outsize.gpu import cuda
from outsize.gpu.trust import check
from outsize.ops.eager import EagerOps
from outsize.runtime.accelerator import all_cases, usual_cases
from outsize.runtime.options import Options

SIMULATED = bool(os.environ.get("OUTSIZE_SIMULATE"))
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (SIMULATED or torch.cuda.is_available()), reason="no GPU"),
]
needs_cuda = pytest.mark.skipif(SIMULATED, reason="it is about the real kernels or driver")
TOKENS = random.Random(0).choices(range(tiny.VOCAB_SIZE), k=560)
# Each format also takes the tiles of decoding and of prefill.
_TILED = [case for case in all_cases() if case.label.endswith(("aligned, 1", "aligned, 130"))]
CASES = list({(case.kernel, case.label): case for case in usual_cases() + _TILED}.values())
FAMILIES = ["qwen3", "gpt_oss", "deepseek_v3", "qwen3_5_text"]


@pytest.fixture(autouse=True)
def device(simulate, fixed_rates):
    if SIMULATED:
        simulate(delays=0)


def results(folder, requests, step_tokens=None, **options):
    with closing(Engine.open(str(folder), Options.parse(device="cuda", **options))) as engine:
        engine.scheduler.step_tokens = step_tokens or engine.scheduler.step_tokens
        made = [engine.submit(*request).result for request in requests]
        while engine.busy:
            engine.step()
    return made, engine.runner.plan


@needs_cuda
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.kernel} {case.label}")
def test_every_kernel(case):
    device = cuda.open_device()
    assert check(device, device.kernels(), [case])[0].fault is None


@pytest.mark.parametrize("options", [{}, {"vram": "1100KiB"}], ids=["resident", "hybrid"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_close_to_transformers(family, options, save):
    model, request = tiny.random_model(family), (TOKENS[:200], greedy(0, prompt_logprobs=0))
    (result,), _ = results(save(model), [request], **options)
    ours = torch.tensor(
        [row[t].logprob for t, row in zip(TOKENS[1:], result.prompt_logprobs[1:], strict=False)]
    )
    with torch.no_grad():
        logprobs = model(torch.tensor([TOKENS[:200]])).logits[0, :-1].log_softmax(-1)
    assert (ours - logprobs[range(199), TOKENS[1:200]]).abs().median() < 0.05


@pytest.mark.parametrize("weights", ["original", "q4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_bits_in_any_batch_and_budget(family, weights, save):
    wide = {"intermediate_size": 256} if "qwen3_5" in family else {}  # So that q4 streams too.
    folder = save(tiny.random_model(family, dtype=torch.bfloat16, num_hidden_layers=4, **wide))
    params = SamplingParams(seed=1, max_tokens=8, logprobs=2, ignore_eos=True)
    requests = [(prompt, params) for prompt in (TOKENS, TOKENS[:300], TOKENS[5:9])]
    options = {"weights": weights, "placement": "gpu", "max_model_len": 640}
    expected = [results(folder, [request], **options)[0][0].outputs for request in requests]
    for varied in {}, {"step_tokens": 7}, {"vram": "900KiB"}:
        made, plan = results(folder, requests, **options | varied)
        assert [result.outputs for result in made] == expected
    assert plan.streamed or plan.spill


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe_text"])
def test_fused_kernels_have_the_bits_of_their_parts(family, save, monkeypatch):
    """A trainer, and a request under an adapter, run the parts."""
    sizes = {"hidden_size": 96, "intermediate_size": 96, "head_dim": 32}
    folder = save(tiny.random_model(family, dtype=torch.bfloat16, **sizes))
    params = SamplingParams(seed=1, max_tokens=4, logprobs=2, ignore_eos=True)
    arguments = folder, [(TOKENS, params), (TOKENS[:3], params)]
    options = {"weights": "q4", "placement": "gpu", "max_model_len": 640}
    fused = [each.outputs for each in results(*arguments, **options)[0]]
    monkeypatch.setattr(EagerOps, "fuse_for", lambda ops, _: setattr(ops, "fuses", False))
    assert [each.outputs for each in results(*arguments, **options)[0]] == fused


@pytest.mark.parametrize("family", FAMILIES)
def test_training_follows_the_cpu_and_has_the_same_bits_in_any_budget(
    family, save, plans, tmp_path
):
    folder, rows = save(tiny.random_model(family)), tuning.chats(8, longest=30)

    def run(name, **options):
        return outsize.train(folder, rows, tmp_path / name, max_steps=3, lr=1e-3, **options)

    expected, resident = run("cpu"), run("resident", device="cuda")
    for ours, theirs in zip(tuning.metrics(resident), tuning.metrics(expected), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.02)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.1)
    sliding = run("sliding", vram=plans[-1].gpu.memory // 4)
    assert tuning.signature(sliding) == tuning.signature(resident)


@needs_cuda
@pytest.mark.parametrize(
    "options", [{"portable_math": True}, {"placement": "dynamic", "vram": "1200KiB"}], ids=str
)
def test_the_other_modes_are_close(options, tiny_folder):
    requests = [(TOKENS[n:], greedy(0, prompt_logprobs=0)) for n in range(3)]
    made = [
        results(tiny_folder, requests, max_model_len=640, **given)[0] for given in ({}, options)
    ]
    ours, expected = (
        torch.tensor(
            [next(iter(row.values())).logprob for r in each for row in r.prompt_logprobs[1:]]
        )
        for each in made
    )
    assert 0 < (ours - expected).abs().mean() < 0.05


@needs_cuda
def test_the_callers_stream_and_inference_mode_change_nothing(tiny_folder):
    def logprob():
        options = {"device": "cuda", "placement": "gpu", "vram": "900KiB", "max_model_len": 640}
        with outsize.LLM(tiny_folder, **options) as llm:
            return llm.generate("Why?", greedy(logprobs=0))[0].outputs[0].cumulative_logprob

    expected = logprob()
    with torch.inference_mode(), torch.cuda.stream(stream := torch.cuda.Stream()):
        assert logprob() == expected
        assert torch.cuda.current_stream() == stream


@needs_cuda
def test_closing_gives_its_memory_back(tiny_folder):
    before = torch.cuda.memory_allocated()
    results(tiny_folder, [([5], greedy())])
    assert torch.cuda.memory_allocated() < before + (1 << 20)


@needs_cuda
@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="PyTorch lacks NCCL")
def test_nccl_connects_sends_in_stream_order_and_aborts():
    command = sys.executable, "-m", "support.one_rank"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=75, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]
