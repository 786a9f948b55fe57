"""DPO, KTO and ORPO: against TRL's own trainers, and the same bits however they are run."""

import math
import random
import signal
from unittest import mock

import pytest
from datasets import Dataset
from support import ranked, tiny, tuning, vision
from support.images import asking
from support.marks import thorough
from support.vision import picture
from transformers import AutoModelForCausalLM

import outsize
from outsize import OutsizeError
from outsize.planning import training
from outsize.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore")
METHODS = ["dpo", "kto", "orpo"]
TIMES = "seconds", "io_wait_seconds", "bytes_written"


def pairs(count, seed=0, longest=24):
    rng = random.Random(seed)

    def words():
        return "".join(rng.choices("abcdefgh ", k=rng.randint(1, longest))) + "."

    return [{"prompt": words(), "chosen": words(), "rejected": words()} for _ in range(count)]


def labelled(rows):
    return [
        {"prompt": row["prompt"], "completion": row["chosen"], "label": place % 3 > 0}
        for place, row in enumerate(rows)
    ]


def trl_trainer(method, model, rows, held_out, out, options):
    import trl
    from trl.experimental import orpo

    names = {"loss": "loss_type", "lr": "learning_rate"}
    own = {names.get(name, name): x for name, x in options.items() if not name.startswith("lora")}
    own["per_device_train_batch_size"] = own["per_device_eval_batch_size"] = own.pop("batch_size")
    if weight := own.pop("sft_weight", None):
        own |= {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, weight]}
    own |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "logging_steps": 1}
    own |= {"train_sampling_strategy": "sequential", "save_strategy": "no", "report_to": []}
    module, name = orpo if method == "orpo" else trl, method.upper()
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    return getattr(module, f"{name}Trainer")(
        model=model,
        args=getattr(module, f"{name}Config")(out, **own),
        train_dataset=Dataset.from_list(rows),
        eval_dataset=Dataset.from_list(held_out),
        processing_class=tokenizer,
    )


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("dpo", {}),
        ("kto", {"beta": 0.3, "desirable_weight": 0.7, "undesirable_weight": 1.5}),
        ("orpo", {"beta": 0.4}),
        ("dpo", {"loss": "ipo", "max_length": 30}),
        ("dpo", {"loss": "hinge", "beta": 0.5}),
        ("dpo", {"loss": "robust", "label_smoothing": 0.2}),
        ("dpo", {"sft_weight": 0.5}),
        *(thorough(method, {"lora_rank": 3, "lora_alpha": 6, "lr": 5e-3}) for method in METHODS),
    ],
    ids=str,
)
def test_losses_gradients_and_metrics_are_trl_s(method, options, save, out, tmp_path):
    folder = save(tiny.random_model(num_hidden_layers=1))
    rows, held_out = pairs(8), pairs(4, seed=1)
    rows, held_out = map(labelled, (rows, held_out)) if method == "kto" else (rows, held_out)
    model = AutoModelForCausalLM.from_pretrained(folder)
    if "lora_rank" in options:
        model = tuning.with_adapter(model, options["lora_rank"], options["lora_alpha"])
    options = {"batch_size": 4, "max_steps": 5, "lr": 2e-3} | options
    trainer = trl_trainer(method, model, rows, held_out, tmp_path / "trl", options)
    if method == "kto":  # It shuffles its rows once, whatever it is told.
        rows = Dataset.from_list(rows).shuffle(trainer.args.seed).to_list()
    trainer.train()
    theirs = [step for step in trainer.state.log_history if "loss" in step]
    theirs[-1] = theirs[-1] | trainer.evaluate()

    own = {"method": method, "shuffle": False, "kv_cache": "f32", "eval_steps": 5}
    outsize.train(folder, rows, out, eval_data=held_out, **options | own)
    ours = tuning.metrics(out)
    assert abs(ours[-1]["loss"] / ours[0]["loss"] - 1) > 0.02
    assert method != "kto" or any(step["kl"] for step in ours)
    for found, expected in zip(ours, theirs, strict=True):
        names = found.keys() - {"lr", "tokens", "trained_tokens", *TIMES}
        assert names >= {"loss", "grad_norm", "rewards/chosen", "logps/chosen"}
        if method == "dpo":  # TRL does not report these.
            names -= {"nll_loss", "eval_nll_loss"}
        if found["step"] == 1:  # Every pair is a tie, which TRL's rounding may break.
            names -= {"rewards/accuracies"}
        wanted = {name: expected[name] for name in names}
        assert {name: found[name] for name in names} == pytest.approx(wanted, rel=1e-3, abs=2e-4)


def bits(out):
    steps = [{name: step[name] for name in step.keys() - TIMES} for step in tuning.records(out)]
    return steps, {path.name: path.read_bytes() for path in out.glob("*.safetensors")}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("method", "family", "lora_rank"),
    [
        ("dpo", "llama", None),
        thorough("kto", "qwen3_moe", 3),
        thorough("orpo", "qwen3_5_text", None),
    ],
)
def test_any_plan_and_any_interruptions_give_the_same_bits(
    method, family, lora_rank, save, miniature, plans, monkeypatch, tmp_path
):
    rng, rows = random.Random(0), pairs(5, longest=40)
    folder = save(tiny.random_model(family, num_hidden_layers=2))
    options = {"method": method, "batch_size": 4, "max_steps": 5, "lr": 1e-2}
    options |= {"lora_rank": lora_rank, "eval_data": rows[:2]}
    expected = bits(outsize.train(folder, rows, tmp_path / "whole", **options))
    least, ample = tuning.smallest_budget(folder, rows, tmp_path / "no", **options), plans[0].memory
    monkeypatch.setattr(training, "step_seconds", lambda *_: rng.random() * 1e9)
    step, kills = Trainer.step, [3, 2]

    def killed(trainer, *given):
        if kills and trainer.updates == kills[-1]:
            kills.pop()
            raise KeyboardInterrupt  # Nothing more is saved.
        return step(trainer, *given)

    monkeypatch.setattr(Trainer, "step", killed)
    options |= {"save_steps": 1}
    for ram in least, rng.randint(least, ample):
        with pytest.raises(KeyboardInterrupt):
            outsize.train(folder, rows, tmp_path / "broken", ram=ram, threads=2, **options)
    assert bits(outsize.train(folder, rows, tmp_path / "broken", ram=least, **options)) == expected


def test_a_prompt_is_computed_once_and_the_reference_scores_a_row_once(tiny_folder, out):
    rows, score, scored = pairs(3), Trainer.score, []

    def noting(trainer, examples, progress, reference=None):
        scored.extend((each.row, each.inputs) for each in examples)
        return score(trainer, examples, progress, reference)

    with mock.patch.object(Trainer, "score", noting):
        outsize.train(tiny_folder, rows, out, method="dpo", batch_size=2, epochs=3)
    assert sorted(scored) == [(n, len("".join(row.values())) + 2) for n, row in enumerate(rows)]
    first = tuning.metrics(out)[0]
    assert (first["loss"], first["rewards/chosen"], first["lr"]) == (math.log(2), 0, 1e-6)


def test_kto_never_takes_a_pair_s_other_half_for_a_mismatched_reply(tiny_folder, out):
    rows = [{"prompt": x, "chosen": x + "1", "rejected": x + "2"} for x in "abc"]
    score, seen = Trainer.score, []

    def noting(trainer, examples, progress, reference=None):
        if not reference:
            seen.extend(each.prompt[-1] != each.completions[0][0] for each in examples)
        return score(trainer, examples, progress, reference)

    with mock.patch.object(Trainer, "score", noting):
        outsize.train(tiny_folder, rows, out, method="kto", shuffle=False)
    assert seen == [True] * 6


def test_kto_has_room_for_a_long_prompt_with_another_row_s_long_reply(
    tiny_folder, out, monkeypatch
):
    def shortest_passes(search):
        return search.place(training.ActivationPolicy(search._needs.step.longest, 3, 3))

    monkeypatch.setattr(training.Search, "ample", shortest_passes)
    rows = [{"prompt": "a" * 40, "completion": "b"}, {"prompt": "c", "completion": "d" * 40}]
    rows = [row | {"label": place} for place, row in enumerate(rows)]
    outsize.train(tiny_folder, rows, out, method="kto", max_length=64)
    assert tuning.metrics(out)[0]["loss"] == 0.5


@pytest.mark.thorough
@pytest.mark.parametrize("method", METHODS)
def test_ranks_learn_as_one_process_does_and_resume_after_a_kill(method, tiny_folder, tmp_path):
    rows = pairs(5)  # The last batch leaves a rank with no row.
    options = {"method": method, "batch_size": 4, "max_steps": 5, "lr": 1e-4, "eval_data": rows[:3]}
    expected = outsize.train(tiny_folder, rows, tmp_path / "alone", **options)
    out, options = tmp_path / "out", options | {"parallel": "data", "save_steps": 1}
    work = "train", (tiny_folder, rows, out), options
    ranked.outcomes(ranked.learn, work, (*work, (signal.SIGKILL, 2)))
    ranked.succeed(ranked.learn, work, work)
    for found, wanted in zip(bits(out)[0], bits(expected)[0], strict=True):
        assert found == pytest.approx(wanted, rel=1e-3, abs=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_prompt_s_images(family, tmp_path):
    """With a tiny --beta and no other term, the loss on chosen replies is that of sft."""
    vision.tiny_vlm(folder := tmp_path / "model", family)
    prompt, good = [asking(picture(50, 37, 1), "What?")], [asking("A cloud.", role="assistant")]
    pair = {"prompt": prompt, "chosen": good, "rejected": [asking("No.", role="assistant")]}
    plain = {"prompt": prompt, "completion": good}
    (sft,) = tuning.metrics(outsize.train(folder, [plain], tmp_path / "sft"))
    options = {"method": "dpo", "beta": 1e-9, "sft_weight": 1}
    (dpo,) = tuning.metrics(outsize.train(folder, [pair], tmp_path / "dpo", **options))
    assert (dpo["nll_loss"], dpo["grad_norm"]) == pytest.approx(
        (sft["loss"], sft["grad_norm"]), rel=1e-4
    )
    for method in "kto", "orpo":
        outsize.train(folder, [pair], tmp_path / method, method=method)
    rows = [pair | {"chosen": [*good, *prompt, *good]}]
    with pytest.raises(OutsizeError, match="image of its own"):
        outsize.train(folder, rows, tmp_path / "none", method="dpo")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"beta": 0.1}, "--beta is for --method dpo or kto or orpo or distill, not sft"),
        ({"method": "dpo", "desirable_weight": 1}, "is for --method kto, not dpo"),
        ({"method": "orpo", "loss": "ipo"}, "--loss is for --method dpo"),
        ({"method": "kto", "teacher": "large"}, "--teacher is for --method distill"),
        ({"method": "dpo", "label_smoothing": 0.1}, "is for --loss robust"),
        ({"method": "dpo", "beta": 0}, "--beta must be above 0"),
        ({"method": "kto", "batch_size": 1}, "--batch-size of 2 or more"),
        ({"method": "ppo"}, "must be one of sft, dpo"),
    ],
)
def test_options_that_do_not_go_together(options, complaint, tiny_folder, out):
    with pytest.raises(OutsizeError, match=complaint):
        outsize.train(tiny_folder, pairs(2), out, **options)


def test_a_run_resumes_only_with_its_method_options_and_labels(tiny_folder, out):
    rows = labelled(pairs(3))
    outsize.train(tiny_folder, rows, out, method="kto")
    outsize.train(tiny_folder, rows, out, method="KTO", beta=0.1)
    for data, options, complaint in [
        (rows, {}, r"--method was kto, and is now sft\."),
        (rows, {"method": "kto", "beta": 0.2}, r"--beta was 0\.1, and is now 0\.2"),
        ([rows[0] | {"label": True}, *rows[1:]], {"method": "kto"}, "the data differs"),
    ]:
        with pytest.raises(OutsizeError, match=complaint):
            outsize.train(tiny_folder, data, out, **options)


def test_a_dry_run_shows_both_replies(tiny_folder, call, tmp_path, out):
    data = tuning.write_jsonl(tmp_path / "a.jsonl", [{"question": "Q", "chosen": 1, "rejected": 2}])
    result = call("train", tiny_folder, "--data", data, "--out", out, "--method=orpo", "--dry-run")
    assert "orpo, with beta 0.1" in result.out
    assert "  chosen: [[1<|end|>]]\n  rejected: [[2<|end|>]]" in result.out
    assert not out.exists()
