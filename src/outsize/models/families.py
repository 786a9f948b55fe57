"""From a `config.json` to the family that runs it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outsize.errors import ModelError, brief
from outsize.models import (
    bert,
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    gemma3,
    gemma4,
    glm4_moe,
    glm5_next,
    glm_moe_dsa,
    gpt_oss,
    granite,
    granitemoe,
    inkling2_loop,
    kimi_linear,
    llama,
    minimax_m2,
    ministral3,
    mistral,
    mixtral,
    muse_glimmer,
    nemotron_h,
    olmoe,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen4,
)
from outsize.models.config import Config, invalid
from outsize.models.decoder import layer_count
from outsize.models.model import MakeWeight, Model, Weights
from outsize.models.settings import beyond_defaults, check_fixed
from outsize.models.unknown import unknown_family
from outsize.models.vision.families import TOWERS, read_tower_config
from outsize.system.collecting import without_collecting
from outsize.system.memo import Memo

FAMILIES: dict[str, Callable[[Config, Weights], Model]] = {
    "deepseek_v3": deepseek_v3.build,
    "deepseek_v32": deepseek_v32.build,
    "deepseek_v4": deepseek_v4.build,
    "gemma3_text": gemma3.build,
    "gemma4_text": gemma4.build,
    "glm4_moe": glm4_moe.build,
    "glm5_next_text": glm5_next.build,
    "glm_moe_dsa": glm_moe_dsa.build,
    "gpt_oss": gpt_oss.build,
    "granite": granite.build,
    "granitemoe": granitemoe.build,
    "kimi_linear": kimi_linear.build,
    "inkling2_loop_text": inkling2_loop.build,
    "llama": llama.build,
    "minimax_m2": minimax_m2.build,
    "ministral3": ministral3.build,
    "mistral": mistral.build,
    "mixtral": mixtral.build,
    "muse_glimmer_text": muse_glimmer.build,
    "nemotron_h": nemotron_h.build,
    "olmoe": olmoe.build,
    "phi3": phi3.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_5_moe_text": qwen3_5.build,
    "qwen3_5_text": qwen3_5.build,
    "qwen3_moe": qwen3_moe.build,
    "qwen3_next": qwen3_next.build,
    "qwen4_exp_text": qwen4.build,
    "qwen4_moe_text": qwen4.build,
    "qwen4_text": qwen4.build,
}
ENCODERS = dict.fromkeys(["bert", "roberta", "xlm-roberta"], bert.build)
_DECODER_HEADS = "ForCausalLM", "ForSequenceClassification", "Model"
_ENCODER_HEADS = "Model", "ForSequenceClassification", "ForMaskedLM", "ForPreTraining"


def read_config(stored: dict[str, Any], cache: Path | None = None) -> Config:
    """Refuses what cannot run, and has `transformers` fill in defaults and rename old keys."""
    family = stored.get("model_type")
    if isinstance(family, str) and family in TOWERS:
        return read_tower_config(stored)
    if not isinstance(family, str) or family not in FAMILIES | ENCODERS:
        raise unknown_family(stored, FAMILIES | ENCODERS)
    if "num_hidden_layers" in stored:
        layer_count(Config(stored))  # `transformers` would build a list of that length.
    if (values := (memo := Memo(cache, stored)).recall()) is None:
        memo.keep(values := _completed(stored))
    check_fixed(config := Config(values))
    architectures = config.get("architectures", [])
    if not isinstance(architectures, list):
        raise invalid("architectures must be a list")
    heads = _ENCODER_HEADS if family in ENCODERS else _DECODER_HEADS
    if architectures and not any(str(name).endswith(heads) for name in architectures):
        raise ModelError(
            f"{architectures[0]} does not generate text, embeddings or scores. Use a model whose "
            f"class ends in {' or '.join(heads)}."
        )
    return config


def unknown_settings(config: Config, cache: Path | None = None) -> list[str]:
    """Those that neither `transformers` nor Outsize gives a meaning in that family."""
    defaults = read_config({"model_type": config.get("model_type")}, cache)
    return sorted(beyond_defaults(config, defaults))


def _completed(stored: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    try:
        stored = json.loads(json.dumps(stored), object_hook=_untagged)
        return json.loads(json.dumps(AutoConfig.for_model(**stored).to_dict(), default=str))
    except Exception as error:  # Its checks raise many unrelated types.
        raise invalid(brief(error)) from error


def _untagged(value: dict[str, Any]) -> Any:
    """`transformers` writes an infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def build_model(config: Config, make_weight: MakeWeight) -> Model:
    with without_collecting():
        family = config.get("model_type")
        build = TOWERS[family].build if family in TOWERS else (FAMILIES | ENCODERS)[family]
        return build(config, Weights(make_weight))
