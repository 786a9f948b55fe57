"""Distillation against TRL's loss and plain PyTorch, with teachers of every kind."""

import random
import shutil
import signal
import warnings
from types import SimpleNamespace

import pytest
import torch
from support import gguf_files, ranked, tiny, tuning
from support.marks import thorough

import outsize
from outsize import OutsizeError, _native
from outsize.checkpoint.manifest import WEIGHTS_FILE
from outsize.memory.ring import Ring
from outsize.memory.swap_files import SwapFiles
from outsize.ops.compute import Compute
from outsize.ops.eager import EagerOps
from outsize.planning import training
from outsize.runtime import loading
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.training.distillation import Distillation
from outsize.training.trainer import Trainer

ROWS = tuning.chats(6, longest=30)
STEPS = {"batch_size": 3, "max_steps": 2, "lr": 1e-3}
EXACT = {"kv_cache": "f32", "shuffle": False}
WIDER = {"seed": 1, "num_hidden_layers": 2, "hidden_size": 96}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save(tiny.random_model("qwen3_moe", **WIDER), tmp_path_factory.mktemp("teacher"))


def trl_loss(*arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        from trl.experimental.gkd import GKDTrainer
    return GKDTrainer.generalized_jsd_loss(*arguments, **options)


def distil(student, teacher, out, rows=ROWS, **options):
    return outsize.train(student, rows, out, method="distill", teacher=teacher, **STEPS | options)


def smallest_budget(student, teacher, out, rows=ROWS, **options):
    options = STEPS | options | {"method": "distill", "teacher": teacher}
    return tuning.smallest_budget(student, rows, out, **options)


class Taught:
    """A student whose loss is TRL's, for `reference_run`."""

    def __init__(self, student, teacher, **options):
        self._models, self._options = (student, teacher), options
        self.named_parameters = student.named_parameters

    def __call__(self, tokens, labels, num_items_in_batch):
        own, taught = (model(tokens).logits[:, :-1] for model in self._models)
        shared = min(own.shape[2], taught.shape[2])
        given = own[..., :shared], taught[..., :shared].detach(), labels[:, 1:]
        options = self._options | {"num_items_in_batch": num_items_in_batch}
        return SimpleNamespace(loss=trl_loss(*given, **options))


@pytest.mark.parametrize("beta", [0, 1e-3, 0.5, 0.9, 1])
@pytest.mark.parametrize(("temperature", "spread"), [(1, 3), (2.5, 3), (0.5, 40)])
def test_the_loss_and_its_gradient_are_trls(beta, temperature, spread):
    """With the widest spread, most probabilities are too small for a float."""
    torch.manual_seed(0)
    own, taught = spread * torch.randn(2, 9, 1001)
    taught[0], taught[1] = own[0], own[1] + 0.1 * torch.randn(1001)
    exact = own.clone().requires_grad_()
    expected = trl_loss(exact, taught, None, beta, temperature, "none").sum(1)
    (0.25 * expected.sum()).backward()
    store, results = SimpleNamespace(workspace=SimpleNamespace(take=torch.empty)), []
    for threads, isa in enumerate(_native.supported_isas(), 1):
        ops = EagerOps(Compute(_native.Cpu(isa, threads)), store)
        loss = Distillation(None, beta, temperature, 0.25)
        scores, gradient = loss.of_logits(ops, own.clone(), taught.clone())
        results.append((scores, gradient.tolist()))
    torch.testing.assert_close(-torch.tensor(scores), expected, rtol=2e-5, atol=1e-6)
    limit = 2e-5 * float(exact.grad.abs().max()) + 1e-7 * spread
    torch.testing.assert_close(gradient, exact.grad, rtol=0, atol=limit)
    assert all(each == results[0] for each in results)


@pytest.mark.parametrize(
    ("family", "vocab_size", "loss", "lora"),
    [
        ("qwen3_moe", 304, {"beta": 0.3, "temperature": 2.0}, {}),
        ("gemma3_text", 272, {"beta": 0.0}, {"lora_rank": 3, "lora_alpha": 5}),
        thorough("granite", 272, {"beta": 1.0}, {}),
        thorough("qwen3_5_moe_text", 275, {}, {}),
        thorough("gemma4_text", 275, {}, {}),
        thorough("deepseek_v4", 275, {}, {}),
    ],
)
def test_steps_are_those_of_pytorch(family, vocab_size, loss, lora, save, miniature, tmp_path):
    """In the smallest budget. Gemma 4 has a table on the drive, and DeepSeek V4 wider rows."""
    student = tiny.random_model(num_hidden_layers=2)
    teacher = tiny.random_model(family, seed=1, vocab_size=vocab_size)
    folders = save(student), save(teacher)
    student = tuning.with_adapter(student, *lora.values()) if lora else student
    taught = Taught(student, teacher, **loss)
    scored = [tuning.labelled(tiny.tokenizer(), row["messages"]) for row in ROWS[:2]]
    count = sum(int((labels != -100).sum()) for _, labels in scored)
    expected, gradients, _ = tuning.reference_run(taught, tiny.tokenizer(), ROWS, **STEPS)

    options = EXACT | loss | lora | {"eval_data": ROWS[:2]}
    options["ram"] = smallest_budget(*folders, tmp_path / "none", **options)
    options |= STEPS | {"method": "distill", "teacher": folders[1]}
    ours = tuning.train_noting_gradients(folders[0], ROWS, out := tmp_path / "out", **options)
    assert ours.keys() == gradients.keys()
    for name, gradient in gradients.items():
        limit = 2e-4 * float(gradient.abs().max())
        torch.testing.assert_close(ours[name], gradient, rtol=0, atol=limit, msg=name)
    for step, theirs in zip(tuning.metrics(out)[-2:], expected, strict=True):
        assert {name: step[name] for name in theirs} == pytest.approx(theirs, rel=2e-4)
    held_out = sum(taught(*row, count).loss.item() for row in scored)
    assert step["eval_loss"] == pytest.approx(held_out, rel=2e-4)


@pytest.mark.parametrize("lora_rank", [None, thorough(3)])
def test_any_plan_and_any_interruption_give_the_same_bits(
    lora_rank, save, teacher, miniature, plans, monkeypatch, tmp_path
):
    rng, student = random.Random(0), save(tiny.random_model(num_hidden_layers=1))
    options = {"lora_rank": lora_rank, "teacher_weights": "q4", "max_steps": 3, "save_steps": 1}
    expected = tuning.signature(distil(student, teacher, tmp_path / "whole", **options))
    ample, least = plans[-1].memory, smallest_budget(student, teacher, tmp_path / "none", **options)
    monkeypatch.setattr(training, "step_seconds", lambda *_: rng.random() * 1e9)
    step, take, surprises = Trainer.step, Ring.take, []

    def interrupted(*arguments):
        result = step(*arguments)
        signal.raise_signal(signal.SIGINT)
        return result

    def watched(ring, item):
        surprises.extend([item] * (ring.upcoming != item))
        return take(ring, item)

    monkeypatch.setattr(Trainer, "step", interrupted)
    monkeypatch.setattr(Ring, "take", watched)
    out = tmp_path / "broken"
    for threads, ram in (2, least), (3, (least + ample) // 2):
        with pytest.raises(KeyboardInterrupt):
            distil(student, teacher, out, ram=ram, threads=threads, **options)
        assert plans[-1].memory <= ram
    distil(student, shutil.copytree(teacher, tmp_path / "moved"), out, ram=least, **options)
    assert plans[-1].on_disk["weights"]
    assert tuning.signature(out) == expected
    assert not surprises


def test_a_streamed_teachers_blocks_are_read_once_for_a_pass(
    save, miniature, plans, monkeypatch, tmp_path
):
    student = save(tiny.random_model(num_hidden_layers=1))
    teacher, reads, read = save(tiny.random_model(seed=1)), [], SwapFiles.read
    options = {"max_steps": 1, "rows": [{"text": "abc" * 30}]}
    options["ram"] = smallest_budget(student, teacher, tmp_path / "none", **options)

    def noted(files, partition, address):
        reads.append(files._frozen.get(partition))
        read(files, partition, address)

    monkeypatch.setattr(SwapFiles, "read", noted)
    (step,) = tuning.metrics(distil(student, teacher, tmp_path / "out", **options))
    chunks = -(-step["trained_tokens"] // plans[-1].policy.head_rows)
    counts = {slab: reads.count(slab) for slab in filter(None, reads)}
    assert {count for slab, count in counts.items() if ".layers." in slab.name} == {1}
    assert max(counts.values()) == chunks > 1


def test_a_quantised_gguf_file_teaches_what_it_serves(save, tiny_folder, tmp_path):
    teacher, path = gguf_files.small_model(), tmp_path / "teacher.gguf"
    gguf_files.write(teacher, path, ["Q8_0", "Q4_0"])  # It rounds the model too.
    taught = Taught(tiny.random_model(), teacher)
    steps = STEPS | {"max_steps": 1}
    (expected,), *_ = tuning.reference_run(taught, tiny.tokenizer(), ROWS, **steps)
    for activations, tolerance in ("fp32", 1e-4), ("auto", 1e-2):
        options = steps | EXACT | {"activations": activations}
        (step,) = tuning.metrics(distil(tiny_folder, path, tmp_path / activations, **options))
        assert step["loss"] == pytest.approx(expected["loss"], rel=tolerance)


def test_a_model_may_teach_an_adapter_over_its_rounded_self(tiny_folder, tmp_path):
    options = {"lora_rank": 3, "beta": 0, "max_steps": 1}
    (same,) = tuning.metrics(distil(tiny_folder, tiny_folder, tmp_path / "same", **options))
    assert same["loss"] == same["grad_norm"] == 0
    out = distil(tiny_folder, tiny_folder, tmp_path / "rounded", weights="q4", **options)
    assert tuning.metrics(out)[0]["loss"] > 1e-3


def test_an_adapter_teaches_as_it_serves(teacher, miniature, tmp_path):
    """A student that carries on from the teacher's own adapter has nothing to learn."""
    options = {"lora_rank": 2, "lora_targets": "attention,experts,head", "lr": 0.1}
    adapter = outsize.train(teacher, ROWS, tmp_path / "adapter", **STEPS | options)
    one = {"beta": 0, "max_steps": 1}
    ram = smallest_budget(adapter, adapter, tmp_path / "none", **one)
    (same,) = tuning.metrics(distil(adapter, adapter, tmp_path / "same", ram=ram, **one))
    assert same["loss"] == 0
    (full,) = tuning.metrics(distil(teacher, adapter, tmp_path / "full", **one))
    assert full["loss"] > 0.1
    with pytest.raises(OutsizeError, match="the teacher differs"):
        distil(teacher, teacher, tmp_path / "full", **one)


def test_a_run_knows_its_teacher(save, tiny_folder, teacher, out):
    distil(tiny_folder, teacher, out, max_steps=1)
    for other, options, words in [
        (tiny_folder, {}, "the teacher differs"),
        (teacher, {"teacher_weights": "q8"}, "the teacher differs"),
        (teacher, {"temperature": 2}, "--temperature was 1.0"),
    ]:
        with pytest.raises(OutsizeError, match=words):
            distil(tiny_folder, other, out, max_steps=1, **options)


def test_a_dry_run_shows_the_teacher(call, tiny_folder, teacher, out, tmp_path):
    data = tuning.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    options = "--method", "distill", "--teacher", teacher, "--teacher-weights", "q8", "--dry-run"
    result = call("train", tiny_folder, "--data", data, "--out", out, *options)
    assert result.code == 0
    assert f"{teacher}: q8" in result.out
    assert "beta 0.5, temperature 1" in result.out
    assert not out.exists()


def test_refusals(save, tiny_folder, out):
    small = save(tiny.random_model(num_hidden_layers=1, vocab_size=272, max_position_embeddings=64))
    with pytest.raises(OutsizeError, match="teacher's context is 64"):
        distil(tiny_folder, small, out, max_length=100)
    with pytest.raises(OutsizeError, match="vocabulary lacks"):
        distil(tiny_folder, small, out, rows=[{"input_ids": [5, 273, 6]}])
    path = small / "tokenizer.json"
    path.write_text(path.read_text().replace('"one"', '"eno"'))
    with pytest.raises(OutsizeError, match="another tokenizer"):
        distil(tiny_folder, small, out)
    assert not out.exists()


def test_an_added_token_that_differs_gets_a_warning(save, tiny_folder, out, caplog):
    path = save(tiny.random_model(num_hidden_layers=1)) / "tokenizer.json"
    path.write_text(path.read_text().replace("<|end|>", "<|spare|>"))
    distil(tiny_folder, path.parent, out, dry_run=True)
    assert "1 of the student's added tokens, such as '<|end|>'" in caplog.text


def test_damage_to_the_teacher_is_not_laid_to_the_student(tiny_folder, teacher, out):
    own, theirs = (
        loading.pack(ModelFiles(str(folder), Options.parse(weights="q8"))) / WEIGHTS_FILE
        for folder in (tiny_folder, teacher)
    )
    theirs.write_bytes(bytes(theirs.stat().st_size))
    options = {"lora_rank": 1, "weights": "q8", "teacher_weights": "q8", "max_steps": 1}
    with pytest.raises(OutsizeError, match="packed afresh"):
        distil(tiny_folder, teacher, out, **options)
    assert own.exists()
    distil(tiny_folder, teacher, out, **options)


@pytest.mark.thorough
def test_ranks_share_the_rows(save, teacher, miniature, tmp_path):
    """The student is a mixture, so that its balancing loss is shared too."""
    student = save(tiny.random_model("olmoe", num_hidden_layers=2))
    options = {"eval_data": ROWS[:1], "router_aux_loss_coef": 0.1, "batch_size": 5}
    expected = tuning.metrics(distil(student, teacher, tmp_path / "alone", **options))
    options = STEPS | options | {"method": "distill", "teacher": teacher, "parallel": "data"}
    ranked.succeed(ranked.learn, *[("train", (student, ROWS, tmp_path / "out"), options)] * 2)
    for ours, alone in zip(tuning.metrics(tmp_path / "out"), expected, strict=True):
        for name in alone.keys() & {"loss", "aux_loss", "grad_norm", "eval_loss"}:
            assert ours[name] == pytest.approx(alone[name], rel=1e-4)
