"""A checkpoint's layer for multi-token prediction, and where its weights are read from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.manifest import MANIFEST_FILE, read_packed
from outsize.checkpoint.safetensors_file import read_header
from outsize.checkpoint.source import SINGLE_SHARD, Source
from outsize.errors import OutsizeError
from outsize.models.draft_layer import DraftLayer, build_draft_layer, first_name, is_promised
from outsize.models.model import MakeWeight
from outsize.reporting.progress import log
from outsize.runtime.packed_model import PackedModel


class PackedLayer(PackedModel):
    """It is stored as its model is, but apart: in place, or packed in a folder within the model's.
    So nothing that is wrong with it, or missing, can keep the model from running."""

    part = "mtp"
    model: DraftLayer

    def __init__(self, of: PackedModel, as_gguf: bool) -> None:
        self._as_gguf = as_gguf
        super().__init__(of.source, replace(of.options, weights=None))
        if self.can_pack and of.packed_as != self.packed_as:
            self.select(of.packed_as)
        # In place, it would have all the shards downloaded that the model's copy does without.
        self.always_copies = of.always_copies or (not of.is_in_place and self.needs_download)

    @classmethod
    def find(cls, of: PackedModel) -> Self | None:
        """Goes by the tensors, since many checkpoints lack a layer that their config promises."""
        as_gguf = isinstance(of.source, GgufSource)
        if not (name := first_name(of.config, as_gguf)):
            return None
        if of.can_pack:
            holds = _holds(of.source, name)
            return (
                cls(of, as_gguf) if (is_promised(of.config) if holds is None else holds) else None
            )
        if not ((folder := of.folder / cls.part) / MANIFEST_FILE).exists():
            return None
        return cls(of, as_gguf=name not in read_packed(folder).tensors)

    def declare(self, make_weight: MakeWeight) -> DraftLayer:
        return build_draft_layer(self.config, make_weight, self._as_gguf)

    def pack_into(self, out: Path) -> None:
        super().pack_into(out / self.part)


@contextmanager
def without_layer_if_faulty() -> Iterator[None]:
    """The layer is only ever a gain, so it is not worth an error."""
    try:
        yield
    except OutsizeError as error:
        log.warning("Going without the layer for multi-token prediction. %s", error)


def _holds(source: Source, name: str) -> bool | None:
    """None if that cannot be known without a download."""
    if isinstance(source, GgufSource):
        return source.format_of(name) is not None
    single = source.folder / SINGLE_SHARD
    if (tensors := read_header(single) if single.is_file() else source.index()) is None:
        return None
    ending = name.removeprefix("model.")  # Checkpoints differ in what comes before.
    return any(tensor.endswith(ending) for tensor in tensors)
