"""Which model drafts for speculative decoding, if any."""

from dataclasses import replace
from pathlib import Path

from outsize.checkpoint.manifest import MANIFEST_FILE
from outsize.errors import InputError, OutsizeError
from outsize.reporting.progress import log
from outsize.runtime.options import Options
from outsize.runtime.packed_model import PackedModel
from outsize.runtime.runner import Drafter


def find_draft(name: str, options: Options) -> PackedModel:
    packed = (Path(name).expanduser() / MANIFEST_FILE).exists()
    draft = PackedModel(name, replace(options, precision=None if packed else "q8"))
    if draft.model.moe_layers:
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
