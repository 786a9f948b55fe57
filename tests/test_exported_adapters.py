"""Adapters exported as GGUF LoRAs, and merged into their models."""

import gguf
import numpy as np
import pytest
import torch
from support import exporting, gguf_files, tiny
from support.adapters import save_adapter
from support.driving import edit_json
from support.exporting import (
    TOKENS,
    floats_of,
    keys_of,
    logprobs,
    random_adapter,
    tensors_of,
    types_of,
    values_of,
)
from support.marks import thorough

import outsize
from outsize import OutsizeError


def peft_logprobs(model):
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1)


def assert_lora_gives(merged, base, lora):
    """As llama.cpp applies it."""
    expected, found, factors = floats_of(merged), floats_of(base), floats_of(lora)
    assert values_of(lora)["adapter.lora.alpha"] == 0
    for name, (_, values) in found.items():
        if f"{name}.lora_a" in factors:
            down, up = (factors.pop(f"{name}.lora_{x}")[1] for x in "ab")
            values = values + up @ down
        np.testing.assert_allclose(values, expected[name][1], rtol=0, atol=1e-5, err_msg=name)
    assert not factors


def export_all(adapter, model, folder, **options):
    """The merged model, the base and the LoRA."""
    return (
        outsize.export(adapter, folder / "merged.gguf", merge=True, type="F32", **options),
        outsize.export(model, folder / "base.gguf", type="F32"),
        outsize.export(adapter, folder / "lora.gguf", **options),
    )


@pytest.mark.parametrize("case", ["llama", "qwen3_5", thorough("qwen3_next"), thorough("phi3")])
def test_one_of_peft_s_with_ranks_and_scales_of_its_modules_own(case, save, tmp_path):
    folder = save(model := exporting.model_of(case))
    own = {"rank_pattern": {"o_proj": 2}, "alpha_pattern": {"down_proj": 3}, "use_rslora": True}
    if case == "qwen3_next":  # Or PEFT would take its routers too.
        own["target_modules"] = ["in_proj_qkvz", "in_proj_ba", "out_proj", "o_proj"]
    expected = peft_logprobs(save_adapter(model, tmp_path / "adapter", lora_alpha=1, **own))
    merged, base, lora = export_all(tmp_path / "adapter", folder, tmp_path, base=folder)
    torch.testing.assert_close(logprobs(merged), expected, rtol=0, atol=3e-4)
    assert_lora_gives(merged, base, lora)
    assert values_of(lora)["general.architecture"] == values_of(base)["general.architecture"]


@pytest.mark.parametrize("source", ["fused", thorough("folder")])
def test_on_experts_and_the_head(source, save, tmp_path):
    sizes = {"num_hidden_layers": 1, "moe_intermediate_size": 256}
    model = gguf_files.small_model("qwen3_moe", norm_topk_prob=True, **sizes)
    if source == "fused":
        path = gguf_files.write(model, tmp_path / "model.gguf", ["Q4_K"], fuse=True)
    else:
        path = save(model)
    adapter = random_adapter(path, tmp_path / "adapter", ["q_proj", "v_proj", "experts", "head"])
    merged, base, lora = export_all(adapter, path, tmp_path)
    torch.testing.assert_close(logprobs(merged), logprobs(adapter), rtol=0, atol=2e-3)
    assert_lora_gives(merged, base, lora)
    assert floats_of(lora)["blk.0.ffn_down_exps.weight.lora_b"][1].shape == (5, 256, 3)


def test_merging_leaves_the_rest_of_a_file_as_it_is(tmp_path):
    model = gguf_files.small_model(num_hidden_layers=1)
    path = gguf_files.write(model, tmp_path / "model.gguf", ["Q4_K", "Q6_K", "Q8_0", "BF16"])
    own = {"target_modules": ["q_proj", "k_proj", "v_proj"], "lora_alpha": 1}
    expected = peft_logprobs(save_adapter(model, tmp_path / "adapter", **own))
    merged = outsize.export(tmp_path / "adapter", tmp_path / "x.gguf", merge=True, base=path)
    assert keys_of(merged) == keys_of(path)
    before, after = tensors_of(path), tensors_of(merged)
    changed = {
        name.split(".")[-2]: (kind, after[name][0])
        for name, (kind, data) in before.items()
        if data.tobytes() != after[name][1].tobytes()
    }
    wider = {"attn_q": ("Q6_K", "Q8_0"), "attn_k": ("Q8_0", "F16"), "attn_v": ("BF16", "F16")}
    assert changed == wider
    error, change = ((logprobs(x) - expected).abs().mean() for x in (merged, path))
    assert error < change / 3


def test_a_tied_head_is_merged_into_a_tensor_of_its_own(save, tmp_path):
    folder = save(tiny.random_model(num_hidden_layers=1, tie_word_embeddings=True))
    adapter = random_adapter(folder, tmp_path / "adapter", ["head"])
    with pytest.raises(OutsizeError, match=r"tied.*--merge"):
        outsize.export(adapter, tmp_path / "x.gguf")
    merged = outsize.export(adapter, tmp_path / "x.gguf", merge=True)
    torch.testing.assert_close(logprobs(merged), logprobs(adapter), rtol=0, atol=1e-4)


def test_a_lora_that_llama_cpp_would_pass_over_is_refused(save, tmp_path):
    adapter = random_adapter(save(exporting.model_of("deepseek_v3")), tmp_path / "adapter")
    with pytest.raises(OutsizeError, match=r"would not apply it to blk.0.attn_q_a.*--merge"):
        outsize.export(adapter, tmp_path / "x.gguf")


@pytest.mark.parametrize("fused", [thorough(False), True])
def test_a_qwen3_5_file_gets_a_key_head_for_each_value_head(fused, save, tmp_path):
    path = outsize.export(save(exporting.model_of("qwen3_5")), tmp_path / "model.gguf")
    path = exporting.with_qkv_and_gate_fused(path) if fused else path
    adapter = random_adapter(path, tmp_path / "adapter", ["in_proj_qkv", "out_proj"])
    with pytest.raises(OutsizeError, match=r"key head.*--merge"):
        outsize.export(adapter, tmp_path / "x.gguf")
    merged = outsize.export(adapter, tmp_path / "x.gguf", merge=True)
    assert [values_of(x)["qwen35.ssm.group_count"] for x in (path, merged)] == [2, 4]
    torch.testing.assert_close(logprobs(merged), logprobs(adapter), rtol=0, atol=1e-4)


def test_a_scaled_tensor_loses_its_scale_once_it_is_merged(tmp_path):
    model = gguf_files.small_model(num_hidden_layers=1)
    scales = {f"blk.0.attn_{x}.scale": np.float32([0.5]) for x in "qk"}
    path = gguf_files.write(model, tmp_path / "model.gguf", ["NVFP4"], extra=scales)
    save_adapter(model, adapter := tmp_path / "adapter", target_modules=["q_proj"], lora_alpha=0.01)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(path))
    merged = outsize.export(adapter, tmp_path / "x.gguf", merge=True)
    assert [x for x in types_of(merged) if x.endswith("scale")] == ["blk.0.attn_k.scale"]
    values = [floats_of(x)["blk.0.attn_q.weight"][1] for x in (merged, path)]
    np.testing.assert_allclose(values[0], values[1] / 2, atol=0.01)


def test_what_an_adapter_was_taught_goes_into_a_merged_file(tmp_path, caplog):
    model = gguf_files.small_model(num_hidden_layers=1)
    path = gguf_files.write(model, tmp_path / "model.gguf")
    save_adapter(model, adapter := tmp_path / "adapter")
    tiny.tokenizer().save_pretrained(adapter)
    (adapter / "chat_template.jinja").write_text("New")
    (adapter / "generation_config.json").write_text('{"eos_token_id": [9, 1]}')
    values = values_of(outsize.export(adapter, tmp_path / "x.gguf", merge=True, base=path))
    assert values["tokenizer.chat_template"] == "New"
    assert [values[f"tokenizer.ggml.{x}_token_id"] for x in ("eos", "eot")] == [1, 9]
    lora = outsize.export(adapter, tmp_path / "lora.gguf", base=path, type="Q8_0")
    assert "chat template" in caplog.text
    assert set(types_of(lora).values()) == {"Q8_0", "F16"}
    assert gguf.GGUFReader(lora).fields["general.type"].contents() == "adapter"
