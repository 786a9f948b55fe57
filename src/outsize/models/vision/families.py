"""From a tower's config to the family that runs it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from outsize.models.config import Config
from outsize.models.model import Weights
from outsize.models.vision import gemma3, gemma4, idefics3, qwen
from outsize.models.vision.processor import ImageProcessor
from outsize.models.vision.tower import Tower


class TowerFamily(NamedTuple):
    """A kind of tower. Its `defaults` are those of `transformers`, for keys that are left out."""

    defaults: Mapping[str, Any]
    build: Callable[[Config, Weights], Tower]
    processor: Callable[[Config, int | None], ImageProcessor]


TOWERS = {
    "gemma3_tower": TowerFamily(gemma3.DEFAULTS, gemma3.build, gemma3.Processor),
    "gemma4_tower": TowerFamily(gemma4.DEFAULTS, gemma4.build, gemma4.Processor),
    "idefics3_tower": TowerFamily(idefics3.DEFAULTS, idefics3.build, idefics3.Processor),
    "qwen_tower": TowerFamily(qwen.DEFAULTS, qwen.build, qwen.Processor),
}


def read_tower_config(stored: Mapping[str, Any]) -> Config:
    stated = {key: value for key, value in stored.items() if value is not None}
    return Config({**TOWERS[stored["model_type"]].defaults, **stated})


def build_processor(config: Config, max_tokens: int | None = None) -> ImageProcessor:
    """A family whose tiles vary in size scales a picture down to `max_tokens`."""
    return TOWERS[config.get("model_type")].processor(config, max_tokens)
