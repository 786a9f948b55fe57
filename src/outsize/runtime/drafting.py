"""Which model drafts for speculative decoding, if any."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from outsize.errors import DamagedError, InputError, OutsizeError
from outsize.memory.drive import SlabFile
from outsize.models.model import Model
from outsize.progress import log
from outsize.runtime.options import Options

if TYPE_CHECKING:
    from outsize.runtime.loader import Loader


class Drafter(NamedTuple):
    """A substitute is the model itself in `q4`. It shares the model's keys and values, and comes
    and goes. Any other draft has its own in the same pages, so it runs on every batch."""

    model: Model
    file: SlabFile
    is_substitute: bool
    on_damage: Callable[[DamagedError], DamagedError]


def options_for_draft(options: Options, precision: str | None) -> Options:
    return replace(options, precision=precision, adapters={}, draft=None, speculation=False)


def check_draft(draft: "Loader") -> None:
    if draft.model.mixtures or draft.own_adapter:
        raise InputError(f"--draft must be a dense model, which {draft.source.name} is not.")


def open_substitute(substitute: "Loader") -> Drafter | None:
    """It is only ever a gain, so it is not worth a download, and a failure is no error."""
    source = substitute.source
    if substitute.bytes_to_pack() and not all(
        (source.folder / s).is_file() for s in source.shards()
    ):
        return None
    try:
        file = substitute.open_file()
    except OutsizeError as error:
        log.warning("Decoding without a 4-bit draft, which is slower. %s", error)
        return None
    return Drafter(substitute.model, file, True, substitute.damaged)
