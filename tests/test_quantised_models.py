"""Whole models in FP8, NVFP4, compressed-tensors, AWQ and GPTQ, against their twins in fp32."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import ranked, tiny, tuning
from support.driving import edit_json, prompt_logprobs, signature, smallest_budget
from support.jumbling import alone, random_requests, repetitive
from support.marks import thorough
from support.quantising import KINDS, as_deepseek_v4, fp8, modelopt_nvfp4, quantise, write

import outsize
from benchmarks import ours, setting
from outsize import LLM
from outsize.checkpoint.source import ConfigSource
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options

FIXTURES = Path(__file__).parent / "fixtures"
TOKENS = torch.randint(tiny.VOCAB_SIZE, [40], generator=torch.Generator().manual_seed(0)).tolist()
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 32}
SHAPE |= {"num_attention_heads": 4, "moe_intermediate_size": 256}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 128, "q_lora_rank": 128, "num_hidden_layers": 2}
FAMILIES = {"deepseek_v3": SHAPE | LATENT | {"v_head_dim": 32, "qk_rope_head_dim": 16}}


def checkpoint(kind, save, tmp_path, family="llama"):
    model = tiny.random_model(family, dtype=torch.bfloat16, **FAMILIES.get(family, SHAPE))
    return quantise(save(model), tmp_path, *KINDS[kind][:2])


def logprobs(folder, **options):
    with LLM(folder, kv_cache="f32", **options) as llm:
        return prompt_logprobs(llm, TOKENS, tiny.VOCAB_SIZE)


def divergence(expected, found):
    return (expected.exp() * (expected - found)).sum(-1)


def cases(*quick):
    others = [(kind, "qwen3_moe") for kind in KINDS if (kind, "qwen3_moe") not in quick]
    return [*quick, *(pytest.param(*case, marks=pytest.mark.thorough) for case in others)]


@pytest.mark.parametrize(
    ("kind", "family"), cases(("awq-g64", "deepseek_v3"), ("ct-nvfp4", "phi3"))
)
def test_a_model_gives_the_bits_of_its_twin(kind, family, save, tmp_path):
    folder, twin = checkpoint(kind, save, tmp_path, family)
    expected = logprobs(twin)
    assert torch.equal(logprobs(folder, activations="fp32"), expected)
    rounded = divergence(expected, logprobs(folder)).median()  # A few tokens change experts.
    assert rounded == 0 if "fp8" in KINDS[kind][2] else 0 < rounded < 0.1
    assert 0 < divergence(expected, logprobs(folder, weights="q8")).median() < 0.1


@pytest.mark.parametrize(("kind", "family"), cases(("ct-int4-g32", "qwen3_moe")))
def test_a_model_trains_and_merges_as_its_twin_does(kind, family, save, tmp_path, call):
    results = []
    for folder in checkpoint(kind, save, tmp_path, family):
        options = {"max_steps": 2, "lora_rank": 4, "activations": "fp32"}
        adapter = outsize.train(folder, tuning.chats(3, longest=20), folder / "lora", **options)
        merged = folder / "merged"
        assert call("merge", adapter, "--out", merged).code == 0
        assert "quantization_config" not in json.loads((merged / "config.json").read_text())
        results.append(tuning.tensors(merged))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.thorough
@pytest.mark.hub
@pytest.mark.parametrize(
    "kind",
    [
        *("ct-fp8-tensor", "ct-fp8-channel", "fp8-block-128", "ct-nvfp4", "modelopt-nvfp4"),
        *("ct-mxfp4", "ct-int4-g32", "ct-int4-g32-asym", "ct-w8a8-channel", "awq-g64"),
        *("gptq-4-g32", "gptq-8-g128"),
    ],
)
def test_a_real_model_gives_the_bits_of_its_twin(kind, tmp_path):
    """With `-s`, it shows what int8 activations cost."""

    def scores(model, **options):
        with LLM(model, kv_cache="f32", **options) as llm:
            tokens = llm.get_tokenizer().encode(text)[:256]
            return ours.logprobs(llm._engine, tokens, range(len(tokens) - 1))

    text = (Path(__file__).parents[1] / "LICENSE").read_text()[600:]
    source = setting.checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    folder, twin = quantise(source, tmp_path, *KINDS[kind][:2])
    expected = scores(twin)
    assert torch.equal(scores(folder, activations="fp32"), expected)
    rounded = divergence(expected, scores(folder)).mean()
    print(f"{kind}: KL from its twin {rounded:.5f}")
    assert rounded < 0.01
    shutil.rmtree(tmp_path)


def mixed():
    """Kimi K2's way, but with its attention in FP8 and its head in int8."""
    kinds = {"lm_head": "ct-w8a8-channel", "attn": "ct-fp8-channel", "experts": "ct-int4-g32"}
    targets = ["lm_head"], [r"re:.*self_attn\.[qkv]_proj"], ["Linear"]
    groups = {
        word: KINDS[kind][0]["config_groups"]["group_0"] | {"targets": own}
        for (word, kind), own in zip(kinds.items(), targets, strict=True)
    }
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    config |= {"config_groups": dict(reversed(groups.items())), "ignore": ["re:.*o_proj$"]}

    def method(name, values):
        return next(KINDS[kinds[word]][1] for word in kinds if word in name)(name, values)

    return config, method, lambda name: re.search("lm_head|[qkv]_proj|experts", name)


def formats(model):
    return {weight.name: weight.format.name for weight in weights(model)}


def weights(model):
    return ModelFiles(
        ConfigSource(model) if model.is_file() else str(model), Options.parse(activations="fp32")
    ).model.weights


def test_mixed_groups_are_planned_from_the_config_alone(save, tmp_path, call):
    model = tiny.random_model("qwen3_moe", dtype=torch.bfloat16, **SHAPE)
    folder, twin = quantise(save(model), tmp_path, *mixed())
    edit_json(folder / "config.json", dtype="bfloat16")
    packed = tmp_path / "packed"
    assert call("pack", folder, "--out", packed).code == 0
    found = formats(packed)
    assert found == formats(folder / "config.json")
    assert set(found.values()) == {"f32", "bf16", "fp8", "int8_g128", "int4_g32"}
    planned = sum(weight.size for weight in weights(folder / "config.json"))
    on_disk = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    assert planned == pytest.approx(on_disk, rel=0.05)
    assert torch.equal(logprobs(packed, activations="fp32"), logprobs(twin))


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "fp8"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "nvfp4_scaled"),
        ("quantize_config.json", {"bits": 8, "group_size": 32}, "uint8_g32"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64}, "uint4_g64"),
        ("config.json", {"compression_config": KINDS["ct-w8a8-channel"][0]}, "int8_g128"),
    ],
)
def test_quantisation_may_be_declared_elsewhere(name, content, format, tiny_folder, tmp_path):
    (tmp_path / name).write_text("{}")
    shutil.copy(tiny_folder / "config.json", tmp_path)
    edit_json(tmp_path / name, **content)
    assert formats(tmp_path / "config.json")["model.layers.0.mlp.up_proj.weight"] == format


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["awq-g64", "ct-int4-g32", "ct-nvfp4", "fp8-block-64"])
def test_a_budget_or_a_second_rank_changes_nothing(kind, save, tmp_path, miniature):
    folder, options = checkpoint(kind, save, tmp_path, "qwen3_moe")[0], {"max_model_len": 640}
    edit_json(folder / "config.json", dtype="bfloat16")
    least = smallest_budget(lambda ram: LLM(folder, ram=ram, **options))
    assert signature(folder, ram=least, **options) == signature(folder, **options)
    requests = random_requests(random.Random(0))[:2]
    expected = [alone(folder, options, *each) for each in (*requests, *map(repetitive, (0, 0.9)))]
    each = [(folder, options | {"parallel": "tensor"}, requests)] * 2
    assert ranked.succeed(ranked.generate, *each)[0] == expected


def test_a_model_packed_in_version_5_still_runs(tmp_path):
    """It has a matrix in each of the formats that came with that version."""
    shutil.unpack_archive(FIXTURES / "packed-v5.tar.xz", tmp_path, filter="data")
    tokens, logprob = json.loads((tmp_path / "expected.json").read_text())["formats"]
    found = signature(tmp_path / "formats", activations="fp32")
    assert found == (tokens, pytest.approx(logprob, rel=1e-5))


def test_deepseek_v4_s_own_layout(save, tmp_path):
    shape = {"hidden_size": 256, "moe_intermediate_size": 64, "intermediate_size": 64}
    source = save(tiny.random_model("deepseek_v4", num_hidden_layers=2, **shape))
    edit_json(source / "config.json", expert_dtype="fp4")
    tensors, twin = as_deepseek_v4(load_file(source / "model.safetensors"))
    config = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    folder = write(shutil.copytree(source, tmp_path / "quantised"), tensors, config)
    assert torch.equal(logprobs(folder, activations="fp32"), logprobs(write(source, twin, None)))
    planned = quantised_formats(ModelFiles(ConfigSource(folder / "config.json"), Options.parse()))
    assert planned == quantised_formats(opened(folder))
    assert set(planned.values()) == {"fp8", "mxfp4"}


def quantised_formats(files):
    return {w.name: w.format.name for w in files.model.weights if w.format.scales}


def opened(folder):
    (files := ModelFiles(str(folder), Options.parse())).prepare()
    return files


@pytest.mark.parametrize("lists_groups", [True, thorough(False)])
def test_inkling_s_own_layout(lists_groups, save, tmp_path):
    """Stacked experts, most in NVFP4 with a largest value and a divisor, and the last in MXFP8.
    The last matrix of each has fewer columns than a word of NVFP4's scales covers."""
    model = tiny.random_model("inkling2_loop_text", hidden_size=64)
    groups, last = {"nvfp4_nearest": [], "mxfp8_nearest": []}, model.config.num_hidden_layers - 1

    def method(name, stack):
        nvfp4 = f".{last}." not in name
        groups["nvfp4_nearest" if nvfp4 else "mxfp8_nearest"].append(name)
        each = modelopt_nvfp4 if nvfp4 else fp8({}, "_scale", (1, 32), torch.float8_e8m0fnu)[1]
        found, twins = zip(*(each("weight", matrix) for matrix in stack), strict=True)
        own = {key: torch.stack([x[key] for x in found]) for key in found[0] if "input" not in key}
        own = {key.replace("weight", name): tensor for key, tensor in own.items()}
        if nvfp4:
            own[f"{name}_amax"] = own.pop(f"{name}_scale_2") * 2048
            own[f"{name}_outer_scale_denominator"] = torch.tensor([2048.0])
        return own, torch.stack(twins)

    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    folder, twin = quantise(save(model), tmp_path, config, method, lambda name: "experts" in name)
    if lists_groups:
        listed = [{"weight_transform": kind, "tensors": names} for kind, names in groups.items()]
        declared = {"quant_method": "inkling2", "model": {"parameter_groups": listed}}
        (folder / "hf_quant_config.json").write_text(json.dumps(declared))
        planned = ModelFiles(ConfigSource(folder / "config.json"), Options.parse())
        assert quantised_formats(planned) == quantised_formats(opened(folder))
    assert torch.equal(logprobs(folder, activations="fp32"), logprobs(twin))
