"""The optimisers: what each keeps for a slab of weights, and how it updates that slab."""

from collections.abc import Container, Sequence
from functools import cached_property
from typing import NamedTuple

from outsize import _native
from outsize._native import GROUP_COLUMNS, PANEL_ROWS, Projection
from outsize.formats.layouts import F32
from outsize.memory import weight as slabs
from outsize.memory.arena import Arena, footprint
from outsize.memory.factors import ExpertBlock
from outsize.memory.swap_files import Partition
from outsize.memory.weight import ALIGNMENT, Role, Slab, Weight
from outsize.options.training import Settings
from outsize.planning.training_plan import OPTIMISER, StateGroup
from outsize.system.sizes import round_up

SMALL_VALUES = 4096  # A matrix with fewer keeps its moments in fp32.
SIDE_PER_RANK = 4  # At least. A projection's state is then always less than 8-bit moments.


class Update(NamedTuple):
    """One step's update, which each slab takes when it is next read."""

    rule: _native.AdamRule
    number: int  # From 1.


class AdamW:
    """AdamW (Loshchilov and Hutter, 2019), with both moments in fp32. The others extend it, and
    leave to it the slabs that they do not suit."""

    workspace_bytes = 0  # The memory that it needs beside the state.

    def state_sizes(self, weight: Weight, slab: Slab) -> Sequence[int]:
        """The bytes of each partition of a slab's state, which starts as zeros. There are two at
        most, and none is larger than the slab, since the rings and queues are sized for that."""
        return slab.size, slab.size

    def projection(self, weight: Weight, slab: Slab) -> Projection | None:
        """If there is one, the slab's last partition is its projector, which seldom changes."""
        return None

    def groups(
        self, state: Sequence[Partition], projectors: Container[Partition]
    ) -> list[StateGroup]:
        """Those partitions, by how often a step uses them."""
        moments = [each for each in state if each not in projectors]
        lasting = [each for each in state if each in projectors]
        return [
            StateGroup(OPTIMISER, moments, updated=True, workspace=self.workspace_bytes),
            StateGroup(OPTIMISER, lasting, reads_per_step=1),
        ]

    def apply(
        self,
        cpu: _native.Cpu,
        update: Update,
        weight: Weight,
        slab: Slab,
        centre: float,
        addresses: Sequence[int],
    ) -> bool:
        """`addresses` are of the values, the gradient and the state. A vector decays towards
        `centre`. It may overwrite the gradient, and gives whether a projector has changed."""
        values, gradient, first, second = addresses
        cpu.adamw(update.rule, centre, values, gradient, first, second, floats(weight, slab))
        return False


class AdamW8bit(AdamW):
    """AdamW with block-wise 8-bit moments (Dettmers et al., 2022), both in one partition."""

    def state_sizes(self, weight: Weight, slab: Slab) -> Sequence[int]:
        if _is_small(weight):
            return super().state_sizes(weight, slab)
        return _aligned(_native.moment_bytes(*_panels(weight, slab)))

    def apply(
        self,
        cpu: _native.Cpu,
        update: Update,
        weight: Weight,
        slab: Slab,
        centre: float,
        addresses: Sequence[int],
    ) -> bool:
        if _is_small(weight):
            return super().apply(cpu, update, weight, slab, centre, addresses)
        values, gradient, moments = addresses
        if spare := -floats(weight, slab) % PANEL_ROWS:  # Or stray bytes would set its scales.
            cpu.copy(gradient + 4 * floats(weight, slab), 0, 4 * spare)
        cpu.adamw8bit(update.rule, update.number, values, gradient, moments, *_panels(weight, slab))
        return False


class GaLore(AdamW8bit):
    """GaLore (Zhao et al., 2024): 8-bit moments of a low-rank projection of the gradient.

    Each slab has a projector of its own, since a whole weight may not fit in memory. Only linear
    layers and experts are projected: a row of an embedding, head or router learns on its own.
    """

    def __init__(self, rank: int, update_steps: int) -> None:
        self._rank, self._update_steps = rank, update_steps
        self.workspace_bytes = footprint(slabs.SLAB_BYTES // SIDE_PER_RANK)

    def state_sizes(self, weight: Weight, slab: Slab) -> Sequence[int]:
        if shape := self.projection(weight, slab):
            return _aligned(shape.moment_bytes, shape.projector_bytes)
        return super().state_sizes(weight, slab)

    def projection(self, weight: Weight, slab: Slab) -> Projection | None:
        if weight.role not in (Role.PROJECTION, Role.EXPERT) or _is_small(weight):
            return None
        rows, columns = slab.rows, weight.shape[1]
        rank = min(self._rank, min(rows, columns) // SIDE_PER_RANK)
        return Projection(rows, columns, rank) if rank else None

    def apply(
        self,
        cpu: _native.Cpu,
        update: Update,
        weight: Weight,
        slab: Slab,
        centre: float,
        addresses: Sequence[int],
    ) -> bool:
        if not (shape := self.projection(weight, slab)):
            return super().apply(cpu, update, weight, slab, centre, addresses)
        values, gradient, moments, projector = addresses
        return cpu.galore(
            update.rule, shape, update.number, self._update_steps,
            values, gradient, moments, projector, self._workspace.address,
        )  # fmt: skip

    @cached_property
    def _workspace(self) -> Arena:
        return Arena(self.workspace_bytes)


def make_optimiser(settings: Settings) -> AdamW:
    if settings.galore_rank and settings.galore_update_steps:  # Only GaLore has these.
        return GaLore(settings.galore_rank, settings.galore_update_steps)
    return AdamW8bit() if settings.optimizer == "adamw8bit" else AdamW()


def floats(weight: Weight, slab: Slab) -> int:
    """Those of a slab, without the bytes that pad it for direct I/O."""
    vector = weight.role is Role.VECTOR
    return slab.rows if vector else F32.matrix_bytes(slab.rows, weight.shape[1]) // 4


def _is_small(weight: Weight) -> bool:
    """Gains and biases all are, whatever their length."""
    is_matrix = weight.role is not Role.VECTOR or isinstance(weight, ExpertBlock)
    return not is_matrix or weight.parameters < SMALL_VALUES


def _panels(weight: Weight, slab: Slab) -> tuple[int, int]:
    """A slab's panels, and the columns of each with their padding. A vector counts as one panel."""
    sixteens = -(-slab.rows // PANEL_ROWS)
    if weight.role is Role.VECTOR:
        return 1, sixteens
    return sixteens, round_up(weight.shape[1], GROUP_COLUMNS)


def _aligned(*sizes: int) -> list[int]:
    return [round_up(size, ALIGNMENT) for size in sizes]
