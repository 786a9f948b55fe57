"""Multimodal checkpoints, of which only the language model is read."""

import re
from typing import Any

# The type of each one's text half, and the class that runs that alone.
_TEXT_HALVES = {
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
    "mistral3": ("mistral", "MistralForCausalLM"),
    "qwen3_5": ("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen3_5_moe": ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
}
_LOADED_ALONE = "qwen3_5", "qwen3_5_moe"  # `AutoModelForCausalLM` takes only their text half.
_SHARED_KEYS = "tie_word_embeddings", "eos_token_id", "dtype", "torch_dtype", "quantization_config"
_PREFIX = re.compile(r"(model\.)?language_model\.(model\.)?")
_FOR_IMAGES = re.compile(r"(model\.)?(vision_tower|visual|multi_modal_projector)\.")


def has_text_half(config: dict[str, Any]) -> bool:
    kind, text = config.get("model_type"), config.get("text_config")
    return isinstance(kind, str) and kind in _TEXT_HALVES and isinstance(text, dict)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    if not has_text_half(config):
        return config
    text: dict[str, Any] = config["text_config"]
    family, architecture = _TEXT_HALVES[config["model_type"]]
    shared = {key: config[key] for key in _SHARED_KEYS if config.get(key) is not None}
    return {"model_type": family} | text | shared | {"architectures": [architecture]}


def text_name(name: str) -> str:
    """What a tensor or a module is called in the language model alone."""
    if not (prefix := _PREFIX.match(name)):
        return name
    rest = name[prefix.end() :]
    return rest if rest.startswith("lm_head") else f"model.{rest}"


def loaded_name(name: str, config: dict[str, Any]) -> str:
    """What a block's tensor is called once `transformers` has loaded that checkpoint for text."""
    if not has_text_half(config) or config["model_type"] in _LOADED_ALONE:
        return name
    return name.replace("model.layers.", "model.language_model.layers.", 1)


def is_for_images(module: str) -> bool:
    return bool(_FOR_IMAGES.match(module))
