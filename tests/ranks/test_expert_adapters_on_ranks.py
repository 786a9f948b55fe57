"""Adapters on experts, over several ranks."""

import pytest
import torch
from support import ranked, tiny, tuning
from support.adapters import ON_EXPERTS, save_adapter
from support.driving import greedy
from support.marks import thorough

import outsize

pytestmark = [
    pytest.mark.usefixtures("miniature", "fixed_rates"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning"),
]


def mixture():
    return tiny.random_model("qwen3_moe", num_hidden_layers=2)


@pytest.mark.parametrize("mode", ["expert", thorough("tensor"), thorough("pipeline")])
def test_serving_has_the_bits_of_one_process(mode, save, tmp_path):
    folder = save(mixture())
    for seed, name in enumerate("ab"):
        save_adapter(
            mixture(), tmp_path / name, seed, **ON_EXPERTS | {"target_modules": ["q_proj"]}
        )
    options = {"lora": {name: tmp_path / name for name in "ab"}}
    work = ["a", None, "b", "a"], greedy(5, logprobs=1)
    expected = ranked.complete(folder, options, *work)
    each = folder, options | {"parallel": mode}, *work
    assert ranked.succeed(ranked.complete, each, each) == expected


@pytest.mark.thorough
def test_training_has_the_losses_of_one_process(save, tmp_path):
    job = save(mixture()), tuning.chats(5, longest=20)
    options = {"batch_size": 2, "max_steps": 3, "lr": 1e-3, "save_steps": 1}
    options |= {"lora_rank": 3, "lora_targets": "experts,attention"}
    expected = outsize.train(*job, tmp_path / "alone", **options)
    each = "train", (*job, out := tmp_path / "out"), options | {"parallel": "data"}
    ranked.succeed(ranked.learn, each, each)
    steps = [[[x["loss"], x["grad_norm"]] for x in tuning.metrics(run)] for run in (out, expected)]
    torch.testing.assert_close(*map(torch.tensor, steps), rtol=1e-4, atol=0)
