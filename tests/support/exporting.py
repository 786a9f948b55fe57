"""Tiny models that llama.cpp can run, and ways to look into what is exported."""

import copy

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from outsize import LLM
from outsize.checkpoint.adapter_export import export_adapter
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.training.targets import choose_factors, target_groups
from support import families, tiny
from support.driving import prompt_logprobs

TOKENS = [(7 * n * n + 3 * n) % 260 for n in range(70)]
EXACT = {"kv_cache": "f32", "activations": "fp32"}
ALIKE = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
AXES = {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
QWEN = ALIKE | {"rope_parameters": AXES | {"rope_type": "default"}}
RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
TRAINED = {"original_max_position_embeddings": 160}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0} | TRAINED
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {"short_factor": [1, 1.5, 2, 2, 3, 3], "long_factor": [2, 3, 4, 5, 6, 7]}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4} | TRAINED | FACTORS
LINEAR = {"rope_type": "linear", "factor": 4.0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "linear_num_heads": 4}
# A name, and the family with its settings.
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "mixtral": ("mixtral", {}),
    "ministral3": ("ministral3", {}),
    "granite": ("granite", families.GRANITE | {"embedding_multiplier": 5}),
    "granitemoe": ("granitemoe", families.GRANITE | {"tie_word_embeddings": True}),
    "olmoe": ("olmoe", {"num_key_value_heads": 6}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5}),
    "phi3-longrope": ("phi3", {"rope_parameters": LONG_ROPE} | TRAINED),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", QWEN),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN | {"linear_num_value_heads": 6}),
    "qwen3_next": ("qwen3_next", ALIKE),
    "qwen4_exp": ("qwen4_exp_text", QWEN | {"ple_embed_dim": 72}),
    "gemma3": ("gemma3_text", {"query_pre_attn_scalar": 12, "rope_scaling": LINEAR}),
    "gemma4": ("gemma4_text", families.SHARED_KV | {"num_kv_shared_layers": 2}),
    "gemma4-moe": ("gemma4_text", families.GEMMA_EXPERTS | {"final_logit_softcapping": 9.0}),
    "muse_glimmer": ("muse_glimmer_text", {}),
    # llama.cpp always truncates YaRN's range, which the published models do not.
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 7.0, "rope_parameters": YARN | {"truncate": True}}),
    "minimax_m2": ("minimax_m2", {"rotary_dim": 4}),
    "glm4_moe": ("glm4_moe", {"use_qk_norm": True, "attention_bias": True}),
    "deepseek_v3": ("deepseek_v3", {"rope_parameters": families.DEEPSEEK_YARN | {"mscale": 0.8}}),
    "deepseek_v32": ("deepseek_v32", {"index_head_dim": 64}),
    "deepseek_v4": ("deepseek_v4", {"hc_mult": 4, "compress_rates": RATES, "index_head_dim": 64}),
    "glm_moe_dsa": ("glm_moe_dsa", {"index_topk_pattern": "FSF", "index_head_dim": 64}),
    "glm5_next": ("glm5_next_text", HEADS | {"hc_mult": 4}),
    "kimi_linear": ("kimi_linear", HEADS),
    "nemotron_h": ("nemotron_h", {"layer_types": ["linear_attention", "mlp", "full_attention"]}),
    "nemotron_h-moe": (
        "nemotron_h",
        {"layer_types": ["linear_attention", "moe", "full_attention"], "moe_latent_size": 16},
    ),
}


def model_of(case):
    family, settings = CASES[case]
    return tiny.random_model(family, **copy.deepcopy(settings))


def logprobs(model, tokens=TOKENS, **options):
    with LLM(model, **EXACT | options) as llm:
        return prompt_logprobs(llm, tokens, tiny.VOCAB_SIZE)


def keys_of(path):
    fields = gguf.GGUFReader(path).fields.items()
    return {key: (x.contents(), x.types) for key, x in fields if not key.startswith("GGUF.")}


def values_of(path):
    return {key: value for key, (value, _) in keys_of(path).items()}


def tensors_of(path):
    """Each one's type and data, as the `gguf` library reads them."""
    return {x.name: (x.tensor_type.name, np.array(x.data)) for x in gguf.GGUFReader(path).tensors}


def floats_of(path):
    """Each one's type and values."""
    return {
        name: (kind, data if kind == "I32" else gguf.dequantize(data, Kind[kind]))
        for name, (kind, data) in tensors_of(path).items()
    }


def random_adapter(model, folder, targets=None, leave_out=lambda name: False):
    """As training would save it. By default it is on all that takes one."""
    files, random = ModelFiles(str(model), Options.parse()), np.random.default_rng(0)
    factors = {}
    for names in [targets] if targets else [[], target_groups(files.model)]:
        factors |= choose_factors(files.model, 3, 5, names)
    factors = {name: each for name, each in factors.items() if not leave_out(name)}

    def rows(weights):
        return (random.normal(0, 0.1, x.shape).astype(np.float32) for x in weights)

    folder.mkdir()
    given = files.source, None, "original", files.model.weights
    export_adapter(folder, *given, factors, rows, torch.float32)
    return folder


def types_of(path):
    return {name: kind for name, (kind, _) in tensors_of(path).items()}


# The keys in which the converter's files of `converting.CASES` differ from ours.
_NO_ROPE, _NO_EXPERTS = ["rope.dimension_count"], ["expert_count", "expert_group_count"]
DIFFERENT_KEYS = {
    "kimi-linear": ["attention.value_length"],  # It takes that from a head_dim with no meaning.
    "nemotron_h": [*_NO_ROPE, *_NO_EXPERTS, "expert_group_used_count"],
    "nemotron_h_moe": _NO_ROPE,
    "qwen3next": ["full_attention_interval"],  # Its own is a default.
    "qwen4exp": [  # It has a draft layer too.
        *("full_attention_interval", "block_count", "nextn_predict_layers"),
        *("attention.recurrent_layers", "attention.compress_ratios"),
    ],
}
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"hc_{x}_down_inject": (f"hc_{x}_down", f"hc_{x}_inject") for x in ("attn", "ffn")},
}


def unfused(theirs, ours):
    """The converter's tensors, with those that it joined cut where ours end."""
    found = {}
    for name, (kind, data) in theirs.items():
        word = name.split(".")[-2]
        if name in ours or word not in FUSED:
            found[name] = kind, data
            continue
        names = [x for own in FUSED[word] if (x := name.replace(word, own)) in ours]
        ends = np.cumsum([ours[x][1].shape[-2] for x in names[:-1]], dtype=int)
        found |= {x: (kind, own) for x, own in zip(names, np.split(data, ends, -2), strict=True)}
    return found


def collapsed(value, types):
    """llama.cpp takes one number for a list that has the same for each layer."""
    if types[1:] == [gguf.GGUFValueType.INT32] and len(set(value)) == 1:
        return value[0], [gguf.GGUFValueType.UINT32]
    return value, types


def with_qkv_and_gate_fused(path):
    """As the converter writes Qwen3.5's recurrent layers."""
    writer, tensors = gguf.GGUFWriter(fused := path.with_stem("fused"), "qwen35"), tensors_of(path)
    for key, (value, types) in keys_of(path).items():
        if key != "general.architecture" and value != []:
            writer.add_key_value(key, value, *types)
    writer.add_token_merges(["S T"])
    for name, (_, data) in tensors.items():
        if ".attn_qkv." in name:
            gate = tensors[name.replace("attn_qkv", "attn_gate")][1]
            writer.add_tensor(name.replace("qkv", "qkv_gate"), np.concatenate([data, gate]))
        elif ".attn_gate." not in name:
            writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return fused
