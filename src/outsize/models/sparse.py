"""The MLP of a mixture of experts: a router, and gated experts of which each token uses a few."""

from collections.abc import Sequence

from torch import Tensor

from outsize.memory.stack import Stack
from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.model import Weights
from outsize.ops.interface import Ops
from outsize.ops.layers import SILU, SQUARED_RELU, Groups, MoE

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
    choices: str = "num_experts_per_tok",
    columns: int = 0,
    predictable: bool = True,
) -> SparseMlp:
    """`inner` and `choices` are the config's names for an expert's width and for `top_k`. With two
    `matrices`, experts have no gate. `columns` is their input's width, if not the router's."""
    key = next(filter(config.get, ["num_experts", "n_routed_experts"]), "num_local_experts")
    count, top_k = config.count(key, limit=MAX_EXPERTS), config.count(choices)
    if top_k > count:
        raise invalid(f"{choices} must be at most {key}")
    hidden, width = config.count("hidden_size"), config.count(inner)
    shapes = [(width, columns or hidden)] * (len(matrices) - 1) + [(columns or hidden, width)]
    scorer = weights.linear(f"{name}.{router}", count, hidden, bias, Role.ROUTER)
    named = dict(zip(matrices, shapes, strict=True))
    *kinds, downs = weights.experts(f"{name}.experts", count, named, bias)
    gating = SILU if len(kinds) == 2 else SQUARED_RELU
    moe = MoE(scorer, kinds[0], kinds[-1], downs, top_k, normalise, gating)
    # `transformers` may save a layer's experts as it holds them, in two tensors.
    inputs = [x.weight for own in zip(*kinds, strict=True) for x in own]
    fused = "gate_up" if len(kinds) == 2 else "up"
    for kind, parts in (fused, inputs), ("down", [x.weight for x in downs]):
        weights.alternatives[f"{name}.experts.{kind}_proj"] = Stack.of(count, parts)
    if weights.moe_layers and predictable:
        weights.moe_layers[-1].following = moe
    weights.moe_layers.append(moe)
    return SparseMlp(moe)


def route_by_scores(
    config: Config, weights: Weights, moe: MoE, offsets: str | None, scoring: str = "sigmoid"
) -> None:
    """Gives a layer DeepSeek's routing, with the tensor of that name as its offsets. Without one,
    its choices are given with each token."""
    experts, groups = len(moe.gates), config.count("n_group", 1)
    kept, (size, rest) = config.count("topk_group", 1, groups), divmod(experts, groups)
    if rest or size < 2 or moe.top_k > kept * size:
        raise invalid("n_group must divide the experts, and topk_group leave enough to choose from")
    if scoring not in ("sigmoid", "sqrtsoftplus"):
        raise invalid(f"scoring_func is {scoring!r}, and not sigmoid or sqrtsoftplus")
    vector = weights.declare(offsets, Role.VECTOR, experts) if offsets else None
    scale = config.number("routed_scaling_factor", config.get("route_scale", 1))
    moe.groups = Groups(groups, kept, vector, scale, scoring == "sqrtsoftplus", not offsets)
