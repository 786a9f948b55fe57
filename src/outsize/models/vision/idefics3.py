"""Idefics3 and SmolVLM: a picture is cut into square tiles, and a small copy of it is one more."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from outsize.models.config import Config, invalid
from outsize.models.model import Weights
from outsize.models.vision.encoder import Siglip
from outsize.models.vision.patches import side_by_side
from outsize.models.vision.processor import LANCZOS, ImageProcessor, Layout, unsupported
from outsize.models.vision.tower import Tile, Tower
from outsize.ops.interface import Ops
from outsize.system.sizes import ceil_div, round_up

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
    "scale_factor": 2,
    "text_hidden_size": 4096,
}
_LONGEST_EDGE, _AROUND = 4096, "<fake_token_around_image>"


def build(config: Config, weights: Weights) -> Tower:
    encoder, tile = Siglip(config, weights, "model.vision_model"), _tile(config)
    width, out = encoder.size.width, config.count("text_hidden_size")
    projection = weights.linear(
        "model.connector.modality_projection.proj", out, width * tile.merge**2
    )

    def head(ops: Ops, hidden: Tensor) -> Tensor:
        merged = side_by_side(ops.layer_norm(hidden, encoder.norm), tile.merge)
        return ops.linear(merged, projection)[0]

    widths = encoder.patch_values, width, out
    return Tower.of(weights, encoder.expand, encoder.blocks, head, widths, tile)


def _tile(config: Config) -> Tile:
    merge = config.count("scale_factor")
    side, rest = divmod(config.count("image_size") // config.count("patch_size"), merge)
    if rest or not side:
        raise invalid("scale_factor must divide the patches along a side of the tower's image")
    return Tile(side, side, merge)


class Processor(ImageProcessor):
    """Every picture is scaled to the same longest edge, and then stretched to whole tiles."""

    placeholder = token = "<image>"
    resample = LANCZOS

    def __init__(self, config: Config, max_tokens: int | None = None) -> None:
        super().__init__(config)
        self.largest_tile, self._side = _tile(config), config.count("image_size")
        self._edge = self._size("size", "longest_edge", 4 * self._side)
        self._splits = self.settings.flag("do_image_splitting", True)
        if self._size("max_image_size", "longest_edge", self._side) != self._side:
            raise unsupported("a max_image_size other than the tower's image_size")
        self._check_same(image_seq_len=self.largest_tile.tokens)
        if (across := ceil_div(min(round_up(self._edge, 2), _LONGEST_EDGE), self._side)) > 1:
            self.most_tiles = self._splits * across**2 + 1

    def layout(self, width: int, height: int) -> Layout:
        columns, rows = (size // self._side for size in self._sizes(width, height)[1])
        text, count = f"{_AROUND}<global-img>{self.token}{_AROUND}", 1
        if rows * columns > 1:
            lines = (
                "".join(f"{_AROUND}<row_{r + 1}_col_{c + 1}>{self.token}" for c in range(columns))
                for r in range(rows)
            )
            text, count = "\n".join([*lines, "", text]), rows * columns + 1
        return Layout(text, [self.largest_tile] * count)

    def _parts(self, image: Image, tiles: Sequence[Tile]) -> Iterator[Image]:
        side = self._side
        for size in self._sizes(*image.size):
            image = image.resize(size, self.resample)
        if len(tiles) > 1:
            for top in range(0, image.height, side):
                for left in range(0, image.width, side):
                    yield image.crop((left, top, left + side, top + side))
        yield image.resize((side, side), self.resample)

    def _sizes(self, width: int, height: int) -> list[tuple[int, int]]:
        """The two that a picture is given in turn."""
        size = _with_longest(width, height, self._edge, multiple=2)
        if max(size) > _LONGEST_EDGE:
            size = _with_longest(*size, _LONGEST_EDGE)
        if not self._splits:
            return [size, (self._side, self._side)]
        width, height = _with_longest(*size, round_up(max(size), self._side))
        return [size, (round_up(width, self._side), round_up(height, self._side))]


def _with_longest(width: int, height: int, edge: int, multiple: int = 1) -> tuple[int, int]:
    """The shorter side keeps the proportion, to a whole pixel, and is then rounded up."""
    ratio = width / height
    shorter = round_up(int(edge / ratio if width >= height else edge * ratio), multiple)
    return (edge, max(shorter, 1)) if width >= height else (max(shorter, 1), edge)
