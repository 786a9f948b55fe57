"""Every family, with the options that change its arithmetic."""

import torch

SLIDING = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
GRANITE = {
    "attention_multiplier": 0.11,
    "embedding_multiplier": 5.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.7,
}
DEEPSEEK_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 160,
    "mscale": 1.0,
    "mscale_all_dim": 0.8,
}
SHARED_KV = {
    "num_hidden_layers": 7,
    "num_kv_shared_layers": 3,
    "intermediate_size": 70,
    "use_double_wide_mlp": True,
}
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
}
HALF_TURNED = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
NGRAMS = {
    "ple_layer_ids": [1, 3],
    "ngram_size": 4,
    "ple_embed_dim": None,
    "ple_conv_kernel_size": 3,
    "seed": 7,
    "eos_token_id": [1, 2],
}
LONGER_LOOP = {
    "num_hidden_layers": 5,
    "layer_types": ["hybrid", "hybrid_sliding"],
    "n_layers_per_attn_res_block": 2,
    "loop_layer_index_start": 2,
    "loop_layer_index_end": 4,
    "loop_num_passes": 3,
    "conv_kernel_size": 3,
    "vocab_size": 288,
}
VARIANTS = [
    ("llama", {"tie_word_embeddings": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    ("llama", {"head_dim": 40, "num_key_value_heads": 1, "rms_norm_eps": 0.01}),
    ("llama", {"dtype": torch.bfloat16}),
    ("llama", {"dtype": torch.float16}),
    ("mistral", {"sliding_window": 21}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", SLIDING),
    ("qwen2", SLIDING | {"use_sliding_window": False}),
    ("qwen3", SLIDING | {"attention_bias": True, "head_dim": 32}),
    ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    ("granitemoe", GRANITE | {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    ("mixtral", {"sliding_window": 21}),
    ("olmoe", {"attention_bias": True, "num_experts": 14, "num_experts_per_tok": 1}),
    ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0], "head_dim": 32}),
    ("gpt_oss", {"dtype": torch.bfloat16, "attention_bias": False, "swiglu_limit": 2.0}),
    ("deepseek_v3", {"rope_parameters": DEEPSEEK_YARN, "attention_bias": True, "v_head_dim": 32}),
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
    (
        "gemma3_text",
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "tie_word_embeddings": True},
    ),
    ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 21}),
    ("glm4_moe", {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 1.5}),
    ("qwen3_5_text", {"attention_bias": True, "linear_conv_kernel_dim": 3}),
    ("qwen3_5_moe_text", {"linear_num_value_heads": 2, "linear_value_head_dim": 70}),
    ("ministral3", {"sliding_window": 21, "tie_word_embeddings": True}),
    ("minimax_m2", {"rotary_dim": 4, "num_experts_per_tok": 3}),
    (
        "muse_glimmer_text",
        {"attention_bias": True, "post_norm_eps": 0.1, "layer_rope_theta": [0, 1e4, 1e4]},
    ),
    (
        "deepseek_v32",
        {"rope_parameters": DEEPSEEK_YARN, "attention_bias": True, "index_topk": 70}
        | {"mlp_layer_types": ["sparse", "dense", "sparse"]},
    ),
    ("glm_moe_dsa", {"index_topk_pattern": "FSF", "index_topk": 9, "n_group": 1, "topk_group": 1}),
    ("gemma4_text", SHARED_KV | {"final_logit_softcapping": 1.5, "tie_word_embeddings": True}),
    ("gemma4_text", GEMMA_EXPERTS | {"attention_bias": True}),
    ("gemma3_text", {"final_logit_softcapping": 1.5}),
    (
        "qwen3_next",
        {
            "attention_bias": True,
            "norm_topk_prob": False,
            "mlp_only_layers": [0],
            "linear_num_value_heads": 6,
        },
    ),
    (
        "kimi_linear",
        {
            "q_lora_rank": 40,
            "attention_bias": True,
            "num_expert_group": 3,
            "topk_group": 2,
            "moe_renormalize": False,
            "num_shared_experts": 2,
            "linear_conv_kernel_dim": 3,
        },
    ),
    (
        "nemotron_h",
        {
            "moe_latent_size": 40,
            "mlp_bias": True,
            "use_bias": True,
            "n_group": 3,
            "topk_group": 2,
            "routed_scaling_factor": 2.5,
        },
    ),
    (
        "nemotron_h",
        {
            "layer_types": ["linear_attention", "full_attention", "mlp"],
            "use_conv_bias": False,
            "conv_kernel": 2,
            "n_groups": 1,
            "layer_norm_epsilon": 0.01,
        },
    ),
    (
        "deepseek_v4",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 160,
            }
        }
        | {
            "hc_mult": 4,
            "hidden_size": 40,
            "hc_sinkhorn_iters": 20,
            "scoring_func": "sigmoid",
            "mlp_bias": True,
        }
        | {"mlp_layer_types": ["moe", "hash_moe", "hash_moe"], "tie_word_embeddings": True},
    ),
    ("deepseek_v4", {"hc_eps": 0.01, "o_groups": 1, "routed_scaling_factor": 0.7}),
    (
        "glm5_next_text",
        {
            "layer_types": ["indexed_attention"] * 2 + ["linear_attention"],
            "index_topk_pattern": "FSF",
        }
        | {
            "index_kpool_always_select_tail": False,
            "attention_bias": True,
            "n_group": 1,
            "topk_group": 1,
        },
    ),
    (
        "glm5_next_text",
        {"linear_lower_bound": None, "hc_mult": 1, "norm_topk_prob": False, "n_shared_experts": 2}
        | {"index_kpool": 1},
    ),
    (
        "qwen4_text",
        {"hc_count": 4, "hidden_size": 44, "attention_bias": True, "tie_word_embeddings": True},
    ),
    ("qwen4_moe_text", NGRAMS | {"norm_topk_prob": False, "indexer_compress_ratio": 2}),
    (
        "qwen4_exp_text",
        {"hc_count": 3, "hidden_size": 60, "rope_parameters": HALF_TURNED, "dtype": torch.bfloat16},
    ),
    ("inkling2_loop_text", LONGER_LOOP),
]
