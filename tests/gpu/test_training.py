"""The trainer on a simulated accelerator, whose kernels are the CPU's: the bits must be too."""

import contextlib
import random
import re
import signal
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
import torch
from support import rewarding, tiny, tuning
from support.marks import thorough
from support.native_kernels import NativeKernels

import outsize
from outsize import OutsizeError
from outsize.kernels.types import BLOCK_TOKENS
from outsize.memory.ring import Ring
from outsize.planning import gpu, planner, training
from outsize.planning.training import Search
from outsize.planning.training_plan import ActivationPolicy
from outsize.training.trainer import Trainer

ROWS = tuning.chats(7, longest=30)
STEPS = {"batch_size": 4, "max_steps": 3, "lr": 1e-2, "eval_data": ROWS[:1]}
pytestmark = pytest.mark.usefixtures("fixed_rates")


def least(option, monkeypatch, *arguments, verb=outsize.train, **options):
    """The smallest budget, to the byte."""
    with monkeypatch.context() as patch:
        patch.setattr(
            gpu if option == "vram" else planner, "too_small", lambda _, n: OutsizeError(n)
        )
        with pytest.raises(OutsizeError) as refusal:
            verb(*arguments, **options | {option: 1})
    return int(re.match(r"\d+", str(refusal.value))[0])


def force(monkeypatch, *policy):
    """With the shortest passes."""
    monkeypatch.setattr(
        Search, "ample", lambda s: s.place(ActivationPolicy(s._needs.step.longest, *policy))
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        thorough("granite", {"lora_rank": 3, "weights": "q4", "kv_cache": "q8"}),
        thorough("qwen3", {"optimizer": "galore", "galore_update_steps": 2}),
        thorough("gpt_oss", {}),
        thorough("deepseek_v3", {"kv_cache": "f32"}),
    ],
)
def test_the_same_bits_within_any_budgets(
    family, options, save, simulate, plans, monkeypatch, tmp_path
):
    shape = {"num_hidden_layers": 2, "tie_word_embeddings": family == "qwen3"}
    folder, options = save(tiny.random_model(family, **shape)), STEPS | options
    expected = tuning.signature(outsize.train(folder, ROWS, tmp_path / "cpu", **options))
    simulate()
    job, options = (folder, ROWS, tmp_path / "none"), options | {"device": "cuda"}
    vram = least("vram", monkeypatch, *job, **options)
    ram = least("ram", monkeypatch, *job, vram=vram, **options)
    made, take, surprises = [], Ring.take, []

    def watched(ring, item):
        """Both tiers must know what they will hold, or nothing would be prefetched."""
        if ring.upcoming != item:
            surprises.append(item)
        return take(ring, item)

    monkeypatch.setattr(Ring, "take", watched)
    for seed, varied in enumerate([{}, {"vram": vram}, {"vram": vram, "ram": ram}]):
        device = simulate(size=varied.get("vram", 1 << 26), seed=seed, delays=0.002)
        out = outsize.train(folder, ROWS, tmp_path / str(seed), **options | varied)
        assert tuning.signature(out) == expected
        assert device.used == 0
        made.append(plans[-1])
    ample, sliding, from_disk = made
    assert not ample.gpu.on_disk
    assert sliding.gpu.on_disk["weights"]
    assert sliding.gpu.passes > 1
    assert sliding.usage.held > 0 == sliding.on_disk.total()
    assert from_disk.on_disk["weights"]
    assert from_disk.usage.spilled
    assert not surprises


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3", {"beta": 0.1}), thorough("olmoe", {"lora_rank": 3}), thorough("qwen3_5_text", {})],
)
def test_rl_has_the_same_bits_too(family, options, save, simulate, monkeypatch, tmp_path):
    job = save(tiny.random_model(family, num_hidden_layers=1)), rewarding.PROMPTS, rewarding.varied
    options = options | rewarding.STEPS | {"max_steps": 2}
    expected = rewarding.signature(outsize.rl(*job, tmp_path / "cpu", **options))
    simulate()
    vram = least("vram", monkeypatch, *job, tmp_path / "none", verb=outsize.rl, **options)
    ram = least("ram", monkeypatch, *job, tmp_path / "none", verb=outsize.rl, vram=vram, **options)
    for seed, varied in enumerate([{"device": "cuda"}, {"vram": vram, "ram": ram}]):
        device = simulate(size=varied.get("vram", 1 << 26), seed=seed, delays=0.002)
        out = outsize.rl(*job, tmp_path / str(seed), **options | varied)
        assert rewarding.signature(out) == expected
        assert bool(device.replays) == (family != "olmoe" and "vram" not in varied)


def test_scores_are_the_cpus_where_inputs_could_be_prepared_ahead(save, simulate, tmp_path):
    """That takes a width of whole groups."""
    shape = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4, "head_dim": 16}
    folder, losses = save(tiny.random_model(**shape)), set()
    simulate()
    for device in "cpu", "cuda":
        options = STEPS | {"max_steps": 1, "device": device}
        out = outsize.train(folder, ROWS, tmp_path / device, **options)
        losses.add(tuning.metrics(out)[-1]["eval_loss"])
    assert len(losses) == 1


@pytest.mark.thorough
def test_a_run_that_is_cut_short_resumes_in_other_budgets(
    tiny_folder, simulate, plans, monkeypatch, tmp_path
):
    rng, step, options = random.Random(0), Trainer.step, STEPS | {"save_steps": 1}
    expected = tuning.signature(outsize.train(tiny_folder, ROWS, tmp_path / "cpu", **options))
    simulate()
    vram, left = least("vram", monkeypatch, tiny_folder, ROWS, tmp_path / "none", **options), [0]

    def interrupted(trainer, examples, loss, lr, progress):
        def counting(share):
            left[0] -= 1
            if left[0] == 0:
                signal.raise_signal(signal.SIGINT)
            progress(share)

        return step(trainer, examples, loss, lr, counting)

    monkeypatch.setattr(Trainer, "step", interrupted)
    monkeypatch.setattr(training, "step_seconds", lambda *_: rng.random())
    for turn in range(1, 20):
        left[0], device = 13 * turn, simulate(size=rng.randint(vram, 3 * vram), seed=turn)
        with contextlib.suppress(KeyboardInterrupt):
            outsize.train(tiny_folder, ROWS, tmp_path / "out", vram=device.size, **options)
            break
    assert turn > 2
    assert tuning.signature(tmp_path / "out") == expected


@pytest.mark.parametrize("stream", ["uploads", "downloads"])
def test_a_missing_wait_is_noticed(stream, tiny_folder, simulate, monkeypatch, tmp_path):
    options = {"batch_size": 1, "max_steps": 1}
    expected = tuning.signature(outsize.train(tiny_folder, ROWS, tmp_path / "cpu", **options))
    device = simulate(delays=0.2)
    vram = least("vram", monkeypatch, tiny_folder, ROWS, tmp_path / "none", **options)
    monkeypatch.setattr(getattr(device, stream), "wait_for", lambda mark: None)
    if stream == "uploads":  # Staging holds the caller back too, unless there is plenty of it.
        device.compute.add(lambda: None, 0.3)
    with contextlib.suppress(OutsizeError):  # The gradients may not be finite.
        outsize.train(tiny_folder, ROWS, tmp_path / "out", vram=vram, **options)
    assert tuning.signature(tmp_path / "out")[0] != expected[0]


def test_a_gradient_takes_in_the_same_blocks_whatever_the_passes(
    save, simulate, monkeypatch, tmp_path
):
    """The CPU's kernels would give the same bits anyway, but tensor cores would not."""
    folder, noted = save(tiny.random_model("olmoe", num_hidden_layers=1)), []
    multiply = NativeKernels.weight_gradient

    def noting(kernels, gradient, x, segments, slab, fresh):
        firsts = [n for a, b in pairwise(segments.bounds) for n in range(a, b, BLOCK_TOKENS)]
        for part in np.split(gradient.numpy(), firsts[1:]) if len(x) else ():
            noted[-1][part.shape[1], x.shape[1]].add(part.tobytes())
        multiply(kernels, gradient, x, segments, slab, fresh)

    monkeypatch.setattr(NativeKernels, "weight_gradient", noting)
    for name in "whole", "divided":
        simulate(), noted.append(defaultdict(set))
        outsize.train(folder, ROWS, tmp_path / name, device="cuda", batch_size=7)
        force(monkeypatch, 7, 1)
    assert noted[0] == noted[1]
    assert max(map(len, noted[0].values())) > 7


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_the_reference_alone_trains_a_model(family, save, simulate, tmp_path):
    folder = save(tiny.random_model(family, num_hidden_layers=1, first_k_dense_replace=0))
    options, device = {"batch_size": 2, "max_steps": 1, "kv_cache": "f32"}, simulate(delays=0)
    device.kernels = lambda *_: device.reference_kernels()
    ours, expected = (
        tuning.train_noting_gradients(folder, ROWS, tmp_path / name, device=name, **options)
        for name in ("cuda", "cpu")
    )
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-5)


def test_the_command_shows_what_is_where(tiny_folder, simulate, call, tmp_path):
    simulate()
    data = tuning.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    arguments = "train", tiny_folder, "--data", data, "--out", tmp_path / "out", "--dry-run"
    assert "smallest budget that works is --vram" in call(*arguments, "--vram", "9KiB").err
    assert "Use --placement gpu" in call(*arguments, "--placement", "hybrid").err
    shown = call(*arguments, "--placement", "gpu", "--vram", "1200KiB", "--portable-math").out
    assert re.search(r"GPU +simulated accelerator, up to .*\n +weights .* also on the GPU", shown)
