"""The vision transformer that most towers share, and SigLIP's form of it (Zhai et al., 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from outsize._native import MAX_HEAD_DIM
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.model import Weights
from outsize.models.rope import build_rotary
from outsize.models.vision.patches import grid_of, look_up, patch_embedding, places
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import LayerNorm, Linear, Rotary

MOST_LAYERS = 4096
_ACTIVATIONS = {"gelu_pytorch_tanh": Ops.gelu, "gelu_new": Ops.gelu, "gelu": Ops.gelu_erf}


class EncoderSize(NamedTuple):
    """The checked sizes and settings that an encoder's blocks share."""

    width: int
    inner: int
    head_dim: int
    activation: str

    @classmethod
    def of(cls, config: Config, width: int, inner: int, heads: int) -> "EncoderSize":
        if width % heads or width // heads > MAX_HEAD_DIM:
            raise invalid(f"the tower's heads must be equal, of at most {MAX_HEAD_DIM} columns")
        if (activation := str(config.get("hidden_act", "gelu_pytorch_tanh"))) not in _ACTIVATIONS:
            raise invalid(f"the tower's hidden_act {activation!r} is not supported")
        if config.get("num_channels", config.get("in_channels", 3)) != 3:
            raise invalid("a tower with other than three channels is not supported")
        return cls(width, inner, width // heads, activation)


def axial_frequencies(config: Config, head_dim: int, theta: float) -> tuple[float, ...]:
    """RoPE's for the rows of a picture, or for its columns, each of which has half of a head."""
    rope = {"rope_theta": config.get("rope_theta", theta), **config.get("rope_parameters", {})}
    if head_dim % 4 or rope.pop("rope_type", "axial") not in ("axial", "default"):
        raise invalid("the tower's RoPE must be axial, and its head_dim a multiple of 4")
    return build_rotary(Config({"rope_parameters": rope}), head_dim // 2).frequencies


@dataclass(frozen=True, eq=False)
class EncoderBlock:
    """A pre-norm block in which every patch sees all the others."""

    size: EncoderSize
    attention_norm: LayerNorm
    qkv: Sequence[Linear]
    output: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear
    rotary: Rotary | None = None

    caches = ()

    def __call__(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        q, k, v = ops.linear(ops.layer_norm(hidden, self.attention_norm), *self.qkv)
        if self.rotary:
            q, k = (ops.rope(x, self.rotary, batch) for x in (q, k))
        mixed = ops.encoder_attention(q, k, v, self.size.head_dim, self.size.head_dim**-0.5)
        hidden = ops.add_linear(hidden, mixed, self.output)
        (inner,) = ops.linear(ops.layer_norm(hidden, self.mlp_norm), self.up)
        return ops.add_linear(hidden, _ACTIVATIONS[self.size.activation](ops, inner), self.down)


class Siglip:
    """SigLIP's encoder, with a learned position for each patch. `norm` is yet to be applied."""

    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        keys = "hidden_size", "intermediate_size", "num_attention_heads"
        self.size = size = EncoderSize.of(config, *map(config.count, keys))
        self.epsilon, patch = config.number("layer_norm_eps"), config.count("patch_size")
        self.side, self.patch_values = config.count("image_size") // patch, 3 * patch**2
        if not self.side:
            raise invalid("the tower's patch_size is greater than its image_size")
        self._patches = patch_embedding(
            weights, f"{name}.embeddings.patch_embedding", size.width, 3, patch, patch
        )
        self._positions = weights.declare(
            f"{name}.embeddings.position_embedding.weight", Role.EMBEDDING, self.side**2, size.width
        )
        self.blocks = [
            self._block(weights, f"{name}.encoder.layers.{layer}")
            for layer in range(config.count("num_hidden_layers", limit=MOST_LAYERS))
        ]
        self.norm = weights.layer_norm(f"{name}.post_layernorm", size.width, self.epsilon)

    def expand(self, ops: Ops, patches: Tensor, batch: Batch) -> Tensor:
        rows, columns = places(grid_of(batch))
        positions = look_up(ops, self._positions, rows * self.side + columns)
        return ops.add_linear(positions, patches, self._patches)

    def _block(self, weights: Weights, name: str) -> EncoderBlock:
        width, inner, *_ = self.size
        return EncoderBlock(
            self.size,
            weights.layer_norm(f"{name}.layer_norm1", width, self.epsilon),
            [weights.linear(f"{name}.self_attn.{x}_proj", width, width, True) for x in "qkv"],
            weights.linear(f"{name}.self_attn.out_proj", width, width, True),
            weights.layer_norm(f"{name}.layer_norm2", width, self.epsilon),
            weights.linear(f"{name}.mlp.fc1", inner, width, True),
            weights.linear(f"{name}.mlp.fc2", width, inner, True),
        )
