"""Which model drafts for speculative decoding, if any."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from outsize.checkpoint.manifest import MANIFEST_FILE
from outsize.errors import DamagedError, InputError, OutsizeError
from outsize.memory.drive import Slabs
from outsize.models.model import Model
from outsize.progress import log
from outsize.runtime.options import Options
from outsize.runtime.packed_model import PackedModel


class Drafter(NamedTuple):
    """A substitute is the model itself in `q4`. It shares the model's keys and values, and comes
    and goes. Any other draft has its own in the same pages, so it runs on every batch."""

    model: Model
    file: Slabs
    is_substitute: bool
    on_damage: Callable[[DamagedError], DamagedError]


def find_draft(name: str, options: Options) -> PackedModel:
    packed = (Path(name).expanduser() / MANIFEST_FILE).exists()
    draft = PackedModel(name, replace(options, precision=None if packed else "q8"))
    if draft.model.mixtures:
        raise InputError(f"--draft must be a dense model, which {draft.source.name} is not.")
    return draft


def open_substitute(substitute: PackedModel) -> Drafter | None:
    """It is only ever a gain, so it is not worth a download, and a failure is no error."""
    if substitute.needs_download:
        return None
    try:
        file = substitute.open_file()
    except OutsizeError as error:
        log.warning("Decoding without a 4-bit draft, which is slower. %s", error)
        return None
    return Drafter(substitute.model, file, True, substitute.damaged)
