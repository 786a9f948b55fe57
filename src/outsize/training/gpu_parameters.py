"""Weights and gradients for one step on a GPU. The state stays in RAM, where the CPU updates it."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

from outsize.gpu.window import Window, WindowRoom
from outsize.memory.heap import Heap
from outsize.memory.kv import KVPages
from outsize.memory.pager import Fate, Paging
from outsize.memory.pieces import Piece
from outsize.memory.weight import Slab, Weight
from outsize.ops.gpu_backward import GpuBackward
from outsize.ops.gpu_experts import Gpu
from outsize.ops.training_store import GradientSlab, Mover
from outsize.runtime.backends import GpuBackend
from outsize.training.layout import Layout
from outsize.training.optimiser import OptimiserUpdate
from outsize.training.parameters import Parameters


class GpuParameters(Parameters):
    """A gradient that does not stay on the GPU goes there and back in each pass, so that it is
    one chain of sums at any budget."""

    adds_in_ram = False

    def __init__(
        self,
        layout: Layout,
        pager: Paging,
        gpu: Gpu,
        workspace: Heap,
        kv: KVPages,
        update: OptimiserUpdate | None,
        room: WindowRoom,
    ) -> None:
        self._gpu, self._window = gpu, Window(gpu.device, room)
        self._begun: set[Piece] = set()  # Gradients that were added to.
        self._away: dict[Piece, Slab] = {}  # Those that are newer on the GPU than in RAM.
        room.filled.difference_update(
            layout.values[slab] for slab in (update.stale if update else ())
        )
        super().__init__(layout, pager, gpu.cpu, workspace, kv, update)

    @property
    def mover(self) -> Mover:
        return self._gpu.kernels

    @cached_property
    def backend(self) -> GpuBackend:
        return GpuBackend(self._gpu, None, dynamic=False, replays=False)

    def backward(self, bounds: Sequence[int], starts: Sequence[int]) -> GpuBackward:
        return GpuBackward(self._gpu, self.store, bounds, starts)

    def lease_out_of_turn(self, slabs: Sequence[Slab]) -> Iterator[int]:
        for slab in slabs:
            piece = self.layout.values[slab]
            yield self._window.hold(piece, partial(self._fill_values, slab))
            self._window.release(piece)

    def vector(self, weight: Weight) -> int:
        return self._window.room.places[self.layout.values[weight.slabs[0]]]

    def gradients(self, slabs: Sequence[Slab], lookup: bool = False) -> Iterator[GradientSlab]:
        window = self._window
        for slab in slabs:
            piece = self._gradient_piece(slab, lookup)
            fresh, stays = piece not in self._begun, piece in window.room.places
            fill = None if fresh or stays else partial(self._fill, piece)
            yield GradientSlab(slab, window.hold(piece, fill), fresh)
            self._begun.add(piece)
            if stays and (not self.last_pass or slab in self.layout.summed_by_chunk):
                self._away[piece] = slab
            else:
                self._away.pop(piece, None)
                window.release(piece, partial(self._take_gradient, slab, piece, self.last_pass))

    def put_away(self, piece: Piece, address: int, size: int) -> None:
        self.mover.copy(self._window.hold(piece, None), address, size)
        self._window.release(piece, partial(self._take, piece))

    def bring_back(self, piece: Piece, address: int, size: int) -> None:
        self.mover.copy(address, self._window.hold(piece, partial(self._fill, piece)), size)
        self._window.release(piece)

    def abandon(self, pieces: Sequence[Piece]) -> None:
        self._window.await_landing(pieces)
        super().abandon(pieces)

    def complete_gradients(self) -> None:
        for piece, slab in self._away.items():
            self._window.release(piece, partial(self._take_gradient, slab, piece, True))
        self._window.drain()
        super().complete_gradients()

    def _at_rest(self, slab: Slab) -> int | None:
        room, piece = self._window.room, self.layout.values[slab]
        return room.places[piece] if piece in room.filled else None

    def _fill_values(self, slab: Slab, staging: int) -> None:
        for address in self._lease_in_ram([slab]):
            self.cpu.copy(staging, address, slab.size)

    def _fill(self, piece: Piece, staging: int) -> None:
        self.cpu.copy(staging, self.pager.hold(piece), piece.size)
        self.pager.release(piece, Fate.SPENT)

    def _take(self, piece: Piece, staging: int) -> None:
        super().put_away(piece, staging, piece.size)

    def _take_gradient(self, slab: Slab, piece: Piece, whole: bool, staging: int) -> None:
        self._take(piece, staging)
        self._note_gradient(slab, piece, staging if whole else None)
