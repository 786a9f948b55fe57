"""What a run starts from: a model, or an adapter or finished run that it carries on from."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outsize.checkpoint import adapters
from outsize.checkpoint.records import digest
from outsize.checkpoint.source import latest_checkpoint
from outsize.errors import InputError
from outsize.memory.factors import AdapterFactors
from outsize.options.declaring import OptionGroup, flag
from outsize.options.loading import StrPath
from outsize.options.training import Settings
from outsize.runtime.model_files import ModelFiles
from outsize.system.files import read_json
from outsize.training.run_folder import RUN_FILE, RunFolder
from outsize.training.targets import choose_factors

_PEFT_DEFAULT = 8  # Of both `r` and `lora_alpha`.
_MEND = "Leave it out, or `outsize merge` the adapter and start a new one on the result."


class CarryingOn(OptionGroup):
    """A base for arguments with `Settings`, a `model` and an `out`. An adapter as the model gives
    the rank and the scale, before the defaults that follow from those."""

    def __post_init__(self) -> None:
        given = vars(self)
        folder = Path(given["model"]).expanduser()
        if folder.is_dir() and folder.resolve() == Path(given["out"]).expanduser().resolve():
            raise InputError(
                f"--out is {folder}, which the run starts from. To carry on from it, choose a new "
                "--out. To resume the run that is there, repeat that run's command."
            )
        check_finished(folder)
        given |= adapter_settings(folder, given)
        super().__post_init__()


def adapter_settings(model: StrPath, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `model` decides, if it is an adapter. Other `given` values are refused."""
    if not adapters.is_adapter(folder := Path(model).expanduser()):
        return {}
    config = read_json(latest_checkpoint(folder) / adapters.CONFIG_FILE)
    settings = {
        "lora_rank": config.get("r", _PEFT_DEFAULT),
        "lora_alpha": config.get("lora_alpha", _PEFT_DEFAULT),
    }
    for name, own in settings.items():
        if given.get(name) not in (None, own):
            raise InputError(
                f"{flag(name)} is {given[name]}, but the adapter in {folder} has {own}. {_MEND}"
            )
    return settings


def check_finished(model: StrPath) -> None:
    """A result's config is written last, so a folder with one is used whatever its record says."""
    folder = Path(model).expanduser()
    if any((folder / name).is_file() for name in ("config.json", adapters.CONFIG_FILE)):
        return
    if (folder / RUN_FILE).is_file() and not RunFolder(folder).finished:
        raise InputError(
            f"The run in {folder} has not finished, so it has no result yet. Repeat its command "
            "to finish it first."
        )


def check_precision(adapter: str, weights: str | None) -> None:
    trained_over = adapters.base_precision(Path(adapter).expanduser())
    if weights and trained_over not in (None, weights):
        raise InputError(
            f"--weights is {weights}, but the adapter in {adapter} was trained over "
            f"{trained_over}. {_MEND}"
        )


def check_targets(loader: ModelFiles, adapter: str, settings: Settings) -> None:
    assert loader.own_adapter
    own, targets = loader.own_adapter.factors, settings.targets
    if targets and choose_factors(loader.model, 1, 1, targets).keys() != own.keys():
        modules = sorted({each.module.rpartition(".")[2] for each in own.values()})
        raise InputError(
            f"--lora-targets is {settings.lora_targets}, but the adapter in {adapter} is on "
            f"{len(own):,} modules, named {', '.join(modules)}. {_MEND}"
        )


def adapter_digest(name: str, factors: AdapterFactors) -> str:
    """Stands for all that the adapter computes, wherever it lies."""
    scales = {each.module: each.scale for each in factors.values()}
    with (latest_checkpoint(Path(name).expanduser()) / adapters.WEIGHTS_FILE).open("rb") as file:
        return digest([hashlib.file_digest(file, "sha256").hexdigest(), scales])
