"""How a family departs from the plain decoder, and the sizes that its config gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from outsize._native import MAX_HEAD_DIM
from outsize.models.config import Config, invalid
from outsize.models.model import Mixer, Mlp, Weights
from outsize.models.rope import build_rotary
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import Norm, Rotary


class Residual:
    """What passes from block to block. This is the plain kind, as wide as an embedding.

    It is made after the blocks, and declares any weights that come between them and the head.
    """

    def __init__(self, weights: Weights, size: "Dimensions") -> None:
        self.width, self.norm = size.hidden, size.norm(weights, size.norm_name)

    def expand(self, ops: Ops, embedded: Tensor, batch: Batch) -> Tensor:
        return embedded

    def collapse(self, ops: Ops, hidden: Tensor) -> Tensor:
        """Gives the head's input."""
        return ops.rms_norm(hidden, self.norm)


class Carrying(Residual):
    """Another kind, and after it some columns that begin as zeros, for blocks to hand things on."""

    def __init__(self, inner: Residual, columns: int) -> None:
        self._inner, self.width = inner, inner.width + columns

    def expand(self, ops: Ops, embedded: Tensor, batch: Batch) -> Tensor:
        return ops.pad_columns(self._inner.expand(ops, embedded, batch), self.width)

    def collapse(self, ops: Ops, hidden: Tensor) -> Tensor:
        return self._inner.collapse(ops, ops.columns(hidden, 0, self._inner.width))


@dataclass(frozen=True)
class Variant:
    """A family's departures from the plain decoder."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # Normalise each query and key head before RoPE.
    row_norms: bool = False  # The same, across all heads together.
    zero_centred: bool = False  # Whether checkpoints hold each gain less 1.
    partial_rotary: bool = False  # Whether `partial_rotary_factor` counts.
    rotates: bool = True  # Whether there is any RoPE.
    gelu: bool = False
    sinks: bool = False
    windows: Sequence[int | None] = ()  # These two are for each layer, or empty.
    rotaries: Sequence[Rotary] = ()
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # For `softcap`, after the scale.
    table_name: str = "model.embed_tokens"
    norm_name: str = "model.norm"  # The last one's.
    head_rows: int | None = None  # If an untied head leaves out the embedding's padding.
    mixer: Callable[[int], Mixer] | None = None  # These two build a layer's, if it is not plain.
    mlp: Callable[[int], Mlp | None] = lambda layer: None
    residual: Callable[[Weights, "Dimensions"], Residual] = Residual


class Dimensions:
    """The checked sizes and settings that a decoder's blocks share."""

    def __init__(self, config: Config, variant: Variant) -> None:
        self.config, self.norm_name = config, variant.norm_name
        self.hidden = config.count("hidden_size")
        self.heads = config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_dim = config.count("head_dim", self.hidden // self.heads, MAX_HEAD_DIM)
        self._epsilon, self._shift = config.number("rms_norm_eps"), float(variant.zero_centred)
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise invalid("num_key_value_heads must divide the heads, and head_dim must be even")
        key, names = "hidden_act", ["silu", "swish"]
        if variant.gelu:
            key, names = "hidden_activation", ["gelu_pytorch_tanh"]
        if config.get(key) not in names:
            raise invalid(f"{key} is {config.get(key)!r}, and only {names[0]} is supported")
        self._rotaries = variant.rotaries
        if variant.rotates and not variant.rotaries:
            self._rotary = build_rotary(config, self.head_dim, variant.partial_rotary)

    def rotary(self, layer: int) -> Rotary:
        return self._rotaries[layer] if self._rotaries else self._rotary

    def norm(self, weights: Weights, name: str, width: int = 0) -> Norm:
        return weights.norm(name, width or self.hidden, self._epsilon, self._shift)
