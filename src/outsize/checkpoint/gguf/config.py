"""The `config.json` that a GGUF file's keys stand for."""

from collections.abc import Callable

from outsize.checkpoint.gguf import deepseek_configs, qwen_configs
from outsize.checkpoint.gguf.file import GgufHeader
from outsize.checkpoint.gguf.keys import Keys, Values, partly_rotated, rope_of
from outsize.errors import ModelError


def make_config(header: GgufHeader) -> Values:
    """Raises KeyError, TypeError or ValueError for keys that are missing or make no sense."""
    architecture = header.values["general.architecture"]
    if architecture not in ARCHITECTURES:
        raise ModelError(
            f"The GGUF architecture {architecture!r} is not supported. These are: "
            f"{', '.join(ARCHITECTURES)}."
        )
    if any("hadamard" in key for key in header.values):
        raise ValueError("its weights are stored rotated")
    keys, (family, own) = Keys(header, architecture), ARCHITECTURES[architecture]
    config = {
        "model_type": family,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": keys["embedding_length"],
        "intermediate_size": max(keys.each("feed_forward_length", 0)) or None,
        "num_hidden_layers": keys.layers,
        "num_attention_heads": keys.heads,
        "num_key_value_heads": max(keys.each("attention.head_count_kv", keys.heads)) or keys.heads,
        "head_dim": keys.head_dim,
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": keys.epsilon,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": any(keys.has(f"attn_{x}.bias") for x in ("q", "qkv", "kv_a_mqa")),
        "rope_parameters": rope_of(keys),
        "num_experts_per_tok": keys.get("expert_used_count") or None,
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
    }
    config |= own(keys)
    config = {key: value for key, value in config.items() if value is not None}
    for key in "bos_token_id", "eos_token_id":
        config[key] = header.values.get(f"tokenizer.ggml.{key}")
    return config | {"pad_token_id": None}


def _llama(keys: Keys) -> Values:
    if experts := keys.get("expert_count"):
        return {"model_type": "mixtral", "num_local_experts": experts}
    return {"mlp_bias": keys.has("ffn_up.bias")}


def _mistral3(keys: Keys) -> Values:
    if not (rate := keys.get("attention.temperature_scale")):
        return {"model_type": "llama"}
    strength = keys.get("rope.scaling.yarn_log_multiplier", 0)
    own = {"llama_4_scaling_beta": rate, "mscale": 1.0, "mscale_all_dim": strength}
    return {"rope_parameters": rope_of(keys) | own}


def _minimax_m2(keys: Keys) -> Values:
    scoring = "sigmoid" if keys.get("expert_gating_func", 2) == 2 else "softmax"
    return partly_rotated(keys) | {
        "num_local_experts": keys["expert_count"],
        "moe_intermediate_size": None,
        "scoring_func": scoring,
    }


def _granite(keys: Keys) -> Values:
    usual = dict.fromkeys(GRANITE, 1.0) | {"attention_multiplier": keys.head_dim**-0.5}
    return keys.named(GRANITE, **usual) | {
        "mlp_bias": keys.has("ffn_up.bias"),
        "num_local_experts": keys.get("expert_count") or None,
    }


def _gemma3(keys: Keys) -> Values:
    """The file does not say how queries are scaled. Only the model of 62 layers differs."""
    wide = keys["embedding_length"] // keys["attention.head_count"]
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 1e4)}
    window = keys.get("attention.sliding_window")
    return {
        "query_pre_attn_scalar": wide if keys.layers == 62 else keys.head_dim,
        "sliding_window": window,
        "sliding_window_pattern": keys.get("attention.sliding_window_pattern", 6) if window else 1,
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
        "rope_parameters": {"full_attention": rope_of(keys), "sliding_attention": local},
    }


def _gemma4(keys: Keys) -> Values:
    """Full layers have a factor for each pair of columns, which is 1 for those that rotate."""
    sliding, factors = keys.each("attention.sliding_window_pattern"), keys.floats("rope_freqs")
    full, readers = [not x for x in sliding], keys.get("attention.shared_kv_layers", 0)
    if any(1 != factor < 1e9 for factor in factors) or factors != sorted(factors):
        raise ValueError("its RoPE is not proportional")
    ropes = {
        "sliding_attention": {
            "rope_type": "default",
            "rope_theta": keys.get("rope.freq_base_swa", 1e4),
        },
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": keys["rope.freq_base"],
            "partial_rotary_factor": factors.count(1) / len(factors),
        },
    }
    widths, extra = keys.each("feed_forward_length"), keys["embedding_length_per_layer_input"]
    table = keys.header.tensors.get("per_layer_token_embd.weight")
    apart = zip(keys.each_has("attn_k.weight"), keys.each_has("attn_v.weight"), strict=True)
    return {
        "layer_types": _windowed(sliding),
        "rope_parameters": ropes,
        "sliding_window": keys["attention.sliding_window"],
        "head_dim": keys["attention.key_length_swa"],
        "global_head_dim": keys.head_dim,
        "num_key_value_heads": keys.same("attention.head_count_kv", sliding),
        "num_global_key_value_heads": keys.same("attention.head_count_kv", full),
        "attention_k_eq_v": (True, False) in apart,
        "num_kv_shared_layers": readers,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "hidden_size_per_layer_input": extra,
        "vocab_size_per_layer_input": table and table.shape[0],
        "enable_moe_block": bool(keys.get("expert_count")),
        "num_experts": keys.get("expert_count") or None,
        "top_k_experts": keys.get("expert_used_count") or None,
        "num_experts_per_tok": None,
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        # The file does not say. It is so in the published models.
        "use_bidirectional_attention": None if extra else "vision",
    }


def _muse_glimmer(keys: Keys) -> Values:
    """The converter writes the queries' factor as the gain of a norm."""
    sliding = keys.each("attention.sliding_window_pattern")
    if type(period := keys["attention.sliding_window_pattern"]) is int:
        sliding = [bool((layer + 1) % period) for layer in range(keys.layers)]
    return keys.named(MUSE_GLIMMER) | {
        "layer_types": _windowed(sliding),
        "layer_rope_theta": [rope_of(keys)["rope_theta"] * rotates for rotates in sliding],
        "qk_scale_factor": keys.floats("blk.0.attn_q_norm")[0],
    }


def _windowed(sliding: list[bool]) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in sliding]


def _inkling2_loop(keys: Keys) -> Values:
    sliding = keys.each("attention.sliding_window_pattern")
    heads = {
        f"{prefix}num_{name}_heads": keys.same(f"attention.{key}", layers)
        for prefix, layers in (("swa_", sliding), ("", [not x for x in sliding]))
        for name, key in (("attention", "head_count"), ("key_value", "head_count_kv"))
    }
    return (
        keys.named(INKLING)
        | heads
        | {
            "layer_types": ["hybrid_sliding" if each else "hybrid" for each in sliding],
            "intermediate_size": None,
            "rope_parameters": None,
        }
    )


def _nemotron_h(keys: Keys) -> Values:
    telling = {"ssm_in": "linear_attention", "attn_output": "full_attention", "ffn_gate_inp": "moe"}
    kinds = ["mlp"] * keys.layers
    for name, kind in telling.items():
        kinds = [
            kind if has else x
            for x, has in zip(kinds, keys.each_has(f"{name}.weight"), strict=True)
        ]
    config = (deepseek_configs.grouped(keys) if "moe" in kinds else {}) | keys.named(MAMBA)
    return config | {
        "layers_block_type": kinds,
        "first_k_dense_replace": None,
        "rope_parameters": None,
        "layer_norm_epsilon": keys.epsilon,
        "mamba_head_dim": keys["ssm.inner_size"] // config["mamba_num_heads"],
        "use_conv_bias": keys.has("ssm_conv1d.bias"),
        "use_bias": keys.has("ssm_in.bias"),
        "mlp_bias": keys.has("ffn_up.bias") or keys.has("ffn_up_shexp.bias"),
        "moe_shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length"),
        "moe_latent_size": keys.get("moe_latent_size") or None,
    }


def _phi3(keys: Keys) -> Values:
    return partly_rotated(keys) | {
        "sliding_window": keys.get("attention.sliding_window") or None,
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length"),
    }


def _gpt_oss(keys: Keys) -> Values:
    return {
        "num_local_experts": keys["expert_count"],
        "intermediate_size": keys["expert_feed_forward_length"],
        "sliding_window": keys["attention.sliding_window"],
        "rope_parameters": {"truncate": False} | rope_of(keys),
    }


GRANITE = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
MAMBA = {
    "mamba_num_heads": "ssm.time_step_rank",
    "ssm_state_size": "ssm.state_size",
    "n_groups": "ssm.group_count",
    "conv_kernel": "ssm.conv_kernel",
}
MUSE_GLIMMER = {
    "sliding_window": "attention.sliding_window",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}
INKLING = {
    "unpadded_vocab_size": "vocab_size_unpadded",
    "swa_head_dim": "attention.key_length_swa",
    "sliding_window_size": "attention.sliding_window",
    "d_rel": "attention.relative_length",
    "rel_extent": "attention.relative_extent",
    "qk_l2_clip_threshold": "attention.qk_clip",
    "rel_l2_clip_threshold": "attention.relative_clip",
    "log_scaling_n_floor": "attention.log_scale_floor",
    "log_scaling_alpha": "attention.log_scale_alpha",
    "conv_kernel_size": "shortconv.l_cache",
    "n_routed_experts": "expert_count",
    "route_scale": "expert_weights_scale",
    "mlp_gate_softcap": "activation.situ_beta",
    "mlp_up_softcap": "activation.situ_linear_beta",
    "n_layers_per_attn_res_block": "attn_res.block_size",
    "final_logit_softcapping": "final_logit_softcapping",
    "loop_layer_index_start": "loop.start",
    "loop_layer_index_end": "loop.end",
    "loop_num_passes": "loop.count",
    "loop_gate_rank": "loop.gate_rank",
}
# For each, the family and the settings that are its own.
ARCHITECTURES: dict[str, tuple[str, Callable[[Keys], Values]]] = {
    "deepseek2": ("deepseek_v3", deepseek_configs.deepseek_v3),
    "deepseek32": ("deepseek_v32", deepseek_configs.deepseek_v32),
    "deepseek4": ("deepseek_v4", deepseek_configs.deepseek_v4),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "glm4moe": ("glm4_moe", deepseek_configs.glm4_moe),
    "glm-dsa": ("glm_moe_dsa", deepseek_configs.glm_moe_dsa),
    "glm5-next": ("glm5_next_text", deepseek_configs.glm5_next),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "granite": ("granite", _granite),
    "granitemoe": ("granitemoe", _granite),
    "inkling2_loop": ("inkling2_loop_text", _inkling2_loop),
    "kimi-linear": ("kimi_linear", deepseek_configs.kimi_linear),
    "llama": ("llama", _llama),
    "minimax-m2": ("minimax_m2", _minimax_m2),
    "mistral3": ("ministral3", _mistral3),
    "muse-glimmer": ("muse_glimmer_text", _muse_glimmer),
    "nemotron_h": ("nemotron_h", _nemotron_h),
    "nemotron_h_moe": ("nemotron_h", _nemotron_h),
    "olmoe": ("olmoe", lambda keys: {"num_experts": keys["expert_count"]}),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", lambda keys: {}),
    "qwen3": ("qwen3", lambda keys: {}),
    "qwen35": ("qwen3_5_text", qwen_configs.qwen3_5),
    "qwen35moe": ("qwen3_5_moe_text", qwen_configs.qwen3_5),
    "qwen3next": ("qwen3_next", qwen_configs.qwen3_next),
    "qwen4exp": ("qwen4_exp_text", qwen_configs.qwen4_exp),
    "qwen3moe": (
        "qwen3_moe",
        lambda keys: {"num_experts": keys["expert_count"], "norm_topk_prob": True},
    ),
}
