"""The options of `outsize serve` and `outsize batch`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from outsize.errors import InputError
from outsize.options.declaring import Default, Parsed, option, variant
from outsize.options.fleet import FleetOptions
from outsize.options.kinds import DURATION, FLAG, SIZE, Kind, integer, repeated
from outsize.options.loading import EngineOptions, ParallelOptions, Size, StrPath
from outsize.options.served_models import ModelEntry, parse_models
from outsize.system.sizes import MIB


class BatchOptions(ParallelOptions):
    """The options of `outsize batch`."""

    lora: Sequence[str] | None = variant(EngineOptions, "lora")


class ServerOptions(FleetOptions, ParallelOptions):
    """The options of a server, and of the models that it loads."""

    host: str = option("127.0.0.1", Kind("ADDRESS"), "Where to listen.")
    port: int = option(8000, integer(0, 65535), "0 takes a free one.")
    served_model_name: Sequence[str] | None = option(
        Default("MODEL"), repeated("NAME"), "What clients call the first model."
    )
    models: Parsed[str | Mapping[str, Any] | None, Sequence[ModelEntry] | None] = option(
        None,
        Kind("JSON", str, parse_models),
        "More models by name, each with its aliases and options, as --config gives them.",
    )
    model_dir: Sequence[str] | None = option(
        None, repeated("DIR"), "Let clients add what is in this folder, and remove models."
    )
    api_key: str | None = option(
        None,
        Kind("KEY", str, lambda key, _: key.strip()),
        "Refuse those without it.",
        envvar="OUTSIZE_API_KEY",
    )
    allow_origin: Sequence[str] | None = option(
        None, repeated("URL"), "Let this site's pages call."
    )
    lora: Sequence[str] | None = variant(EngineOptions, "lora")
    target_tpot: Parsed[str, float] = option(
        "250ms", DURATION, "The longest that prefill may hold up a stream's token."
    )
    max_queue: int = option(256, integer(1), "Sequences, running or waiting, before a 429.")
    request_memory: Size = option(
        Default("96MiB, or 1/64 of --ram"), SIZE, "The part of --ram for open requests."
    )
    no_request_log: bool = option(False, FLAG, "Leave requests out of the log.")
    prompt_cache_size: Size = option(
        Default("20GiB, or a tenth of what is free"), SIZE, "Disk for prompts."
    )
    no_prompt_cache: bool = option(False, FLAG, "Keep prompts off the disk.")
    train_dir: StrPath | None = option(
        None, Kind("DIR", Path), "Also speak the Tinker API, and keep its checkpoints here."
    )
    train_memory: Size = option(Default("what is spare"), SIZE, "The part of --ram for training.")
    train_max_length: int | None = option(
        Default("what --train-memory holds"), integer(2), "The longest sequence to train on."
    )

    @property
    def prompt_cache(self) -> int | bool:
        """As an engine takes it."""
        return self.prompt_cache_size or not self.no_prompt_cache

    @property
    def origins(self) -> list[str]:
        return [origin.rstrip("/").lower() for origin in self.allow_origin or ()]

    def _check(self) -> None:
        super()._check()
        if self.replicas and (self.model_dir or self.train_dir):
            raise InputError(
                "Replicas all keep the models that they started with, so --replicas cannot go with "
                "--model-dir or --train-dir."
            )
        if self.replicas and bool(self.parallel) != bool(self.ranks):
            raise InputError("For replicas that are groups of ranks, give --parallel and --ranks.")
        if self.prefill_replicas and self.parallel:
            raise InputError(
                "Ranks each have part of a KV page, which cannot move between replicas. Leave out "
                "--prefill-replicas or --parallel."
            )
        if self.no_prompt_cache and self.prompt_cache_size:
            raise InputError("--prompt-cache-size cannot go with --no-prompt-cache. Leave one out.")
        if (self.train_memory or self.train_max_length) and not self.train_dir:
            raise InputError("--train-memory and --train-max-length need --train-dir too.")
        if self.train_dir and self.api_key and not self.api_key.startswith("tml-"):
            raise InputError("The tinker SDK only sends keys that begin with tml-. Use such a key.")
        if missing := [x for x in self.model_dir or () if not Path(x).expanduser().is_dir()]:
            raise InputError(f"--model-dir {missing[0]} is not a folder. Check the path.")
        if self.model_dir and self.parallel:
            raise InputError("Ranks serve one model, so --model-dir cannot go with --parallel.")
        if self.api_key == "":
            raise InputError("--api-key is empty. Give a key, or leave the option out.")
        if self.request_memory and self.request_memory < 96 * MIB:
            raise InputError(
                "--request-memory must be 96MiB or more, which the largest body needs."
            )
