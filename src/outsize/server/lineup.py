"""From the entries that a server is given to the models that it opens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from outsize.checkpoint.adapters import base_model, base_precision, is_adapter
from outsize.errors import InputError
from outsize.options.declaring import shared
from outsize.options.loading import EngineOptions
from outsize.options.served_models import OF_ONE_MODEL, ModelEntry, check_distinct
from outsize.options.serving import ServerOptions
from outsize.runtime.options import Options

_OF_A_GPU = "vram", "placement", "portable_math"


class ModelToServe(NamedTuple):
    """An entry, with all of its options."""

    entry: ModelEntry
    options: Options
    adapters: Mapping[str, Path] = {}  # Those that were entries themselves, by name.


def entries_of(models: Sequence[str], settings: ServerOptions) -> list[ModelEntry]:
    """Those of the command line, and then those of `--models`."""
    entries = [ModelEntry(model, [model]) for model in models] + list(settings.models or ())
    if not entries:
        raise InputError("Give a MODEL, or --config with a file that has models.")
    if len(entries) > 1 and settings.parallel:
        raise InputError("Ranks serve one model. Give one, or leave out --parallel.")
    if names := [name for name in settings.served_model_name or () if name]:
        entries[0] = entries[0]._replace(names=list(dict.fromkeys(names)))
    check_distinct(name for entry in entries for name in entry.names)
    return entries


def options_for(entry: ModelEntry, settings: ServerOptions, is_first: bool = False) -> Options:
    given = shared(EngineOptions, settings)
    given = {name: x for name, x in given.items() if is_first or name not in OF_ONE_MODEL}
    if entry.options.get("device") == "cpu":
        given = {name: x for name, x in given.items() if name not in _OF_A_GPU}
    options = Options.parse(settings.parallel, **given | dict(entry.options))
    return replace(options, caps_context=not is_first and "max_model_len" not in entry.options)


def lineup(entries: Sequence[ModelEntry], settings: ServerOptions) -> list[ModelToServe]:
    """Of several entries, an adapter with no options of its own shares its base. If that is not an
    entry, it is served too, under its own name."""
    if len(entries) == 1:
        return [ModelToServe(entries[0], options_for(entries[0], settings, is_first=True))]
    folders = [None if entry.options else adapter_folder(entry.model) for entry in entries]
    bases = [entry for entry, folder in zip(entries, folders, strict=True) if not folder]
    order: list[ModelEntry] = []
    adapters: dict[int, dict[str, Path]] = {}
    for entry, folder in zip(entries, folders, strict=True):
        base = entry
        if folder:
            fitting = (each for each in bases if is_same_model(each.model, base_model(folder)))
            bases.append(base := next(fitting, None) or base_entry(folder))
        order += [base] * (base not in order)
        own = adapters.setdefault(order.index(base), {})
        own |= dict.fromkeys(entry.names, folder) if folder else {}
    found = []
    for place, entry in enumerate(order):
        options = options_for(entry, settings, is_first=not place)
        options = replace(options, adapters={**options.adapters, **adapters[place]})
        found.append(ModelToServe(entry, options, adapters[place]))
    return found


def adapter_folder(model: str) -> Path | None:
    return path.absolute() if is_adapter(path := Path(model).expanduser()) else None


def base_entry(adapter: Path) -> ModelEntry:
    name, precision = base_model(adapter), base_precision(adapter)
    own: dict[str, Any] = {"weights": precision} if precision not in (None, "original") else {}
    return ModelEntry(name, [name], own)


def is_same_model(first: str, second: str) -> bool:
    a, b = (Path(name).expanduser() for name in (first, second))
    return first == second or (a.exists() and b.exists() and a.samefile(b))
