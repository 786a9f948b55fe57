"""The MLP of a mixture of experts: a router, and gated experts of which each token uses a few."""

from collections.abc import Sequence

from torch import Tensor

from outsize.memory.stack import Stack
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.model import Weights
from outsize.ops.interface import Ops
from outsize.ops.layers import MoE

MAX_EXPERTS = 1024


class SparseMlp:
    """An MLP that is a MoE layer."""

    def __init__(self, moe: MoE) -> None:
        self.moe = moe

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.moe(x, self.moe)


def build_sparse(
    config: Config,
    weights: Weights,
    name: str,
    *,
    router: str = "gate",
    matrices: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    inner: str = "intermediate_size",
    normalise: bool = True,
    bias: bool = False,
) -> SparseMlp:
    """`inner` is the config's name for an expert's width."""
    key = next(filter(config.get, ["num_experts", "n_routed_experts"]), "num_local_experts")
    count, top_k = config.count(key, limit=MAX_EXPERTS), config.count("num_experts_per_tok")
    if top_k > count:
        raise invalid(f"num_experts_per_tok must be at most {key}")
    hidden, width = config.count("hidden_size"), config.count(inner)
    shapes = (width, hidden), (width, hidden), (hidden, width)
    scorer = weights.linear(f"{name}.{router}", count, hidden, bias, Role.ROUTER)
    named = dict(zip(matrices, shapes, strict=True))
    gates, ups, downs = weights.experts(f"{name}.experts", count, named, bias)
    moe = MoE(scorer, gates, ups, downs, top_k, normalise)
    # `transformers` may save a layer's experts as it holds them, in two tensors.
    inputs = [x.weight for pair in zip(gates, ups, strict=True) for x in pair]
    for kind, parts in ("gate_up", inputs), ("down", [x.weight for x in downs]):
        weights.alternatives[f"{name}.experts.{kind}_proj"] = Stack.of(count, parts)
    if weights.moe_layers:
        weights.moe_layers[-1].following = moe
    weights.moe_layers.append(moe)
    return SparseMlp(moe)
