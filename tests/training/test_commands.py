"""`outsize train` and `outsize merge`, as they are typed."""

import functools
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
from support import tiny, tuning
from support.adapters import save_adapter
from support.driving import COMMAND, signature
from transformers import AutoModelForCausalLM

import outsize
from benchmarks.budget import watching
from outsize.training import api

ROWS = tuning.chats(7)


def test_train_takes_the_options_of_python(call, tiny_folder, tmp_path, out):
    options = {"batch_size": 2, "lr": 0.01, "lr_scheduler": "cosine", "warmup_steps": 1}
    options |= {"weight_decay": 0.1, "max_grad_norm": 0.3, "epochs": 3, "max_steps": 5}
    options |= {"max_length": 90, "seed": 4, "lora_rank": 2, "lora_alpha": 9, "weights": "q8"}
    flags = [word for name, x in options.items() for word in (f"--{name.replace('_', '-')}", x)]
    data = tuning.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    run = call("train", tiny_folder, "--data", data, "--out", out, "--no-shuffle", *flags)
    assert (run.code, run.out) == (0, "")
    assert re.search(r"Step 5 of 5, loss \d", run.err)
    expected = outsize.train(tiny_folder, ROWS, tmp_path / "python", shuffle=False, **options)
    assert tuning.signature(out) == tuning.signature(expected)

    with outsize.LLM(tiny_folder, weights="q8", lora={"a": out}) as llm:
        params = outsize.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        (named,) = llm.generate("Why?", params, adapter="a")[0].outputs
    assert signature(out) == (named.token_ids, named.cumulative_logprob)
    warned = call("merge", out, "--out", tmp_path / "merged")
    assert (warned.code, "trained over q8 weights, and these are original" in warned.err) == (
        0,
        True,
    )
    assert "trained over" not in call("merge", out, "--out", tmp_path / "q8", "--weights", "q8").err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_merge_gives_what_peft_does(dtype, call, save, miniature, tmp_path, out):
    model = tiny.random_model("qwen2", dtype=dtype)
    folder, adapter = save(model), tmp_path / "adapter"
    options = {"use_rslora": True, "target_modules": ["q_proj", "down_proj", "lm_head"]}
    expected = save_adapter(model, adapter, dtype=dtype, **options).merge_and_unload().state_dict()
    assert call("merge", folder, adapter, "--out", out).code == 0
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out).state_dict(), expected)
    assert "already holds" in call("merge", folder, adapter, "--out", out).err
    refused = call("merge", folder, adapter, "--out", tmp_path / "b", "--ram", "8KiB")
    assert "smallest budget" in refused.err


@pytest.mark.hub
@pytest.mark.thorough
def test_a_real_model_trains_within_its_smallest_budget(tmp_path, out):
    data = tuning.write_jsonl(tmp_path / "rows.jsonl", [{"user": "Hi", "assistant": "Ahoy!"}] * 3)
    command = [*COMMAND, "train", "HuggingFaceTB/SmolLM2-135M-Instruct", "--data", data]
    command += ["--out", out, "--batch-size", "1", "--save-steps", "0", "--ram"]
    refusal = subprocess.run([*command, "100MiB"], capture_output=True, text=True, check=False)
    mebibytes = int(re.search(r"--ram (\d+)MiB", refusal.stderr)[1])
    with subprocess.Popen([*command, f"{mebibytes}MiB"]) as process, watching(process.pid) as marks:
        assert process.wait() == 0
    assert sum(marks.values()) < mebibytes << 20 < 700 << 20
    losses = [step["loss"] for step in tuning.metrics(out)]
    assert losses[0] > losses[1] > losses[2]
    (out / "model.safetensors").unlink()


@pytest.mark.usefixtures("fixed_rates")
@pytest.mark.parametrize("verb", ["train", "rl"])
def test_a_run_that_is_out_of_time_resumes_to_the_same_bits(
    verb, call, tiny_folder, out, monkeypatch
):
    data = tuning.write_jsonl(out.with_name("rows.jsonl"), ROWS)
    options = {"max_steps": 3, "batch_size": 2, "lora_rank": 2, "lr": 0.01}
    if verb == "rl":
        options |= {"reward": "regex:a", "num_generations": 4, "max_completion_length": 8}
    run = functools.partial(getattr(outsize, verb), tiny_folder, data, **options)
    expected = tuning.signature(run(out=out.with_name("whole")))

    def monotonic():
        """Each step takes a minute."""
        return 60 * len(tuning.metrics(out)) if (out / "metrics.jsonl").exists() else 0

    monkeypatch.setattr(api, "time", SimpleNamespace(monotonic=monotonic))
    with pytest.raises(outsize.OutsizeError, match="--max-minutes ran out"):
        run(out=out, max_minutes=0.5)
    flags = [f"--{name.replace('_', '-')}={x}" for name, x in options.items()]
    words = verb, tiny_folder, "--data", data, "--out", out, *flags
    stopped = call(*words, "--max-minutes=0.5")
    assert (stopped.code, "resumes after step 2" in stopped.err) == (1, True)
    assert "Leave one out" in call(*words, "--max-minutes=9", "--save-steps=0").err
    assert call(*words, "--max-minutes=9").code == 0
    assert tuning.signature(out) == expected
