"""The options of the commands that load a model, from the fewest to the most."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from outsize.errors import InputError
from outsize.options.declaring import Default, OptionGroup, Parsed, flag, option, variant
from outsize.options.kinds import FLAG, SEED, SIZE, SWITCH, Kind, choice, integer, repeated

PRECISIONS = "original", "q8", "q4"
PLACEMENTS = "gpu", "hybrid", "dynamic"
MEETING_IN_BLOCKS = "tensor", "expert", "context"  # Their ranks all have to round alike.
IMAGE_TOKENS = 2048  # Enough for a screen of 1,920 x 1,080, pixel for pixel.
StrPath = str | os.PathLike[str]
Size = Parsed[str | int | None, int | None]
Switch = Parsed[str | bool, bool]


class ResourceOptions(OptionGroup):
    """The options of all that reads a model's weights."""

    ram: Size = option(
        Default("85% of what is available"), SIZE, "Peak memory of the whole process, like 1.5GiB."
    )
    disk: Size = option(Default("what is free"), SIZE, "The most that the cache folder may hold.")
    weights: str | None = option(
        Default("original"), choice(*PRECISIONS), "original keeps every bit."
    )
    threads: int | None = option(
        Default("the physical cores"), integer(1), "Threads to compute on."
    )
    cache_dir: StrPath | None = option(
        Default("$OUTSIZE_CACHE, or ~/.cache/outsize"),
        Kind("DIR", Path),
        "Where packed models are kept.",
    )


class PackOptions(ResourceOptions):
    """The options of packing a model for inference."""

    compression: Switch = option(
        "auto", SWITCH, "Shrink bf16 weights that would stream. Same output."
    )


class DeviceOptions(ResourceOptions):
    """The options of all that runs a model."""

    kv_cache: str = option(
        "f16", choice("f16", "f32", "q8"), "The type of keys and values.", agreed=True
    )
    activations: str = option(
        "auto",
        choice("auto", "fp32"),
        "What a CPU multiplies a quantised file's weights by. auto is int8, but for FP8.",
        agreed=True,
    )
    device: str = option(
        "auto",
        choice("auto", "cpu", "cuda"),
        "Where to compute. auto takes a GPU that passes its check, if that is faster.",
    )
    vram: Size = option(Default("92% of what is free"), SIZE, "The most GPU memory to take.")
    placement: str | None = option(
        Default("hybrid"),
        choice(*PLACEMENTS),
        "What the CPU may compute beside a GPU. If --device auto takes one, it is gpu.",
    )
    portable_math: bool = option(False, FLAG, "Slower, IEEE-only arithmetic on a GPU.")

    @property
    def gpu_flags(self) -> list[str]:
        """Those given that only a GPU has a use for."""
        return [flag(x) for x in ("vram", "placement", "portable_math") if getattr(self, x)]

    def _check(self) -> None:
        super()._check()
        if self.device == "cpu" and (given := self.gpu_flags):
            raise InputError(f"{given[0]} is for a GPU, so it cannot go with --device cpu.")


class InferenceOptions(PackOptions, DeviceOptions):
    """The options of inference, short of speculation."""

    max_model_len: int | None = option(
        Default("the model's, or what fits"), integer(2), "The longest context.", agreed=True
    )


class ImageOptions(OptionGroup):
    """The options of all that reads images."""

    mmproj: Parsed[StrPath | None, str | None] = option(
        Default("the one beside a GGUF file"),
        Kind("FILE", str, lambda path, _: os.fspath(path)),
        "A GGUF model's vision tower.",
    )
    max_image_tokens: int | None = option(
        Default(f"{IMAGE_TOKENS}, or the model's if less"),
        integer(1),
        "Larger images are scaled down, for models whose images vary in size.",
    )

    @property
    def image_flags(self) -> list[str]:
        """Those given, which only a model with a vision tower has a use for."""
        names = "mmproj", "max_image_tokens", "image_memory"
        return [flag(name) for name in names if getattr(self, name, None)]


class GenerationOptions(ImageOptions, InferenceOptions):
    """The options of all that generates text."""

    speculation: Switch = option("auto", SWITCH, "Draft tokens ahead where it pays. Same output.")
    draft: Parsed[StrPath | None, str | None] = option(
        None,
        Kind("MODEL", str, lambda model, _: os.fspath(model)),
        "A small model with the same tokenizer, to draft those tokens.",
    )
    image_memory: Size = option(
        Default("none, since images borrow"), SIZE, "RAM, and as much of a GPU, kept for images."
    )

    def _check(self) -> None:
        super()._check()
        if self.draft is not None and not self.speculation:
            raise InputError("--draft cannot go with --speculation off. Leave one out.")


class ParallelOptions(GenerationOptions):
    """The options of generating on several ranks."""

    parallel: str | None = option(
        None,
        choice("pipeline", *MEETING_IN_BLOCKS, "auto"),
        "Share the model among torchrun's ranks.",
    )


class EngineOptions(GenerationOptions):
    """The options of an engine that outlives one prompt."""

    lora: StrPath | Sequence[str] | Mapping[str, str | Path] | None = option(
        None, repeated("NAME=PATH|DIR"), "A PEFT adapter, or a folder of them."
    )
    prompt_cache: Parsed[str | int | bool, int | bool] = option(
        False,
        Kind(parse=lambda size, name: size if isinstance(size, bool) else SIZE.parse(size, name)),
        "True, or a size, keeps prompts on disk between runs.",
        python_only=True,
    )


def dtype_name(dtype: object, _: str = "") -> str:
    name = str(dtype or "auto").removeprefix("torch.")
    return {"half": "float16", "float": "float32"}.get(name, name)


class LlmOptions(EngineOptions):
    """The options of `LLM`, with those that it has from vLLM's."""

    revision: str | None = option(None, Kind(), "The same as MODEL@REVISION.", python_only=True)
    dtype: Parsed[object, str] = option(
        "auto", Kind(parse=dtype_name), "float32, or the checkpoint's own.", python_only=True
    )
    kv_cache: Parsed[str | None, str] = variant(
        DeviceOptions,
        "kv_cache",
        default=Default(
            "f32 for float32, or f16", lambda o: "f32" if o.dtype == "float32" else "f16"
        ),
    )
    seed: int | None = option(None, SEED, "Seeds the requests that have none.", python_only=True)
