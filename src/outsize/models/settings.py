"""Settings that no family's file reads: those that may have only their usual value, and those
that have no bearing on the arithmetic.

`transformers` passes over some options of a model's own code. Doing the same would give wrong
results in silence, so a config that departs from the published models in them is refused.
"""

import re
from collections.abc import Mapping, Sequence

from outsize.models.config import Config, invalid

# The values that each may have, besides null. A dot goes into a nested object.
_Fixed = Mapping[str, Sequence[object]]
_OFF, _ON = [False], [True]
_EVERYWHERE: _Fixed = {
    "is_causal": _ON,
    "is_encoder_decoder": _OFF,
    "add_cross_attention": _OFF,
    "attn_logit_softcapping": _OFF,
}
_LIKE_DEEPSEEK: _Fixed = {
    "scoring_func": ["sigmoid"],
    "topk_method": ["noaux_tc"],
    "moe_layer_freq": [1],
}
_LIKE_QWEN: _Fixed = {"attn_output_gate": _ON, "use_sliding_window": _OFF}
_FIXED: Mapping[str, _Fixed] = {
    "deepseek_v3": _LIKE_DEEPSEEK,
    "deepseek_v32": {**_LIKE_DEEPSEEK, "mlp_bias": _OFF},
    "deepseek_v4": {
        "topk_method": ["noaux_tc"],
        "expert_dtype": ["fp4", "fp8"],
        "attention_bias": _OFF,
        "norm_topk_prob": _ON,
        "n_shared_experts": [1],
    },
    "glm_moe_dsa": {**_LIKE_DEEPSEEK, "mlp_bias": _OFF},
    "glm5_next_text": {
        **_LIKE_DEEPSEEK,
        **dict.fromkeys(["mhc", "mla_use_nope", "index_kpool_compress"], _ON),
    },
    "inkling2_loop_text": {
        **dict.fromkeys(["q_bias", "o_bias", "n_shared_experts"], _OFF),
        **dict.fromkeys(["use_value_norm_no_gamma", "attn_res_normalize_values"], _ON),
        "use_gate_bias": _ON,
        "scoring_func": ["sigmoid"],
    },
    "kimi_linear": {
        "moe_router_activation_func": ["sigmoid"],
        "moe_layer_freq": [1],
        "mla_use_nope": _ON,
        "use_grouped_topk": _ON,
        **dict.fromkeys(["mla_use_output_gate", "attn_res_block_size"], _OFF),
        **dict.fromkeys(["routed_expert_hidden_size", "dsa_config"], _OFF),
        **{f"linear_attn_config.{x}": _OFF for x in ("gate_lower_bound", "use_full_rank_gate")},
    },
    "minimax_m2": {
        "scoring_func": ["sigmoid"],
        "qk_norm_type": ["per_layer"],
        **dict.fromkeys(["use_qk_norm", "use_routing_bias"], _ON),
        **dict.fromkeys(["shared_intermediate_size", "sliding_window"], _OFF),
    },
    "mistral": {"rope_parameters.llama_4_scaling_beta": _OFF},
    "nemotron_h": {"attention_bias": _OFF, "sliding_window": _OFF, "n_shared_experts": [1]},
    "phi3": {"attention_bias": _OFF},
    "qwen2": {"use_mrope": _OFF},
    "qwen3_next": _LIKE_QWEN,
    **{
        f"qwen{x}_text": {**_LIKE_QWEN, "mlp_only_layers": [[]]}
        for x in ("3_5", "3_5_moe", "4", "4_moe", "4_exp")
    },
}
_NO_BEARING = re.compile(
    r"_.*|.*_token_(id|index)|.*(dropout|pdrop|dtype|_version|jitter_noise|aux_loss.*)|auto_map"
    r"|architectures|model_type|use_cache|cache_implementation|output_router_logits|seq_aux"
    r"|initializer_range|pretraining_tp|ep_size|.*(quantization|compression)(_config)?"
    r"|(vision|audio|text)_config|unsloth.*|num_logits_to_keep"
    r"|is_decoder|pruned_heads|tf_legacy_loss|tie_encoder_decoder|torchscript|use_bfloat16"
    r"|gradient_checkpointing|sbert_ce_default_activation_function|sentence_transformers"
)
_FOR_DRAFTS = re.compile("mtp|nextn")
# Some are read, and the others restate in an older form what is.
ALSO_KNOWN = {
    *("rope_theta", "rope_scaling", "partial_rotary_factor", "rotary_dim", "rope_interleave"),
    *("head_dim", "attention_head_dim", "num_hidden_layers", "rms_norm_eps", "norm_eps"),
    *("first_k_dense_replace", "full_attention_interval", "linear_attn_config", "loop_config"),
    *("sliding_window_pattern", "max_window_layers", "local_layer_ids", "indexer_rope_interleave"),
    *("index_topk_pattern", "index_topk_freq", "index_skip_topk_offset", "time_step_rank"),
    "position_embedding_type",
    *("experts_per_token", "initial_context_length", "swiglu_alpha", "linear_split_qkvz"),
    *("ple_layer_multipliers", "ple_head_vocab_sizes", "ple_table_rows"),
}


def check_fixed(config: Config) -> None:
    for name, allowed in _fixed(config.get("model_type")).items():
        outer, _, key = name.rpartition(".")
        within = config.get(outer) if outer else config.values
        value = within.get(key) if isinstance(within, Mapping) else None
        if value is not None and value not in allowed:
            only = "" if allowed == _OFF else f", only {' or '.join(map(repr, allowed))}"
            raise invalid(f"{name} is {value!r}, which is not supported for this family{only}")


def bearing(values: Mapping[str, object]) -> set[str]:
    """The names of those that are set, and may bear on the arithmetic."""
    return {name for name, x in values.items() if x is not None and not _NO_BEARING.fullmatch(name)}


def beyond_defaults(config: Config, defaults: Config) -> set[str]:
    known = {*defaults.values, *_fixed(config.get("model_type")), *ALSO_KNOWN}
    return {name for name in bearing(config.values) - known if not _FOR_DRAFTS.search(name)}


def _fixed(family: str) -> _Fixed:
    return {**_EVERYWHERE, **_FIXED.get(family, {})}
