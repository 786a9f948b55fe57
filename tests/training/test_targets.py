"""`--lora-targets`, and training adapters on experts, against PEFT."""

import pytest
import torch
from peft import PeftModel
from support import driving, rewarding, tiny, tuning
from support.adapters import scores, served_scores
from support.marks import thorough
from transformers import AutoModelForCausalLM

import outsize
from outsize import OutsizeError
from outsize.memory import expert_blocks
from outsize.memory.ring import Ring
from outsize.models.config import Config
from outsize.models.families import build_model
from outsize.options.training import Settings
from outsize.runtime.options import Options
from outsize.training.layout import Layout, master
from outsize.training.merge import merge
from outsize.training.targets import choose_factors
from outsize.training.trainer import Trainer

ROWS, TOKENS = tuning.chats(4, longest=20), list(range(3, 50))
STEPS = {"batch_size": 2, "max_steps": 3, "lr": 1e-2, "lora_rank": 3}
EVERYTHING = "attention,mlp,experts,head"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def mixture(family="qwen3_moe", **config):
    return tiny.random_model(family, **{"num_hidden_layers": 2} | config)


@pytest.fixture(scope="module")
def deepseek():
    """Its first layer is dense, and the others have a shared expert."""
    return build_model(Config(tiny.random_model("deepseek_v3").config.to_dict()), master)


@pytest.mark.parametrize(
    ("names", "modules"),
    [
        ("head", "lm_head"),
        ("attention", "q_a_proj q_b_proj kv_a_proj_with_mqa o_proj"),
        ("experts", "experts.gate_up_proj experts.down_proj"),
        ("down_proj", "mlp.down_proj shared_experts.down_proj experts.down_proj"),
        ("experts.gate_proj,experts.up_proj,lm_head", "experts.gate_up_proj lm_head"),
        ("layers.0.mlp.up_proj", "mlp.up_proj"),
    ],
)
def test_what_names_choose(names, modules, deepseek):
    chosen = choose_factors(deepseek, 2, 4, names.split(",")).values()
    found = {".".join(x.module.split(".")[-2:]).removeprefix("self_attn.") for x in chosen}
    assert found == set(modules.split())


@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        (
            ["head", "qproj"],
            "'qproj', which matches nothing.* attention, mlp, experts, head, down_",
        ),
        (["kv_b_proj"], "matches nothing that takes an adapter"),
        (["up_proj"], "gate_proj and up_proj share"),
    ],
)
def test_names_that_are_refused(names, complaint, deepseek):
    with pytest.raises(OutsizeError, match=complaint):
        choose_factors(deepseek, 2, 4, names)


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "lora_targets": EVERYTHING}], ids=str)
def test_every_partition_is_planned_once(lora, deepseek):
    layout = Layout(deepseek, Settings(**lora))
    moments = [each for own in layout.moments.values() for each in own]
    planned = [partition for group in layout.groups() for partition in group.partitions]
    assert sorted(planned) == sorted(
        [*layout.values.values(), *layout.gradients.values(), *moments]
    )


def test_a_dense_model_has_no_experts(tiny_folder, tmp_path):
    with pytest.raises(OutsizeError, match=r"'experts'.* Choose from attention, mlp, head, down"):
        outsize.train(tiny_folder, ROWS, tmp_path / "out", lora_rank=2, lora_targets="experts")
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize(
    ("family", "targets", "config"),
    [
        ("deepseek_v3", EVERYTHING, {"tie_word_embeddings": True}),
        thorough("gpt_oss", "experts", {}),
        thorough("mixtral", "w1,w3,q_proj", {}),
        thorough("granitemoe", "1.block_sparse_moe.experts.down_proj", {}),
        thorough("nemotron_h", EVERYTHING, {"num_hidden_layers": 4}),
        thorough("qwen3_5_moe_text", EVERYTHING, {}),
        thorough("inkling2_loop_text", "experts", None),
        thorough("llama", "head", {"tie_word_embeddings": True}),
    ],
)
def test_steps_are_pefts_and_it_loads_the_result(family, targets, config, save, tmp_path):
    folder = save(tiny.random_model(family) if config is None else mixture(family, **config))
    options = {"lora_targets": targets, "kv_cache": "f32", "shuffle": False}
    start = outsize.train(
        folder, ROWS, tmp_path / "0", **STEPS | options | {"lr": 0, "max_steps": 1}
    )
    out = outsize.train(folder, ROWS, tmp_path / "out", **STEPS | options)

    def load(adapter):
        model = AutoModelForCausalLM.from_pretrained(folder)
        return PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()

    steps, _, values = tuning.reference_run(load(start), tiny.tokenizer(), ROWS, **STEPS)
    found = tuning.tensors(out)
    assert found.keys() == values.keys()
    assert max((found[name] - x).abs().mean() for name, x in values.items()) < 1e-4
    figures = [[[x["loss"], x["grad_norm"]] for x in run] for run in (tuning.metrics(out), steps)]
    torch.testing.assert_close(*map(torch.tensor, figures), rtol=3e-4, atol=0)

    expected = scores(load(out), TOKENS)
    assert (expected - scores(load(start), TOKENS)).abs().max() > 0.02
    torch.testing.assert_close(served_scores(out, TOKENS), expected, rtol=0, atol=3e-4)
    merge(str(folder), out, tmp_path / "merged", Options.parse(), "fp32")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(scores(merged, TOKENS), expected, rtol=0, atol=3e-4)


@pytest.mark.usefixtures("miniature", "fixed_rates")
@pytest.mark.parametrize("optimizer", ["adamw", thorough("adamw8bit")])
def test_blocks_that_are_swapped_and_resumed_give_the_same_bits(
    optimizer, save, plans, monkeypatch, tmp_path
):
    job = save(mixture("olmoe")), ROWS
    options = STEPS | {"lora_targets": "experts,q_proj", "weights": "q4", "optimizer": optimizer}
    options |= {"lora_rank": 9, "eval_data": ROWS[:1], "save_steps": 1}
    expected = tuning.signature(outsize.train(*job, tmp_path / "ample", **options, threads=1))
    options["ram"] = tuning.smallest_budget(*job, tmp_path / "none", **options, threads=3)
    take, step, surprises = Ring.take, Trainer.step, []

    def watched(ring, item):
        surprises.extend([item] * (ring.upcoming != item))
        return take(ring, item)

    def failing(trainer, *given):
        if trainer.updates == 2:
            trainer.settle()
            raise KeyboardInterrupt
        return step(trainer, *given)

    monkeypatch.setattr(Ring, "take", watched)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", failing)
        with pytest.raises(KeyboardInterrupt):
            outsize.train(*job, tmp_path / "tight", **options, threads=3)
    assert (
        tuning.signature(outsize.train(*job, tmp_path / "tight", **options, threads=3)) == expected
    )
    assert all(plans[-1].on_disk[name] for name in ("weights", "gradients", "optimiser"))
    assert plans[-1].in_memory["weights"] < plans[0].in_memory["gradients"]
    assert not surprises


@pytest.mark.thorough
@pytest.mark.usefixtures("miniature", "fixed_rates")
def test_rollouts_have_no_gap_wherever_the_blocks_lie(save, monkeypatch, tmp_path):
    job = save(mixture("olmoe", num_hidden_layers=3)), rewarding.PROMPTS, rewarding.varied
    options = rewarding.STEPS | {"lora_rank": 9, "lora_targets": "experts", "max_steps": 2}
    expected = rewarding.signature(outsize.rl(*job, tmp_path / "ample", **options))
    assert {step["logprob_gap"] for step in tuning.metrics(tmp_path / "ample")} == {0}
    ram = driving.smallest_budget(lambda ram: outsize.rl(*job, tmp_path / "x", **options, ram=ram))
    reads, fetch = [], expert_blocks._Source.fetch_all
    monkeypatch.setattr(expert_blocks._Source, "fetch_all", lambda *x: reads.append(1) or fetch(*x))
    assert rewarding.signature(outsize.rl(*job, tmp_path / "tight", **options, ram=ram)) == expected
    assert reads
