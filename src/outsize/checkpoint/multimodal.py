"""Multimodal checkpoints, and the language model within each."""

import re
from typing import Any, NamedTuple


class _Whole(NamedTuple):
    """A type of multimodal model."""

    text: str  # The type of its text half, unless that names its own.
    prefix: str = "model.language_model."  # Of the text half's modules.
    loaded_alone: bool = False  # Whether `AutoModelForCausalLM` takes only the text half.
    exported_whole: bool = True


_QWEN = "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"
_WHOLES = {
    "gemma3": _Whole("gemma3_text"),
    "gemma4": _Whole("gemma4_text"),
    "glm5_next": _Whole("glm5_next_text"),
    "idefics3": _Whole("llama", "model.text_model."),
    "inkling2_loop": _Whole("inkling2_loop_text"),
    "kimi_k25": _Whole("deepseek_v3", exported_whole=False),
    "mistral3": _Whole("mistral", exported_whole=False),
    "muse_glimmer": _Whole("muse_glimmer_text"),
    "smolvlm": _Whole("llama", "model.text_model."),
} | {kind: _Whole(f"{kind}_text", loaded_alone=True) for kind in _QWEN}
# The class of `transformers` that runs a text half alone, where it has one.
_CLASSES = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
    "inkling2_loop_text": "Inkling2LoopForCausalLM",
    "llama": "LlamaForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen4_text": "Qwen4ForCausalLM",
    "qwen4_moe_text": "Qwen4MoeForCausalLM",
    "qwen4_exp_text": "Qwen4ExpForCausalLM",
}
_SHARED_KEYS = "tie_word_embeddings", "eos_token_id", "dtype", "torch_dtype", "quantization_config"
_PREFIX = re.compile(r"(model\.)?(language_model|text_model|llm)\.(model\.)?")
_BARE = "layers.", "embed_tokens.", "norm."  # In a model that was saved without its head.
_OTHER_HALF = re.compile(
    r"(model\.)?(vision_(tower|model|adapter|projection)|visual|(multi_modal|mm)_projector"
    r"|connector|embed_(vision|audio)|audio(_tower)?)\."
)


def has_text_half(config: dict[str, Any]) -> bool:
    kind, text = config.get("model_type"), config.get("text_config")
    return isinstance(kind, str) and kind in _WHOLES and isinstance(text, dict)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's config, under a type that `transformers` knows."""
    if not has_text_half(config):
        return _under_known_type(config)
    shared = {key: config[key] for key in _SHARED_KEYS if config.get(key) is not None}
    usual = {"model_type": _WHOLES[config["model_type"]].text}
    text = _under_known_type(usual | config["text_config"] | shared)
    if text.get("ple_layer_ids") and (own := config["text_config"].get("eos_token_id")):
        text.setdefault("ple_eos_token_id", own)  # Qwen 4's n-grams end at the text half's own.
    alone = _CLASSES.get(str(text["model_type"]))
    return text | {"architectures": [alone] if alone else None}


def _under_known_type(config: dict[str, Any]) -> dict[str, Any]:
    """Kimi K2 is DeepSeek V3 by another name, and its repository's code is never run."""
    if config.get("model_type") != "kimi_k2":
        return config
    return {k: x for k, x in config.items() if k != "auto_map"} | {"model_type": "deepseek_v3"}


def text_name(name: str) -> str:
    """What a tensor or a module is called in the language model alone."""
    if not (prefix := _PREFIX.match(name)):
        return f"model.{name}" if name.startswith(_BARE) else name
    rest = name[prefix.end() :]
    return rest if rest.startswith("lm_head") else f"model.{rest}"


def text_prefix(config: dict[str, Any]) -> str:
    """What the language model's modules begin with, in the whole model."""
    return _WHOLES[config["model_type"]].prefix if has_text_half(config) else "model."


def whole_name(name: str, config: dict[str, Any]) -> str:
    """What a tensor of the language model is called in the whole model."""
    if _PREFIX.match(name) or not name.startswith("model."):
        return name
    return text_prefix(config) + name.removeprefix("model.")


def loaded_name(name: str, config: dict[str, Any]) -> str:
    """What a module is called once `transformers` has loaded that checkpoint for text."""
    alone = not has_text_half(config) or _WHOLES[config["model_type"]].loaded_alone
    return name if alone else whole_name(name, config)


def is_exported_whole(config: dict[str, Any], has_other_half: bool) -> bool:
    """A text half that `transformers` has no class for can be loaded in no other way."""
    if not has_text_half(config):
        return False
    kept = has_other_half and _WHOLES[config["model_type"]].exported_whole
    return kept or not text_config(config)["architectures"]


def is_for_images(module: str) -> bool:
    """Or for sound."""
    return bool(_OTHER_HALF.match(module))
