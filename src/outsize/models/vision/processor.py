"""From a picture to its place in a prompt and to its patches, as `transformers` does with Pillow.

Its own processors are not used, since importing them takes seconds and much of a small budget.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from outsize.errors import ModelError
from outsize.models.config import Config
from outsize.models.vision.tower import Tile

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers for its filters.


class Layout(NamedTuple):
    """A picture in a prompt. Its `text` has the image token once for each of its `tiles`."""

    text: str
    tiles: Sequence[Tile]


class ImageProcessor(ABC):
    """A family's way to scale a picture, to cut it into tiles, and to write it in a prompt."""

    placeholder: str  # What a chat template writes for a picture.
    token: str  # The one whose embeddings a tower's replace.
    largest_tile: Tile
    most_tiles = 1
    bidirectional = False  # Whether the language model lets a tile's tokens all see one another.
    uses_grids = False  # Whether it places them by row and column.

    resample: int  # These two are the family's defaults.
    normalises = True
    channels_last = False  # The order of a patch's values.
    extra_columns = 0  # Those that follow them, for a family to fill.

    def __init__(self, config: Config) -> None:
        self.settings = settings = Config(config.get("preprocessor", {}))
        self.patch_size = config.count("patch_size")
        self.resample = settings.get("resample", self.resample)
        if self.resample not in range(6):
            raise unsupported(f"resample {self.resample!r}")
        if not settings.flag("do_resize", True):
            raise unsupported("do_resize: false")
        levels = np.arange(256.0)
        if settings.flag("do_rescale", True):
            levels = levels * settings.number("rescale_factor", 1 / 255)
        self.levels = np.tile(
            levels.astype(np.float32), (3, 1)
        )  # What each channel's bytes become.
        if settings.flag("do_normalize", self.normalises):
            mean, deviation = (_by_channel(settings, key) for key in ("image_mean", "image_std"))
            if not deviation.all():
                raise unsupported("an image_std of 0")
            self.levels = (self.levels - mean) / deviation

    @property
    def max_patches(self) -> int:
        return self.largest_tile.patches

    @property
    def max_tokens(self) -> int:
        """Of a whole picture."""
        return self.most_tiles * self.largest_tile.tokens

    @abstractmethod
    def layout(self, width: int, height: int) -> Layout:
        """That of any picture of this size."""

    def patches(self, image: Image) -> Iterator[np.ndarray]:
        """For each tile of an RGB picture, the tower's input."""
        tiles = self.layout(*image.size).tiles
        for tile, part in zip(tiles, self._parts(image, tiles), strict=True):
            yield self._cut(np.asarray(part), tile)

    def _parts(self, image: Image, tiles: Sequence[Tile]) -> Iterator[Image]:
        """Each tile's pixels. Unless a family has several, that is the picture, scaled."""
        ((_, rows, columns, _),) = (tile.grid for tile in tiles)
        yield image.resize((columns * self.patch_size, rows * self.patch_size), self.resample)

    def _cut(self, pixels: np.ndarray, tile: Tile) -> np.ndarray:
        (rows, columns, merge), size = tile, self.patch_size
        pixels = pixels[: rows * merge * size, : columns * merge * size]
        squares = pixels.reshape(rows, merge, size, columns, merge, size, 3)
        squares = squares.transpose(6, 0, 3, 1, 4, 2, 5)
        area = size * size
        out = np.empty((tile.patches, 3 * area + self.extra_columns), np.float32)
        for channel, levels in enumerate(self.levels):
            own = slice(channel * area, (channel + 1) * area)
            own = slice(channel, 3 * area, 3) if self.channels_last else own
            out[:, own] = levels[squares[channel].reshape(tile.patches, -1)]
        return out

    def _size(self, name: str, key: str, default: int) -> int:
        """One of the numbers in a setting such as `size`."""
        if not isinstance(sizes := self.settings.get(name, {key: default}), dict):
            raise unsupported(f"{name} {sizes!r}")
        if type(size := sizes.get(key)) is not int or not 0 < size < 1 << 31:
            raise unsupported(f"{name} without a whole number for {key}")
        return size

    def _check_same(self, **sizes: int) -> None:
        for name, size in sizes.items():
            if (stated := self.settings.get(name, size)) != size:
                raise ModelError(
                    f"The image processor's {name} is {stated!r}, but config.json implies {size}. "
                    "Check that the two belong together."
                )


def unsupported(setting: str) -> ModelError:
    return ModelError(f"Cannot use the model's image processor: {setting} is not supported.")


def _by_channel(settings: Config, key: str) -> np.ndarray:
    stated = settings.get(key, 0.5)
    values = stated if isinstance(stated, list) else [stated] * 3
    if len(values) != 3 or not all(type(x) in (int, float) and math.isfinite(x) for x in values):
        raise unsupported(f"{key} {stated!r}")
    return np.array(values, np.float32)[:, None]
