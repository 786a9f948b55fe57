"""What a device provides. Activations are fp32 tensors in its memory, and weights are addresses."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from outsize._native import Gating, Routing
from outsize.formats.layouts import Format
from outsize.memory.kv import KVCache
from outsize.memory.space import Mark

VALUE_BLOCK = 128  # Attention keeps a softmax's two sums for each this many columns of a value.


class Matrix(NamedTuple):
    """Consecutive slabs, `rows` in all. It is never compressed."""

    format: Format
    rows: int
    columns: int
    slab_rows: int
    slabs: Sequence[int]
    bias: int = 0


class Group(NamedTuple):
    """An expert's matrix, and its range of grouped rows."""

    matrix: Matrix
    start: int
    end: int


@dataclass(eq=False)
class Places:
    """Where some tokens lie, as in a `Batch`. With no table, their pages lie end to end."""

    positions: np.ndarray
    table_starts: np.ndarray
    page_table: np.ndarray | None


class Pages(NamedTuple):
    """One layer's part of the pages of the positions from `start` to `until`."""

    cache: KVCache
    format: Format
    address: int
    stride: int
    start: int
    until: int


class Kernels(Protocol):
    """Each call is queued on the present stream. ops/interface.py says what they mean."""

    def expand(self, source: int, size: int, out: int, rows: int, columns: int) -> None:
        """From a compressed slab to one in bf16."""

    def rotate(self, x: Tensor, out: Tensor) -> None:
        """Prepares `x` for quantised weights. The rows of `out` are padded to whole groups."""

    def matmul(self, x: Tensor, matrix: Matrix, out: Tensor, scale: float = 0) -> None:
        """With a `scale`, adds that many times the product to `out`, whose rows may lie apart."""

    def grouped_matmul(
        self, x: Tensor, routing: Routing | None, groups: Sequence[Group], out: Tensor
    ) -> None:
        """With a `routing`, the rows of `x` are in token order."""

    def per_head(
        self, slab: Matrix, first_row: int, narrow: Tensor, wide: Tensor, transposed: bool
    ) -> None:
        """One slab's share, as in csrc/heads.h. Slabs come in order."""

    def embed(self, format: Format, lookups: np.ndarray, out: Tensor) -> None:
        """Each lookup is a slab's address, a row of that, and the row of `out` that gets it."""

    def rms_norm(self, x: Tensor, gain: int, epsilon: float, out: Tensor) -> None: ...

    def rope(self, x: Tensor, table: Tensor, out: Tensor) -> None: ...

    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating, out: Tensor) -> None: ...

    def add_scaled(self, x: Tensor | None, y: Tensor, factor: float, out: Tensor) -> None:
        """The rows of `y` and of `out` may lie apart."""

    def combine(self, grouped: Tensor, routing: Routing, weights: Tensor, out: Tensor) -> None: ...

    def log_softmax(self, x: Tensor, out: Tensor) -> None: ...

    def attention(
        self, buffers: Sequence[Tensor], pages: Pages, places: Places, scale: float, sinks: int
    ) -> None:
        """`buffers` are q, k, v, the result and the softmax's sums. A query that lies beyond
        `pages.until` leaves its sums in the last two, and the next call carries on from them."""


class Stream(Protocol):
    """Its work runs in order, beside that of other streams."""

    def copy(self, destination: int, source: int, size: int) -> None:
        """Between the device's memory and pinned RAM."""

    def mark(self) -> Mark: ...

    def wait_for(self, mark: Mark) -> None:
        """Holds back the stream's later work, but not the caller."""

    def present(self) -> AbstractContextManager[object]:
        """Sends this thread's kernels here, rather than to the device's `compute`."""


class Device(Protocol):
    name: str

    @property
    def compute(self) -> Stream: ...

    @property
    def uploads(self) -> Stream: ...

    @property
    def downloads(self) -> Stream: ...

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> Tensor:
        """Bytes, which are freed when the tensor is dropped."""

    def free(self, memory: Tensor) -> None:
        """The same at once, whatever views there are."""

    def view(self, address: int, size: int) -> Tensor:
        """Of bytes that are allocated or pinned."""

    def put(self, values: np.ndarray) -> Tensor:
        """A copy of a small array, for the kernels on `compute`."""

    def pinned(self, memory: Tensor) -> AbstractContextManager[object]:
        """Lets streams copy to and from some RAM."""

    def kernels(self) -> Kernels: ...

    def reference_kernels(self) -> Kernels: ...

    def trim(self) -> None:
        """Hands freed memory back to the system."""
