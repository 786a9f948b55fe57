"""Serving adapters on experts, against PEFT."""

import json
from contextlib import closing

import pytest
import torch
from safetensors.torch import save_file
from support import tiny
from support.adapters import ON_EXPERTS, save_adapter, scores, served_scores
from support.driving import edit_json, greedy, ids, smallest_budget
from support.marks import thorough
from transformers import AutoModelForCausalLM

from outsize import LLM, OutsizeError, _native
from outsize.engine.engine import Engine
from outsize.memory.expert_blocks import CachedBlocks
from outsize.runtime.options import Options
from outsize.training.merge import merge

TOKENS = list(range(3, 70))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def mixture(family="qwen3_moe", **config):
    return tiny.random_model(family, **{"num_hidden_layers": 2} | config)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt_oss", ON_EXPERTS | {"r": 5}),
        # PEFT turns these into parameters, of which gate_up_proj gets twice the rank.
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
        thorough("mixtral", ON_EXPERTS | {"use_rslora": True, "dtype": torch.bfloat16}),
        thorough("olmoe", ON_EXPERTS | {"target_parameters": ["1.mlp.experts.down_proj"]}),
        thorough("granitemoe", ON_EXPERTS | {"target_parameters": ["gate_up_proj"]}),
        thorough("nemotron_h", ON_EXPERTS | {"target_parameters": ["up_proj", "down_proj"]}),
    ],
    ids=str,
)
def test_logprobs_match_peft_and_so_does_the_merged_model(family, config, save, tmp_path):
    model = tiny.random_model(family) if family == "nemotron_h" else mixture(family)
    folder, base = save(model), scores(model, TOKENS)
    expected = scores(save_adapter(model, tmp_path / "a", **config), TOKENS)
    assert (expected - base).abs().max() > 0.02
    found = served_scores(folder, TOKENS, tmp_path / "a")
    torch.testing.assert_close(found, expected, rtol=0, atol=3e-4)
    merge(str(folder), tmp_path / "a", tmp_path / "merged", Options.parse(), "fp32")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(scores(merged, TOKENS), expected, rtol=0, atol=3e-4)


def test_an_older_adapter_has_a_pair_for_each_matrix(save, tmp_path):
    """With ranks and scales that differ, and an expert that has none."""
    model, tensors = mixture("mixtral"), {}
    folder = save(model)
    for layer, block in enumerate(model.model.layers):
        experts = block.mlp.experts
        for expert in 0, 1, 3:
            gate, up = experts.gate_up_proj.data[expert].chunk(2)
            for name, matrix in {
                "w1": gate,
                "w3": up,
                "w2": experts.down_proj.data[expert],
            }.items():
                rank, alpha = 2 + expert, 12 if name == "w3" else 3
                down, up = torch.randn(rank, matrix.shape[1]), torch.randn(len(matrix), rank) / 50
                matrix += alpha / rank * up @ down
                module = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}"
                tensors[f"{module}.{name}.lora_A.weight"] = down
                tensors[f"{module}.{name}.lora_B.weight"] = up
    (adapter := tmp_path / "a").mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "alpha_pattern": {"w3": 12}}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    found = served_scores(folder, TOKENS, adapter)
    torch.testing.assert_close(found, scores(model, TOKENS), rtol=0, atol=3e-4)


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("weights", ["q4", thorough("original")])
def test_mixed_batches_and_streamed_blocks_give_the_bits_of_each_alone(
    weights, save, tmp_path, monkeypatch
):
    shape = {"family": "olmoe", "num_hidden_layers": 4}
    folder = save(mixture(**shape))
    for seed, config in enumerate([{"r": 12}, {"target_parameters": ["down_proj"]}]):
        save_adapter(mixture(**shape), tmp_path / f"all/{seed}", seed, **ON_EXPERTS | config)
    names, params = [None, "0", "1", "0"], greedy(12, ignore_eos=True)
    options = {"weights": weights, "lora": tmp_path / "all", "max_model_len": 96}
    with monkeypatch.context() as patch, LLM(folder, **options, threads=1) as llm:
        patch.setattr("outsize.runtime.replay.Replays.run", lambda _, a, b, step: step.work())
        alone = [llm.generate(ids(TOKENS), params, adapter=name)[0] for name in names]
    expected = [each.outputs[0].cumulative_logprob for each in alone]
    assert len(set(expected)) == 3

    least, replays = smallest_budget(lambda ram: LLM(folder, **options, ram=ram)), []
    replay = _native.Cpu.replay
    monkeypatch.setattr(_native.Cpu, "replay", lambda *given: replays.append(1) or replay(*given))
    for ram in least, 64 << 20:
        given = Options.parse(ram=ram, threads=3, **options)
        with closing(Engine.open(str(folder), given)) as engine:
            requests = [engine.submit(TOKENS, params, adapter=name) for name in names]
            pool, streamed, mixed = engine.runner.store.adapters, False, 0
            while engine.busy:
                mixed = max(mixed, len({update.request.adapter for update in engine.step()}))
                streamed |= any(type(x.blocks) is CachedBlocks for x in pool._residents.values())
                assert pool.size <= pool.limit
            assert engine.runner.store.experts.is_whole != streamed == (ram == least)
        assert [request.result.outputs[0].cumulative_logprob for request in requests] == expected
        assert replays
        replays.clear()
    assert mixed == 3


def test_what_cannot_be_served_is_named(save, tmp_path):
    save_adapter(mixture(), adapter := tmp_path / "a", **ON_EXPERTS)
    with pytest.raises(OutsizeError, match=r"does not fit this model at .*layers.0.mlp.experts"):
        LLM(save(mixture(num_experts=3)), lora=adapter)
    edit_json(adapter / "adapter_config.json", target_parameters=["gate.weight"])
    with pytest.raises(OutsizeError, match="target_parameters to more than experts"):
        LLM(save(mixture()), lora=adapter)
