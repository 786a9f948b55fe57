"""Images in training. The tower is frozen, so a step's images are encoded before its passes."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from outsize import _native
from outsize.checkpoint import in_place
from outsize.memory.pool import Pool
from outsize.memory.written_file import cannot_write
from outsize.models.vision.tower import Tile
from outsize.reporting.timeline import Span
from outsize.runtime.backends import Backend, GpuBackend
from outsize.runtime.tower_runner import CpuTower, GpuTower, TowerRunner
from outsize.runtime.vision import Vision
from outsize.text.image_tokens import PromptImage
from outsize.training.data.dataset import TokenizedDataset
from outsize.training.data.example import Example
from outsize.training.data.preference_dataset import RatedGroup
from outsize.training.step import Progress

_INDEX_BYTES = 192  # For the place of each image's rows on the drive.
_Example = TypeVar("_Example", Example, RatedGroup)


class ImageNeeds(NamedTuple):
    """What a run keeps for its images."""

    ram: int = 0
    vram: int = 0
    tower: int = 0  # The part of either that is the tower's.

    @classmethod
    def of(
        cls,
        vision: Vision,
        sets: Sequence[TokenizedDataset],
        batch: int,
        spare: int,
        on_gpu: bool,
    ) -> "ImageNeeds":
        """A tower that is larger than the `spare` bytes streams."""
        sizes = [each.image_sizes for each in sets]
        largest: list[Tile] = [max((each.tile for each in sizes), key=lambda tile: tile.patches)]
        tower, whole = vision.pass_bytes(largest), vision.tower.pins.total_bytes
        if whole <= spare:
            tower += whole - vision.least_weight_bytes
        own = max(each.decoding + min(each.total, batch * each.largest_row) for each in sizes)
        own += in_place.BOUNCE_BYTES + _INDEX_BYTES * sum(each.count for each in sizes)
        return cls(own, tower, tower) if on_gpu else cls(own + tower, 0, tower)


@dataclass(eq=False)
class _RowFile:
    """The rows of the images that have been encoded, for when they come again."""

    folder: Path
    stack: ExitStack

    def __post_init__(self) -> None:
        self._file = self.stack.enter_context(TemporaryFile(dir=self.folder))  # noqa: SIM115
        self._places: dict[bytes, int] = {}

    def read(self, digest: bytes, rows: np.ndarray) -> bool:
        place = self._places.get(digest)
        return (
            place is not None and os.preadv(self._file.fileno(), [rows.data], place) == rows.nbytes
        )

    def write(self, digest: bytes, rows: np.ndarray) -> None:
        try:
            self._places[digest] = self._file.tell()
            self._file.write(rows.data)
            self._file.flush()
        except OSError as error:
            raise cannot_write(self.folder, error) from error


class ImageEmbedder:
    """Gives examples their images' rows, which are the very bits that serving makes.

    With a `folder`, it keeps them there, so that each image is encoded once.
    """

    def __init__(
        self, stack: ExitStack, vision: Vision, backend: Backend, size: int, folder: Path | None
    ) -> None:
        self._tower: TowerRunner
        if isinstance(backend, GpuBackend):
            self._memory = backend.space.buffer(size)
            self._tower = GpuTower(vision, backend, self._memory.tensor(), keeps=False)
        else:
            pool = Pool(size + in_place.BOUNCE_BYTES)
            self._tower = CpuTower(vision, backend, pool, partial(pool.settle, []))
        stack.enter_context(closing(self._tower))
        self._file = folder and _RowFile(folder, stack)

    def embedded(self, examples: Sequence[_Example], progress: Progress) -> list[_Example]:
        rows: dict[bytes, Tensor] = {}
        with Span("phase", "images"):
            for each in (image for example in examples for image in example.images):
                if each.image.digest not in rows:
                    rows[each.image.digest] = self._rows(each, progress)

        def embedded(example: _Example) -> _Example:
            parts = (each.embeddings(rows[each.image.digest]) for each in example.images)
            return replace(example, embeddings=[part for own in parts for part in own])

        return list(map(embedded, examples))

    def _rows(self, image: PromptImage, progress: Progress) -> Tensor:
        vision, digest = self._tower.vision, image.image.digest
        rows = torch.from_numpy(
            values := np.empty((image.tokens, vision.tower.vocab_size), np.float32)
        )
        if self._file and self._file.read(digest, values):
            return rows
        patches = vision.processor.patches(image.image.decode())
        with closing(self._tower.encode(image.tiles, patches.__next__, rows)) as stages:
            for _ in stages:
                progress(0)
        del patches
        _native.trim_heap()  # Pixels come from the C heap, which would keep their memory.
        if self._file:
            self._file.write(digest, values)
        return rows
