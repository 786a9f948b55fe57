"""Models small enough to build in a test, made and saved by `transformers`."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from . import text_alone  # The benchmarks import this package under another name.

text_alone.register()

BOS, EOS, END_OF_TURN = 0, 1, 2
SPECIAL = ["<s>", "</s>", "<|end|>"]
WORDS = ["one", "two ST", "O", "P three", "ST", "OR", "Y"]
VOCAB_SIZE = 275  # A few more than the tokenizer has, as in many real models.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# No size is a whole number of panels or groups.
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 136,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 640,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 40,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 12,
    "v_head_dim": 16,
}
# With few heads, many scores would be tied at zero, and `transformers` breaks ties as it likes.
INDEXED = LATENT | {"index_n_heads": 20, "index_head_dim": 18, "index_topk": 21}
GROUPED = {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],  # Over and over.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 18,
    "head_dim": 16,
}
QWEN4 = RECURRENT | {
    "hc_count": 2,
    "hc_lowrank": 14,
    "indexer_n_heads": 12,  # With few, scores of zero would tie.
    "indexer_kv_heads": 1,
    "indexer_head_dim": 18,
    "indexer_budget": 20,
    "indexer_compress_ratio": 4,
}
QWEN4_MOE = QWEN4 | {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 22,
    "ple_layer_ids": [1],
    "ple_embed_dim": 40,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 90,
    "make_ngram_vocab_size_divisible_by": 10,
    "split_ngram_parts": 3,
}
QWEN4_TYPES = "qwen4_text", "qwen4_moe_text", "qwen4_exp_text"
KIMI_DELTA = {"linear_num_heads": 3, "linear_head_dim": 20}
MAMBA2 = {"mamba_num_heads": 4, "mamba_head_dim": 18, "n_groups": 2, "ssm_state_size": 10}
# Each family's kinds of layer, over and over.
CYCLES = {
    "deepseek_v4": [
        "compressed_sparse_attention",
        "heavily_compressed_attention",
        "sliding_attention",
    ],
    "glm5_next_text": ["linear_attention", "indexed_attention"],
    "kimi_linear": ["linear_attention", "full_attention"],
    "nemotron_h": ["linear_attention", "moe", "full_attention", "mlp"],
}
WITH_STATES = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", *CYCLES, *QWEN4_TYPES
ZERO_CENTRED = "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", *QWEN4_TYPES
GROWING = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 32.0,
    "original_max_position_embeddings": 20,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
DENSE = {
    "ministral3": {"rope_parameters": GROWING, "pad_token_id": None},
    "muse_glimmer_text": {
        "sliding_window": 23,
        "final_logit_softcapping": 1.5,
        "output_multiplier": 0.8,
    },
    "gemma3_text": {
        "sliding_window": 23,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 20,
        "pad_token_id": None,
    },
    "gemma4_text": {
        "sliding_window": 23,
        "global_head_dim": 24,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "pad_token_id": VOCAB_SIZE - 1,
    },
    "phi3": {"pad_token_id": None},
    "qwen3_5_text": RECURRENT,
    "qwen4_text": QWEN4,
}
LOOPED = {
    "unpadded_vocab_size": VOCAB_SIZE,
    "layer_types": ["hybrid_sliding", "hybrid"],  # Over and over.
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 1,
    "swa_head_dim": 10,
    "sliding_window_size": 23,
    "d_rel": 6,
    "rel_extent": 40,
    "log_scaling_n_floor": 20,
    "qk_l2_clip_threshold": 1.5,
    "rel_l2_clip_threshold": 0.5,
    "mlp_gate_softcap": 1.0,
    "mlp_up_softcap": 2.0,
    "final_logit_softcapping": 4.0,
    "n_layers_per_attn_res_block": 1,
    "loop_layer_index_start": 1,
    "loop_layer_index_end": 3,
    "loop_num_passes": 2,
    "loop_gate_rank": 5,
    "intermediate_size": 24,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "route_scale": 2.0,
}
STREAMS = {"hc_mult": 2, "hc_sinkhorn_iters": 3, "swiglu_limit": 1.5, "moe_intermediate_size": 24}
MIXTURES = {
    "deepseek_v4": STREAMS
    | {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 40,
        "o_groups": 2,
        "o_lora_rank": 16,
        "sliding_window": 23,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32},
        "index_n_heads": 20,
        "index_head_dim": 18,
        "index_topk": 7,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "num_hash_layers": 1,
        "intermediate_size": 24,
    },
    "glm5_next_text": STREAMS
    | INDEXED
    | KIMI_DELTA
    | GROUPED
    | {"qk_rope_head_dim": 0, "index_kpool": 3, "num_experts_per_tok": 3, "pad_token_id": None},
    "inkling2_loop_text": LOOPED,
    "glm4_moe": GROUPED | {"num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "qwen3_5_moe_text": RECURRENT
    | {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 22,
    },
    "deepseek_v3": LATENT | GROUPED | {"num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "deepseek_v32": INDEXED | GROUPED | {"num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "glm_moe_dsa": INDEXED | GROUPED | {"num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "gpt_oss": {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 40,
        "sliding_window": 23,
        "swiglu_limit": 1.5,
    },
    "kimi_linear": LATENT
    | KIMI_DELTA
    | {
        "num_experts": 6,
        "num_experts_per_token": 2,
        "moe_intermediate_size": 24,
        "q_lora_rank": None,
        "model_max_length": 640,
        "pad_token_id": None,
    },
    "nemotron_h": MAMBA2
    | {
        "num_hidden_layers": 4,
        "n_routed_experts": 6,
        "moe_intermediate_size": 24,
        "moe_shared_expert_intermediate_size": 22,
    },
    "qwen3_next": RECURRENT
    | {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 22,
    },
    "granitemoe": {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 40},
    "minimax_m2": {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 40},
    "olmoe": {"num_experts": 9, "num_experts_per_tok": 4, "intermediate_size": 24},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
    "qwen4_exp_text": QWEN4_MOE | {"output_gate_type": "sigmoid"},
    "qwen4_moe_text": QWEN4_MOE,
}


def tokenizer():
    """Every byte is a token, so is each of WORDS, and a BOS is added."""
    level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [level.pre_tokenize_str(word)[0][0] for word in WORDS]
    pieces = dict.fromkeys([*SPECIAL, *sorted(level.alphabet()), *words])
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = level, decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def word_ids(*words):
    known = tokenizer()
    by_text = {known.decode([token]): token for token in range(len(known))}
    return [by_text[word] for word in words]


def random_model(family="llama", seed=0, dtype=torch.float32, **config):
    """Gains and biases are random too, or a model that ignored them would pass."""
    torch.manual_seed(seed)
    config = SHAPE | (DENSE | MIXTURES).get(family, {}) | config
    if family in CYCLES:
        count = config["num_hidden_layers"]
        config["layer_types"] = (config.get("layer_types", CYCLES[family]) * count)[:count]
    if "linear_key_head_dim" in config or "d_rel" in config:
        count = config["num_hidden_layers"]
        config["layer_types"] = (config["layer_types"] * count)[:count]
    if family == "glm5_next_text":
        config.setdefault("mlp_layer_types", ["dense"] + ["sparse"] * (count - 1))
    if family == "gemma4_text":  # All but two layers use those two's keys and values.
        count = config["num_hidden_layers"]
        kinds = (["full_attention", "sliding_attention"] * count)[:count]
        config = {"layer_types": kinds, "num_kv_shared_layers": max(0, count - 2)} | config
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = "norm" in name and (family not in ZERO_CENTRED or "linear_attn" in name)
            is_gain &= family != "muse_glimmer_text" or "layernorm" not in name
            is_gain |= name.endswith(("router.scale", "per_expert_scale"))
            parameter.normal_(-2 if "A_log" in name else is_gain, 0.5 if "conv" in name else 0.15)
            if family == "gemma4_text" and "k_norm" in name:  # Nothing else scales its scores.
                parameter /= 4
            if "d_rel" in config and ("self_attn" in name or "message_gate" in name):
                parameter *= 1 if is_gain else 0.4  # Or its loop magnifies any rounding.
            parameter.copy_(parameter.to(dtype))
        for name, offsets in model.named_buffers():
            if "correction_bias" in name:
                offsets.normal_(0, 0.15)
            if "tid2eid" in name:
                offsets.random_(model.config.n_routed_experts)
            if "layer_scalar" in name:
                offsets.normal_(1, 0.15)
    model.saved_as = dtype
    return model.eval()


def reciting_model(script, **config):
    """Follows each token of `script` with the next one. Its blocks add nothing."""
    assert len(set(script[:-1])) == len(script) - 1
    model = random_model(hidden_size=288, num_hidden_layers=1, **config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        model.model.embed_tokens.weight.fill_diagonal_(1)
        model.lm_head.weight[script[1:], script[:-1]] = 1
    return model


def stored_buffers(model):
    stored = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def save(model, folder, **options):
    values = {name: p.detach().to(model.saved_as) for name, p in model.named_parameters()}
    values |= stored_buffers(model)
    model.save_pretrained(folder, state_dict=values, **options)
    tokenizer().save_pretrained(folder)
    return folder
