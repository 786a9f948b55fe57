"""Which model drafts for speculative decoding, if any."""

from dataclasses import replace
from pathlib import Path

from outsize.checkpoint.manifest import MANIFEST_FILE
from outsize.runtime.options import Options
from outsize.runtime.packed_model import PackedModel


def find_draft(name: str, options: Options) -> PackedModel:
    packed = (Path(name).expanduser() / MANIFEST_FILE).exists()
    return PackedModel(name, replace(options, precision=None if packed else "q8"))
