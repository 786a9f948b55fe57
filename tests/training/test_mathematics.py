"""Gradients and steps against `transformers`, PEFT and `torch.optim.AdamW`."""

import math

import numpy as np
import pytest
import torch
from peft import PeftModel
from support import tiny, tuning
from support.bench import pack
from support.driving import prompt_logprobs
from support.families import VARIANTS
from support.marks import thorough
from support.tuning import with_adapter
from transformers import AutoModelForCausalLM, AutoTokenizer

import outsize
from outsize.formats.layouts import F32
from outsize.formats.unpack import unpack
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.training.data.example import PromptGroup
from outsize.training.supervised import Sft

ROWS = tuning.chats(11, longest=25)  # Not a whole number of batches.
STEPS = {"batch_size": 3, "max_steps": 10, "lr": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.02}
EXACT = {"kv_cache": "f32", "shuffle": False}
LORA = {"lora_rank": 5, "lora_alpha": 7}
SCHEDULES = [
    {},
    {"lr_scheduler": "cosine", "warmup_steps": 3},
    {"lr_scheduler": "constant", "warmup_steps": 2},
]
ADDED = range(23, len(VARIANTS))


def assert_same_steps(out, expected, tolerance=1e-4):
    for ours, theirs in zip(tuning.metrics(out), expected, strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=tolerance)


@pytest.mark.parametrize(
    ("case", "lora"),
    [(1, {}), (14, LORA)]
    + [thorough(case, {}) for case in (0, 4, 5, 7, *range(9, 23), *ADDED)]
    + [thorough(case, LORA) for case in (1, 4, 9, 11, 15, 16, 18, 19, 20, 21, 22, *ADDED)],
    ids=lambda value: value if isinstance(value, int) else "lora" if value else "full",
)
def test_gradients_and_ten_clipped_steps(case, lora, save, miniature, plans, tmp_path):
    family, config = VARIANTS[case]
    model, steps = tiny.random_model(family, **config), STEPS | SCHEDULES[case % 3]
    folder = save(model)
    model = with_adapter(model, *lora.values()) if lora else model
    expected, gradients, weights = tuning.reference_run(model, tiny.tokenizer(), ROWS, **steps)
    if not lora:
        gradients = tuning.as_stored(model, gradients, tmp_path / "gradients")
        buffers = tiny.stored_buffers(model)
        weights = tuning.as_stored(model, weights | buffers, tmp_path / "weights")
    assert all(step["grad_norm"] > STEPS["max_grad_norm"] for step in expected)
    options = steps | EXACT | lora
    least = tuning.smallest_budget(folder, ROWS, tmp_path / "none", **options)
    for ram in None, least:
        out = tmp_path / str(ram)
        ours = tuning.train_noting_gradients(folder, ROWS, out, ram=ram, **options)
        assert ours.keys() == gradients.keys()
        scale = max(float(gradient.abs().max()) for gradient in gradients.values())
        for name, gradient in gradients.items():
            limit = 1e-4 * float(gradient.abs().max()) + 1e-7 * scale
            torch.testing.assert_close(ours[name], gradient, rtol=0, atol=limit, msg=name)
        assert_same_steps(out, expected)
        found = tuning.tensors(out) if lora else tuning.by_module(tuning.tensors(out), model)
        torch.testing.assert_close(found, weights, rtol=0, atol=1e-4)
    assert not plans[0].on_disk
    spare = 16 * 4096 + (plans[-1].in_memory["weights"] if lora else 0)  # Vectors stay too.
    spare += 8 * 4096 * sum("_hc." in name for name in gradients)  # Those are many, and small.
    assert plans[-1].in_memory.total() - spare < plans[-1].on_disk.total() / 6
    assert plans[-1].policy.spill


def test_a_tiny_learning_rate_moves_weights_as_in_fp32(save, out):
    model = tiny.random_model(dtype=torch.bfloat16)
    folder, before = save(model), {n: p.detach().clone() for n, p in model.named_parameters()}
    steps = {"batch_size": 1, "max_steps": 50, "lr": 1e-6, "lr_scheduler": "constant"}
    _, _, expected = tuning.reference_run(model, tiny.tokenizer(), ROWS, **steps)
    ours = tuning.tensors(outsize.train(folder, ROWS, out, **steps | EXACT))
    moved, missed = (
        torch.cat([(weights[name] - expected[name]).flatten() for name in expected]).norm()
        for weights in (before, ours)
    )
    assert missed < 1e-3 * moved


@pytest.mark.parametrize("precision", ["q8", "q4"])
def test_gradients_pass_straight_through_a_quantised_base(precision, save, tmp_path):
    """The oracle has the rounded weights, but does not round its activations."""
    model = tiny.random_model()
    folder, steps = save(model), STEPS | {"max_steps": 3}
    formats = {
        w.name: w.format
        for w in ModelFiles(str(folder), Options.parse(weights=precision)).model.weights
    }
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            own = formats[name]
            parameter.data = unpack(pack(parameter.data, F32, own), own, *parameter.shape).clone()
    expected, gradients, _ = tuning.reference_run(
        with_adapter(model, 4, 8), tiny.tokenizer(), ROWS, **steps
    )
    ours = tuning.train_noting_gradients(
        folder, ROWS, tmp_path / "out", lora_rank=4, weights=precision, **steps | EXACT
    )
    assert_same_steps(tmp_path / "out", expected, tolerance=0.03)
    for name, gradient in gradients.items():
        assert (ours[name] - gradient).norm() <= 0.15 * gradient.norm()


@pytest.mark.parametrize("lora_rank", [None, 4])
@pytest.mark.parametrize("case", [1, 14, *map(thorough, (11, 15, 16, *ADDED))])
def test_the_result_is_the_trained_model_for_transformers_and_for_us(case, lora_rank, save, out):
    tiny_folder = save(tiny.random_model(VARIANTS[case][0], **VARIANTS[case][1]))
    options = {"eval_data": ROWS[:3], "lora_rank": lora_rank, "lr": 3e-3, "epochs": 2}
    outsize.train(tiny_folder, ROWS, out, batch_size=2, kv_cache="f32", **options)
    model = AutoModelForCausalLM.from_pretrained(tiny_folder if lora_rank else out, dtype="float32")
    model = PeftModel.from_pretrained(model, out) if lora_rank else model
    tokenizer = AutoTokenizer.from_pretrained(out)
    rows = [tuning.labelled(tokenizer, row["messages"]) for row in ROWS[:3]]
    count = sum(int((labels != -100).sum()) for _, labels in rows)
    with torch.no_grad():
        loss = sum(model(x, labels=labels, num_items_in_batch=count).loss for x, labels in rows)
        expected = model(rows[0][0]).logits[0, :-1].log_softmax(-1)
    scored = {m["step"]: m["eval_loss"] for m in tuning.metrics(out) if "eval_loss" in m}
    assert list(scored) == [6, 12]
    assert scored[6] > scored[12] == pytest.approx(float(loss), rel=1e-5)
    with outsize.LLM(out, kv_cache="f32") as llm:
        ours = prompt_logprobs(llm, rows[0][0][0].tolist(), tiny.VOCAB_SIZE)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("weights", ["original", "q8"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
def test_the_trainer_scores_with_the_sampler_s_bits(family, weights, save, out):
    tiny_folder = save(tiny.random_model(family))
    rows = tuning.chats(1, longest=200)
    outsize.train(tiny_folder, rows, out, eval_data=rows, lora_rank=4, lr=0.01, weights=weights)
    (tokens,), (labels,) = tuning.labelled(tiny.tokenizer(), rows[0]["messages"])
    with outsize.LLM(out) as llm:
        logprobs = prompt_logprobs(llm, tokens.tolist(), tiny.VOCAB_SIZE).double()
    loss = torch.nn.functional.nll_loss(logprobs, labels[1:])
    assert tuning.metrics(out)[0]["eval_loss"] == pytest.approx(float(loss), rel=1e-14)


def test_a_step_with_gradients_that_are_not_finite_changes_nothing(save, tmp_path):
    model = tiny.random_model()
    model.model.embed_tokens.weight.data[tiny.tokenizer().convert_tokens_to_ids("Z")] = torch.inf
    folder, bad = save(model), {"text": "Z"}
    options = {"batch_size": 1, "lr": 1e-3, "lr_scheduler": "constant", "shuffle": False}
    with_bad = outsize.train(folder, [ROWS[0], bad, ROWS[1]], tmp_path / "a", **options)
    without = outsize.train(folder, ROWS[:2], tmp_path / "b", **options)
    assert tuning.signature(with_bad)[1] == tuning.signature(without)[1]
    skipped = tuning.metrics(with_bad)[1]
    assert (skipped["skipped"], skipped["grad_norm"]) == (True, None)
    with pytest.raises(outsize.OutsizeError, match="not finite for 20 steps"):
        outsize.train(folder, [bad], tmp_path / "c", max_steps=30)


def test_a_new_method_needs_only_examples_and_a_loss(tiny_folder, out, monkeypatch):
    """DPO as docs/training.md has it, against PyTorch. Each pair's reference margin is given."""
    prompt, completions = np.arange(3, 9), [np.arange(10, 15), np.arange(20, 23)]
    beta, reference_margin, results = 0.1, 1.5, []

    def loss(pair, logprobs):
        chosen, rejected = logprobs()
        slope = -beta / (1 + math.exp(beta * (sum(chosen) - sum(rejected) - reference_margin)))
        return [slope] * len(chosen) + [-slope] * len(rejected)

    def dpo(method, step, lr, progress):
        results.append(method._trainer.step([PromptGroup(prompt, completions)], loss, lr, progress))
        return {"loss": 0, "grad_norm": results[0].grad_norm, "tokens": 1}

    monkeypatch.setattr(Sft, "step", dpo)
    options = {"max_steps": 1, "kv_cache": "f32"}
    gradients = tuning.train_noting_gradients(tiny_folder, tuning.chats(2), out, **options)

    model, sums = tiny.random_model(), []
    for own in completions:
        logits = model(torch.tensor([[*prompt, *own]])).logits[0, len(prompt) - 1 : -1]
        sums.append(logits.log_softmax(-1)[range(len(own)), own].sum())
    (-torch.nn.functional.logsigmoid(beta * (sums[0] - sums[1] - reference_margin))).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-6)
