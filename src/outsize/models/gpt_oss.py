"""gpt-oss: attention sinks, biases everywhere, and experts with a clamped gate."""

from outsize.kernels.types import Gating
from outsize.models.config import Config
from outsize.models.decoder import build_decoder, declared_windows
from outsize.models.model import Mlp, Model, Weights
from outsize.models.sparse import build_sparse
from outsize.models.variant import Variant


def build(config: Config, weights: Weights) -> Model:
    def mlp(layer: int) -> Mlp:
        name = f"model.layers.{layer}.mlp"
        sparse = build_sparse(config, weights, name, router="router", bias=True)
        moe, count = sparse.moe, len(sparse.moe.gates)
        steepness, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)
        moe.gating = Gating("glu", (steepness, limit, 0))
        inputs = [x for pair in zip(moe.gates, moe.ups, strict=True) for x in pair]
        for kind, layers, runs in ("gate_up", inputs, (1, 1)), ("down", moe.downs, (1,)):
            stored = f"{name}.experts.{kind}_proj"
            weights.stack(stored, count, [x.weight for x in layers], runs, transposed=True)
            weights.stack(f"{stored}_bias", count, [x.bias for x in layers if x.bias], runs)
        return sparse

    bias, windows = config.flag("attention_bias"), declared_windows(config)
    variant = Variant(qkv_bias=bias, output_bias=bias, sinks=True, windows=windows, mlp=mlp)
    return build_decoder(config, weights, variant)
