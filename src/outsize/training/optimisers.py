"""The optimisers: what each keeps for a slab of weights, and how it updates that slab."""

from collections.abc import Sequence
from typing import NamedTuple

from outsize import _native
from outsize.formats.layouts import F32
from outsize.memory.weight import Role, Slab, Weight
from outsize.options.training import Settings


class Update(NamedTuple):
    """One step's update, which each slab takes when it is next read."""

    rule: _native.AdamRule
    number: int  # From 1.


class AdamW:
    """AdamW (Loshchilov and Hutter, 2019), with both moments in fp32."""

    def state_sizes(self, weight: Weight, slab: Slab) -> Sequence[int]:
        """The bytes of each partition of a slab's state, which starts as zeros."""
        return slab.size, slab.size

    def apply(
        self,
        cpu: _native.Cpu,
        update: Update,
        weight: Weight,
        slab: Slab,
        centre: float,
        addresses: Sequence[int],
    ) -> None:
        """`addresses` are of the values, the gradient and the state. Decay is towards `centre`."""
        values, gradient, first, second = addresses
        cpu.adamw(update.rule, centre, values, gradient, first, second, floats(weight, slab))


def make_optimiser(settings: Settings) -> AdamW:
    return AdamW()


def floats(weight: Weight, slab: Slab) -> int:
    """Those of a slab, without the bytes that pad it for direct I/O."""
    vector = weight.role is Role.VECTOR
    return slab.rows if vector else F32.matrix_bytes(slab.rows, weight.shape[1]) // 4
