"""Several ranks train as one process does, but for the order of their gradients' sums."""

import signal

import pytest
import torch
from support import ranked, rewarding, tiny, tuning
from support.marks import thorough

import outsize
from outsize.errors import RankError, RewardError
from outsize.system.sizes import KIB

pytestmark = pytest.mark.usefixtures("miniature", "fixed_rates")
ROWS = tuning.chats(9)  # The last batch has one row, so some ranks have none.
STEPS = {"batch_size": 4, "max_steps": 5, "lr": 1e-3, "max_grad_norm": 0.5, "eval_steps": 2}
STEPS |= {"eval_data": ROWS[:3]}
DATA = {"parallel": "data"}


def assert_alike(out, expected, names=("loss", "grad_norm", "eval_loss", "trained_tokens")):
    steps = [[[m.get(n, 0) for n in names] for m in tuning.metrics(x)] for x in (out, expected)]
    torch.testing.assert_close(*map(torch.tensor, steps), rtol=1e-4, atol=1e-6)
    found, wanted = tuning.tensors(out), tuning.tensors(expected)
    assert found.keys() == wanted.keys()
    # Adam turns a gradient that is all rounding into a whole step, so a few weights stray.
    assert max((found[name] - x).abs().mean() for name, x in wanted.items()) < 2e-5
    assert not list(out.glob(".outsize-rank*"))


@pytest.mark.parametrize(
    ("size", "family", "config", "options"),
    [
        thorough(2, "llama", {"tie_word_embeddings": True}, {}),
        (3, "qwen3_moe", {}, {"ram": "tight"}),
        thorough(3, "qwen3", {}, {"lora_rank": 4}),
        thorough(2, "llama", {}, {"placement": "gpu"}),
    ],
)
def test_losses_are_those_of_one_process(size, family, config, options, save, tmp_path):
    folder, out = save(tiny.random_model(family, **config)), tmp_path / "out"
    plain = {name: x for name, x in options.items() if name not in ("ram", "placement")}
    expected = outsize.train(folder, ROWS, tmp_path / "alone", **STEPS, **plain)
    if "ram" in options:
        options = {"ram": tuning.smallest_budget(folder, ROWS, out, **STEPS) + 200 * KIB}
    ranked.succeed(ranked.learn, *[("train", (folder, ROWS, out), STEPS | options | DATA)] * size)
    assert_alike(out, expected)


def test_a_checkpoint_resumes_on_any_number_of_ranks(tiny_folder, tmp_path):
    """A rank is killed, and the next job is stopped by a signal to a rank other than 0."""
    expected = outsize.train(tiny_folder, ROWS, tmp_path / "alone", **STEPS)
    work = "train", (tiny_folder, ROWS, out := tmp_path / "out"), STEPS | DATA | {"save_steps": 1}

    first, _ = ranked.outcomes(ranked.learn, work, (*work, (signal.SIGKILL, 1)))
    assert isinstance(first, RankError)
    assert "Rank 1 has died" in str(first)
    assert len(tuning.metrics(out)) == 1

    first, *_ = ranked.outcomes(ranked.learn, work, work, (*work, (signal.SIGTERM, 3)))
    assert isinstance(first, KeyboardInterrupt)
    assert len(tuning.metrics(out)) == 4

    before = tuning.metrics(out)
    outsize.train(tiny_folder, ROWS, out, **STEPS)
    assert tuning.metrics(out)[:4] == before
    assert_alike(out, expected)


@pytest.mark.parametrize(
    ("size", "options"), [(2, {"beta": 0.1}), thorough(3, {"num_iterations": 2})]
)
def test_rl_samples_and_learns_as_one_process_does(size, options, tiny_folder, tmp_path):
    options = (
        rewarding.STEPS | {"lr": 1e-4, "batch_size": 2, "eval_data": rewarding.PROMPTS} | options
    )
    given = tiny_folder, rewarding.PROMPTS, rewarding.varied
    expected = outsize.rl(*given, tmp_path / "alone", **options)
    ranked.succeed(
        ranked.learn, *[("rl", (*given, out := tmp_path / "out"), options | DATA)] * size
    )
    assert_alike(out, expected, ("reward", "grad_norm", "kl", "eval_reward", "trained_tokens"))
    assert {step["logprob_gap"] for step in tuning.metrics(out)} == {0}


def test_a_reward_that_raises_loses_no_step(tiny_folder, tmp_path):
    given = tiny_folder, rewarding.PROMPTS, rewarding.failing_later, (out := tmp_path / "out")
    first, second = ranked.outcomes(ranked.learn, *[("rl", given, rewarding.STEPS | DATA)] * 2)
    assert isinstance(first, RewardError)
    assert "Rank 0 failed" in str(second)
    assert '"step": 2' in (out / "state/checkpoint.json").read_text()
