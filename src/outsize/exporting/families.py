"""The keys that are each family's own: `checkpoint/gguf/config.py` in reverse."""

from collections.abc import Callable

import numpy as np

from outsize.checkpoint.gguf.config import ARCHITECTURES, GRANITE, MAMBA, MUSE_GLIMMER
from outsize.checkpoint.gguf.deepseek_configs import SIGMOID
from outsize.checkpoint.gguf.qwen_configs import DELTA_NET, KEY_HEADS, NGRAMS, QWEN4
from outsize.exporting import deepseek_families
from outsize.exporting.refusals import require, unrunnable, unwritable
from outsize.exporting.settings import Settings
from outsize.models.config import Config
from outsize.models.model import Model
from outsize.models.ngrams import NgramHash
from outsize.reporting.progress import log

_WINDOW = {"sliding_window": "attention.sliding_window"}
_LOGIT_CAP = {"final_logit_softcapping": "final_logit_softcapping"}
_NEVER_ROTATED = 1e30  # As the factor that a frequency is divided by.


def architecture_of(config: Config, model: Model) -> str:
    family = config.get("model_type")
    family = "llama" if family in ("mistral", "mixtral") else family
    if not (names := [name for name, (own, _) in ARCHITECTURES.items() if own == family]):
        raise unrunnable(f"it has no architecture for {family}")
    return names[-1] if model.moe_layers else names[0]


def settings_of(config: Config, model: Model) -> Settings:
    settings = Settings(architecture := architecture_of(config, model), config)
    if architecture not in _OWN:
        raise unwritable(f"{config.get('model_type')} is written only from a GGUF file")
    settings.add_sizes(len(model.blocks), bool(model.moe_layers))
    _OWN[architecture](settings, model)
    return settings


def _plain(settings: Settings, model: Model) -> None:
    settings.add_rope()
    window = min(cache.window or model.context for cache in model.caches)
    if window < model.context:
        log.warning(
            "llama.cpp has no sliding window for %s, so its results will differ from this model's "
            "past %s tokens.",
            *(settings.architecture, f"{window:,}"),
        )


def _without_biases(settings: Settings, model: Model) -> None:
    require(settings.config, attention_bias=False)
    _plain(settings, model)


def _mistral3(settings: Settings, model: Model) -> None:
    rope = settings.rope
    if rope.get("mscale_all_dim") and rope.get("mscale"):
        require(Config(rope), mscale=1)
        settings.keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
    if rate := rope.get("llama_4_scaling_beta"):
        require(Config(rope), rope_type="yarn")
        settings.keys["attention.temperature_scale"] = rate
    _plain(settings, model)


def _granite(settings: Settings, model: Model) -> None:
    settings.add(GRANITE)
    _plain(settings, model)


def _olmoe(settings: Settings, model: Model) -> None:
    require(settings.config, norm_topk_prob=False)
    _without_biases(settings, model)


def _qwen3_moe(settings: Settings, model: Model) -> None:
    require(settings.config, norm_topk_prob=True, mlp_only_layers=[], decoder_sparse_step=1)
    _without_biases(settings, model)


def _phi3(settings: Settings, model: Model) -> None:
    settings.keys["attention.sliding_window"] = settings.config.get("sliding_window", 0)
    settings.add({"original_max_position_embeddings": "rope.scaling.original_context_length"})
    _plain(settings, model)


def _minimax_m2(settings: Settings, model: Model) -> None:
    settings.add({"intermediate_size": "expert_feed_forward_length"})
    settings.keys["expert_gating_func"] = SIGMOID
    _plain(settings, model)


def _gpt_oss(settings: Settings, model: Model) -> None:
    alternating = (["sliding_attention", "full_attention"] * len(model.blocks))[: len(model.blocks)]
    require(settings.config, attention_bias=True, layer_types=alternating)
    require(settings.config, swiglu_limit=7, swiglu_alpha=1.702)
    settings.add(_WINDOW | {"intermediate_size": "expert_feed_forward_length"})
    settings.add_rope({"truncate": True} | settings.rope)


def _gemma3(settings: Settings, model: Model) -> None:
    config, sliding = settings.config, _sliding(settings.config)
    wide = config.count("hidden_size") // config.count("num_attention_heads")
    scalar = wide if len(sliding) == 62 else settings.head_dim
    require(config, attention_bias=False, query_pre_attn_scalar=scalar)
    period = [*sliding, False].index(False) + 1
    if sliding != [bool((layer + 1) % period) for layer in range(len(sliding))]:
        raise unwritable("its layer_types do not repeat")
    if any(sliding):
        settings.add(_WINDOW)
        settings.keys["attention.sliding_window_pattern"] = period
    _add_local_rope(settings)
    settings.add(_LOGIT_CAP)
    settings.add_rope(settings.rope["full_attention"])


def _gemma4(settings: Settings, model: Model) -> None:
    config, sliding = settings.config, _sliding(settings.config)
    rope, special = settings.rope["full_attention"], config.get("per_layer_config", {})
    require(config, attention_bias=False)
    require(Config(rope), rope_type="proportional", factor=1)
    own = {int(layer): each for layer, each in special.items()}
    layers = [Config({**config.values, **own.get(n, {})}) for n in range(len(sliding))]
    dims = {kind: layer.count("head_dim") for kind, layer in zip(sliding, layers, strict=True)}
    full, local = dims.get(False, settings.head_dim), dims.get(True, settings.head_dim)
    readers, width = config.get("num_kv_shared_layers", 0), config.count("intermediate_size")
    if readers:  # llama.cpp takes the shared keys from the last two layers that have any.
        sources = Config({"last_unshared_layers": config.get("layer_types")[:-readers][-2:]})
        require(sources, last_unshared_layers=["sliding_attention", "full_attention"])
    wider = width * (1 + config.flag("use_double_wide_mlp"))
    settings.add(_WINDOW | _LOGIT_CAP)
    settings.add_head_dim(full)
    settings.add_head_dim(local, "_swa")
    settings.keys |= {
        "feed_forward_length": [width] * (len(layers) - readers) + [wider] * readers,
        "attention.head_count_kv": [layer.count("num_key_value_heads") for layer in layers],
        "attention.shared_kv_layers": readers,
        "attention.sliding_window_pattern": sliding,
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "rope.dimension_count_swa": local,
    }
    _add_local_rope(settings)
    settings.add_rope({"rope_theta": rope["rope_theta"]}, full)
    rotates = np.arange(full // 2) < int(rope.get("partial_rotary_factor", 1) * (full // 2))
    settings.constants["rope_freqs.weight"] = np.where(rotates, 1, _NEVER_ROTATED)


def _muse_glimmer(settings: Settings, model: Model) -> None:
    config, sliding = settings.config, _sliding(settings.config)
    thetas = [settings.rope["rope_theta"] * rotates for rotates in sliding]
    require(config, attention_bias=False, layer_rope_theta=thetas, post_norm_eps=1e-8)
    settings.add(MUSE_GLIMMER)
    settings.add_rope()
    settings.keys["attention.sliding_window_pattern"] = sliding
    for layer in range(len(sliding)):
        for kind, gain in ("q", config.number("qk_scale_factor")), ("k", 1):
            name = f"blk.{layer}.attn_{kind}_norm.weight"
            settings.constants[name] = np.full(settings.head_dim, gain)


def _sliding(config: Config) -> list[bool]:
    return [kind == "sliding_attention" for kind in config.get("layer_types")]


def _add_local_rope(settings: Settings) -> None:
    if rope := settings.rope.get("sliding_attention"):
        require(Config(rope), rope_type="default")
        settings.keys["rope.freq_base_swa"] = rope["rope_theta"]


def _qwen3_next(settings: Settings, model: Model) -> None:
    config = settings.config
    require(config, norm_topk_prob=True, mlp_only_layers=[], decoder_sparse_step=1)
    # llama.cpp takes one size for both.
    require(config, linear_value_head_dim=config.count("linear_key_head_dim"))
    settings.add(DELTA_NET | {"linear_num_key_heads": KEY_HEADS})
    inner = config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
    recurrent = [kind == "linear_attention" for kind in config.get("layer_types")]
    settings.keys |= {"ssm.inner_size": inner, "attention.recurrent_layers": recurrent}
    # Earlier releases of llama.cpp go by this alone.
    settings.keys["full_attention_interval"] = [*recurrent, False].index(False) + 1
    _without_biases(settings, model)


def _qwen3_5(settings: Settings, model: Model) -> None:
    sections = settings.rope.get("mrope_section", [11, 11, 10])
    settings.keys["rope.dimension_sections"] = [*sections, 0]
    _qwen3_next(settings, model)


def _qwen4_exp(settings: Settings, model: Model) -> None:
    config = settings.config
    require(config, output_gate_type="sigmoid", indexer_kv_heads=1)
    _qwen3_5(settings, model)
    settings.add(QWEN4)
    ratio, recurrent = config.count("indexer_compress_ratio"), "attention.recurrent_layers"
    settings.keys["attention.compress_ratios"] = [
        0 if x else ratio for x in settings.keys[recurrent]
    ]
    if len(model.tables) > 1:
        raise unrunnable("there, only one layer has a table of n-grams")
    for table in model.tables:
        require(config, ple_embed_dim=config.count("hidden_size"))
        hashing = table.rows_of
        assert isinstance(hashing, NgramHash)
        settings.add(NGRAMS)
        settings.keys |= {
            "embedding_length_per_layer_input": table.weights[0].shape[1],
            "ple.layers": [layer - 1 for layer in config.get("ple_layer_ids")],
            "ple.head_offsets": np.array(hashing.offsets[:-1], np.uint64),
            NGRAMS["ple_eos_token_id"]: hashing.end,
            NGRAMS["ple_layer_multipliers"]: np.array(hashing.multipliers, np.uint64),
            NGRAMS["ple_head_vocab_sizes"]: np.array(hashing.sizes, np.uint64),
        }


def _nemotron_h(settings: Settings, model: Model) -> None:
    config, kinds = settings.config, settings.config.get("layers_block_type")
    require(config, use_bias=False, mlp_bias=False, time_step_limit=[0, np.inf])
    if "moe" in kinds and "mlp" in kinds:
        raise unrunnable("there, a model with experts has no dense MLPs")
    widths = {"mlp": "intermediate_size", "moe": "moe_intermediate_size"}
    heads = config.count("num_key_value_heads")
    settings.add(MAMBA | {"layer_norm_epsilon": "attention.layer_norm_rms_epsilon"})
    settings.add({"layer_norm_epsilon": "attention.layer_norm_epsilon"})
    settings.keys |= {
        "feed_forward_length": [config.count(widths[x]) if x in widths else 0 for x in kinds],
        "attention.head_count_kv": [heads * (kind == "full_attention") for kind in kinds],
        "ssm.inner_size": config.count("mamba_num_heads") * config.count("mamba_head_dim"),
        "rope.scaling.finetuned": False,
    }
    if "moe" in kinds:
        deepseek_families.add_groups(settings)
        settings.add({"moe_latent_size": "moe_latent_size"})


_OWN: dict[str, Callable[[Settings, Model], None]] = {
    **dict.fromkeys(["llama", "qwen2"], _plain),
    **dict.fromkeys(["granite", "granitemoe"], _granite),
    **dict.fromkeys(["nemotron_h", "nemotron_h_moe"], _nemotron_h),
    **dict.fromkeys(["qwen35", "qwen35moe"], _qwen3_5),
    "deepseek2": deepseek_families.deepseek_v3,
    "deepseek32": deepseek_families.deepseek_v32,
    "deepseek4": deepseek_families.deepseek_v4,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": deepseek_families.glm4_moe,
    "glm-dsa": deepseek_families.glm_moe_dsa,
    "glm5-next": deepseek_families.glm5_next,
    "gpt-oss": _gpt_oss,
    "kimi-linear": deepseek_families.kimi_linear,
    "minimax-m2": _minimax_m2,
    "mistral3": _mistral3,
    "muse-glimmer": _muse_glimmer,
    "olmoe": _olmoe,
    "phi3": _phi3,
    "qwen3": _without_biases,
    "qwen3moe": _qwen3_moe,
    "qwen3next": _qwen3_next,
    "qwen4exp": _qwen4_exp,
}
