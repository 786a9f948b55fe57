"""A run's folder: refusals, faults, what is reported, and what is exported."""

import errno
import fcntl
import io
import json
import logging
import os
import re
import shutil
import signal
import tarfile
from datetime import date
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock
from support import tiny, tuning
from support.driving import edit_json, flip_byte
from support.marks import thorough
from transformers import AutoModelForCausalLM

import outsize
from outsize.checkpoint import export
from outsize.memory.ring import Ring
from outsize.training import run_folder
from outsize.training.trainer import Trainer

ROWS = tuning.chats(9, longest=30)
STEPS = {"batch_size": 2, "max_steps": 6, "lr": 1e-2}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def stop_after(steps, *arguments, **options):
    """As by Ctrl-C."""
    step, taken = Trainer.step, []

    def counting(*given):
        if len(taken) == steps:
            signal.raise_signal(signal.SIGINT)
        taken.append(None)
        return step(*given)

    with mock.patch.object(Trainer, "step", counting), pytest.raises(KeyboardInterrupt):
        outsize.train(*arguments, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_other_data_settings_or_model_are_told_what_differs(tiny_folder, save, out, caplog):
    caplog.set_level(logging.INFO)
    stop_after(3, tiny_folder, ROWS, out, **STEPS)
    before, given = contents(out), {"model": tiny_folder, "data": ROWS, "out": out} | STEPS
    for change, message in [
        ({"lr": 0.5, "seed": 1}, "--lr was 0.01, and is now 0.5; --seed was 0, and is now 1"),
        ({"lora_rank": 2}, "--lora-rank was not given, and is now 2"),
        ({"data": ROWS[::-1]}, "the data differs"),
        ({"model": save(tiny.random_model(seed=1))}, "the model differs"),
    ]:
        with pytest.raises(outsize.OutsizeError, match=message):
            outsize.train(**given | change)
    assert contents(out) == before
    outsize.train(**given | {"model": shutil.copytree(tiny_folder, out.with_name("moved"))})
    assert "Resuming after step 3 of 6" in caplog.text
    assert not (out / "state").exists()
    finished = contents(out)
    outsize.train(**given)
    assert "already finished" in caplog.text
    assert contents(out) == finished
    with pytest.raises(outsize.OutsizeError, match="--save-dtype was fp32"):
        outsize.train(**given, save_dtype="bf16")


@pytest.mark.parametrize(
    ("lora_rank", "name", "spoil"),
    [
        (None, "model.safetensors", Path.unlink),
        (2, "adapter_model.safetensors", lambda path: os.truncate(path, 9000)),
        thorough(2, "adapter_config.json", Path.unlink),
    ],
)
def test_a_finished_run_whose_result_is_lost_says_so(lora_rank, name, spoil, tiny_folder, out):
    outsize.train(tiny_folder, ROWS[:1], out, lora_rank=lora_rank)
    spoil(out / name)
    with pytest.raises(outsize.OutsizeError, match=rf"result is lost.*{name}.*start afresh"):
        outsize.train(tiny_folder, ROWS[:1], out, lora_rank=lora_rank)


@pytest.mark.parametrize("name", ["x.Q4_K_M.GGUF", "model.safetensors"])
def test_an_out_that_names_a_file_is_refused(name, tiny_folder, call, tmp_path, cache_dir):
    data = "--data", tuning.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    for verb, *rest in (
        ("train", *data),
        ("rl", *data, "--reward", "regex:a"),
        ("merge", tmp_path),
        ["pack"],
    ):
        run = call(verb, tiny_folder, *rest, "--out", tmp_path / name)
        assert (run.code, "Outsize writes a folder" in run.err) == (1, True)
        assert ("outsize export" in run.err) == name.lower().endswith("gguf")
    assert not (tmp_path / name).exists()
    assert not (cache_dir / "models").exists()


def test_a_folder_that_is_not_the_run_s_is_left_alone(tiny_folder, out):
    before = contents(tiny_folder)
    for place in tiny_folder, tiny_folder / "config.json", tiny_folder / "config.json/out":
        with pytest.raises(outsize.OutsizeError, match=r"already holds|run starts from"):
            outsize.train(tiny_folder, ROWS, place)
    assert contents(tiny_folder) == before
    with FileLock(out / ".outsize.lock"), pytest.raises(outsize.OutsizeError, match="Another"):
        outsize.train(tiny_folder, ROWS, out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": float("nan")}, "--lr must be a finite number"),
        ({"batch_size": 0}, "--batch-size must be"),
        ({"epochs": 0}, "--epochs must be"),
        ({"max_length": 641}, "the model's context is 640"),
        ({"lr_scheduler": "steep"}, "constant, linear, cosine"),
        ({"weights": "q8"}, "needs the original weights"),
        ({"lora_alpha": 4}, "Give --lora-rank too"),
        ({"eval_steps": 4}, "Give that too"),
        ({"columns": "question"}, "--columns must be like"),
        ({"eval_data": "nowhere.jsonl"}, "There is no file nowhere.jsonl"),
        ({"ram": "100MiB"}, r"smallest budget that works is --ram \d+MiB"),
    ],
)
def test_a_refusal_leaves_nothing_behind(options, message, tiny_folder, out, cache_dir):
    with pytest.raises(outsize.OutsizeError, match=message):
        outsize.train(tiny_folder, ROWS, out, **options)
    assert not out.exists()
    assert not (cache_dir / "models").exists()


def test_too_little_disk_is_refused_at_the_start(tiny_folder, out, monkeypatch):
    usage = shutil.disk_usage(out.parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=68 << 20))
    with pytest.raises(outsize.OutsizeError, match=r"needs \d+ MiB of disk.*--save-steps 0"):
        outsize.train(tiny_folder, ROWS, out)
    assert not out.exists()
    outsize.train(tiny_folder, ROWS, out, save_steps=0)


@pytest.mark.parametrize("share", [thorough(0.1), 0.35, thorough(0.6), thorough(0.97)])
def test_a_full_disk_loses_no_checkpoint(share, tiny_folder, miniature, out, monkeypatch):
    options = STEPS | {"save_steps": 1}
    options["ram"] = 2 * tuning.smallest_budget(tiny_folder, ROWS, out, **options)
    write, left = os.pwrite, [10**9]

    def failing(*given):
        left[0] -= 1
        if left[0] < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*given)

    monkeypatch.setattr(os, "pwrite", failing)
    expected = tuning.signature(outsize.train(tiny_folder, ROWS, out.with_name("whole"), **options))
    left[0] = int(share * (10**9 - left[0]))
    with pytest.raises(outsize.OutsizeError, match=r"No space left.*same command"):
        outsize.train(tiny_folder, ROWS, out, **options)
    assert (out / "state/checkpoint.json").exists() == (share > 0.1)
    left[0] = 10**9
    assert tuning.signature(outsize.train(tiny_folder, ROWS, out, **options)) == expected


def test_direct_writes_that_are_refused_late_are_buffered(tiny_folder, out, monkeypatch):
    expected, write = outsize.train(tiny_folder, ROWS, out.with_name("whole"), **STEPS), os.pwrite

    def fussy(descriptor, *rest):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return write(descriptor, *rest)

    monkeypatch.setattr(os, "pwrite", fussy)
    found = outsize.train(tiny_folder, ROWS, out, save_steps=1, **STEPS)
    assert tuning.signature(found) == tuning.signature(expected)


def test_a_damaged_or_newer_checkpoint_is_never_misread(tiny_folder, out):
    stop_after(2, tiny_folder, ROWS, out, **STEPS)
    record = out / "state/checkpoint.json"
    flip_byte(out / "state/slot-0.bin", 100)
    with pytest.raises(outsize.OutsizeError, match=r"slot-0.bin is damaged.*start afresh"):
        outsize.train(tiny_folder, ROWS, out, **STEPS)
    edit_json(record, run=json.loads(record.read_text())["run"] | {"step": 1})
    with pytest.raises(outsize.OutsizeError, match=r"checkpoint.json is damaged"):
        outsize.train(tiny_folder, ROWS, out, **STEPS)
    edit_json(record, version=3)
    with pytest.raises(outsize.OutsizeError, match="newer Outsize"):
        outsize.train(tiny_folder, ROWS, out, **STEPS)
    assert (out / "state/slot-0.bin").exists()


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_run_of_version_1_resumes(kind, tmp_path):
    with tarfile.open(FIXTURES / "run-v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    options = json.loads((tmp_path / "options.json").read_text())[kind]
    out = outsize.train(tmp_path / "model", tmp_path / "rows.jsonl", tmp_path / kind, **options)
    losses = [step["loss"] for step in tuning.metrics(out)]
    assert losses == pytest.approx(json.loads((tmp_path / "losses.json").read_text())[kind], 1e-5)
    assert tuning.metrics(out)[0]["seconds"] == 0  # Its own mark: the step was not taken again.


@pytest.mark.thorough
def test_every_read_is_prefetched_and_writes_are_as_planned(
    tiny_folder, miniature, plans, out, monkeypatch
):
    take, surprises = Ring.take, []

    def watched(ring, item):
        if ring.upcoming != item:
            surprises.append(item)
        return take(ring, item)

    monkeypatch.setattr(Ring, "take", watched)
    options = {"batch_size": 3, "epochs": 2, "save_steps": 0}
    least = tuning.smallest_budget(tiny_folder, ROWS, out, **options)
    outsize.train(tiny_folder, ROWS, out, ram=least, **options)
    assert not surprises
    written = [step["bytes_written"] for step in tuning.metrics(out)[3:]]
    assert sum(written) / len(written) == pytest.approx(plans[-1].written, rel=0.25)


def test_the_plot_and_tensorboard_have_every_step(tiny_folder, out):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = STEPS | {"tensorboard": True, "eval_data": ROWS[:1], "eval_steps": 4}
    stop_after(2, tiny_folder, ROWS, out, **options)
    outsize.train(tiny_folder, ROWS, out, **options)
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert {e.step: e.value for e in events} == pytest.approx(
        {step["step"]: step["loss"] for step in tuning.metrics(out)}
    )
    assert "eval_loss" in (out / "loss.svg").read_text()
    scores = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("eval_loss")
    assert scores[0].step == 0


def test_a_large_model_is_exported_in_shards_and_in_bf16_on_request(tiny_folder, out, monkeypatch):
    exact = tuning.tensors(outsize.train(tiny_folder, ROWS, out.with_name("fp32"), **STEPS))
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    outsize.train(tiny_folder, ROWS, out, save_dtype="bf16", **STEPS)
    assert len(list(out.glob("model-*.safetensors"))) > 2
    loaded = AutoModelForCausalLM.from_pretrained(out, dtype="auto").state_dict()
    torch.testing.assert_close(loaded, {n: t.bfloat16() for n, t in exact.items()}, rtol=0, atol=0)


@pytest.mark.thorough
@pytest.mark.probes
def test_a_dry_run_shows_and_predicts_but_writes_nothing(tiny_folder, out, monkeypatch, cache_dir):
    monkeypatch.setattr("sys.stdout", screen := io.TextIOWrapper(io.BytesIO(), "ascii"))
    rows = [{"user": "é\x1b[2J", "assistant": "A"}, {"user": "Q" * 99, "assistant": "A"}]
    outsize.train(tiny_folder, rows, out, dry_run=True, max_length=50)
    screen.seek(0)
    report = screen.read()
    assert "user: \\xe9\\x1b[2J<|end|>\nassistant: [[A<|end|>]]" in report
    assert "row 2: no reply within --max-length" in report
    assert all(re.search(rf"^{x} +.*\d", report, re.M) for x in ("Time", "Memory", "SSD writes"))
    assert not out.exists()
    assert not (cache_dir / "models").exists()


def test_a_template_that_prints_the_date_keeps_to_the_first_day(save, out, monkeypatch):
    folder, rows = save(tiny.random_model()), tuning.chats(2)
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%B') }}" + tiny.TEMPLATE)

    def train(month, out):
        today = {"today": lambda: date(2030, month, 1)}
        monkeypatch.setattr(run_folder, "date", type("Then", (date,), today))
        return tuning.signature(outsize.train(folder, rows, out, max_steps=1))

    assert train(1, out) == train(2, out) != train(2, out.with_name("other"))
