"""The configs of the families that follow DeepSeek's in their experts or their attention."""

from outsize.checkpoint.gguf.keys import Keys, Values, partly_rotated, rope_of

SIGMOID = 2
SCORINGS = {1: "softmax", SIGMOID: "sigmoid", 4: "sqrtsoftplus"}
GROUPED = {
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
}
LATENT = {
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "v_head_dim": "attention.value_length_mla",
}
DELTA_ATTENTION = {"linear_head_dim": "kda.head_dim", "linear_conv_kernel_dim": "ssm.conv_kernel"}
DEEPSEEK_V4 = {
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "qk_rope_head_dim": "rope.dimension_count",
    "q_lora_rank": "attention.q_lora_rank",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "sliding_window": "attention.sliding_window",
    "num_hash_layers": "hash_layer_count",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
}
INDEXER = {
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}
STREAMS = {
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
}
V4_LAYERS = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}


def grouped(keys: Keys, usual: int | None = SIGMOID) -> Values:
    """`usual` is how experts are scored if the file does not say."""
    if keys.get("expert_gating_func", usual) != SIGMOID:
        raise ValueError("its experts are not chosen by a sigmoid")
    return keys.named(
        GROUPED,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=0,
        routed_scaling_factor=1.0,
        norm_topk_prob=False,
    )


def glm4_moe(keys: Keys) -> Values:
    return (
        grouped(keys, None) | partly_rotated(keys) | {"use_qk_norm": keys.has("attn_q_norm.weight")}
    )


def deepseek_v3(keys: Keys) -> Values:
    return grouped(keys, None) | _latent(keys)


def _latent(keys: Keys) -> Values:
    strength = 10 * keys.get("rope.scaling.yarn_log_multiplier", 0)
    turned = keys["rope.dimension_count"]
    scales = dict.fromkeys(["mscale", "mscale_all_dim"] if strength else [], strength)
    return keys.named(LATENT, q_lora_rank=0) | {
        "head_dim": turned,
        "num_key_value_heads": keys["attention.head_count"],
        "qk_nope_head_dim": keys["attention.key_length_mla"] - turned,
        "rope_parameters": rope_of(keys) | scales,
    }


def deepseek_v32(keys: Keys) -> Values:
    return grouped(keys) | _latent(keys) | keys.named(INDEXER)


def glm_moe_dsa(keys: Keys) -> Values:
    """Early files of GLM-5.2 do not say which layers share a choice. Like llama.cpp, this tells
    that model by its context."""
    shares = keys["context_length"] >= 1 << 20
    usual = [not shares or layer < 2 or layer % 4 == 2 for layer in range(keys.layers)]
    return deepseek_v32(keys) | _indexer_types(keys, usual)


def deepseek_v4(keys: Keys) -> Values:
    ratios, indexed = keys.each("attention.compress_ratios"), keys.each_has("indexer.proj.weight")
    kinds = [V4_LAYERS[4 if own else n and 128] for n, own in zip(ratios, indexed, strict=True)]
    if len(rates := set(zip(kinds, ratios, strict=True))) > len(set(kinds)):
        raise ValueError("layers of one kind compress by different ratios")
    rope = rope_of(keys)
    return keys.named(DEEPSEEK_V4 | INDEXER | STREAMS) | {
        "intermediate_size": None,
        "rope_theta": rope.pop("rope_theta"),
        "rope_parameters": rope,
        "layer_types": kinds,
        "compress_rates": {V4_LAYERS[n]: dict(rates).get(V4_LAYERS[n], n) for n in (4, 128)},
        "scoring_func": SCORINGS[keys["expert_gating_func"]],
        "swiglu_limit": _limit(keys),
    }


def kimi_linear(keys: Keys) -> Values:
    config = _with_delta_attention(keys)
    own = {
        "num_experts": "n_routed_experts",
        "num_shared_experts": "n_shared_experts",
        "num_expert_group": "n_group",
    }
    return (
        {name: config.pop(usual) for name, usual in own.items()}
        | config
        | {
            "norm_topk_prob": True,
            "linear_num_heads": keys.heads,
        }
    )


def glm5_next(keys: Keys) -> Values:
    return (
        _with_delta_attention(keys)
        | keys.named(INDEXER | STREAMS)
        | _indexer_types(keys, [True] * keys.layers)
        | {
            "linear_attn_config": {
                "num_heads": keys.heads,
                "gate_lower_bound": keys.get("kda.gate_lower_bound"),
                "safe_gate": False,  # Or `transformers` would give it a bound.
            },
            "index_kpool": keys["attention.indexer.kpool"],
            "index_kpool_always_select_tail": keys.get("attention.indexer.kpool_select_tail", True),
            "swiglu_limit": _limit(keys),
        }
    )


def _with_delta_attention(keys: Keys) -> Values:
    config = grouped(keys) | _latent(keys) | keys.named(DELTA_ATTENTION)
    kinds, dense = ("full_attention", "linear_attention"), config["first_k_dense_replace"]
    return config | {
        "rope_parameters": None,
        "q_lora_rank": config["q_lora_rank"] or None,
        "layer_types": [kinds[linear] for linear in keys.each_has("ssm_a")],
        "mlp_layer_types": ["dense" if n < dense else "sparse" for n in range(keys.layers)],
    }


def _indexer_types(keys: Keys, usual: list[bool]) -> Values:
    own = keys.each("attention.indexer.types", usual)
    return {"indexer_types": ["full" if full else "shared" for full in own]}


def _limit(keys: Keys) -> float:
    if (limit := keys.same("swiglu_clamp_exp")) != keys.same("swiglu_clamp_shexp"):
        raise ValueError("its shared experts are clamped otherwise than the rest")
    return float(limit)
