"""What the runtime sees of a model, and how a family declares its weights."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from outsize.formats.layouts import BF16, Format
from outsize.memory.kv import KVCache
from outsize.memory.pin_order import PinOrder
from outsize.memory.stack import Stack
from outsize.memory.weight import Role, Weight
from outsize.ops.batch import ONE_TOKEN, Batch
from outsize.ops.interface import Ops
from outsize.ops.layers import LayerNorm, Linear, MoE, Norm
from outsize.ops.lookup import Table, token_rows
from outsize.ops.tracing import Trace
from outsize.system.collecting import without_collecting

MakeWeight = Callable[[str, tuple[int, ...], Role], Weight]
Mlp = Callable[[Ops, Tensor], Tensor]


class Weights:
    """A model's weights, as its family declares them. Matrices are read in the order of that, so
    it should be the order in which a pass uses them."""

    def __init__(self, make: MakeWeight) -> None:
        self._make = make
        self.declared: list[Weight] = []
        self.stacks: dict[str, Stack] = {}
        self.alternatives: dict[str, Stack] = {}
        self.moe_layers: list[MoE] = []
        self.frozen: list[Weight] = []

    @contextmanager
    def freezing(self) -> Iterator[None]:
        """For declaring weights that no gradient reaches, such as an indexer's."""
        first = len(self.declared)
        yield
        self.frozen += self.declared[first:]

    def declare(self, name: str, role: Role, *shape: int) -> Weight:
        self.declared.append(weight := self._make(name, shape, role))
        return weight

    @contextmanager
    def looped(self, passes: int) -> Iterator[None]:
        """For weights that are used so many times. A loop is a run of them."""
        first = len(self.declared)
        yield
        for weight in self.declared[first:]:
            weight.uses = passes

    def linear(
        self, name: str, rows: int, columns: int, bias: bool = False, role: Role = Role.PROJECTION
    ) -> Linear:
        return Linear(
            self.declare(f"{name}.weight", role, rows, columns),
            self.declare(f"{name}.bias", Role.VECTOR, rows) if bias else None,
        )

    def experts(
        self, name: str, count: int, shapes: Mapping[str, tuple[int, int]], bias: bool
    ) -> list[list[Linear]]:
        """For each of the matrices in `shapes`, that of every expert."""
        make, declared, role = self._make, self.declared, Role.EXPERT
        layers, shift = [], None
        for expert in range(count):
            for matrix, shape in shapes.items():
                declared.append(weight := make(f"{name}.{expert}.{matrix}.weight", shape, role))
                if bias:
                    shift = self.declare(f"{name}.{expert}.{matrix}.bias", Role.VECTOR, shape[0])
                layers.append(Linear(weight, shift))
        return [layers[first :: len(shapes)] for first in range(len(shapes))]

    def stack(
        self,
        name: str,
        count: int,
        parts: Sequence[Weight],
        runs: Sequence[int] = (),
        transposed: bool = False,
    ) -> None:
        """Says that checkpoints hold `parts` as one tensor of `count` matrices or vectors."""
        self.stacks[name] = Stack.of(count, parts, runs, transposed)

    def table(
        self,
        name: str,
        rows: int,
        columns: int,
        rows_of: Callable[[Batch], np.ndarray] = token_rows,
    ) -> Table:
        """One that stays on the drive."""
        return Table([self.declare(f"{name}.weight", Role.TABLE, rows, columns)], columns, rows_of)

    def integer_table(self, name: str, rows: int, columns: int) -> Table:
        """A small one, with a row for each token. It is held as floats, and never trained."""
        vector = self.declare(name, Role.VECTOR, rows * columns)
        self.stacks[name] = Stack((rows, columns), [vector], integer=True)
        return Table([vector], columns)

    def norm(self, name: str, width: int, epsilon: float, shift: float = 0) -> Norm:
        gain = self.declare(f"{name}.weight", Role.VECTOR, width)
        if shift:
            self.stacks[gain.name] = Stack(gain.shape, [gain], shift=shift)
        return Norm(gain, epsilon)

    def buffer(self, name: str, size: int) -> Weight:
        """A vector that is never trained."""
        vector = self.declare(name, Role.VECTOR, size)
        self.stacks[name] = Stack(vector.shape, [vector], frozen=True)
        return vector

    def layer_norm(self, name: str, width: int, epsilon: float) -> LayerNorm:
        norm = self.norm(name, width, epsilon)
        return LayerNorm(norm, self.declare(f"{name}.bias", Role.VECTOR, width))


class Mixer(Protocol):
    """What tokens exchange through. Its result is yet to be projected by `output`."""

    output: Linear

    @property
    def caches(self) -> Sequence[KVCache]: ...

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, /) -> Tensor: ...


class Block(Protocol):
    """One layer of a model."""

    @property
    def caches(self) -> Sequence[KVCache]: ...

    def __call__(self, ops: Ops, hidden: Tensor, batch: Batch, /) -> Tensor: ...


@runtime_checkable
class Halved(Protocol):
    """A block that is `mix`, which fills its caches, then `feed`, which sees each token alone."""

    def mix(self, ops: Ops, hidden: Tensor, batch: Batch, /) -> Tensor: ...

    def feed(self, ops: Ops, hidden: Tensor, /) -> Tensor: ...


class Sizing(NamedTuple):
    """What one token takes in each part of a model."""

    embedding: Trace
    blocks: Sequence[Trace]
    head: Trace


@dataclass(frozen=True, eq=False)
class Model:
    """A model's structure, without values. Planners ask much about it, so the answers are kept."""

    embed: Callable[[Ops, Batch], Tensor]
    blocks: Sequence[Block]
    head: Callable[[Ops, Tensor], Tensor]  # From hidden states to logits.
    weights: Sequence[Weight]
    tied: dict[str, str]  # Other names that a checkpoint may hold a weight under.
    hidden_size: int
    vocab_size: int
    context: int
    stacks: Mapping[str, Stack]
    moe_layers: Sequence[MoE]
    alternatives: Mapping[str, Stack]  # Tensors that a checkpoint may hold in place of others.
    # The rows that pass from block to block may be wider than an embedding, as with several
    # residual streams. `expand` makes them from the embeddings, and `head` takes them.
    residual_size: int
    expand: Callable[[Ops, Tensor, Batch], Tensor]
    # The two halves of `head`, which a draft layer uses apart: to an embedding's width, and on.
    collapse: Callable[[Ops, Tensor], Tensor]
    unembed: Callable[[Ops, Tensor], Tensor]
    # Training leaves these as they are, and gives them no adapter.
    frozen: Sequence[Weight] = field(default=(), kw_only=True)
    # If not, `head` gives a classifier's logits, or only what `collapse` does.
    generates: bool = field(default=True, kw_only=True)
    bidirectional: bool = field(default=False, kw_only=True)  # Then a sequence takes one step.
    _divisions: dict[frozenset[str], tuple["Model", "Model"]] = field(
        default_factory=dict, init=False
    )

    @property
    def caches(self) -> list[KVCache]:
        """Those of all blocks, in their order of first use."""
        return list(dict.fromkeys(cache for block in self.blocks for cache in block.caches))

    @property
    def buffers(self) -> list[Weight]:
        """The weights that gradients do not change."""
        own = [part for x in self.stacks.values() if x.integer or x.frozen for part in x.parts]
        groups = filter(None, (moe.groups for moe in self.moe_layers))
        return [each.offsets for each in groups if each.offsets] + own

    @cached_property
    def tables(self) -> list[Table]:
        """Those that a pass looks rows up in. A pipeline's later stages lack the embedding's."""
        used = [t for trace in (self.sizing.embedding, *self.sizing.blocks) for t in trace.tables]
        own = set(self.weights) if used else set()
        return [table for table in dict.fromkeys(used) if table.weights[0] in own]

    @cached_property
    def kinds(self) -> list[tuple[Weight, int]]:
        """A weight of each role, format and size, and how many the model has like it."""
        with without_collecting():
            keys = [(w.role, w.format.name, w.shape, w.size, w.uses) for w in self.weights]
        examples = dict(zip(keys, self.weights, strict=True))
        return [(examples[key], count) for key, count in Counter(keys).items()]

    @cached_property
    def main_format(self) -> Format:
        """That of most of the weights that a token is multiplied by."""
        sizes = Counter[Format]()
        for weight, count in self.kinds:
            sizes[weight.format] += round(count * weight.size * self.use(weight))
        return max(sizes, key=sizes.__getitem__, default=BF16)

    @cached_property
    def pins(self) -> PinOrder:
        return PinOrder(self.weights)

    @cached_property
    def whole_pins(self) -> PinOrder:
        return PinOrder(self.weights, whole=True)

    @cached_property
    def pins_with_head(self) -> PinOrder:
        return PinOrder(self.weights, pins_head=True)

    @cached_property
    def sizing(self) -> Sizing:
        sizing = Sizing(Trace(), [Trace() for _ in self.blocks], head := Trace())
        hidden = self.expand(sizing.embedding, self.embed(sizing.embedding, ONE_TOKEN), ONE_TOKEN)
        for block, ops in zip(self.blocks, sizing.blocks, strict=True):
            block(ops, hidden, ONE_TOKEN)
        head.log_softmax(self.head(head, head.take(*hidden.shape)))
        return sizing

    @cached_property
    def turns(self) -> list[int]:
        """For each block, how many earlier ones have used its weights, as in a loop."""
        if all(weight.uses == 1 for weight, _ in self.kinds):
            return [0] * len(self.blocks)
        seen, found = Counter[Weight](), []
        for trace in self.sizing.blocks:
            found.append(max(map(seen.__getitem__, trace.weights), default=0))
            seen.update(trace.weights.keys())
        return found

    def divide(self, names: frozenset[str]) -> tuple["Model", "Model"]:
        """For planning: the same without the weights of those names, and with only them."""
        if names not in self._divisions:
            first, second = (
                replace(self, weights=[w for w in self.weights if (w.name in names) == named])
                for named in (False, True)
            )
            vars(first)["sizing"] = vars(second)["sizing"] = self.sizing
            self._divisions[names] = first, second
        return self._divisions[names]

    def total(self, measure: Callable[[Weight], int]) -> int:
        """The sum over all weights of what depends only on their kind."""
        return sum(count * measure(weight) for weight, count in self.kinds)

    def total_held(self, measure: Callable[[Weight], int]) -> int:
        """The same, without the tables that stay on the drive."""
        return sum(n * measure(weight) for weight, n in self.kinds if weight.role is not Role.TABLE)

    def use(self, weight: Weight) -> float:
        """The share of tokens that it multiplies."""
        if weight.role is Role.EXPERT:
            return self.moe_layers[0].top_k / len(self.moe_layers[0].gates)
        return float(weight.role in (Role.PROJECTION, Role.LATENT, Role.HEAD, Role.ROUTER))

    def stored(self) -> dict[str, Stack]:
        """Every tensor of a checkpoint, with the weights that it is made of."""
        stacked = {part for stack in self.stacks.values() for part in stack.parts}
        alone = {w.name: Stack(w.shape, [w]) for w in self.weights if w not in stacked}
        return alone | dict(self.stacks)
