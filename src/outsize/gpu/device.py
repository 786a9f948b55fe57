"""A device: its memory, its streams, and its way to other ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import numpy as np
from torch import Tensor

from outsize.gpu.triton.tuning import Tiles
from outsize.kernels.interface import Kernels
from outsize.memory.space import Mark
from outsize.ranks.group import Route

NUMERICS = "gpu 5"  # Change it with any bit of the arithmetic: KV pages on disk depend on it.
_Result = TypeVar("_Result")


class Stream(Protocol):
    """A queue of a GPU's work, which runs in order, beside that of other streams."""

    def copy(self, destination: int, source: int, size: int) -> None:
        """Between the device's memory and pinned RAM."""

    def mark(self) -> Mark: ...

    def wait_for(self, mark: Mark) -> None:
        """Holds back the stream's later work, but not the caller."""

    def present(self) -> AbstractContextManager[object]:
        """Sends this thread's kernels here, rather than to the device's `compute`."""


class Device(Protocol):
    """A GPU, real or simulated."""

    name: str
    is_coherent: bool  # Whether kernels can read pinned RAM in place, beside a memory of its own.
    direct_name: str | None  # Its own in all the world, if it can `connect`.

    @property
    def compute(self) -> Stream: ...

    @property
    def uploads(self) -> Stream: ...

    @property
    def downloads(self) -> Stream: ...

    def stream(self) -> Stream:
        """Another, for arithmetic."""

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> Tensor:
        """Bytes, which are freed when the tensor is dropped."""

    def free(self, memory: Tensor) -> None:
        """The same at once, whatever views there are."""

    def view(self, address: int, size: int) -> Tensor:
        """Of bytes that are allocated or pinned."""

    def put(self, values: np.ndarray) -> Tensor:
        """A copy of a small array, for the kernels on the present stream."""

    def put_into(self, out: Tensor, values: np.ndarray) -> None:
        """The same, over the start of an earlier copy."""

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        """Runs `work`, and gives what replays its kernels. It must have run before, and may neither
        `put` nor wait, except `between_graphs`."""

    def between_graphs(self, work: Callable[[], _Result]) -> _Result:
        """Runs `work`. If this thread is recording, every replay will call it again."""

    def pinned(self, memory: Tensor) -> AbstractContextManager[object]:
        """Lets streams copy to and from some RAM."""

    def kernels(self, portable: bool = False, tiles: Tiles | None = None) -> Kernels:
        """`portable` ones use IEEE operations in fp32 alone. They use `tiles`, and add
        the default of any shape that it lacks."""

    def reference_kernels(self) -> Kernels: ...

    def connect(self, keys: Any, rank: int, size: int) -> Route:
        """To the other ranks' devices. Transfers take their turn on the present stream."""

    def trim(self) -> None:
        """Hands freed memory back to the system."""
