"""GGUF files of tiny models, written by the `gguf` library as llama.cpp's converter writes them."""

import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from support import tiny

SHAPE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4}
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
# What --fuse-qkv and --fuse-gate-up-exps join, and along which axis.
FUSED = {
    "attn_qkv": (("attn_q", "attn_k", "attn_v"), 0),
    "ffn_gate_up_exps": (("ffn_gate_exps", "ffn_up_exps"), 1),
}


def small_model(family="llama", **config):
    return tiny.random_model(family, **SHAPE | {"num_hidden_layers": 2} | config)


def rounded(matrix, kind):
    """Its bytes, and the values that they stand for. What the library cannot make is random."""
    try:
        data = gguf.quantize(matrix, kind)
    except NotImplementedError:
        data = random_blocks(kind, matrix.shape, np.random.default_rng(0))
    return data, dequantised(data, kind)


def dequantised(data, kind):
    if kind is not Kind.Q1_0:
        return gguf.dequantize(data, kind)
    scales, bits = np.split(data.reshape(-1, 18), [2], 1)  # The library lacks it.
    signs = np.unpackbits(bits, 1, bitorder="little") * np.float32(2) - 1
    return (signs * scales.view(np.float16)).reshape(*data.shape[:-1], -1)


def random_blocks(kind, shape, random):
    """Each row's bytes."""
    width, size = gguf.GGML_QUANT_SIZES[kind]
    shape = *shape[:-1], shape[-1] // width
    if kind in (Kind.Q4_K, Kind.Q5_K, Kind.Q6_K):  # The golden bits come from these very bytes.
        blocks = random.integers(256, size=(*shape, size), dtype=np.uint8)
        halves = blocks[..., -2:] if kind is Kind.Q6_K else blocks[..., :4]
        scales = random.normal(0, 0.002, (*shape, halves.shape[-1] // 2))
        halves[:] = scales.astype(np.float16).view(np.uint8)
        return blocks.reshape(*shape[:-1], -1)
    blocks = random.integers(256, size=(4096, size), dtype=np.uint8)
    if kind is Kind.NVFP4:  # Its scales have no sign, and are never NaN.
        blocks[:, :4] &= 0x7E
    with np.errstate(all="ignore"):  # Most have a wild f16 scale, and are left out.
        largest = np.abs(dequantised(blocks, kind)).max(1)
    blocks = blocks[(largest > 0.01) & (largest < 1)]
    return blocks[random.integers(len(blocks), size=shape)].reshape(*shape[:-1], -1)


def _paired(x, back=False):
    """Heads of 64, with the columns that are rotated together side by side."""
    return (
        x.reshape(-1, *((32, 2) if back else (2, 32)), x.shape[1]).swapaxes(1, 2).reshape(x.shape)
    )


def write(model, path, kinds=("Q8_0",), extra=None, sampling=None, fuse=False, **splitting):
    """Matrices take the `kinds` in turn, and `model` gets their rounded values."""
    config, architecture = model.config, ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], **splitting)
    _add_keys(writer, config)
    for key, value in (sampling or {}).items():
        getattr(writer, f"add_sampling_{key}")(value)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors, stored = {}, {}
    for name, parameter in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            halves = zip(("gate", "up"), parameter.data.chunk(2, 1), strict=True)
            tensors |= {f"{name.replace('gate_up', x)}.weight": half for x, half in halves}
        else:
            tensors[name if name.endswith((".weight", ".bias")) else f"{name}.weight"] = (
                parameter.data
            )
    for turn, (name, tensor) in enumerate(tensors.items()):
        pairs = config.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj")
        kind = Kind[kinds[turn % len(kinds)] if tensor.dim() > 1 and "gate." not in name else "F32"]
        data, values = rounded(
            _paired(tensor.numpy()) if pairs else tensor.contiguous().numpy(), kind
        )
        tensor.copy_(torch.from_numpy(_paired(values, back=True) if pairs else values))
        stored[names.get_name(name, [".weight", ".bias"])] = data, kind
    for name, (data, kind) in (_fused(stored) if fuse else stored).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    for name, values in (extra or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _fused(stored):
    for fused, (parts, axis) in FUSED.items():
        for name in [name for name in stored if f".{parts[0]}." in name]:
            data, kinds = zip(*(stored.pop(name.replace(parts[0], x)) for x in parts), strict=True)
            assert len(set(kinds)) == 1
            stored[name.replace(parts[0], fused)] = np.concatenate(data, axis), kinds[0]
    return stored


def _add_keys(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type in tiny.MIXTURES:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    tokens = list(json.loads(tiny.tokenizer().backend_tokenizer.to_str())["model"]["vocab"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in tiny.SPECIAL else 1 for token in tokens])
    writer.add_token_merges(["S T", "O R"])
    writer.add_bos_token_id(tiny.BOS)
    writer.add_eos_token_id(tiny.EOS)
    writer.add_chat_template(tiny.TEMPLATE)
