"""Saved activations on their way down a tier, and back."""

from functools import cache

from torch import Tensor

from outsize.kernels.interface import Kernels
from outsize.memory import weight
from outsize.memory.heap import Heap
from outsize.memory.swap_files import Partition, Storage
from outsize.ops.autograd import Saved
from outsize.system.sizes import round_up
from outsize.training.model_state import ModelState


class ActivationOffload:
    """One pass's offloaded activations. They follow the gradients in the scratch file."""

    def __init__(self, state: ModelState, heap: Heap, kernels: Kernels) -> None:
        self.tensors = self.size = 0  # The size is without the padding of each.
        self._tier, self._heap, self._kernels = state.device, heap, kernels
        self._end = state.layout.ends[Storage.SCRATCH]
        self._unread: dict[Partition, None] = {}

    def save(self, x: Tensor) -> Saved:
        tier, (rows, columns), parts = self._tier, x.shape, []
        self.tensors, self.size = self.tensors + 1, self.size + x.nbytes
        for offset in range(0, x.nbytes, weight.SLAB_BYTES):
            size = min(weight.SLAB_BYTES, x.nbytes - offset)
            partition = Partition(Storage.SCRATCH, self._end, round_up(size, weight.ALIGNMENT))
            self._kernels.copy(tier.hold(partition), x.data_ptr() + offset, size)
            tier.release(partition, dirty=True)
            self._end += partition.size
            self._unread[partition] = None
            parts.append((partition, offset, size))

        @cache
        def restore() -> Tensor:
            out = self._heap.take(rows, columns)
            for partition, offset, size in parts:
                self._kernels.copy(out.data_ptr() + offset, tier.hold(partition), size)
                tier.release(partition, spent=True)
                del self._unread[partition]
            return out

        return restore

    def close(self) -> None:
        """Spends any that the backward pass did not read. Merely to discard one would pull it from
        under the ring, which may be reading ahead to the next pass's use of its place."""
        for partition in self._unread:
            self._tier.hold(partition)
            self._tier.release(partition, spent=True)
        self._unread.clear()
