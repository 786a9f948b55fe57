"""The keys of the families that follow DeepSeek's: `gguf/deepseek_configs.py` in reverse."""

from outsize.checkpoint.gguf.deepseek_configs import (
    DEEPSEEK_V4,
    DELTA_ATTENTION,
    GROUPED,
    INDEXER,
    LATENT,
    SCORINGS,
    SIGMOID,
    STREAMS,
    V4_LAYERS,
)
from outsize.exporting.refusals import require, unrunnable
from outsize.exporting.settings import Settings
from outsize.models.config import Config
from outsize.models.model import Model

_KIMI = {
    "model_max_length": "context_length",
    "num_shared_experts": GROUPED["n_shared_experts"],
    "num_expert_group": GROUPED["n_group"],
}


def add_groups(settings: Settings) -> None:
    settings.add(GROUPED)
    settings.keys["expert_gating_func"] = SIGMOID


def glm4_moe(settings: Settings, model: Model) -> None:
    add_groups(settings)
    settings.add_rope()


def deepseek_v3(settings: Settings, model: Model) -> None:
    rope = settings.rope
    require(settings.config, rope_interleave=True)
    if rope.get("rope_type") == "yarn" and (strength := rope.get("mscale_all_dim")):
        require(Config({"mscale": rope.get("mscale", 0)}), mscale=strength)
        settings.keys["rope.scaling.yarn_log_multiplier"] = strength / 10
    _add_latent(settings)
    settings.add_rope(rope, settings.config.count("qk_rope_head_dim"))


def deepseek_v32(settings: Settings, model: Model) -> None:
    deepseek_v3(settings, model)
    settings.add(INDEXER)
    settings.keys[GROUPED["first_k_dense_replace"]] = _leading(settings.config, "dense")


def glm_moe_dsa(settings: Settings, model: Model) -> None:
    deepseek_v32(settings, model)
    _add_indexer_types(settings)


def deepseek_v4(settings: Settings, model: Model) -> None:
    config, ropes = settings.config, settings.rope
    require(config, mlp_bias=False, tie_word_embeddings=False, scoring_func="sqrtsoftplus")
    require(config, hc_mult=4, compress_rates={V4_LAYERS[n]: n for n in (4, 128)})
    rates, scorings = config.get("compress_rates"), {name: n for n, name in SCORINGS.items()}
    settings.add(DEEPSEEK_V4 | INDEXER | STREAMS)
    settings.add_rope(ropes["compress"])
    settings.keys |= {
        "rope.freq_base": ropes["main"]["rope_theta"],
        DEEPSEEK_V4["compress_rope_theta"]: ropes["compress"]["rope_theta"],
        DEEPSEEK_V4["num_hash_layers"]: _leading(config, "hash_moe"),
        "attention.compress_ratios": [rates.get(kind, 0) for kind in config.get("layer_types")],
        "expert_gating_func": scorings[config.get("scoring_func")],
        "embedding_length_out": config.count("hc_mult") * config.count("hidden_size"),
    }
    _add_limit(settings)


def kimi_linear(settings: Settings, model: Model) -> None:
    require(settings.config, moe_renormalize=True)
    _add_delta_attention(settings)
    settings.add(_KIMI)


def glm5_next(settings: Settings, model: Model) -> None:
    require(settings.config, hc_mult=4)
    _add_delta_attention(settings)
    settings.add(INDEXER | STREAMS)
    settings.add(
        {
            "linear_lower_bound": "kda.gate_lower_bound",
            "index_kpool": "attention.indexer.kpool",
            "index_kpool_always_select_tail": "attention.indexer.kpool_select_tail",
        }
    )
    settings.keys["attention.layer_norm_epsilon"] = 1e-6  # The indexer's.
    _add_indexer_types(settings)
    _add_limit(settings)


def _add_latent(settings: Settings) -> None:
    """To llama.cpp, the latent is the one head of keys and values."""
    config = settings.config
    require(config, attention_bias=False)
    rank, turned = config.count("kv_lora_rank"), config.get("qk_rope_head_dim", 0)
    add_groups(settings)
    settings.keys |= {LATENT["q_lora_rank"]: 0, LATENT["qk_rope_head_dim"]: 0}
    settings.add(LATENT)
    settings.keys |= {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + turned,
        "attention.value_length": rank,
        "attention.key_length_mla": config.count("qk_nope_head_dim") + turned,
    }


def _add_delta_attention(settings: Settings) -> None:
    config = settings.config
    require(config, linear_num_heads=config.count("num_attention_heads"))
    _add_latent(settings)
    settings.add(DELTA_ATTENTION)
    kinds = config.get("layer_types")
    settings.keys["attention.head_count_kv"] = [int(x != "linear_attention") for x in kinds]
    settings.keys[GROUPED["first_k_dense_replace"]] = _leading(config, "dense")


def _leading(config: Config, kind: str) -> int:
    """How many MLPs are of that kind, which a file can have only at its start."""
    kinds = config.get("mlp_layer_types")
    if kind in kinds[(count := kinds.count(kind)) :]:
        raise unrunnable(f"there, the {kind} layers of mlp_layer_types all come first")
    return int(count)


def _add_indexer_types(settings: Settings) -> None:
    kinds = settings.config.get("indexer_types")[: settings.keys["block_count"]]
    settings.keys["attention.indexer.types"] = [kind == "full" for kind in kinds]


def _add_limit(settings: Settings) -> None:
    limits = [settings.config.number("swiglu_limit")] * settings.keys["block_count"]
    settings.keys |= {"swiglu_clamp_exp": limits, "swiglu_clamp_shexp": limits}
