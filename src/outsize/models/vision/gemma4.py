"""Gemma 4's tower: blocks like its language model's, on a picture in its own proportions."""

import math
from functools import partial

from torch import Tensor

from outsize._native import MAX_HEAD_DIM
from outsize.memory.stack import Stack
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.model import Weights
from outsize.models.vision.encoder import MOST_LAYERS, axial_frequencies
from outsize.models.vision.patches import grid_of, look_up, places, side_by_side
from outsize.models.vision.processor import BICUBIC, ImageProcessor, Layout, unsupported
from outsize.models.vision.tower import Tile, Tower
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import GELU, Rotary

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10240,
    "text_hidden_size": 2304,
}
_NAME = "model.vision_tower"


class _ClippedLinear:
    """A linear layer that may have bounds for its inputs and for its results."""

    def __init__(self, weights: Weights, clipped: bool, name: str, rows: int, columns: int) -> None:
        self._layer = weights.linear(f"{name}.linear", rows, columns)
        names = ["input_min", "input_max", "output_min", "output_max"] * clipped
        self._bounds = [weights.declare(f"{name}.{each}", Role.VECTOR, 1) for each in names]
        weights.stacks |= {bound.name: Stack((), [bound]) for bound in self._bounds}

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        if not self._bounds:
            return ops.linear(x, self._layer)[0]
        least, most, lowest, highest = self._bounds
        (out,) = ops.linear(ops.minimum(ops.maximum(x, least), most), self._layer)
        return ops.minimum(ops.maximum(out, lowest), highest)


class _Block:
    caches = ()

    def __init__(self, config: Config, weights: Weights, name: str, rotaries: list[Rotary]) -> None:
        width, inner = config.count("hidden_size"), config.count("intermediate_size")
        self._head_dim, self._epsilon = config.count("head_dim"), config.number("rms_norm_eps")
        heads, kv_heads = map(config.count, ["num_attention_heads", "num_key_value_heads"])
        rows = {"q": heads * self._head_dim} | dict.fromkeys("kv", kv_heads * self._head_dim)
        if heads % kv_heads:
            raise invalid("the tower's num_key_value_heads must divide its heads")
        linear = partial(_ClippedLinear, weights, config.flag("use_clipped_linears"))
        self._norms = [
            weights.norm(f"{name}.{each}_layernorm", width, self._epsilon)
            for each in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        ]
        self._head_norms = [
            weights.norm(f"{name}.self_attn.{x}_norm", self._head_dim, self._epsilon) for x in "qk"
        ]
        self._qkv = [linear(f"{name}.self_attn.{x}_proj", rows[x], width) for x in "qkv"]
        self._output = linear(f"{name}.self_attn.o_proj", width, rows["q"])
        self._gated = [linear(f"{name}.mlp.{x}_proj", inner, width) for x in ("gate", "up")]
        self._down, self._rotaries = linear(f"{name}.mlp.down_proj", width, inner), rotaries

    def __call__(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        x = ops.rms_norm(hidden, self._norms[0])
        q, k, v = (layer(ops, x) for layer in self._qkv)
        q, k = map(ops.rms_norm, (q, k), self._head_norms)
        q, k = (self._turned(ops, each, batch) for each in (q, k))
        v = ops.normalise(v, self._head_dim, self._epsilon)
        mixed = ops.encoder_attention(q, k, v, self._head_dim, 1.0)
        hidden = ops.add_residual(hidden, ops.rms_norm(self._output(ops, mixed), self._norms[1]))
        x = ops.rms_norm(hidden, self._norms[2])
        gate, up = (layer(ops, x) for layer in self._gated)
        fed = self._down(ops, ops.swiglu(gate, up, GELU))
        return ops.add_residual(hidden, ops.rms_norm(fed, self._norms[3]))

    def _turned(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """The first half of each head turns with a patch's column, and the second with its row."""
        halves = zip(ops.split(x, half := self._head_dim // 2, half), self._rotaries, strict=True)
        first, second = (ops.rope(part, rotary, batch) for part, rotary in halves)
        return ops.join(first, second, x.shape[1] // self._head_dim)


def build(config: Config, weights: Weights) -> Tower:
    if (activation := config.get("hidden_activation", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise invalid(f"the tower's hidden_activation {activation!r} is not supported")
    width, values = config.count("hidden_size"), 3 * config.count("patch_size") ** 2
    out, tile = config.count("text_hidden_size"), Processor(config).largest_tile
    embedding = weights.linear(f"{_NAME}.patch_embedder.input_proj", width, values)
    name = f"{_NAME}.patch_embedder.position_embedding_table"
    shape = config.count("position_embedding_size"), width
    tables = [weights.declare(f"{name}.{x}", Role.EMBEDDING, *shape) for x in ("columns", "rows")]
    weights.stack(name, 2, tables)
    pairs = axial_frequencies(config, config.count("head_dim", limit=MAX_HEAD_DIM), 100.0)
    rotaries = [Rotary(pairs, axes=(axis,) * len(pairs)) for axis in (2, 1)]
    blocks = [
        _Block(config, weights, f"{_NAME}.encoder.layers.{layer}", rotaries)
        for layer in range(config.count("num_hidden_layers", limit=MOST_LAYERS))
    ]
    names = ["std_bias", "std_scale"] * config.flag("standardize")
    standard = [weights.declare(f"{_NAME}.{each}", Role.VECTOR, width) for each in names]
    projection = weights.linear("model.embed_vision.embedding_projection", out, width)

    def expand(ops: Ops, patches: Tensor, batch: Batch) -> Tensor:
        rows, columns = places(grid_of(batch))
        positions = ops.add(look_up(ops, tables[0], columns), look_up(ops, tables[1], rows))
        return ops.add_linear(positions, patches, embedding)

    def head(ops: Ops, hidden: Tensor) -> Tensor:
        sums = ops.sum_runs(side_by_side(hidden, tile.merge), tile.merge**2, width)
        x = ops.scale(sums, math.sqrt(width) / tile.merge**2)
        if standard:
            x = ops.multiply(ops.add(x, standard[0], -1.0), standard[1])
        return ops.linear(ops.normalise(x, width, config.number("rms_norm_eps")), projection)[0]

    return Tower.of(weights, expand, blocks, head, (values, width, out), tile)


class Processor(ImageProcessor):
    """Every picture is scaled, up or down, to as many whole tokens as it may have."""

    placeholder = token = "<|image|>"
    resample, normalises = BICUBIC, False

    def __init__(self, config: Config, max_tokens: int | None = None) -> None:
        super().__init__(config)
        merge = config.count("pooling_kernel_size")
        most = self.settings.count("max_soft_tokens", 280)
        self._check_same(patch_size=self.patch_size, pooling_kernel_size=merge)
        if most * merge > config.count("position_embedding_size"):
            raise unsupported("a max_soft_tokens beyond the tower's position_embedding_size")
        self.largest_tile = Tile(1, min(most, max_tokens or most), merge)
        self.levels = 2 * (self.levels - 0.5)
        self.channels_last = not config.flag("channels_first")  # GGUF has them first.
        self.bidirectional = config.get("use_bidirectional_attention") == "vision"

    def layout(self, width: int, height: int) -> Layout:
        _, most, merge = self.largest_tile
        unit = merge * self.patch_size
        scale = math.sqrt(most * unit**2 / (height * width))
        rows, columns = (math.floor(scale * size / unit) for size in (height, width))
        if not (rows and columns):
            longer = min(max(width, height) // min(width, height), most)
            rows, columns = (1, longer) if width >= height else (longer, 1)
        return Layout(f"<|image>{self.token}<image|>", [Tile(rows, columns, merge)])
