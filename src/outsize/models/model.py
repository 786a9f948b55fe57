"""What the runtime sees of a model, and how a family declares its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from outsize.memory.kv import KVCache
from outsize.memory.weight import Role, Weight
from outsize.ops.batch import Batch
from outsize.ops.interface import Linear, Norm, Ops

MakeWeight = Callable[[str, tuple[int, ...], Role], Weight]


class Weights:
    """Declare matrices in the order that a pass uses them: that is the order they are read in."""

    def __init__(self, make: MakeWeight) -> None:
        self._make = make
        self.declared: list[Weight] = []

    def declare(self, name: str, role: Role, *shape: int) -> Weight:
        self.declared.append(self._make(name, shape, role))
        return self.declared[-1]

    def linear(self, name: str, rows: int, columns: int, bias: bool = False) -> Linear:
        return Linear(
            self.declare(f"{name}.weight", Role.PROJECTION, rows, columns),
            self.declare(f"{name}.bias", Role.VECTOR, rows) if bias else None,
        )

    def norm(self, name: str, width: int, epsilon: float) -> Norm:
        return Norm(self.declare(f"{name}.weight", Role.VECTOR, width), epsilon)


class Block(Protocol):
    @property
    def cache(self) -> KVCache: ...

    def __call__(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor: ...


@dataclass(frozen=True)
class Model:
    embed: Callable[[Ops, Batch], Tensor]
    blocks: Sequence[Block]
    head: Callable[[Ops, Tensor], Tensor]  # From hidden states to logits.
    weights: Sequence[Weight]
    tied: dict[str, str]  # Other names that a checkpoint may hold a weight under.
    hidden_size: int
    vocab_size: int
    context: int
