"""Whole runs with `--optimizer adamw8bit` and `galore`."""

import json
import math
import random
import signal
import tarfile
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import ranked, rewarding, tiny, tuning
from support.galore import GaLore
from support.marks import thorough

import outsize
from outsize import _native
from outsize.errors import InputError
from outsize.memory.swap_files import Storage, SwapFiles
from outsize.system.sizes import KIB
from outsize.training.job import Job
from outsize.training.metrics import Metrics
from outsize.training.optimisers import SMALL_VALUES
from outsize.training.planned_job import PlannedJob
from outsize.training.trainer import Trainer

ROWS = tuning.chats(9, longest=20)
STEPS = {"batch_size": 3, "max_steps": 5, "lr": 1e-3, "weight_decay": 0.1}
ADAM8 = {"optimizer": "adamw8bit"}
GALORE = {"optimizer": "galore", "galore_rank": 6, "galore_update_steps": 3}
BOTH = pytest.mark.parametrize("chosen", [ADAM8, GALORE], ids=["adamw8bit", "galore"])
FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-v2-galore.tar.xz"


def stopping_after(step):
    """As if killed, once that step's checkpoint is whole."""
    add = Metrics.add

    def adding(metrics, record):
        if record["step"] == step + 1:
            raise KeyboardInterrupt
        add(metrics, record)

    return mock.patch.object(Metrics, "add", adding)


def paper_galore(model, parameters, lr, weight_decay):
    linear = [x for n, x in model.named_parameters() if "proj" in n and x.numel() >= SMALL_VALUES]
    others = [x for x in parameters if not any(x is each for each in linear)]
    groups = [{"params": linear}, {"params": others, "rank": 0}]
    return GaLore(groups, lr, weight_decay, GALORE["galore_rank"], GALORE["galore_update_steps"])


@BOTH
def test_steps_follow_pytorch(chosen, save, out, monkeypatch):
    model = tiny.random_model(num_hidden_layers=2)
    start = {name: x.clone() for name, x in model.state_dict().items()}
    options = STEPS | {"lr": 1e-4}  # At a higher rate, this model magnifies any difference.
    outsize.train(save(model), ROWS, out, shuffle=False, **options, **chosen)
    if chosen is GALORE:
        monkeypatch.setattr(torch.optim, "AdamW", partial(paper_galore, model))
    steps, _, weights = tuning.reference_run(model, tiny.tokenizer(), ROWS, **options)
    losses = [[step["loss"] for step in each] for each in (tuning.metrics(out), steps)]
    assert losses[0] == pytest.approx(losses[1], rel=5e-4)
    for name, found in tuning.tensors(out).items():
        ours, theirs = found - start[name], weights[name] - start[name]
        assert 0.85 < ours.norm() / theirs.norm() < 1.15
        # Where singular values are close, the iteration settles on other vectors than an SVD's.
        most = 0.8 if chosen is GALORE and "proj" in name else 0.05
        # Adam turns a gradient that is all rounding into a whole step, so a few weights stray.
        assert (ours - theirs).abs().mean() < most * theirs.abs().mean()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", GALORE),  # Its embedding has the moments of adamw8bit.
        thorough("llama", ADAM8),
        thorough("qwen3_moe", GALORE),
        thorough("qwen3_moe", ADAM8),
        thorough("qwen3_moe", ADAM8 | {"lora_rank": 41, "lora_targets": "attention,experts"}),
    ],
)
def test_the_same_bits_at_any_budget_threads_and_stop(
    family, options, save, miniature, plans, monkeypatch, tmp_path
):
    wide = {"moe_intermediate_size": 62} if family == "qwen3_moe" else {}
    model = tiny.random_model(family, num_hidden_layers=2, tie_word_embeddings=True, **wide)
    run, options = partial(outsize.train, folder := save(model), ROWS), STEPS | options
    expected = tuning.signature(run(tmp_path / "whole", **options))
    least = tuning.smallest_budget(folder, ROWS, out := tmp_path / "broken", **options)
    budgets = [least, plans[0].memory, random.Random(0).randint(least, plans[0].memory)]
    isas = _native.supported_isas() * 2
    for step, ram, isa in zip([2, 3], budgets, isas[1:], strict=False):
        monkeypatch.setenv("OUTSIZE_ISA", isa)
        with stopping_after(step), pytest.raises(KeyboardInterrupt):
            run(out, ram=ram, threads=step, save_steps=1, **options)
    assert any(plan.on_disk["optimiser"] for plan in plans)
    assert tuning.signature(run(out, ram=budgets[2], threads=1, **options)) == expected


def test_state_is_written_as_the_plan_says(save, miniature, plans, out):
    """A projector is written only by the updates that change it: here the first and the fourth."""
    options, writes, layouts = STEPS | GALORE | {"save_steps": 0, "batch_size": 1}, [], []
    folder = save(tiny.random_model(num_hidden_layers=1))
    write, initialise = SwapFiles.write, Trainer.initialise

    def writing(files, partition, address):
        writes.append(partition)
        write(files, partition, address)

    def noting(trainer, *given):
        layouts.append(trainer.layout)
        initialise(trainer, *given)

    ram = tuning.smallest_budget(folder, ROWS, out, **options)
    with (
        mock.patch.object(SwapFiles, "write", writing),
        mock.patch.object(Trainer, "initialise", noting),
    ):
        outsize.train(folder, ROWS, out, ram=ram, **options)
    layout, resident = layouts[0], set(plans[-1].resident)
    assert layout.projectors - resident
    for group in layout.groups():
        for partition in set(group.partitions) - resident if group.name == "optimiser" else ():
            assert writes.count(partition) == (5 if group.updated else 2)


def test_a_tied_table_s_gradient_is_written_twice_in_a_pass(save, miniature, plans, out):
    """Once by the head, and once as the sum. That of its lookups is added while it is at hand."""
    folder, writes, write = save(tiny.random_model(tie_word_embeddings=True)), [], SwapFiles.write
    layouts, step = [], Trainer.step
    options = {"batch_size": 1, "max_steps": 1}
    ram = tuning.smallest_budget(folder, ROWS, out, **options)
    with (
        mock.patch.object(SwapFiles, "write", lambda f, p, a: writes.append(p) or write(f, p, a)),
        mock.patch.object(Trainer, "step", lambda t, *a: layouts.append(t.layout) or step(t, *a)),
    ):
        outsize.train(folder, ROWS, out, ram=ram, **options)
    lookups = {each for parts in layouts[0].later_gradients.values() for each in parts}
    assert lookups - set(plans[-1].resident)
    assert any(each.storage is Storage.SCRATCH for each in writes)
    assert not lookups & set(writes)


def test_plans_show_less_state(tiny_folder, call, monkeypatch, tmp_path):
    monkeypatch.setattr(PlannedJob, "rates", Job.rates)  # `plan` is to probe nothing either.
    data = tuning.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    dry_run = "train", tiny_folder, "--data", data, "--out", tmp_path / "out", "--dry-run"
    sizes = {}
    for name in "adamw", "adamw8bit", "galore":
        shown = call(*dry_run, "--optimizer", name).out
        assert (f"parameters, with {name}\n" in shown) == (name != "adamw")
        shown = call("plan", tiny_folder, "--train", "--optimizer", name, "--json").out
        sizes[name] = json.loads(shown)["bytes"]["disk"]
    assert sizes["adamw"] > sizes["adamw8bit"] > sizes["galore"]


def test_galore_s_workspace_is_in_the_plan(tiny_folder, miniature, plans, out):
    for chosen in ADAM8, GALORE:
        outsize.train(tiny_folder, ROWS, out, dry_run=True, **chosen)
    assert plans[1].process - plans[0].process == 4096


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (GALORE | {"lora_rank": 4}, "use --optimizer adamw8bit"),
        (ADAM8 | {"galore_rank": 4}, "is for --optimizer galore"),
    ],
)
def test_refusals(options, message, tiny_folder, out):
    with pytest.raises(InputError, match=message):
        outsize.train(tiny_folder, ROWS, out, **options)


def test_a_stored_run_resumes_to_the_same_bits_and_only_with_its_optimiser(tmp_path):
    """It was stopped after step 2, and has fp32 moments, 8-bit ones and projectors."""
    with tarfile.open(FIXTURE) as files:
        files.extractall(tmp_path, filter="data")
    run = partial(outsize.train, tmp_path / "model", tmp_path / "rows.jsonl", **STEPS)
    with pytest.raises(InputError, match="--optimizer was galore, and is now adamw8bit"):
        run(tmp_path / "run", **ADAM8)
    resumed, whole = (run(tmp_path / name, **GALORE) for name in ("run", "whole"))
    assert tuning.signature(resumed) == tuning.signature(whole)


@pytest.mark.thorough
@BOTH
def test_rl_samples_from_the_weights_that_it_trains(chosen, tiny_folder, out):
    outsize.rl(tiny_folder, rewarding.PROMPTS, rewarding.varied, out, **rewarding.STEPS, **chosen)
    assert {step["logprob_gap"] for step in tuning.metrics(out)} == {0}
    assert all(math.isfinite(step["grad_norm"]) for step in tuning.metrics(out))


@pytest.mark.thorough
@BOTH
def test_ranks_and_their_checkpoints(chosen, tiny_folder, miniature, tmp_path):
    """With one row a step, no sum depends on the ranks, so the bits are those of one process."""
    options = STEPS | chosen | {"batch_size": 1, "save_steps": 1, "max_grad_norm": 0}
    expected = tuning.tensors(outsize.train(tiny_folder, ROWS, tmp_path / "alone", **options))
    given = tiny_folder, ROWS, (out := tmp_path / "out")
    with stopping_after(1), pytest.raises(KeyboardInterrupt):
        outsize.train(*given, **options)
    ram = tuning.smallest_budget(*given, **options) + 200 * KIB
    work = "train", given, options | {"parallel": "data", "ram": ram}
    ranked.outcomes(ranked.learn, work, (*work, (signal.SIGTERM, 2)))
    assert 1 < len(tuning.metrics(out)) < 5
    found = tuning.tensors(outsize.train(*given, **options))
    assert all(torch.equal(found[name], x) for name, x in expected.items())
