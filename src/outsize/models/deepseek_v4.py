"""DeepSeek V4: compressed attention, several residual streams, and first layers whose experts
follow from the token alone."""

from torch import Tensor

from outsize.kernels.types import Gating
from outsize.models.compressed import KINDS, CompressedAttention
from outsize.models.config import Config
from outsize.models.decoder import GatedMlp, build_decoder, layer_choices
from outsize.models.hyper_connections import HyperConnection, Streams, StreamWeights
from outsize.models.model import Model, Weights
from outsize.models.sparse import build_sparse, route_by_scores
from outsize.models.variant import Dimensions, Variant
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops


class _Block:
    """It is not `Halved`, since its router may need the tokens."""

    def __init__(self, weights: Weights, layer: int, size: Dimensions, variant: Variant) -> None:
        config, name = size.config, f"model.layers.{layer}"
        kind = layer_choices(config, "layer_types", *KINDS)[layer]
        self.before_mixer = HyperConnection(config, weights, f"{name}.attn_hc")
        self.mixer_norm = size.norm(weights, f"{name}.input_layernorm")
        self.mixer = CompressedAttention(config, weights, f"{name}.self_attn", kind)
        self.caches = self.mixer.caches
        self.before_mlp = HyperConnection(config, weights, f"{name}.ffn_hc")
        self.mlp_norm = size.norm(weights, f"{name}.post_attention_layernorm")

        hashed = layer_choices(config, "mlp_layer_types", "hash_moe", "moe")[layer] == "hash_moe"
        name, inner = f"{name}.mlp", "moe_intermediate_size"
        self.moe = moe = build_sparse(
            config, weights, name, inner=inner, predictable=not hashed
        ).moe
        moe.gating = Gating("clamped_glu", (config.number("swiglu_limit"),))
        offsets = None if hashed else f"{name}.gate.e_score_correction_bias"
        ungrouped = Config({**config.values, "n_group": 1, "topk_group": 1})
        route_by_scores(ungrouped, weights, moe, offsets, config.get("scoring_func"))
        shape = config.count("vocab_size"), moe.top_k
        self.choices = weights.integer_table(f"{name}.gate.tid2eid", *shape) if hashed else None
        self.shared = GatedMlp(
            weights, f"{name}.shared_experts", size.hidden, config.count(inner),
            config.flag("mlp_bias"), moe.gating,
        )  # fmt: skip

    def __call__(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        branch = self.before_mixer(ops, hidden)
        mixed = self.mixer(ops, ops.rms_norm(branch.x, self.mixer_norm), batch)
        branch = self.before_mlp(ops, branch.merged(ops, ops.linear(mixed, self.mixer.output)[0]))
        x = ops.rms_norm(branch.x, self.mlp_norm)
        routed = ops.join(x, ops.look_up(self.choices, batch), 1) if self.choices else None
        experts = ops.moe(x, self.moe, routed)
        return branch.merged(
            ops, ops.add_linear(experts, self.shared.inner(ops, x), self.shared.down)
        )


class _WeightedStreams(Streams):
    def __init__(self, weights: Weights, size: Dimensions) -> None:
        super().__init__(weights, size)
        self._weights = StreamWeights(size.config, weights, "model.hc_head.hc_", [self.count])

    def reduce(self, ops: Ops, streams: Tensor) -> Tensor:
        return self._weights.read(ops, self._weights.logits(ops, streams)[0], streams)


def build(config: Config, weights: Weights) -> Model:
    return build_decoder(config, weights, Variant(rotates=False, residual=_WeightedStreams), _Block)
