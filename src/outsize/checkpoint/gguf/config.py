"""The `config.json` that a GGUF file's keys stand for."""

from collections.abc import Callable
from typing import Any

import numpy as np

from outsize.checkpoint.gguf.file import GgufHeader, read_small
from outsize.errors import ModelError

Values = dict[str, Any]
_MAX_LAYERS, _MAX_FACTORS = 4096, 1024
_YARN_KEYS = {x: x for x in ("beta_fast", "beta_slow", "truncate")}
_YARN_KEYS["attention_factor"] = "attn_factor"


class _Keys:
    def __init__(self, header: GgufHeader, architecture: str) -> None:
        self.header, self._prefix = header, architecture

    def get(self, key: str, default: Any = None) -> Any:
        return self.header.values.get(f"{self._prefix}.{key}", default)

    def __getitem__(self, key: str) -> Any:
        return self.header.values[f"{self._prefix}.{key}"]

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.header.tensors)

    def floats(self, name: str) -> list[float]:
        stored = self.header.tensors[f"{name}.weight"]
        if stored.dtype != "F32" or stored.size > 4 * _MAX_FACTORS:
            raise ValueError(f"{name} is not a short list of floats")
        return list(np.frombuffer(read_small(stored, self.header.open_file), np.float32).tolist())

    @property
    def layers(self) -> int:
        """Without those for multi-token prediction."""
        count = self["block_count"] - self.get("nextn_predict_layers", 0)
        if not 0 < count <= _MAX_LAYERS:
            raise ValueError(f"it has {count} blocks")
        return int(count)

    @property
    def head_dim(self) -> int:
        usual = self["embedding_length"] // self["attention.head_count"]
        return int(self.get("attention.key_length", usual))


def make_config(header: GgufHeader) -> Values:
    """Raises KeyError, TypeError or ValueError for keys that are missing or make no sense."""
    architecture = header.values["general.architecture"]
    if architecture not in _FAMILIES:
        raise ModelError(
            f"The GGUF architecture {architecture!r} is not supported. These are: "
            f"{', '.join(_FAMILIES)}."
        )
    if any("hadamard" in key for key in header.values):
        raise ValueError("its weights are stored rotated")
    keys, (family, own) = _Keys(header, architecture), _FAMILIES[architecture]
    config = {
        "model_type": family,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": keys["embedding_length"],
        "intermediate_size": keys.get("feed_forward_length"),
        "num_hidden_layers": keys.layers,
        "num_attention_heads": keys["attention.head_count"],
        "num_key_value_heads": keys.get("attention.head_count_kv", keys["attention.head_count"]),
        "head_dim": keys.head_dim,
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": any(keys.has(f"attn_{x}.bias") for x in ("q", "qkv", "kv_a_mqa")),
        "rope_parameters": _rope(keys),
        "num_experts_per_tok": keys.get("expert_used_count") or None,
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
    } | own(keys)
    config = {key: value for key, value in config.items() if value is not None}
    for key in "bos_token_id", "eos_token_id":
        config[key] = header.values.get(f"tokenizer.ggml.{key}")
    return config | {"pad_token_id": None}


def _rope(keys: _Keys) -> Values:
    kind, trained = keys.get("rope.scaling.type", "none"), "rope.scaling.original_context_length"
    rope = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": keys.get("rope.freq_base", 1e4),
    }
    if kind != "none":
        rope["factor"] = keys.get("rope.scaling.factor", 1.0)
    if kind == "yarn":
        for name, key in _YARN_KEYS.items():
            if (value := keys.get(f"rope.scaling.yarn_{key}")) is not None:
                rope[name] = value
        rope["original_max_position_embeddings"] = keys[trained]
    # Llama 3's scaling is stored as a factor for each frequency, which is LongRoPE's form.
    names = ["rope_factors_short", "rope_factors_long"]
    if keys.has("rope_freqs.weight"):
        names = ["rope_freqs"] * 2
    if keys.has(f"{names[0]}.weight"):
        first = keys.get(trained, keys["context_length"])
        rope |= {
            "rope_type": "longrope",
            "short_factor": keys.floats(names[0]),
            "long_factor": keys.floats(names[1]),
            "factor": keys["context_length"] / first,
            "attention_factor": keys.get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": first,
        }
    return rope


def _partly_rotated(keys: _Keys) -> Values:
    share = keys.get("rope.dimension_count", keys.head_dim) / keys.head_dim
    return {"rope_parameters": _rope(keys) | {"partial_rotary_factor": share}}


def _llama(keys: _Keys) -> Values:
    if experts := keys.get("expert_count"):
        return {"model_type": "mixtral", "num_local_experts": experts}
    return {"mlp_bias": keys.has("ffn_up.bias")}


def _granite(keys: _Keys) -> Values:
    return {
        "attention_multiplier": keys.get("attention.scale", keys.head_dim**-0.5),
        "embedding_multiplier": keys.get("embedding_scale", 1.0),
        "residual_multiplier": keys.get("residual_scale", 1.0),
        "logits_scaling": keys.get("logit_scale", 1.0),
        "mlp_bias": keys.has("ffn_up.bias"),
        "num_local_experts": keys.get("expert_count") or None,
    }


def _gemma3(keys: _Keys) -> Values:
    """The file does not say how queries are scaled. Only the model of 62 layers differs."""
    wide = keys["embedding_length"] // keys["attention.head_count"]
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 1e4)}
    window = keys.get("attention.sliding_window")
    return {
        "query_pre_attn_scalar": wide if keys.layers == 62 else keys.head_dim,
        "sliding_window": window,
        "sliding_window_pattern": keys.get("attention.sliding_window_pattern", 6) if window else 1,
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
        "rope_parameters": {"full_attention": _rope(keys), "sliding_attention": local},
    }


def _phi3(keys: _Keys) -> Values:
    return _partly_rotated(keys) | {
        "sliding_window": keys.get("attention.sliding_window") or None,
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length"),
    }


def _gpt_oss(keys: _Keys) -> Values:
    return {
        "num_local_experts": keys["expert_count"],
        "intermediate_size": keys["expert_feed_forward_length"],
        "sliding_window": keys["attention.sliding_window"],
        "rope_parameters": {"truncate": False} | _rope(keys),
    }


def _grouped(keys: _Keys) -> Values:
    if keys.get("expert_gating_func") != 2:
        raise ValueError("its experts are not chosen by a sigmoid")
    return {
        "n_routed_experts": keys["expert_count"],
        "n_shared_experts": keys["expert_shared_count"],
        "n_group": keys.get("expert_group_count", 1),
        "topk_group": keys.get("expert_group_used_count", 1),
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1.0),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
    }


def _glm4_moe(keys: _Keys) -> Values:
    return _grouped(keys) | _partly_rotated(keys) | {"use_qk_norm": keys.has("attn_q_norm.weight")}


def _deepseek(keys: _Keys) -> Values:
    strength = 10 * keys.get("rope.scaling.yarn_log_multiplier", 0)
    turned = keys["rope.dimension_count"]
    scales = dict.fromkeys(["mscale", "mscale_all_dim"] if strength else [], strength)
    return _grouped(keys) | {
        "head_dim": turned,
        "num_key_value_heads": keys["attention.head_count"],
        "q_lora_rank": keys.get("attention.q_lora_rank", 0),
        "kv_lora_rank": keys["attention.kv_lora_rank"],
        "qk_nope_head_dim": keys["attention.key_length_mla"] - turned,
        "qk_rope_head_dim": turned,
        "v_head_dim": keys["attention.value_length_mla"],
        "rope_parameters": _rope(keys) | scales,
    }


def _qwen3_5(keys: _Keys) -> Values:
    """Value heads are in another order, which quantised rows cannot be put back from. So each gets
    a copy of its key head."""
    heads, tensors = keys["ssm.time_step_rank"], keys.header.tensors
    kinds = ["linear" if f"blk.{n}.ssm_a" in tensors else "full" for n in range(keys.layers)]
    return _partly_rotated(keys) | {
        "layer_types": [f"{kind}_attention" for kind in kinds],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_num_key_heads": heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_value_head_dim": keys["ssm.inner_size"] // heads,
        "num_experts": keys.get("expert_count"),
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length"),
    }


_FAMILIES: dict[str, tuple[str, Callable[[_Keys], Values]]] = {
    "deepseek2": ("deepseek_v3", _deepseek),
    "gemma3": ("gemma3_text", _gemma3),
    "glm4moe": ("glm4_moe", _glm4_moe),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "granite": ("granite", _granite),
    "granitemoe": ("granitemoe", _granite),
    "llama": ("llama", _llama),
    "olmoe": ("olmoe", lambda keys: {"num_experts": keys["expert_count"]}),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", lambda keys: {}),
    "qwen3": ("qwen3", lambda keys: {}),
    "qwen35": ("qwen3_5_text", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe_text", _qwen3_5),
    "qwen3moe": (
        "qwen3_moe",
        lambda keys: {"num_experts": keys["expert_count"], "norm_topk_prob": True},
    ),
}
