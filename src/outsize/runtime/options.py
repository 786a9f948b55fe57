"""The options of everything that loads a model, as they come out on this machine."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from outsize.checkpoint.adapters import find_adapters
from outsize.errors import InputError
from outsize.formats.layouts import FORMATS, Format
from outsize.options.declaring import OptionGroup, shared
from outsize.options.loading import MEETING_IN_BLOCKS, EngineOptions
from outsize.planning.hardware import Hardware
from outsize.ranks.group import ALONE, Ranks
from outsize.ranks.launch import Launch
from outsize.system.processor import Processor


class Options(EngineOptions):
    """An engine's options, with what follows from them. `placement` is None without a GPU."""

    processor: Processor
    adapters: Mapping[str, Path]
    int8: bool = True  # Whether formats that may take int8 activations or fp32 take int8.
    parallel: str | None = None
    launch: Launch | None = None
    ranks: Ranks = ALONE  # Once they have met.
    chooses_device: bool = False  # Whether `--device auto` has yet to choose.
    caps_context: bool = False  # Whether `max_model_len` is for several models, and so only a cap.
    reserve: int = 0  # Memory that the caller will take later.
    hardware: Hardware | None = None  # These two are only for plans.
    any_vram: bool = False  # Whether `vram` stands, even if the GPU has less.

    @property
    def kv_format(self) -> Format:
        return FORMATS[self.kv_cache]

    @classmethod
    def of(cls, given: OptionGroup) -> Self:
        """From a command's options, with the defaults of those that it lacks."""
        return cls.parse(**shared(cls, given))

    @classmethod
    def parse(cls, parallel: str | None = None, **keywords: Any) -> Self:
        given = EngineOptions(**keywords)
        if not given.placement and (given.gpu_flags or given.device == "cuda"):
            usual = "gpu" if parallel in (*MEETING_IN_BLOCKS, "auto") else "hybrid"
            given = replace(given, placement=usual)
        launch, processor = Launch.read() if parallel else None, Processor.detect(given.threads)
        if launch and given.threads is None:
            processor = replace(processor, threads=max(1, processor.threads // launch.local_size))
        if launch and given.placement:
            if parallel in MEETING_IN_BLOCKS and given.placement != "gpu":
                raise InputError(f"--parallel {parallel} needs GPUs alone. Use --placement gpu.")
            launch.claim_gpu()
        lora = given.lora or ()
        specs = [os.fspath(lora)] if isinstance(lora, str | os.PathLike) else lora
        return cls(
            **vars(given),
            processor=processor,
            adapters=find_adapters(specs),
            int8=given.activations == "auto",
            parallel=parallel,
            launch=launch,
            # Ranks have to agree, and to share out a machine's GPUs before CUDA starts.
            chooses_device=given.device == "auto" and not (given.placement or launch),
        )
