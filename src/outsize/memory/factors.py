"""Handles to the factors of LoRA adapters, which are leased and trained like any other weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from outsize._native import PANEL_ROWS
from outsize.formats.layouts import F32
from outsize.memory.weight import Role, Weight
from outsize.system.collecting import without_collecting
from outsize.system.sizes import round_up

PEFT_PREFIX = "base_model.model."
HEAD_MODULE = "lm_head"


class Factors(NamedTuple):
    """A linear layer's update, scale * up @ down. Each is one slab, and has PEFT's name."""

    down: Weight
    up: Weight
    scale: float

    @classmethod
    def of(cls, weight: Weight, rank: int, scale: float) -> "Factors":
        def matrix(letter: str, rows: int, columns: int) -> Weight:
            name = f"{PEFT_PREFIX}{module_of(weight)}.lora_{letter}.weight"
            whole = round_up(rows, PANEL_ROWS)
            return Weight(name, (rows, columns), Role.PROJECTION, F32, whole, uses=weight.uses)

        rows, columns = weight.shape
        return cls(matrix("A", rank, columns), matrix("B", rows, rank), scale)

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def module(self) -> str:
        return self.down.name.removeprefix(PEFT_PREFIX).removesuffix(".lora_A.weight")

    @property
    def weights(self) -> Sequence[Weight]:
        return self.down, self.up


class ExpertMatrices(NamedTuple):
    """What PEFT adapts as one parameter: a layer's gates and ups, which share an A, or downs."""

    module: str  # Like model.layers.0.mlp.experts.gate_up_proj.
    kinds: Sequence[Sequence[Weight]]  # For each of the one or two matrices, every expert's.

    @property
    def first(self) -> Weight:
        """The one that stands for them all."""
        return self.kinds[0][0]

    @property
    def are_downs(self) -> bool:
        return self.module.endswith(".down_proj")


@dataclass(eq=False, slots=True)
class ExpertBlock(Weight):
    """One expert's factors, as a vector of plain floats: A, and then each matrix's B, transposed.
    Laid out as matrices are, those of rank 4 would be padded to six times their size."""

    rank: int = 0
    columns: int = 0

    def split(self, values: np.ndarray, matrices: int) -> tuple[np.ndarray, np.ndarray]:
        """Views of A as [rank, columns], and of the Bs as [matrices, rank, rows]. There may be
        further axes before."""
        cut, others = self.rank * self.columns, values.shape[:-1]
        down = values[..., :cut].reshape(*others, self.rank, self.columns)
        return down, values[..., cut : self.shape[0]].reshape(*others, matrices, self.rank, -1)


@dataclass(frozen=True, eq=False)
class ExpertFactors:
    """The updates of some `matrices`, with a block for each expert."""

    matrices: ExpertMatrices
    weights: Sequence[ExpertBlock]
    rank: int
    scale: float

    @classmethod
    def of(cls, matrices: ExpertMatrices, rank: int, scale: float) -> "ExpertFactors":
        (rows, columns), uses = matrices.first.shape, matrices.first.uses
        floats = rank * (columns + len(matrices.kinds) * rows)
        layer, _, parameter = matrices.module.rpartition(".")
        names = (f"{layer}.{n}.{parameter}.lora" for n in range(len(matrices.kinds[0])))
        with without_collecting():
            blocks = [
                ExpertBlock(
                    name, (floats,), Role.VECTOR, F32, floats, uses=uses, rank=rank, columns=columns
                )
                for name in names
            ]
        return cls(matrices, blocks, rank, scale)

    @property
    def module(self) -> str:
        return self.matrices.module

    @property
    def size(self) -> int:
        return len(self.weights) * self.weights[0].size


# All of an adapter's, by the name of the weight. For experts, that of `ExpertMatrices.first`.
AdapterFactors = Mapping[str, Factors | ExpertFactors]


def weights_of(factors: AdapterFactors) -> list[Weight]:
    return [weight for each in factors.values() for weight in each.weights]


def copy_of(factors: AdapterFactors) -> AdapterFactors:
    """Other handles, under the same names."""
    return {
        name: Factors(replace(each.down), replace(each.up), each.scale)
        if isinstance(each, Factors)
        else ExpertFactors.of(each.matrices, each.rank, each.scale)
        for name, each in factors.items()
    }


def module_of(weight: Weight) -> str:
    """The head has its own name, even if it is tied to the embedding."""
    return HEAD_MODULE if weight.role is Role.HEAD else weight.name.removesuffix(".weight")


def expert_matrices(weights: Sequence[Weight]) -> Iterator[ExpertMatrices]:
    """Those of every layer. A model declares its experts in order, each with its `down` last."""
    layers: dict[str, dict[str, list[Weight]]] = {}
    for weight in weights:
        if weight.role is Role.EXPERT:
            layer, _, kind, _ = weight.name.rsplit(".", 3)
            layers.setdefault(layer, {}).setdefault(kind, []).append(weight)
    for layer, kinds in layers.items():
        *inputs, downs = kinds.values()
        yield ExpertMatrices(f"{layer}.{'gate_up' if len(inputs) == 2 else 'up'}_proj", inputs)
        yield ExpertMatrices(f"{layer}.down_proj", [downs])
