"""Images on a simulated accelerator, whose kernels are the CPU's: the bits must be too."""

import re
from functools import partial
from unittest import mock

import pytest
from support import tuning, vision
from support.driving import greedy
from support.images import asking
from support.marks import thorough
from support.replies import least
from support.vision import picture

import outsize
from outsize import LLM, OutsizeError
from outsize.planning import gpu
from outsize.runtime import image_memory
from outsize.runtime.vision import Vision
from outsize.system.sizes import KIB

COPYING = {"device": "cuda", "placement": "gpu"}
CHATS = [
    [asking("A text alone.")],
    [asking("Look: ", picture(50, 37, 1), "and", picture(21, 60, 2), "Why?")],
    [asking(picture(33, 33, 3), "What?")],
]


def replies(folder, **options):
    """With a step between any two stages of a tower."""
    with LLM(folder, max_model_len=640, **options) as llm:
        llm._engine.step_time.target = 1e-9
        results = llm.chat(CHATS, greedy(12, ignore_eos=True))
        plan = llm._engine.runner.plan
    return [(x.outputs[0].token_ids, x.outputs[0].cumulative_logprob) for x in results], plan


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "idefics3", "gemma4"])
def test_the_tower_borrows_the_workspace(family, simulate, tmp_path):
    vision.tiny_vlm(folder := tmp_path / "model", family)
    expected, _ = replies(folder)
    device = simulate(checked=family == "gemma3")
    assert replies(folder, **COPYING)[0] == expected
    assert device.used == 0


@pytest.mark.parametrize("placement", ["gpu", thorough("hybrid"), thorough("dynamic")])
def test_a_small_gpu_needs_memory_set_aside(placement, simulate, rates, tmp_path, monkeypatch):
    vision.tiny_vlm(folder := tmp_path / "model", "gemma3")
    expected, _ = replies(folder)
    simulate(), rates(1e9)
    vram = least("vram", folder, monkeypatch, max_model_len=640, **COPYING) + 40 * KIB
    with mock.patch.object(Vision, "find", return_value=None):
        assert least("vram", folder, monkeypatch, max_model_len=640, **COPYING) + 40 * KIB == vram
    monkeypatch.setattr(image_memory, "MIB", KIB)
    with pytest.raises(OutsizeError, match="of the GPU's memory") as refusal:
        replies(folder, vram=vram, **COPYING)
    more = int(re.search(r"--image-memory (\d+)", str(refusal.value))[1]) * KIB
    simulate(size=vram + more, seed=2)
    found, plan = replies(folder, vram=vram + more, image_memory=more, placement=placement)
    assert found == expected
    assert plan.streamed or plan.cpu


@pytest.mark.thorough
def test_training(simulate, fixed_rates, tmp_path):
    vision.tiny_vlm(folder := tmp_path / "model", "gemma3")
    rows = [{"messages": [*chat, {"role": "assistant", "content": "So."}]} for chat in CHATS]
    options = {"batch_size": 2, "max_steps": 2}
    expected = tuning.signature(outsize.train(folder, rows, tmp_path / "cpu", **options))
    simulate()
    run = partial(outsize.train, folder, rows, tmp_path / "gpu", device="cuda", **options)
    with (
        mock.patch.object(gpu, "too_small", wraps=gpu.too_small) as too_small,
        pytest.raises(OutsizeError, match="smallest budget"),
    ):
        run(vram=1)
    device = simulate(size=(vram := too_small.call_args.args[1]))
    found = run(vram=vram)
    assert tuning.signature(found) == expected
    assert device.used == 0
