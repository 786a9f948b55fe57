"""GGUF's NVFP4 and FP8 tensors, with the scales that lie beside them."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from support import gguf_files, tiny
from support.driving import prompt_logprobs

from outsize import LLM, OutsizeError

SHAPE = {"hidden_size": 320, "moe_intermediate_size": 64, "head_dim": 64, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 5, "num_key_value_heads": 1, "norm_topk_prob": True}
F8_E4M3 = 43  # The library lacks it.


def logprobs(model):
    with LLM(model, kv_cache="f32", activations="fp32") as llm:
        return prompt_logprobs(llm, list(range(3, 30)), tiny.VOCAB_SIZE)


def write_scaled(model, path, kind):
    """`model` gets the values: its matrices' rounded ones, times scales that differ."""
    layer = model.model.layers[0]
    gate, up = layer.mlp.experts.gate_up_proj.data.chunk(2, 1)
    matrices = {"blk.0.ffn_gate_exps": gate, "blk.0.ffn_up_exps": up}
    matrices |= {"blk.0.attn_v": layer.self_attn.v_proj.weight.data}
    matrices |= {"output": model.lm_head.weight.data}
    scales = {name: torch.rand(matrix.shape[:-2] or 1) + 0.5 for name, matrix in matrices.items()}
    extra = {f"{name}.scale": scale.numpy() for name, scale in scales.items()}
    gguf_files.write(model, path, [kind], extra | {"blk.0.attn_v.input_scale": np.ones(1, "f4")})
    for name, matrix in matrices.items():
        matrix *= scales[name].view(*matrix.shape[:-2], 1, 1)
    return path


def test_nvfp4_is_multiplied_by_each_tensors_or_experts_scale(save, tmp_path, monkeypatch):
    def blocks(kind, shape, random):
        data = random.integers(256, size=(*shape[:-1], shape[-1] // 64, 36), dtype=np.uint8)
        data[..., :4] %= 24
        return data.reshape(*shape[:-1], -1)

    monkeypatch.setattr(gguf_files, "random_blocks", blocks)
    model = tiny.random_model("qwen3_moe", **SHAPE)
    path = write_scaled(model, tmp_path / "model.gguf", "NVFP4")
    torch.testing.assert_close(logprobs(path), logprobs(save(model)), rtol=0, atol=1e-4)


def test_fp8_is_too(save, tmp_path, monkeypatch):
    def rounded(matrix, kind):
        if kind is Kind.F32:
            return matrix, matrix
        codes = torch.from_numpy(matrix).to(torch.float8_e4m3fn)
        return codes.view(torch.uint8).numpy(), codes.float().numpy()

    def add_tensor(writer, name, data, raw_dtype=None):
        is_fp8 = raw_dtype is Kind.I8
        add(writer, name, data.view("i1") if is_fp8 else data, None, F8_E4M3 if is_fp8 else None)

    add = gguf.GGUFWriter.add_tensor
    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", add_tensor)
    monkeypatch.setattr(gguf_files, "rounded", rounded)
    model = tiny.random_model("qwen3_moe", **SHAPE)
    path = write_scaled(model, tmp_path / "model.gguf", "I8")
    assert torch.equal(logprobs(path), logprobs(save(model)))


def test_a_scale_on_another_type_is_refused(tmp_path):
    path = write_scaled(tiny.random_model("qwen3_moe", **SHAPE), tmp_path / "model.gguf", "Q8_0")
    with pytest.raises(OutsizeError, match=r"\.scale for a tensor in Q8_0"):
        LLM(path)
