"""A run that starts from an adapter, or from a finished run."""

import json
import math
import shutil
import signal
from unittest import mock

import pytest
import torch
from peft import PeftModel
from support import rewarding, tiny, tuning
from support.adapters import save_adapter
from support.driving import edit_json
from support.marks import thorough
from transformers import AutoModelForCausalLM

import outsize
from outsize.training.trainer import Trainer

ROWS = tuning.chats(6, longest=20)
STEPS = {"batch_size": 2, "max_steps": 3, "lr": 1e-2}
PAIRS = [
    {"prompt": a["messages"][:1], "chosen": a["messages"][1:2], "rejected": b["messages"][1:2]}
    for a, b in zip(ROWS, reversed(ROWS), strict=True)
]


@pytest.fixture(scope="module")
def first(tiny_folder, tmp_path_factory):
    """A first round, over q8."""
    out, options = tmp_path_factory.mktemp("first") / "out", {"lora_rank": 4, "lora_alpha": 3}
    options |= {"weights": "q8", "cache_dir": out.with_name("cache"), "eval_data": ROWS[:2]}
    return outsize.train(tiny_folder, ROWS, out, lora_targets="attention", **options, **STEPS)


def stop_after(updates, verb, *arguments, **options):
    step = Trainer.step

    def stopping(trainer, *given):
        if trainer.updates == updates:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, *given)

    with mock.patch.object(Trainer, "step", stopping), pytest.raises(KeyboardInterrupt):
        verb(*arguments, **options)


@pytest.mark.parametrize(
    "config",
    [
        {
            "target_modules": ["q_proj", "v_proj", "down_proj"],
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"down_proj": 5},
            "use_rslora": True,
        },
        thorough({"target_modules": ["o_proj", "lm_head"], "layers_to_transform": [1]}),
        thorough({"dtype": torch.bfloat16}),
    ],
    ids=["patterns", "some layers and the head", "bf16"],
)
def test_an_adapter_of_peft_s_trains_on_as_it_would_there(config, tiny_folder, out, tmp_path):
    def base():
        return AutoModelForCausalLM.from_pretrained(tiny_folder, dtype="float32")

    model = save_adapter(base(), start := tmp_path / "start", **config)
    outsize.train(start, ROWS, out, shuffle=False, kv_cache="f32", **STEPS)
    steps, _, _ = tuning.reference_run(model, tiny.tokenizer(), ROWS, **STEPS)
    for name in "loss", "grad_norm":
        found = [step[name] for step in tuning.metrics(out)]
        assert found == pytest.approx([step[name] for step in steps], rel=1e-3)
    tokens, _ = tuning.labelled(tiny.tokenizer(), ROWS[0]["messages"])
    with torch.no_grad():
        logits = PeftModel.from_pretrained(base(), out)(tokens).logits
        torch.testing.assert_close(logits, model(tokens).logits, rtol=0, atol=5e-3)


def test_a_second_round_starts_where_the_first_ended(first, out, call, tmp_path):
    data = tuning.write_jsonl(tmp_path / "rows.jsonl", ROWS[:2])
    result = call("train", first, "--data", data, "--eval-data", data, "--out", out)
    start, step = tuning.records(out)
    assert start == {"step": 0, "eval_loss": tuning.metrics(first)[-1]["eval_loss"]}
    assert step["lr"] == 2e-4
    assert f"Step 0 of 1, eval_loss {start['eval_loss']:.4f}" in result.err
    assert "LoRA of rank 4 over q8" in result.err
    assert f"The adapter is in {out}" in result.err
    assert tuning.tensors(out).keys() == tuning.tensors(first).keys()


def test_the_adapter_s_template_and_end_tokens_carry_over(first, out, tmp_path, capfd):
    start = shutil.copytree(first, tmp_path / "start")
    template = start / "chat_template.jinja"
    template.write_text("fed " + template.read_text())
    edit_json(start / "generation_config.json", eos_token_id=[7])
    outsize.train(start, ROWS, out, dry_run=True)
    assert "fed " in capfd.readouterr().out
    outsize.train(start, ROWS, out, max_steps=1)
    assert (out / template.name).read_text() == template.read_text()
    assert 7 in json.loads((out / "generation_config.json").read_text())["eos_token_id"]


@pytest.mark.parametrize("method", ["dpo", thorough("kto"), thorough("rl")])
def test_the_start_is_the_reference_also_after_a_stop(method, first, out, tmp_path):
    verb, given, options = outsize.train, [PAIRS], STEPS | {"method": method}
    if method == "rl":
        verb, given = outsize.rl, [rewarding.PROMPTS, rewarding.varied]
        options = rewarding.STEPS | {"beta": 0.1}
    whole = verb(first, *given, tmp_path / "whole", **options)
    name, at_start = {"dpo": ("loss", math.log(2)), "kto": ("loss", 0.5), "rl": ("kl", 0)}[method]
    values = [step[name] for step in tuning.metrics(whole)]
    assert values[0] == at_start != values[-1]
    stop_after(2, verb, first, *given, out, **options)
    verb(shutil.copytree(first, tmp_path / "moved"), *given, out, **options)
    assert tuning.signature(out) == tuning.signature(whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_rank": 8}, "--lora-rank is 8, but the adapter in .* has 4"),
        ({"lora_alpha": 8}, "--lora-alpha is 8, but the adapter in .* has 3"),
        ({"lora_targets": "mlp"}, "--lora-targets is mlp, but .* named k_proj, o_proj, q_proj"),
        ({"weights": "original"}, "--weights is original, but .* was trained over q8"),
        ({"optimizer": "galore"}, "galore"),
    ],
)
def test_options_that_contradict_the_adapter_are_refused(options, message, first, out):
    with pytest.raises(outsize.OutsizeError, match=message):
        outsize.train(first, ROWS, out, **options)
    assert not out.exists()


def test_options_that_agree_with_it_are_taken(first, out):
    same = {"lora_rank": 4, "lora_alpha": 3, "lora_targets": "attention", "weights": "q8"}
    outsize.train(first, ROWS, out, dry_run=True, **same)


@pytest.mark.thorough
def test_a_plan_is_for_the_adapter_s_own_rank(first, call):
    result = call("plan", first, "--train", "--max-length=32", "--json")
    assert "LoRA of rank 4 over q8" in result.out, result.err


def test_a_run_resumes_only_from_its_own_start(first, tiny_folder, out, tmp_path):
    stop_after(1, outsize.train, first, ROWS, out, **STEPS)
    other = outsize.train(first, ROWS, tmp_path / "other", max_steps=1)
    fresh = {"lora_rank": 4, "lora_alpha": 3, "weights": "q8"}
    for model, options in (other, {}), (tiny_folder, fresh):
        with pytest.raises(outsize.OutsizeError, match="the adapter that it starts from differs"):
            outsize.train(model, ROWS, out, **STEPS, **options)
    for verb, arguments in (outsize.train, [tmp_path / "new"]), (outsize.evaluate, []):
        with pytest.raises(outsize.OutsizeError, match="has not finished"):
            verb(out, ROWS, *arguments)
    for model in first, out:
        with pytest.raises(outsize.OutsizeError, match="which the run starts from"):
            outsize.train(model, ROWS, model / ".." / model.name)


def test_step_0_is_scored_once_and_a_full_run_is_carried_on(tiny_folder, out, tmp_path):
    options = STEPS | {"eval_data": ROWS[:2]}
    stop_after(0, outsize.train, tiny_folder, ROWS, out, **options | {"eval_data": ROWS[2:]})
    stop_after(1, outsize.train, tiny_folder, ROWS, out, **options)
    outsize.train(tiny_folder, ROWS, out, **options)
    records = tuning.records(out)
    assert [record["step"] for record in records] == [0, 1, 2, 3]
    assert records[0]["eval_loss"] == outsize.evaluate(tiny_folder, ROWS[:2], batch_size=2)["loss"]
    second = outsize.train(out, ROWS, tmp_path / "second", **options)
    assert tuning.records(second)[0]["eval_loss"] == records[-1]["eval_loss"]
