"""What a process holds of a model: all of it, unless ranks divide it."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from outsize.memory.kv import KVCache
from outsize.memory.weight import Weight
from outsize.models.model import Block, Halved, Model
from outsize.ops.batch import Batch
from outsize.ops.interface import Ops
from outsize.ops.tensor_parallel import TensorParallelOps
from outsize.ranks.group import ALONE, Ranks
from outsize.runtime.runner import Runner


@dataclass(frozen=True)
class WrappedBlock:
    """A model's block, on operations that know of ranks."""

    caches: Sequence[KVCache]
    block: Block
    wrap: Callable[[Any], Ops]

    def __call__(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        return self._run(self.block, ops, hidden, batch)

    def mix(self, ops: Ops, hidden: Tensor, batch: Batch) -> Tensor:
        mix = self.block.mix if isinstance(self.block, Halved) else self.block
        return self._run(mix, ops, hidden, batch)

    def feed(self, ops: Ops, hidden: Tensor) -> Tensor:
        return self._run(self.block.feed, ops, hidden) if isinstance(self.block, Halved) else hidden

    def _run(self, part: Callable[..., Tensor], ops: Ops, *arguments: Any) -> Tensor:
        result = part(wrapped := self.wrap(ops), *arguments)
        return wrapped.whole(result) if isinstance(wrapped, TensorParallelOps) else result


class Shard:
    """A way to cut a model. `counts` are all the ranks' shares, in the units of its `mode`."""

    replays = True
    inboxes = 0  # How many steps' hidden states may arrive on a GPU before they are used.

    def __init__(self, mode: str = "", ranks: Ranks = ALONE, counts: Sequence[int] = ()) -> None:
        self.ranks, self.counts = ranks, counts
        self.name = mode and f", {mode} {ranks.rank} of {ranks.size}"
        self.wholes: dict[Weight, Weight] = {}  # For the parts of weights in the last `cut`.
        self.draft: Shard | None = None

    def for_draft(self) -> "Shard":
        """One that cuts the model's own `q4` draft in the same way."""
        self.draft = copy(self)
        return self.draft

    def cut(self, model: Model) -> Model:
        return model

    def buffer_bytes(self, model: Model, tokens: int) -> int:
        """What it needs beside the pool, for steps of so many tokens."""
        return 0

    def staged_bytes(self, model: Model, tokens: int) -> int:
        """What it needs in RAM besides, if a GPU's activations have to pass through there."""
        return 0

    def runner(self, *arguments: Any) -> Runner:
        return Runner(*arguments)

    def save(self) -> None:
        """Whatever it has learnt for the next run."""
