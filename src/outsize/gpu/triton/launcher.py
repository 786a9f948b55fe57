"""What all of a GPU's kernels share on the host: launching, and tables on the device."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from outsize.formats.layouts import F16, Format
from outsize.gpu.triton import rowwise
from outsize.gpu.triton.tuning import Card
from outsize.kernels.interface import Kernels
from outsize.kernels.types import Places, Prepared, Put, Segments
from outsize.system.sizes import ceil_div

# The compiler may not fuse what it likes, or each shape of tile could round in its own way.
OPTIONS = {"enable_fp_fusion": False}
BLOCK = rowwise.BLOCK.value


class Launcher(Kernels):
    """Queues each call on the present stream. `put` copies an array to the device. `kind` is what
    matmuls round their operands to, unless weights are f16."""

    def __init__(self, put: Put, kind: str, card: Card) -> None:
        super().__init__()
        self._put, self._kind, self._card = put, kind, card
        self._stages = 1 if kind == "f32" else 2  # Tiles in fp32 take twice the shared memory.
        # The option for kernels that begin with `await_inputs`.
        self._dependent = {"launch_pdl": True} if card.capability >= 9 else {}
        # Recorded kernels rely on it.
        self._derived = WeakKeyDictionary[Places | Segments, dict[Hashable, Tensor]]()

    def launch(
        self, kernel: Any, grid: Sequence[int], *arguments: object, **constants: Any
    ) -> None:
        if all(grid):
            kernel[tuple(grid)](*addresses(arguments), **constants, **OPTIONS)

    def _kind_for(self, format: Format) -> str:
        return "f16" if format is F16 and self._kind != "f32" else self._kind

    def _form(self, also: Prepared | None) -> dict[str, Any]:
        """The constants of a kernel that may write a result's prepared form."""
        if also is None:
            return {"to_kind": None, "rotates": False}
        return {"to_kind": self._kind_for(also.format), "rotates": also.format.rotated}

    def _table_for(
        self, owner: Places | Segments, make: Callable[..., Any], *arguments: int
    ) -> Tensor:
        """Every layer of a pass shares it."""
        known = self._derived.setdefault(owner, {})
        if (key := (make, *arguments)) not in known:
            known[key] = self._put(np.array(make(owner, *arguments), np.int32))
        return known[key]


def addresses(arguments: Sequence[object]) -> list[object]:
    """Kernels take those in place of tensors, and 0 for what is absent."""
    return [x.data_ptr() if isinstance(x, Tensor) else 0 if x is None else x for x in arguments]


def are_aligned(*matrices: Tensor) -> bool:
    """Whether every row starts at a multiple of 16 bytes."""
    return all(x.data_ptr() % 16 == x.stride(0) % 4 == 0 for x in matrices)


def row_blocks(x: Tensor) -> tuple[int, int]:
    return x.shape[0], ceil_div(x.shape[1], BLOCK)
