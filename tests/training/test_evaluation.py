"""`outsize eval` gives what `transformers` does, and the very bits of a run's `--eval-data`."""

import json
import math
from itertools import pairwise

import pytest
import torch
from support import calling, driving, gguf_files, ranked, rewarding, tiny, tuning
from support.marks import thorough
from transformers import AutoModelForCausalLM

import outsize
from outsize.memory.swap_files import Storage

ROWS = tuning.chats(5, longest=30)
PAIRS = [
    {"prompt": a["messages"][:1], "chosen": a["messages"][1:2], "rejected": b["messages"][1:2]}
    for a, b in pairwise(ROWS)
]
STEPS = {"max_steps": 2, "lr": 1e-2}


def scores_of(record):
    return {name[5:]: x for name, x in record.items() if name.startswith("eval_")}


def test_loss_and_perplexity_are_those_of_transformers(tiny_folder, call, tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder, dtype="float32")
    rows = [tuning.labelled(tiny.tokenizer(), row["messages"]) for row in ROWS]
    count = sum(int((labels != -100).sum()) for _, labels in rows)
    with torch.no_grad():
        loss = float(sum(model(x, labels=y, num_items_in_batch=count).loss for x, y in rows))
    monkeypatch.chdir(tmp_path)
    data, cache = tuning.write_jsonl(tmp_path / "rows.jsonl", ROWS), tmp_path / "cache"
    words = "eval", tiny_folder, "--data", data, "--kv-cache=f32", "--cache-dir", cache
    expected = {"loss": loss, "perplexity": math.exp(loss), "tokens": count, "rows": len(ROWS)}
    result = call(*words, "--json")
    assert result.code == 0, result.err
    assert json.loads(result.out) == pytest.approx(expected, rel=1e-5)
    assert call(*words).out.split()[:2] == ["loss", f"{loss:.4f}"]
    assert not list(tmp_path.rglob(".outsize*"))
    assert {path.name for path in tmp_path.iterdir()} == {"rows.jsonl", "cache"}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"lora_rank": 2, "lora_targets": "experts,head", "weights": "q8"}),
        thorough("llama", {}),
        thorough("gpt_oss", {}),
        thorough("qwen3", {"lora_rank": 2, "weights": "q4", "kv_cache": "q8"}),
    ],
)
def test_the_bits_are_those_of_a_run_at_any_budget(family, options, save, out, miniature, plans):
    folder = save(tiny.random_model(family))
    outsize.train(folder, ROWS, out, eval_data=ROWS, batch_size=2, **STEPS, **options)
    first, *_, last = tuning.records(out)
    same = {"batch_size": 2, "kv_cache": options.get("kv_cache", "f16")}
    at_start = outsize.evaluate(folder, ROWS, weights=options.get("weights"), **same)
    assert at_start["loss"] == first["eval_loss"]
    assert outsize.evaluate(out, ROWS, **same)["loss"] == last["eval_loss"]
    assert plans[-1].in_memory.keys() == {"weights"}

    least = driving.smallest_budget(lambda ram: outsize.evaluate(out, ROWS, ram=ram, **same))
    assert outsize.evaluate(out, ROWS, ram=least, **same)["loss"] == last["eval_loss"]
    plan = plans[-1]
    assert plan.on_disk["weights"]
    assert (plan.written, plan.scratch) == (0, 0)
    assert plan.memory <= least
    assert all(partition.storage is not Storage.SCRATCH for partition in plan.resident)


@pytest.mark.parametrize("lora_rank", [2, thorough(None)])
def test_the_mean_reward_is_that_of_a_run(lora_rank, tiny_folder, out):
    prompts, options = rewarding.PROMPTS, rewarding.STEPS | {"max_steps": 1, "lr": 0.1}
    outsize.rl(
        tiny_folder,
        prompts,
        rewarding.varied,
        out,
        eval_data=prompts,
        lora_rank=lora_rank,
        **options,
    )
    for model, record in zip((tiny_folder, out), tuning.records(out), strict=True):
        scores = outsize.evaluate(model, prompts, rewarding.varied, max_completion_length=7)
        assert scores == scores_of(record) | {"rows": len(prompts)}
    assert len({record["eval_reward"] for record in tuning.records(out)}) == 2


@pytest.mark.thorough
@pytest.mark.parametrize(
    "given",
    [{"tools": calling.double}, {"environment_factory": calling.Tally}],
    ids=["tool", "env"],
)
def test_tools_and_environments_are_called_as_in_a_run(given, tmp_path, out):
    calling.save_caller(folder := tmp_path / "caller", num_hidden_layers=1)
    prompts, same = calling.PROMPTS, given | {"max_completion_length": 150}
    options = calling.STEPS | same | {"max_steps": 1, "eval_data": prompts}
    outsize.rl(folder, prompts, rewarding.varied, out, **options)
    scores = outsize.evaluate(out, prompts, rewarding.varied, **same)
    assert scores == scores_of(tuning.records(out)[-1]) | {"rows": len(prompts)}
    assert "turns" in scores


@pytest.mark.thorough
def test_a_gguf_file_scores_as_the_base_of_an_adapter_does(tmp_path, out):
    gguf_files.write(gguf_files.small_model(), path := tmp_path / "model.gguf")
    rows = [{"text": row["messages"][0]["content"] * 2} for row in ROWS]
    outsize.train(path, rows, out, eval_data=rows, lora_rank=2, **STEPS)
    first, *_, last = tuning.records(out)
    for model, record in (path, first), (out, last):
        assert outsize.evaluate(model, rows)["loss"] == record["eval_loss"]


@pytest.mark.parametrize(
    ("method", "start"),
    [
        thorough("dpo", "a new adapter"),
        ("dpo", "an adapter"),
        thorough("kto", "all weights"),
        thorough("dpo", "all weights"),
        thorough("orpo", "all weights"),
        thorough("distill", "a new adapter"),
    ],
)
def test_a_method_s_scores_are_those_of_its_run(method, start, tiny_folder, save, out, tmp_path):
    model, rows, same = tiny_folder, PAIRS, {"method": method}
    lora = {} if start == "all weights" else {"lora_rank": 2}
    if start == "an adapter":
        model = outsize.train(model, ROWS, tmp_path / "first", **STEPS, **lora)
    if method == "distill":
        rows, same["teacher"] = ROWS, save(tiny.random_model("qwen3"))
    outsize.train(model, rows, out, eval_data=rows, **STEPS, **lora, **same)
    if method in ("dpo", "kto") and start != "a new adapter":
        same["reference"] = model
    scores = outsize.evaluate(out, rows, **same)
    del scores["rows"]
    assert scores == scores_of(tuning.records(out)[-1])


@pytest.mark.thorough
def test_any_adapter_may_be_the_reference(tiny_folder, save, tmp_path):
    """Swapping the model and its reference changes the sign of each reward."""
    other = save(tiny.random_model("qwen3"))
    a = outsize.train(tiny_folder, ROWS, tmp_path / "a", lora_rank=2, **STEPS)
    b = outsize.train(other, ROWS, tmp_path / "b", lora_rank=3, lora_targets="mlp", **STEPS)
    forth, back = (
        outsize.evaluate(model, PAIRS, method="dpo", reference=reference)["rewards/chosen"]
        for model, reference in [(a, b), (b, a)]
    )
    assert forth == -back != 0


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (PAIRS, {}, "--method"),
        (PAIRS, {"method": "dpo"}, "Give --reference"),
        (ROWS, {"reference": "other"}, "--reference is for --method dpo or kto"),
        (ROWS, {"reward": "regex:a", "method": "orpo"}, "gives a loss, not a --reward"),
        (ROWS, {"max_completion_length": 9}, "--max-completion-length needs --reward"),
        (ROWS, {"tools": "tools.py:add"}, "--tool needs --reward"),
        (ROWS, {"ram": "1MiB"}, "--ram"),
        (ROWS, {"lr": 1}, "evaluate takes no lr"),
    ],
)
def test_what_cannot_be_scored_is_refused(rows, options, message, tiny_folder):
    with pytest.raises(outsize.OutsizeError, match=message):
        outsize.evaluate(tiny_folder, rows, **options)


@pytest.mark.thorough
def test_ranks_share_the_rows(tiny_folder, out):
    outsize.train(tiny_folder, ROWS, out, lora_rank=2, **STEPS)
    work = "evaluate", (out, ROWS), {"parallel": "data"}
    expected = pytest.approx(outsize.evaluate(out, ROWS), rel=1e-12)
    assert ranked.outcomes(ranked.learn, work, work) == [expected] * 2
