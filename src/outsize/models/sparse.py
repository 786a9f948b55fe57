"""The MLP of a mixture of experts: a router, and gated experts of which each token uses a few."""

from collections.abc import Sequence

from torch import Tensor

from outsize.memory.weight import Role
from outsize.models.config import Config, invalid
from outsize.models.model import Weights
from outsize.ops.interface import Linear, Mixture, Ops

MAX_EXPERTS = 1024


class SparseMlp:
    def __init__(self, mixture: Mixture) -> None:
        self.mixture = mixture

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.mixture(x, self.mixture)


def build_sparse(
    config: Config,
    weights: Weights,
    name: str,
    *,
    router: str = "gate",
    matrices: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    inner: str = "intermediate_size",
    normalise: bool = True,
) -> SparseMlp:
    """`inner` is the config's name for an expert's width."""
    key = "num_experts" if config.get("num_experts") else "num_local_experts"
    count, top_k = config.count(key, limit=MAX_EXPERTS), config.count("num_experts_per_tok")
    if top_k > count:
        raise invalid(f"num_experts_per_tok must be at most {key}")
    hidden, width = config.count("hidden_size"), config.count(inner)
    shapes = (width, hidden), (width, hidden), (hidden, width)
    scorer = Linear(weights.declare(f"{name}.{router}.weight", Role.ROUTER, count, hidden))
    experts = [
        [
            Linear(weights.declare(f"{name}.experts.{expert}.{matrix}.weight", Role.EXPERT, *shape))
            for matrix, shape in zip(matrices, shapes, strict=True)
        ]
        for expert in range(count)
    ]
    gates, ups, downs = zip(*experts, strict=True)
    mixture = Mixture(scorer, gates, ups, downs, top_k, normalise)
    if weights.mixtures:
        weights.mixtures[-1].following = mixture
    weights.mixtures.append(mixture)
    return SparseMlp(mixture)
