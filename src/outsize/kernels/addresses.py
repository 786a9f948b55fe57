"""Tensors and states, as the native kernels take them."""

from collections.abc import Sequence

from torch import Tensor

from outsize.kernels.types import States


def address_of(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def addresses_of(buffers: Sequence[Tensor]) -> list[int]:
    return [x.data_ptr() for x in buffers]


def sequences_of(states: States) -> Sequence[int]:
    """What `Sequences` in csrc/bindings/sequences.h is made from."""
    places = states.places
    tables = addresses_of([places.positions, places.table_starts])
    return places.bounds[-1], *tables, states.pages and address_of(places.page_table), *states[2:]
