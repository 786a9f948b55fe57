"""The tower of Qwen3.5 and Qwen 4, which takes a whole picture at about its own size."""

import math

import numpy as np
from torch import Tensor

from outsize.errors import InputError
from outsize.memory.stack import Stack
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.model import Weights
from outsize.models.vision.encoder import MOST_LAYERS, EncoderBlock, EncoderSize, axial_frequencies
from outsize.models.vision.patches import grid_of, look_up, patch_embedding, places, side_by_side
from outsize.models.vision.processor import BICUBIC, ImageProcessor, Layout
from outsize.models.vision.tower import Tile, Tower, also_under
from outsize.ops.batch import Batch, Grid
from outsize.ops.interface import Ops
from outsize.ops.layers import Rotary

DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
    "out_hidden_size": 3584,
}
_NAME, _EPSILON, _CORNERS, _MOST_RATIO = "model.visual", 1e-6, 4, 200


def build(config: Config, weights: Weights) -> Tower:
    if config.get("deepstack_visual_indexes"):
        raise invalid("deepstack_visual_indexes is not supported")
    keys = "hidden_size", "intermediate_size", "num_heads"
    size, tile = EncoderSize.of(config, *map(config.count, keys)), Processor(config).largest_tile
    patch, frames = config.count("patch_size"), config.count("temporal_patch_size")
    name, width, values = f"{_NAME}.patch_embed.proj", size.width, 3 * patch**2
    if apart := config.flag("frames_apart"):  # As in GGUF.
        layers = [weights.linear(f"{name}.{n}", width, values, not n) for n in range(frames)]
    else:
        layers = [patch_embedding(weights, name, width, 3, frames, patch, patch)]
    count = config.count("num_position_embeddings")
    table = weights.declare(f"{_NAME}.pos_embed.weight", Role.EMBEDDING, count, width)
    pairs = axial_frequencies(config, size.head_dim, 1e4)
    rotary = Rotary(pairs * 2, axes=(1,) * len(pairs) + (2,) * len(pairs))
    blocks = [
        _block(weights, f"{_NAME}.blocks.{layer}", size, rotary)
        for layer in range(config.count("depth", limit=MOST_LAYERS))
    ]
    wide, out = width * tile.merge**2, config.count("out_hidden_size")
    if config.get("text_hidden_size", out) != out:
        raise invalid("the tower's out_hidden_size must be the language model's hidden_size")
    norm = weights.layer_norm(f"{_NAME}.merger.norm", width, _EPSILON)
    up = weights.linear(f"{_NAME}.merger.linear_fc1", wide, wide, True)
    down = weights.linear(f"{_NAME}.merger.linear_fc2", out, wide, True)
    also_under(weights, _NAME, "visual")

    def expand(ops: Ops, patches: Tensor, batch: Batch) -> Tensor:
        pixels = ops.columns(patches, 0, values)  # A picture is a video whose frames are the same.
        pixels = pixels if apart else ops.repeat(pixels, frames, patch**2)
        hidden, *others = ops.linear(pixels, *layers)
        for other in others:
            hidden = ops.add_residual(hidden, other)
        for corner, rows in enumerate(_corners(grid_of(batch), math.isqrt(count))[0]):
            share = ops.columns(patches, values + corner, 1)
            hidden = ops.add_residual(hidden, ops.multiply(look_up(ops, table, rows), share))
        return hidden

    def head(ops: Ops, hidden: Tensor) -> Tensor:
        (inner,) = ops.linear(side_by_side(ops.layer_norm(hidden, norm), tile.merge), up)
        return ops.linear(ops.gelu_erf(inner), down)[0]

    return Tower.of(weights, expand, blocks, head, (values + _CORNERS, width, out), tile)


def _block(weights: Weights, name: str, size: EncoderSize, rotary: Rotary) -> EncoderBlock:
    width, inner, *_ = size
    norm = weights.layer_norm(f"{name}.norm1", width, _EPSILON)
    qkv = [weights.linear(f"{name}.attn.qkv.{x}", width, width, True) for x in "qkv"]
    for kind, parts in zip(("weight", "bias"), zip(*qkv, strict=True), strict=True):
        shape = 3 * width, *parts[0].shape[1:]
        weights.stacks[f"{name}.attn.qkv.{kind}"] = Stack(shape, parts, [width] * 3)
    return EncoderBlock(
        size,
        norm,
        qkv,
        weights.linear(f"{name}.attn.proj", width, width, True),
        weights.layer_norm(f"{name}.norm2", width, _EPSILON),
        weights.linear(f"{name}.mlp.linear_fc1", inner, width, True),
        weights.linear(f"{name}.mlp.linear_fc2", width, inner, True),
        rotary,
    )


def _corners(grid: Grid, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The learned positions are a square that is stretched over the picture. These are the four
    around each patch, and their shares in it."""
    nearest, shares = [], []
    for place, count in zip(places(grid), (grid.rows, grid.columns), strict=True):
        below, rest = np.divmod(place * (side - 1), steps := max(1, count - 1))
        nearest.append(np.stack([below, np.minimum(below + 1, side - 1)]))
        shares.append(np.stack([steps - rest, rest]) / steps)
    rows, products = nearest[0][:, None] * side + nearest[1], shares[0][:, None] * shares[1]
    return rows.reshape(_CORNERS, -1), products.reshape(_CORNERS, -1)


class Processor(ImageProcessor):
    """A picture is rounded to whole tokens, and is scaled if it has too few pixels or too many."""

    placeholder = token = "<|image_pad|>"
    resample, uses_grids, extra_columns = BICUBIC, True, _CORNERS

    def __init__(self, config: Config, max_tokens: int | None = None) -> None:
        super().__init__(config)
        self._side = math.isqrt(config.count("num_position_embeddings"))
        merge = config.count("spatial_merge_size")
        self._check_same(patch_size=self.patch_size, merge_size=merge)
        self._unit = unit = self.patch_size * merge
        least = self._pixels("min_pixels", "shortest_edge", 1 << 16)
        most = self._pixels("max_pixels", "longest_edge", 1 << 24)
        limit = max_tokens or 1 << 31
        self._least, self._most = (min(pixels, limit * unit**2) for pixels in (least, most))
        # Rounding up may take a narrow picture past the most.
        few, many = least / unit**2, most / unit**2
        bound = max(many, math.sqrt(_MOST_RATIO * many), few + 2 * math.sqrt(_MOST_RATIO * few) + 1)
        self.largest_tile = Tile(1, min(int(bound), limit), merge)

    def layout(self, width: int, height: int) -> Layout:
        if max(width, height) > _MOST_RATIO * min(width, height):
            raise InputError(
                f"A picture of {width} by {height} pixels is too narrow for this model. Crop or "
                f"pad it, so that no side is over {_MOST_RATIO} times the other."
            )
        unit, (_, limit, merge) = self._unit, self.largest_tile
        rows, columns = round(height / unit), round(width / unit)
        if rows * columns * unit**2 > self._most:
            smaller = math.sqrt(height * width / self._most)
            rows, columns = (max(1, math.floor(x / smaller / unit)) for x in (height, width))
        elif rows * columns * unit**2 < self._least:
            larger = math.sqrt(self._least / (height * width))
            rows, columns = (math.ceil(x * larger / unit) for x in (height, width))
        rows = min(rows, max(1, limit // columns) if rows > columns else limit)
        return Layout(self.token, [Tile(rows, min(columns, limit // rows), merge)])

    def _pixels(self, older: str, key: str, default: int) -> int:
        if self.settings.get(older):
            return self.settings.count(older, limit=1 << 31)
        return self._size("size", key, default)

    def _cut(self, pixels: np.ndarray, tile: Tile) -> np.ndarray:
        """A patch ends with the shares of its four positions."""
        out = super()._cut(pixels, tile)
        out[:, -_CORNERS:] = _corners(tile.grid, self._side)[1].T
        return out
