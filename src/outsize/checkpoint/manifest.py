"""The record of what a packed model holds. Writing it is what makes the model complete."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from outsize._native import PANEL_ROWS
from outsize.checkpoint.records import RecordFormat
from outsize.errors import DamagedError, ModelError
from outsize.formats.layouts import FORMATS
from outsize.memory.drive import Extent
from outsize.memory.weight import ALIGNMENT, LOSSLESS, Role, Slab, Weight
from outsize.options.loading import PRECISIONS
from outsize.system.collecting import without_collecting
from outsize.system.sizes import ceil_div, round_up

VERSION = 5  # Each only adds to the one before.
MANIFEST_FILE = "outsize.json"
JOURNAL_FILE = "outsize-partial.json"  # The manifest when packing last began.
LOG_FILE = "outsize-partial.jsonl"  # The tensors since then.
WEIGHTS_FILE = "weights.outsize"
LOCK_FILE = ".outsize.lock"
_RECORD = RecordFormat("model", VERSION)


class PackedTensor(NamedTuple):
    """A weight's place and form in the weights file."""

    shape: tuple[int, ...]
    format: str
    slab_rows: int
    offset: int
    checksums: list[str]
    sizes: tuple[int, ...] = ()  # Of each slab, if it is compressed.


@dataclass
class Manifest:
    """The contents of `outsize.json`."""

    source: str
    fingerprint: str  # Of the source's weights, and of which tensors the model takes from them.
    precision: str
    size: int = 0
    tensors: dict[str, PackedTensor] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        with without_collecting():
            return cls._parse(_RECORD.read(path), path)

    def write(self, path: Path) -> None:
        with without_collecting():
            _RECORD.write(path, self._body())

    def log(self, path: Path, count: int) -> None:
        """Appends its last `count` tensors to a log, as a manifest on one line. Writing them all
        each time would make packing quadratic."""
        newest = dict(reversed([*islice(reversed(self.tensors.items()), count)]))
        with path.open("ab") as file:
            file.write(_RECORD.encode(replace(self, tensors=newest)._body()) + b"\n")
            file.flush()
            os.fdatasync(file.fileno())

    def replay(self, path: Path) -> None:
        """Takes in a log's lines, up to the first that is torn or does not follow on."""
        with suppress(FileNotFoundError, ModelError, ValueError, AttributeError):
            for line in path.read_bytes().splitlines():
                more = self._parse(_RECORD.body_of(json.loads(line), path), path)
                start = min(tensor.offset for tensor in more.tensors.values())
                if (more.fingerprint, start) != (self.fingerprint, self.size):
                    return
                self.tensors |= more.tensors
                self.size = more.size

    def contents(self) -> dict[str, tuple[str, list[str]]]:
        """Stands for every bit of the weights."""
        return {name: (tensor.format, tensor.checksums) for name, tensor in self.tensors.items()}

    def weight(self, name: str, shape: tuple[int, ...], role: Role) -> Weight:
        tensor = self.tensors.get(name)
        if tensor is None or tuple(tensor.shape) != shape:
            raise ModelError(
                f"config.json asks for {name} of shape {list(shape)}, which the packed model "
                "does not hold. Restore config.json, or pack the model again."
            )
        format, sizes = FORMATS.get(tensor.format), tensor.sizes
        # The kernels trust this geometry, and a packed model may come from anyone.
        step = shape[0] if role is Role.VECTOR else PANEL_ROWS
        if (
            format is None
            or tensor.slab_rows <= 0
            or tensor.slab_rows % step
            or ceil_div(shape[0], tensor.slab_rows) != len(tensor.checksums)
            or len(sizes) != (len(tensor.checksums) if format.compresses else 0)
            or (sizes and any(size == 0 or size % ALIGNMENT for size in sizes))
            or (format.compresses and role in (Role.VECTOR, Role.LATENT, Role.TABLE))
        ):
            raise DamagedError(f"The packed model's record of {name} is damaged.")
        return Weight(name, shape, role, format, tensor.slab_rows, sizes)

    def extent(self, slab: Slab) -> Extent:
        """Where a whole weight's slab lies in the file."""
        tensor, index = self.tensors[slab.name], slab.index
        offset, shape = tensor.offset, (slab.rows, tensor.shape[1]) if tensor.sizes else None
        if index:
            full = FORMATS[tensor.format].matrix_bytes(tensor.slab_rows, tensor.shape[1])
            offset += sum(tensor.sizes[:index]) or index * round_up(full, ALIGNMENT)
        return Extent(offset, int(tensor.checksums[index], 16), shape)

    def extents(self, weight: Weight) -> list[Extent]:
        return [self.extent(slab) for slab in weight.slabs]

    def _body(self) -> dict[str, Any]:
        return vars(self) | {"tensors": {name: x._asdict() for name, x in self.tensors.items()}}

    @classmethod
    def _parse(cls, body: dict[str, Any], path: Path) -> "Manifest":
        try:
            manifest, shapes = cls(**body), dict[tuple[int, ...], tuple[int, ...]]()

            def tensor(
                shape: Sequence[int], format: str, slab_rows: int, offset: int,
                checksums: list[str], sizes: Sequence[int] = (),
            ) -> PackedTensor:  # fmt: skip
                _check_counts(*shape, slab_rows, offset, *sizes)
                for text in checksums:
                    if int(text, 16) >> 64:
                        raise ValueError(text)
                shape = shapes.setdefault(shape := tuple(shape), shape)
                return PackedTensor(
                    shape, sys.intern(format), slab_rows, offset, checksums, tuple(sizes)
                )

            for name, entry in body["tensors"].items():  # In place, to hold each only once.
                manifest.tensors[name] = tensor(**entry)
            _check_counts(manifest.size)
            named = type(manifest.source) is type(manifest.fingerprint) is str
            if not named or manifest.precision not in (*PRECISIONS, LOSSLESS):
                raise ValueError("types")
            return manifest
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise DamagedError(f"{path} is damaged.") from error


def _check_counts(*values: object) -> None:
    for value in values:
        if type(value) is not int or not 0 <= value < 1 << 60:
            raise ValueError(value)


def read_packed(folder: Path) -> Manifest:
    """The manifest of a complete packed model."""
    manifest, path = Manifest.read(folder / MANIFEST_FILE), folder / WEIGHTS_FILE
    if not path.is_file() or path.stat().st_size < manifest.size:
        raise DamagedError(f"{path} is missing or cut short.")
    return manifest
