"""Reinforcement learning on Ray actors: no bit depends on who did what."""

import itertools
import os
import random
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from support import on_ray, tiny, tuning
from support.marks import thorough
from support.rewarding import PROMPTS, STEPS, failing_later, signature, varied

import outsize
from outsize.reinforcement.distributed.split import Split, step_seconds

pytestmark = pytest.mark.usefixtures("fixed_rates")


@pytest.fixture(scope="module")
def address():
    with on_ray.cluster(3) as address:
        yield address


def weights(out):
    (path,) = out.glob("*.safetensors")
    return load_file(path)


def assert_learns_alike(ours, alone):
    """A process alone sums the gradients in another order."""
    for mine, theirs in zip(tuning.records(ours), tuning.records(alone), strict=True):
        assert mine.get("logprob_gap", 0) == 0
        for name in theirs.keys() - {
            "seconds",
            "sampling_seconds",
            "io_wait_seconds",
            "bytes_written",
        }:
            assert mine[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-6), name
    torch.testing.assert_close(weights(ours), weights(alone), atol=2e-4, rtol=0)


def test_workers_learn_as_one_process_does_though_one_dies(tiny_folder, tmp_path, monkeypatch):
    """On a Ray that the run starts."""
    for name, value in on_ray.environment().items():
        monkeypatch.setenv(name, value)
    options = STEPS | {"lora_rank": 4, "eval_data": PROMPTS[:2]}

    def varied(completion_ids, trainer_state):
        if trainer_state.global_step == 1 and os.getpid() != leader and not mark.exists():
            mark.touch()
            os._exit(1)
        return [sum(ids) % 11 for ids in completion_ids]

    leader, mark = os.getpid(), tmp_path / "died"
    run = partial(outsize.rl, tiny_folder, PROMPTS, varied, **options)
    assert_learns_alike(out := run(tmp_path / "out", workers=2), run(tmp_path / "alone"))
    assert mark.exists()
    sent = [step["weights_sent"] for step in tuning.metrics(out)]
    assert sent[0] == 0 < sent[1]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        thorough("qwen3_moe", {"beta": 0.5, "num_iterations": 2, "loss": "grpo", "lr": 1e-3}),
        thorough("qwen3_5_text", {"lora_rank": 4, "optimizer": "adamw8bit"}),
    ],
)
def test_the_bits_are_those_of_any_other_split(family, options, address, save, tmp_path):
    folder = save(tiny.random_model(family))
    run = partial(outsize.rl, folder, PROMPTS, **STEPS | options)
    on_workers = partial(run, ray_address=address, threads=1, ram="4GiB")
    expected = signature(one := on_workers(varied, tmp_path / "one", workers=1))
    assert signature(on_workers(varied, tmp_path / "fixed", workers=3, samplers=2)) == expected
    assert_learns_alike(one, run(varied, tmp_path / "alone"))

    failing = partial(failing_later)
    failing.__name__ = "varied"
    with pytest.raises(outsize.OutsizeError, match="On a worker: The reward varied"):
        on_workers(failing, tmp_path / "resumed", workers=2)
    assert signature(on_workers(varied, tmp_path / "resumed", workers=3)) == expected


@pytest.mark.thorough
def test_steps_with_nothing_to_learn_send_nothing(tiny_folder, address, tmp_path):
    options = STEPS | {"workers": 2, "ray_address": address, "threads": 1, "ram": "4GiB"}
    out = outsize.rl(tiny_folder, PROMPTS, "regex:never said", tmp_path / "out", **options)
    figures = [
        (x["weights_sent"], x["trained_tokens"], x["logprob_gap"]) for x in tuning.metrics(out)
    ]
    assert figures == [(0, 0, 0)] * 3


def test_a_step_is_replayed_under_a_split():
    lengths, training = [[10, 4], [2, 2], [6, 6]], [3, 3, 3]
    # They end after 10, 2 and 6 steps. A second worker trains on each as it comes.
    assert step_seconds(lengths, training, (1, 0), 1, 2) == 13
    assert step_seconds(lengths, training, (1, 0), 1, 1) == 19
    assert step_seconds(lengths, training, (0, 1), 1, 1) == 30 + 9


def test_workers_move_when_the_phases_change_but_not_for_noise():
    split, rng, seen = Split(4), random.Random(0), []
    for is_bound_by_arithmetic in [False] * 30 + [True] * 30:
        lengths = [[int(rng.lognormvariate(4, 0.8)) + 1] * 4 for _ in range(16)]
        steps = {4: 0.04, 64: 0.64} if is_bound_by_arithmetic else {4: 0.04, 64: 0.041}
        split.observe(lengths, [0.02 * each[0] for each in lengths], steps)
        seen.append(split.samplers)
    assert max(seen[5:30]) <= 2
    assert min(seen[35:]) >= 3
    assert sum(a != b for a, b in itertools.pairwise(seen)) <= 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samplers": 1}, "--samplers needs --workers"),
        ({"workers": 2, "samplers": 2}, "one is left to train"),
        ({"workers": 2, "parallel": "data"}, "Choose Ray or torchrun"),
    ],
)
def test_options_that_do_not_go_together(options, message, tmp_path):
    with pytest.raises(outsize.OutsizeError, match=message):
        outsize.rl("model", PROMPTS, varied, tmp_path, **options)
