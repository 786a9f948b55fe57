"""DeepSeek V3 and R1: latent attention, and many small experts beside a shared one."""

from collections.abc import Callable

from torch import Tensor

from outsize.kernels.types import Gating
from outsize.models.config import Config, invalid
from outsize.models.decoder import GatedMlp, build_decoder
from outsize.models.latent import LatentAttention
from outsize.models.model import Mlp, Model, Weights
from outsize.models.sparse import build_sparse, route_by_scores
from outsize.models.variant import Variant
from outsize.ops.interface import Ops
from outsize.ops.layers import SILU


def build(config: Config, weights: Weights) -> Model:
    def mixer(layer: int) -> LatentAttention:
        return LatentAttention(config, weights, f"model.layers.{layer}.self_attn")

    return build_decoder(config, weights, Variant(mixer=mixer, mlp=grouped_mlps(config, weights)))


def grouped_mlps(config: Config, weights: Weights) -> Callable[[int], Mlp | None]:
    dense_layers = config.get("first_k_dense_replace", 0)
    if type(dense_layers) is not int:
        raise invalid(f"first_k_dense_replace must be a whole number, not {dense_layers!r}")

    def mlp(layer: int) -> Mlp | None:
        sparse = layer >= dense_layers
        return with_shared_experts(config, weights, f"model.layers.{layer}.mlp") if sparse else None

    return mlp


def with_shared_experts(config: Config, weights: Weights, name: str, gating: Gating = SILU) -> Mlp:
    normalise = config.flag("norm_topk_prob")
    routed = build_sparse(config, weights, name, inner="moe_intermediate_size", normalise=normalise)
    route_by_scores(config, weights, routed.moe, f"{name}.gate.e_score_correction_bias")
    routed.moe.gating, hidden = gating, config.count("hidden_size")
    width = config.count("moe_intermediate_size") * config.count("n_shared_experts")
    shared = GatedMlp(weights, f"{name}.shared_experts", hidden, width, gating=gating)

    def mlp(ops: Ops, x: Tensor) -> Tensor:
        return ops.add(routed(ops, x), shared(ops, x))

    return mlp
