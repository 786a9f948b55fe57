"""A server's models: the names of each, and the options in which it differs from the others."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, NamedTuple

from outsize.errors import InputError
from outsize.options.declaring import OptionGroup, Parsed, declared, variant
from outsize.options.loading import DeviceOptions, EngineOptions, Size, StrPath, Switch

MAX_NAME_CHARS = 1024


class PlainModelOptions(OptionGroup):
    """Those of a model's own options that name no file."""

    weights: str | None = variant(EngineOptions, "weights")
    compression: Switch = variant(EngineOptions, "compression")
    kv_cache: str = variant(DeviceOptions, "kv_cache")
    activations: str = variant(EngineOptions, "activations")
    device: str = variant(EngineOptions, "device")
    placement: str | None = variant(EngineOptions, "placement")
    max_model_len: int | None = variant(EngineOptions, "max_model_len")
    speculation: Switch = variant(EngineOptions, "speculation")
    max_image_tokens: int | None = variant(EngineOptions, "max_image_tokens")
    image_memory: Size = variant(EngineOptions, "image_memory")


class ModelOptions(PlainModelOptions):
    """The options that a model may have to itself. The budgets and threads are the server's."""

    draft: Parsed[StrPath | None, str | None] = variant(EngineOptions, "draft")
    mmproj: Parsed[StrPath | None, str | None] = variant(EngineOptions, "mmproj")
    lora: Sequence[str] | Mapping[str, str] | None = variant(EngineOptions, "lora")


# On the command line, these are for the first model. All others are for every model.
OF_ONE_MODEL = "draft", "mmproj", "lora", "max_image_tokens", "image_memory"


class ModelEntry(NamedTuple):
    """A model or an adapter to serve."""

    model: str
    names: Sequence[str]  # The first is its own, and the others are aliases.
    options: Mapping[str, Any] = {}


def parse_models(value: Any, name: str) -> list[ModelEntry]:
    """Each name has a model, or else `model` with any `aliases` and options."""
    if isinstance(value, list) and all(isinstance(each, ModelEntry) for each in value):
        return value
    with suppress(ValueError, TypeError, RecursionError):
        value = json.loads(value)
    if not isinstance(value, Mapping):
        raise InputError(f'{name} must map names to models, like {{"small": {{"model": PATH}}}}.')
    entries = []
    for own, given in value.items():
        try:
            entries.append(parse_entry(own, given if isinstance(given, dict) else {"model": given}))
        except InputError as error:
            raise InputError(f"For the model {own[:200]!r}: {error}") from None
    return entries


def parse_entry(
    name: str, given: Mapping[str, Any], group: type[OptionGroup] = ModelOptions
) -> ModelEntry:
    """Without `model`, the name is the model."""
    options = {key.strip().lstrip("-").replace("-", "_").lower(): x for key, x in given.items()}
    options = {key: x for key, x in options.items() if x is not None}
    model, aliases = options.pop("model", name), options.pop("aliases", [])
    names = [name, *(aliases if isinstance(aliases, list) else [aliases])]
    if not (isinstance(model, str) and model):
        raise InputError("model must be a Hugging Face id, a folder or a GGUF file.")
    for each in names:
        if not (isinstance(each, str) and 0 < len(each) <= MAX_NAME_CHARS and each.isprintable()):
            raise InputError(
                f"A name must be a text of 1 to {MAX_NAME_CHARS:,} printable characters."
            )
    known = declared(group)
    for key, value in options.items():
        if key not in known:
            near = get_close_matches(key, [*known, "aliases", "model"], 1)
            advice = f"Did you mean {near[0]}?" if near else f"It may have {', '.join(known)}."
            raise InputError(f"{key[:60]!r} is not an option of one model. {advice}")
        if key in ("draft", "mmproj", "lora") and not _are_texts(value, several=key == "lora"):
            raise InputError(f"{key} must name a model or a path, not {repr(value)[:60]}.")
    group(**options)
    return ModelEntry(model, list(dict.fromkeys(names)), options)


def check_distinct(names: Iterable[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Two models are named {twice[0][:200]!r}. Give one another name.")


def _are_texts(value: object, several: bool) -> bool:
    values = list(value.values()) if several and isinstance(value, dict) else value
    return all(
        isinstance(x, str) for x in (values if several and type(values) is list else [values])
    )
