"""Options for a plan that nothing will run: of a mere config, or for another machine or budget."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer  # noqa: F401 - a plan has to count its memory

from outsize.checkpoint.cache import Cache
from outsize.checkpoint.hub import find_source
from outsize.checkpoint.manifest import JOURNAL_FILE, MANIFEST_FILE
from outsize.checkpoint.source import ConfigSource, Source
from outsize.errors import BudgetError, InputError
from outsize.options.loading import DeviceOptions
from outsize.planning.hardware import Hardware
from outsize.runtime.device_choice import DRIVER_BYTES
from outsize.runtime.options import Options
from outsize.system.sizes import MIB


def options_on(hardware: Hardware | None, given: DeviceOptions) -> Options:
    """Those of a process on a described machine, or else on this one."""
    gpu = hardware and hardware.gpu
    options = Options.of(replace(given, device="cuda") if gpu and given.device == "auto" else given)
    if hardware and hardware.cores:
        if given.threads:
            raise InputError(
                "--threads cannot go with the cores in the file, which its rates are for."
            )
        options = replace(options, processor=replace(options.processor, threads=hardware.cores))
    reserve = DRIVER_BYTES if gpu and options.placement else 0
    chooses = options.chooses_device and not hardware
    return replace(options, hardware=hardware, reserve=reserve, chooses_device=chooses)


def sweep(
    options: Options, name: str, enough: int, predict: Callable[[Options], dict[str, Any]]
) -> list[dict[str, Any]]:
    """Predictions for round sizes of `ram` or `vram` that work, up to one that is `enough`."""
    round_sizes = (size * MIB << shift for shift in count() for size in (512, 768))
    sizes, found = [next(round_sizes)], []
    while sizes[-1] < enough:
        sizes.append(next(round_sizes))
    for size in (sizes[-back] for back in (8, 6, 4, 3, 2, 1) if back <= len(sizes)):
        with suppress(BudgetError):
            found.append({name: size} | predict(_on_a_machine_with(options, name, size)))
    return found


def _on_a_machine_with(options: Options, name: str, size: int) -> Options:
    if name == "vram":
        return replace(options, vram=size, any_vram=True)
    return replace(options, ram=size, hardware=replace(options.hardware or Hardware(), ram=size))


def find_described(model: str, cache_dir: str | os.PathLike[str] | None) -> Source:
    path = Path(model).expanduser()
    if path.is_file() and path.suffix.lower() == ".json":
        return ConfigSource(path.resolve())
    source = find_source(model, Cache(cache_dir).root)
    has_weights = any(any(path.glob(x)) for x in ("*.safetensors", MANIFEST_FILE, JOURNAL_FILE))
    if (path / "config.json").is_file() and not has_weights:
        return ConfigSource(source.folder / "config.json")
    return source
