"""Checkpoints in block FP8 and MXFP4, against what `transformers` makes of them."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import tiny, tuning
from support.driving import prompt_logprobs, signature
from support.marks import thorough
from support.quantising import write
from transformers import AutoModelForCausalLM

import outsize
from outsize import LLM, OutsizeError

TOKENS = torch.randint(tiny.VOCAB_SIZE, [90], generator=torch.Generator().manual_seed(0))
WIDE = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 8}
LATENT = {"num_key_value_heads": 8, "kv_lora_rank": 128, "q_lora_rank": 128, "qk_rope_head_dim": 16}
FP8_SHAPE = WIDE | LATENT | {"intermediate_size": 384, "moe_intermediate_size": 128}


def in_fp8(save, family="deepseek_v3"):
    folder = save(tiny.random_model(family, **FP8_SHAPE, head_dim=16))
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "proj" in name]:
        rows, columns = tensors[name].shape
        scales = (1 + torch.rand(rows // 16, columns // 128)) / 1000
        spread = scales.repeat_interleave(16, 0).repeat_interleave(128, 1)
        tensors[name] = (tensors[name] / 3 / spread).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
    return write(folder, tensors, {"quant_method": "fp8", "weight_block_size": [16, 128]})


def in_mxfp4(save):
    folder = save(tiny.random_model("gpt_oss", hidden_size=96, intermediate_size=160))
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        shape = (experts, rows, columns // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
    return write(folder, tensors, {"quant_method": "mxfp4", "dequantize": True})


def oracle(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).float()
    with torch.no_grad():
        return model(TOKENS[None]).logits[0, :-1].log_softmax(-1)


def ours(folder, **options):
    with LLM(folder, kv_cache="f32", **options) as llm:
        return prompt_logprobs(llm, TOKENS.tolist(), tiny.VOCAB_SIZE)


either = pytest.mark.parametrize("quantise", [in_fp8, in_mxfp4])


@either
def test_they_match_transformers(quantise, save):
    expected = oracle(folder := quantise(save))
    torch.testing.assert_close(ours(folder, activations="fp32"), expected, rtol=0, atol=3e-4)
    assert 0 < (expected.exp() * (expected - ours(folder, weights="q8"))).sum(-1).mean() < 0.05


def test_they_keep_their_own_size(save, call):
    folder = in_fp8(save, "llama")
    planned = json.loads(call("plan", folder, "--json").out)["bytes"]["weights"]
    assert call("pack", folder, "--out", out := folder.parent / "packed").code == 0
    stored = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    assert (out / "weights.outsize").stat().st_size < 1.1 * stored
    assert planned == pytest.approx(stored, rel=0.1)


@either
@pytest.mark.parametrize("lora_rank", [thorough(None), 4])
def test_they_fine_tune_as_their_plain_copy_does(quantise, lora_rank, save, tmp_path):
    folder, rows = quantise(save), tuning.chats(3, longest=20)
    plain = outsize.train(folder, rows, tmp_path / "plain", max_steps=1, lr=1e-44)
    torch.testing.assert_close(oracle(plain), oracle(folder), rtol=0, atol=1e-5)
    options = {"max_steps": 2, "lora_rank": lora_rank, "activations": "fp32"}
    first, second = (
        outsize.train(model, rows, tmp_path / name, **options)
        for model, name in ((folder, "a"), (plain, "b"))
    )
    assert tuning.signature(first)[0] == tuning.signature(second)[0]


@pytest.mark.parametrize(
    ("quantise", "ending", "spoil", "complaint"),
    [
        (in_fp8, "_scale_inv", None, "lacks .*_scale_inv"),
        (in_fp8, "_scale_inv", lambda x: x[1:].clone(), "has shape"),
        (in_fp8, "_scale_inv", lambda x: x.long(), "is I64"),
        (in_fp8, "_scale_inv", lambda x: x * torch.nan, "not finite"),
        (in_fp8, "proj.weight", lambda x: (x.float() * torch.nan).to(x.dtype), "not finite"),
        (in_mxfp4, "_scales", None, "lacks .*_scales"),
        (in_mxfp4, "_scales", lambda x: x | 255, "not finite"),
        (in_mxfp4, "_blocks", lambda x: x[:, 1:].clone(), "has shape"),
    ],
)
def test_a_faulty_one_is_refused(quantise, ending, spoil, complaint, save):
    tensors = tuning.tensors(folder := quantise(save))
    tensor = tensors.pop(name := next(name for name in tensors if name.endswith(ending)))
    tensors |= {name: spoil(tensor)} if spoil else {}
    write(folder, tensors, json.loads((folder / "config.json").read_text())["quantization_config"])
    with pytest.raises(OutsizeError, match=complaint):
        signature(folder)


def test_a_file_that_quantises_only_the_kv_cache_changes_nothing(save):
    before = signature(folder := save(tiny.random_model()))
    stated = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(stated))
    assert signature(folder) == before
