"""MiniMax M2: experts chosen by sigmoids, one norm across all the queries and one across all the
keys, and partial rotation."""

from outsize.memory.weight import Role
from outsize.models.config import Config
from outsize.models.decoder import build_decoder
from outsize.models.model import Mlp, Model, Weights
from outsize.models.sparse import build_sparse
from outsize.models.variant import Variant
from outsize.ops.layers import Groups


def build(config: Config, weights: Weights) -> Model:
    def mlp(layer: int) -> Mlp:
        sparse = build_sparse(config, weights, name := f"model.layers.{layer}.mlp")
        count = len(sparse.moe.gates)
        offsets = weights.declare(f"{name}.e_score_correction_bias", Role.VECTOR, count)
        sparse.moe.groups = Groups(1, 1, offsets, 1.0)
        return sparse

    return build_decoder(config, weights, Variant(row_norms=True, partial_rotary=True, mlp=mlp))
