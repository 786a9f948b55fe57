"""A vision tower in a GGUF file of its own, which llama.cpp calls `mmproj`."""

import io
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from outsize.checkpoint.gguf.file import open_local, read_header
from outsize.checkpoint.gguf.hub_source import HubGgufSource
from outsize.checkpoint.gguf.mmproj_config import (
    PROJECTORS,
    locate,
    make_config,
    projector_of,
    with_mlps_in_order,
)
from outsize.checkpoint.gguf.part import GgufPart
from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.part import TensorSlice, parts_of
from outsize.checkpoint.records import digest
from outsize.checkpoint.repository import HubName, Snapshot, cached_snapshots, explained
from outsize.checkpoint.safetensors_file import StoredTensor
from outsize.checkpoint.source import Source
from outsize.errors import ModelError
from outsize.formats.layouts import Format
from outsize.memory.stack import Stack
from outsize.memory.weight import Weight
from outsize.reporting.progress import log
from outsize.system.files import write_atomically

_MMPROJ = re.compile(r".*mmproj.*\.gguf", re.IGNORECASE)
_WORDS = re.compile(r"[a-z0-9]+")
_TYPES = "f16", "bf16", "f32"  # From the best. Any other has been rounded.


class MmprojSource(GgufSource):
    """The tower for the language model whose config is `text`. With a `snapshot`, the file is one
    of that repository's, and only its header is read until its weights are needed."""

    def __init__(
        self, path: Path, cache: Path, text: Mapping[str, Any], snapshot: Snapshot | None = None
    ) -> None:
        self._files, self._snapshot = [path], snapshot
        self._file = str(path.relative_to(snapshot.folder) if snapshot else path)
        name = str(snapshot.name._replace(tag=self._file)) if snapshot else self._file
        Source.__init__(self, name, cache / "gguf" / digest(name))
        if path.is_file():
            self.stamp(path)  # Before its header is read, so that any later change is caught.
        header = read_header(path, self._open)
        if (projector := projector_of(header)) not in PROJECTORS:
            raise ModelError(
                f"{name} has a projector of type {projector}. These are supported: "
                f"{', '.join(PROJECTORS)}."
            )
        try:
            self._tensors = with_mlps_in_order(header)
            self._config = make_config(header, self._tensors)
        except (KeyError, TypeError, ValueError, IndexError, ZeroDivisionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            raise ModelError(f"Cannot use {name}: {cause}. Convert the model again.") from error
        width = self._config["text_hidden_size"]
        is_akin = str(text.get("model_type")).startswith(PROJECTORS[projector][1])
        if not is_akin or text.get("hidden_size", width) != width:
            raise ModelError(f"{name} is for another model. Name this one's own with --mmproj.")
        self._config["use_bidirectional_attention"] = text.get("use_bidirectional_attention")

    def config(self) -> dict[str, object]:
        return self._config

    def side_files(self) -> list[Path]:
        """Only a packed copy needs its config in a file."""
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path := self.folder / "config.json", json.dumps(self._config).encode())
        return [path]

    def fingerprint(self) -> str:
        return (
            digest([self._snapshot.commit, self._file]) if self._snapshot else super().fingerprint()
        )

    def download_bytes(self, shard: str) -> int:
        return self._snapshot.download_bytes(self._file) if self._snapshot else 0

    @contextmanager
    def open_shard(self, shard: str, scratch: Path | None) -> Iterator[Path]:
        opened = self._snapshot.downloaded if self._snapshot else super().open_shard
        with opened(self._file, scratch) as path:
            yield path

    def format_of(self, name: str) -> Format | None:
        tensor = self._tensors.get(locate(name)[0])
        return tensor.format if tensor else None

    def parts(self, weights: list[Weight]) -> Iterator[GgufPart | TensorSlice]:
        return self.parts_in(self._file, self._files[0], weights)

    def parts_in(
        self, shard: str, path: Path, weights: list[Weight]
    ) -> Iterator[GgufPart | TensorSlice]:
        """Refuses a file with more in its tower than that, which would run wrongly."""
        places = [locate(weight.name) for weight in weights]
        used = {name for name, _, _ in places}
        for name in sorted(used - self._tensors.keys()):
            raise ModelError(f"{self.name} lacks {name}. Fetch or convert the model again.")
        for name in sorted(name for name in self._tensors.keys() - used if name.startswith("v.")):
            raise ModelError(f"{self.name} has {name}, so it is a variant that is not supported.")
        for weight, (name, place, count) in zip(weights, places, strict=True):
            yield self._slice(weight, replace(self._tensors[name], path=path), place, count)

    def _slice(
        self, weight: Weight, tensor: StoredTensor, place: int, count: int
    ) -> GgufPart | TensorSlice:
        if weight.name.endswith("projection_weight") and tensor.format.dtype:
            return parts_of(tensor, Stack(weight.shape[::-1], [weight], transposed=True), None)[0]
        # A convolution's kernel is a row, and a stack is so many matrices.
        if tensor.format.dtype or tensor.shape[-1:] == weight.shape[-1:]:
            same = math.prod(tensor.shape) == count * weight.parameters
            tensor = replace(tensor, shape=(count, *weight.shape)) if same else tensor
        return GgufPart(weight, tensor, place, self._config)

    def _open(self, path: Path) -> BinaryIO:
        if path.is_file() or not self._snapshot:
            return open_local(path)
        return io.BufferedReader(self._snapshot.remote(self._file))


def find_mmproj(source: Source, cache: Path, named: str | None) -> MmprojSource | None:
    """The one that is `named`, or else the likeliest of those beside a GGUF model that suit it."""
    snapshot, text = source.snapshot if isinstance(source, HubGgufSource) else None, source.config()
    if named is not None:
        path, snapshot = _find_named(named, source, snapshot)
        return MmprojSource(path, cache, text, snapshot)
    if not str(text.get("model_type")).startswith(sum((x for _, x in PROJECTORS.values()), ())):
        return None
    model = Path(source.shards()[0])
    paths = [snapshot.folder / x for x in snapshot.files] if snapshot else model.parent.glob("*")
    for path in sorted(
        (x for x in paths if _MMPROJ.fullmatch(x.name)), key=lambda x: _rank(x, model)
    ):
        try:
            found = MmprojSource(path, cache, text, snapshot)
        except ModelError as error:
            log.debug("%s", error)
            continue
        log.info("Using %s for images.", found.name)
        return found
    return None


def _rank(path: Path, model: Path) -> tuple[int, int, str]:
    """First come those with fewest words that the model's name lacks, and then by their type."""
    words, known = (_WORDS.findall(each.stem.lower()) for each in (path, model))
    kind = next((n for n, each in enumerate(_TYPES) if each in words), len(_TYPES))
    return len({*words} - {*known, *_TYPES, "mmproj", "model", "q8", "0"}), kind, path.name


def _find_named(
    named: str, source: Source, snapshot: Snapshot | None
) -> tuple[Path, Snapshot | None]:
    """A file here, one beside the model or in its repository, or REPOSITORY:FILE."""
    beside = Path(source.shards()[0]).parent if isinstance(source, GgufSource) else source.folder
    if snapshot and named in snapshot.files and not Path(named).is_file():
        return snapshot.folder / named, snapshot
    for path in Path(named).expanduser(), beside / named:
        if path.is_file():
            return path.absolute(), None
    if not (name := HubName.parse(named)).tag:
        raise ModelError(f"There is no file {named}. One on the Hub is named REPOSITORY:FILE.")
    with explained(name):
        held = [each for each in cached_snapshots(name) if name.tag in each.files]
        snapshot = held[0] if held else Snapshot.fetch(name)
    if name.tag not in snapshot.files:
        raise ModelError(f"{name.repository} has no file {name.tag}.")
    return snapshot.folder / name.tag, snapshot
