"""Options for a plan that nothing will run: of a mere config, or for another machine or budget."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer  # noqa: F401 - a plan has to count its memory

from outsize.checkpoint.cache import Cache
from outsize.checkpoint.hub import find_source
from outsize.checkpoint.manifest import JOURNAL_FILE, MANIFEST_FILE
from outsize.checkpoint.source import ConfigSource, Source
from outsize.errors import InputError
from outsize.planning.hardware import Hardware
from outsize.runtime.options import Options
from outsize.sizes import MIB

DRIVER_BYTES = 1024 * MIB  # A guess at what CUDA's libraries and Triton hold in RAM.


def foresee(hardware: Hardware | None, given: dict[str, Any], training: bool) -> Options:
    gpu = hardware and hardware.gpu
    if gpu and str(given.get("device", "auto")).strip().lower() == "auto":
        given = given | {"device": "cuda"}
    options = (
        Options.for_training(**{"placement": None} | given) if training else Options.parse(**given)
    )
    if hardware and hardware.cores:
        if "threads" in given:
            raise InputError(
                "--threads cannot go with the cores in the file, which its rates are for."
            )
        options = replace(options, processor=replace(options.processor, threads=hardware.cores))
    reserve = DRIVER_BYTES if gpu and options.placement else 0
    return replace(options, hardware=hardware, reserve=reserve)


def with_ram(options: Options, ram: int) -> Options:
    """On a machine that has that much."""
    return replace(options, ram=ram, hardware=replace(options.hardware or Hardware(), ram=ram))


def with_vram(options: Options, vram: int) -> Options:
    return replace(options, vram=vram, any_vram=True)


def budgets(enough: int) -> list[int]:
    """Round sizes, in descending order, from the first that is `enough`."""
    sizes = []
    for size in _round_sizes():
        sizes.append(size)
        if size >= enough:
            break
    return [sizes[-back] for back in (1, 2, 3, 4, 6, 8) if back <= len(sizes)]


def _round_sizes() -> Iterator[int]:
    return (size * MIB << shift for shift in count() for size in (512, 768))


def find_described(model: str, cache_dir: str | os.PathLike[str] | None) -> Source:
    path = Path(model).expanduser()
    if path.is_file() and path.suffix.lower() == ".json":
        return ConfigSource(path.resolve())
    source = find_source(model, Cache(cache_dir).root)
    kinds = "*.safetensors", MANIFEST_FILE, JOURNAL_FILE
    if (
        path.is_dir()
        and (path / "config.json").is_file()
        and not any(any(path.glob(kind)) for kind in kinds)
    ):
        return ConfigSource(source.folder / "config.json")
    return source
