"""Qwen3-Next: Qwen3.5's layers, with fused projections in the recurrent ones."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from outsize.models.config import Config
from outsize.models.decoder import build_decoder, layer_kinds
from outsize.models.model import Mixer, Mlp, Model, Weights
from outsize.models.qwen3_5 import GatedAttention, gated_variant, sparse_with_shared
from outsize.models.recurrent import DeltaNet
from outsize.models.variant import Dimensions
from outsize.ops.interface import Ops


class _FusedDeltaNet(DeltaNet):
    """Each projection has all its parts for one key head, and then all for the next.

    With `linear_split_qkvz`, as in most GGUF files, qkv and z are as Qwen3.5 has them.
    """

    def projections(self, config: Config) -> dict[str, int]:
        rows = super().projections(config)
        if config.flag("linear_split_qkvz"):
            return {"qkv": rows["qkv"], "z": rows["z"], "ba": rows["b"] + rows["a"]}
        return {"qkvz": rows["qkv"] + rows["z"], "ba": rows["b"] + rows["a"]}

    def project(self, ops: Ops, x: Tensor) -> Sequence[Tensor]:
        (*parts, ba), group = ops.linear(x, *self.inputs), self.shape.group
        qkv, gate = parts if len(parts) == 2 else self._unfuse(ops, parts[0])
        b, a = ops.split(ba, group, group)
        return qkv, a, b, gate

    def _unfuse(self, ops: Ops, qkvz: Tensor) -> Sequence[Tensor]:
        keys, values = self.shape.key_dim, self.shape.group * self.shape.value_dim
        qk, vz = ops.split(qkvz, 2 * keys, 2 * values)
        (q, k), (v, gate) = ops.split(qk, keys, keys), ops.split(vz, values, values)
        return ops.join(ops.join(q, k, 1), v, 1), gate


def build(config: Config, weights: Weights) -> Model:
    kinds, variant = layer_kinds(config, "linear_attention"), gated_variant(config)
    size = Dimensions(config, variant)

    def mixer(layer: int) -> Mixer:
        if kinds[layer] == "linear_attention":
            return _FusedDeltaNet(config, weights, f"model.layers.{layer}.linear_attn")
        return GatedAttention(weights, layer, size, variant)

    def mlp(layer: int) -> Mlp | None:
        dense = layer in config.get("mlp_only_layers", []) or not config.get("num_experts")
        if dense or (layer + 1) % config.count("decoder_sparse_step", 1):
            return None
        name = f"model.layers.{layer}.mlp"
        return sparse_with_shared(config, weights, name, config.flag("norm_topk_prob"))

    return build_decoder(config, weights, replace(variant, mixer=mixer, mlp=mlp))
