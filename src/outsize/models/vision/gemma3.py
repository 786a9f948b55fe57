"""Gemma 3's tower: SigLIP on the picture stretched to a square, with its patches averaged."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from outsize.memory.stack import Stack
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.model import Weights
from outsize.models.vision.encoder import Siglip
from outsize.models.vision.patches import side_by_side
from outsize.models.vision.processor import BILINEAR, ImageProcessor, Layout, unsupported
from outsize.models.vision.tower import Tile, Tower, also_under
from outsize.ops.interface import Ops
from outsize.ops.layers import Linear

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
    "mm_tokens_per_image": 256,
    "text_hidden_size": 2304,
}
_ENCODER, _PROJECTOR = "vision_tower.vision_model", "multi_modal_projector"


def build(config: Config, weights: Weights) -> Tower:
    encoder, tile = Siglip(config, weights, _ENCODER), _tile(config)
    width, out, count = encoder.size.width, config.count("text_hidden_size"), tile.merge**2
    norm = weights.norm(f"{_PROJECTOR}.mm_soft_emb_norm", width, encoder.epsilon, shift=1)
    matrix = weights.declare(
        f"{_PROJECTOR}.mm_input_projection_weight", Role.PROJECTION, out, width
    )
    weights.stacks[matrix.name] = Stack((width, out), [matrix], transposed=True)
    # Releases of `transformers` have saved it in each of these ways.
    also_under(weights, _ENCODER, f"model.{_ENCODER}", "vision_tower", "model.vision_tower")
    also_under(weights, _PROJECTOR, f"model.{_PROJECTOR}")

    def head(ops: Ops, hidden: Tensor) -> Tensor:
        merged = side_by_side(ops.layer_norm(hidden, encoder.norm), tile.merge)
        mean = ops.scale(ops.sum_runs(merged, count, width), 1 / count)
        return ops.linear(ops.rms_norm(mean, norm), Linear(matrix))[0]

    widths = encoder.patch_values, width, out
    return Tower.of(weights, encoder.expand, encoder.blocks, head, widths, tile)


def _tile(config: Config) -> Tile:
    side = math.isqrt(tokens := config.count("mm_tokens_per_image"))
    merge, rest = divmod(config.count("image_size") // config.count("patch_size"), side)
    if rest or not merge or side**2 != tokens:
        raise invalid("mm_tokens_per_image must be a square that divides the tower's patches")
    return Tile(side, side, merge)


class Processor(ImageProcessor):
    """Every picture is one tile of the same size."""

    placeholder, token = "<start_of_image>", "<image_soft_token>"
    resample, bidirectional = BILINEAR, True

    def __init__(self, config: Config, max_tokens: int | None = None) -> None:
        super().__init__(config)
        self.largest_tile, self._side = _tile(config), config.count("image_size")
        if {self._size("size", key, self._side) for key in ("height", "width")} != {self._side}:
            raise unsupported("a size other than the tower's image_size")
        if self.settings.flag("do_pan_and_scan"):
            raise unsupported("do_pan_and_scan")

    def layout(self, width: int, height: int) -> Layout:
        return Layout(f"\n\n{self.placeholder}{self.token}<end_of_image>\n\n", [self.largest_tile])

    def _parts(self, image: Image, tiles: Sequence[Tile]) -> Iterator[Image]:
        yield image.resize((self._side, self._side), self.resample)
