"""The options of everything that loads a model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from outsize.checkpoint.adapters import find_adapters
from outsize.errors import InputError
from outsize.formats.layouts import FORMATS, Format
from outsize.memory.weight import PRECISIONS
from outsize.options.checks import choose
from outsize.planning.cluster import MODES
from outsize.planning.hardware import Hardware
from outsize.ranks.group import ALONE, Ranks
from outsize.ranks.launch import Launch
from outsize.system.processor import Processor
from outsize.system.sizes import parse_size

PLACEMENTS = "gpu", "hybrid", "dynamic"


@dataclass(frozen=True)
class Options:
    ram: int | None
    disk: int | None
    precision: str | None  # None is `original`, or whatever a packed model holds.
    kv_format: Format
    max_model_len: int | None
    processor: Processor
    cache_dir: str | os.PathLike[str] | None
    adapters: Mapping[str, Path]
    prompt_cache: int | bool  # Whether KV pages are kept on disk, or how many bytes of them.
    speculation: bool
    draft: str | None
    compression: bool
    placement: str | None  # None without a GPU.
    vram: int | None
    portable_math: bool
    parallel: str | None = None
    launch: Launch | None = None
    ranks: Ranks = ALONE  # Once they have met.
    reserve: int = 0  # Memory that the caller will take later.
    hardware: Hardware | None = None  # These two are only for plans.
    any_vram: bool = False  # Whether `vram` stands, even if the GPU has less.

    @classmethod
    def parse(
        cls,
        *,
        ram: str | int | None = None,
        disk: str | int | None = None,
        weights: str | None = None,
        kv_cache: str = "f16",
        max_model_len: int | None = None,
        device: str = "auto",
        threads: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        lora: str | os.PathLike[str] | Sequence[str] | Mapping[str, str | Path] = (),
        prompt_cache: str | int | bool = False,
        speculation: str = "auto",
        draft: str | os.PathLike[str] | None = None,
        compression: str = "auto",
        vram: str | int | None = None,
        placement: str | None = None,
        portable_math: bool = False,
        parallel: str | None = None,
        modes: tuple[str, ...] = (*MODES, "auto"),
    ) -> "Options":
        speculates = choose("--speculation", speculation, ("auto", "off")) == "auto"
        if draft is not None and not speculates:
            raise InputError("--draft cannot go with --speculation off. Leave one out.")
        device = choose("--device", device, ("auto", "cpu", "cuda"))
        given = {"--vram": vram, "--placement": placement, "--portable-math": portable_math or None}
        for_gpu = [option for option, value in given.items() if value is not None]
        if for_gpu and device == "cpu":
            raise InputError(f"{for_gpu[0]} is for a GPU, so it cannot go with --device cpu.")
        parallel = None if parallel is None else choose("--parallel", parallel, modes)
        if for_gpu or device == "cuda":
            usual = "gpu" if parallel in ("tensor", "expert", "auto") else "hybrid"
            placement = choose("--placement", placement or usual, PLACEMENTS)
        if max_model_len is not None and (type(max_model_len) is not int or max_model_len < 2):
            raise InputError(f"--max-model-len must be 2 or more, not {max_model_len!r}.")
        launch, processor = Launch.read() if parallel else None, Processor.detect(threads)
        if launch and threads is None:
            processor = replace(processor, threads=max(1, processor.threads // launch.local_size))
        if launch and placement:
            _check_gpu_mode(parallel, placement)
            launch.claim_gpu()
        if not isinstance(prompt_cache, bool):
            prompt_cache = parse_size(prompt_cache, "--prompt-cache-size")
        return cls(
            ram=None if ram is None else parse_size(ram, "--ram"),
            disk=None if disk is None else parse_size(disk, "--disk"),
            precision=None if weights is None else choose("--weights", weights, PRECISIONS),
            kv_format=FORMATS[choose("--kv-cache", kv_cache, ("f16", "f32", "q8"))],
            max_model_len=max_model_len,
            processor=processor,
            cache_dir=cache_dir,
            adapters=find_adapters(
                [os.fspath(lora)] if isinstance(lora, str | os.PathLike) else lora
            ),
            prompt_cache=prompt_cache,
            speculation=speculates,
            draft=None if draft is None else os.fspath(draft),
            compression=choose("--compression", compression, ("auto", "off")) == "auto",
            placement=placement,
            vram=None if vram is None else parse_size(vram, "--vram"),
            portable_math=bool(portable_math),
            parallel=parallel,
            launch=launch,
        )

    @classmethod
    def for_training(cls, placement: str | None, **given: Any) -> "Options":
        if placement is not None and choose("--placement", placement, PLACEMENTS) != "gpu":
            raise InputError("Training does all its products on the GPU. Use --placement gpu.")
        return cls.parse(placement=placement, modes=("data", "auto"), **given)


def _check_gpu_mode(parallel: str | None, placement: str) -> None:
    if parallel in ("tensor", "expert") and placement != "gpu":
        raise InputError(f"--parallel {parallel} works on the GPUs alone. Use --placement gpu.")
    if placement == "dynamic":
        raise InputError("--placement dynamic cannot go with --parallel. Use hybrid or gpu.")
