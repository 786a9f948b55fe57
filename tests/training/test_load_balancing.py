"""A mixture's load-balancing loss, against that of `transformers`."""

from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from support import rewarding, tiny, tuning
from support.marks import thorough
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import outsize
from outsize import OutsizeError
from outsize.planning import training

ROWS = tuning.chats(6, longest=30)
STEPS = {"batch_size": 3, "max_steps": 2, "lr": 1e-3}
COEFFICIENT = 2.0  # So large that most of a router's gradient comes from it.
BALANCED = STEPS | {"router_aux_loss_coef": COEFFICIENT}


class Balanced:
    """A mixture with the loss of each row's tokens before its last label, for `reference_run`."""

    def __init__(self, model):
        self._model, self.named_parameters, self.losses = model, model.named_parameters, []

    def __call__(self, tokens, labels, num_items_in_batch):
        config, inputs = self._model.config, int((labels[0] != -100).nonzero()[-1])
        out = self._model(tokens[:, :inputs], output_router_logits=True)
        experts = out.router_logits[0].shape[1]
        balance = load_balancing_loss_func(out.router_logits, experts, config.num_experts_per_tok)
        self.losses.append(balance.item())
        targets = labels[0, 1 : inputs + 1]
        total = torch.nn.functional.cross_entropy(out.logits[0], targets, reduction="sum")
        loss = total / num_items_in_batch + COEFFICIENT * balance / STEPS["batch_size"]
        return SimpleNamespace(loss=loss)


@pytest.mark.parametrize("family", ["qwen3_moe", *map(thorough, ("gpt_oss", "minimax_m2"))])
def test_values_and_gradients_are_those_of_transformers(family, save, out, tmp_path):
    """MiniMax's routers are sigmoids. `transformers` leaves their offsets out of its counts."""
    model = tiny.random_model(family, num_hidden_layers=2)
    for name, offsets in model.named_buffers():
        offsets *= "correction_bias" not in name
    folder, balanced = save(model), Balanced(model)
    expected, gradients, _ = tuning.reference_run(balanced, tiny.tokenizer(), ROWS, **STEPS)
    ours = tuning.train_noting_gradients(
        folder, ROWS, out, kv_cache="f32", shuffle=False, **BALANCED
    )
    for name, gradient in tuning.as_stored(model, gradients, tmp_path / "gradients").items():
        limit = 1e-4 * float(gradient.abs().max()) + 1e-7
        torch.testing.assert_close(ours[name], gradient, rtol=0, atol=limit, msg=name)
    for n, (step, theirs) in enumerate(zip(tuning.metrics(out), expected, strict=True)):
        assert step["aux_loss"] == pytest.approx(fmean(balanced.losses[3 * n :][:3]), rel=1e-5)
        total = step["loss"] + COEFFICIENT * step["aux_loss"]
        assert (total, step["grad_norm"]) == pytest.approx(
            (theirs["loss"], theirs["grad_norm"]), rel=1e-4
        )


@pytest.mark.parametrize("family", ["deepseek_v3", thorough("deepseek_v4")])
def test_no_division_into_passes_changes_a_bit(family, save, miniature, monkeypatch, tmp_path):
    """The first has a dense layer and groups of experts, and the second choices that are given."""
    folder = save(tiny.random_model(family))

    def signature(name):
        out = outsize.train(folder, ROWS, tmp_path / name, **BALANCED)
        return tuning.signature(out), [step["aux_loss"] for step in tuning.metrics(out)]

    expected = signature("whole")
    for spill, recompute in (True, False), (False, True):

        def forced(search, policy=(3, 0, spill, recompute)):
            return search.place(training.ActivationPolicy(search._needs.step.longest, *policy))

        monkeypatch.setattr(training.Search, "ample", forced)
        assert signature(str(spill)) == expected


@pytest.mark.thorough
def test_it_evens_the_load_in_rl_too(save, out):
    folder = save(tiny.random_model("olmoe", num_hidden_layers=1))
    options = rewarding.STEPS | {"router_aux_loss_coef": 10, "max_steps": 4, "lr": 1e-2}
    outsize.rl(folder, rewarding.PROMPTS, rewarding.varied, out, **options)
    losses = [step["aux_loss"] for step in tuning.metrics(out) if "aux_loss" in step]
    assert losses[-1] < losses[0]


def test_it_is_refused_where_no_router_trains(save, tiny_folder, out):
    with pytest.raises(OutsizeError, match="this model has none"):
        outsize.train(tiny_folder, ROWS, out, **BALANCED)
    mixture = save(tiny.random_model("olmoe", num_hidden_layers=1))
    with pytest.raises(OutsizeError, match="an adapter leaves"):
        outsize.train(mixture, ROWS, out, lora_rank=2, **BALANCED)
