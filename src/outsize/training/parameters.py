"""Weights and gradients for one step: what the operations lease during training."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from outsize import _native
from outsize.formats.layouts import F32
from outsize.memory.adapters import Adapter, LowRank
from outsize.memory.heap import Heap
from outsize.memory.kv import KVPages
from outsize.memory.pager import DryRun, Fate, Paging
from outsize.memory.pieces import Piece
from outsize.memory.store import Run
from outsize.memory.weight import Slab, Weight
from outsize.memory.workspace import Allocator
from outsize.ops.backward import Backward
from outsize.ops.cpu import CpuOps
from outsize.ops.cpu_backward import CpuBackward
from outsize.ops.gpu import GpuOps
from outsize.ops.interface import Linear
from outsize.ops.training_store import Factors, GradientSlab, Mover, TrainingStore
from outsize.runtime.backends import Backend, CpuBackend
from outsize.training.layout import Layout
from outsize.training.optimiser import OptimiserUpdate


class Parameters:
    """Clipping needs every gradient, so no weight can change during the backward pass. Instead the
    last step's `update` is applied slab by slab as this step reads, which hides its I/O."""

    adds_in_ram = True

    def __init__(
        self,
        layout: Layout,
        pager: Paging,
        cpu: _native.Cpu,
        workspace: Heap,
        kv: KVPages,
        update: OptimiserUpdate | None,
    ) -> None:
        self.layout, self.pager, self.cpu = layout, pager, cpu
        self.heap, self.kv = workspace, kv
        self.workspace: Allocator = workspace
        self.arrangement = None  # Leases drive the paging, so no pass can be replayed.
        self.experts = None  # A long pass uses nearly all of them, so a cache would not hit.
        self.last_pass = False  # Then a gradient is measured while it is at hand.
        self._update = update
        # A GPU's gradients come back late, in an order that only a whole rehearsal shows.
        self._skips_experts = self.adds_in_ram or not pager.streams
        self._squares: dict[Slab, float | None] = {}
        self._looked_up: dict[Slab, None] = {}
        self._runs: dict[Weight, list[Run]] = {}
        for _ in self.lease_out_of_turn(layout.always_resident):
            pass
        updates = {
            weight.name: LowRank(down.shape[0], F32, self.vector(down), self.vector(up), scale)
            for weight, (down, up, scale) in layout.factors.items()
        }
        self.adapter = Adapter(b"", 0, updates, lambda _: None) if updates else None

    @property
    def mover(self) -> Mover:
        return self.cpu

    @cached_property
    def backend(self) -> Backend:
        return CpuBackend(self.cpu)

    def ops(self, rows: int) -> CpuOps | GpuOps:
        ops = self.backend.ops(self.store, [self.adapter] * rows)
        ops.visit = self.visit
        return ops

    def backward(self, bounds: Sequence[int], starts: Sequence[int]) -> Backward:
        return CpuBackward(self.cpu, self.store, bounds, starts)

    def lease(self, weight: Weight) -> Iterable[Run]:
        if weight not in self._runs:
            addresses = [at for slab in weight.slabs if (at := self._at_rest(slab)) is not None]
            if len(addresses) < len(weight.slabs):
                leased = zip(self.lease_out_of_turn(weight.slabs), weight.slabs, strict=True)
                return (Run(slab.first_row, slab.rows, [address]) for address, slab in leased)
            self._runs[weight] = [Run(0, weight.shape[0], addresses)]
        return self._runs[weight]

    def lease_out_of_turn(self, slabs: Sequence[Slab]) -> Iterator[int]:
        return self._lease_in_ram(slabs)

    def visit(
        self, routing: _native.Routing, kinds: Sequence[Sequence[Linear]], backwards: bool = False
    ) -> Sequence[int]:
        """Only those with rows, so in a rehearsal none. An empty gradient counts as zero."""
        if not self._skips_experts:
            return range(len(kinds[0]))
        used = routing.used()

        def pieces() -> Iterator[Piece]:
            for weight in (kind[expert].weight for expert in used for kind in kinds):
                for slab in weight.slabs:
                    yield from self._leased_pieces(slab)
                if backwards and self.trains(weight):
                    yield from (self.layout.gradients[slab] for slab in weight.slabs)

        self.pager.detour(pieces())
        return used

    def vector(self, weight: Weight) -> int:
        return self.pager.resting(self.layout.values[weight.slabs[0]]) or 0

    @property
    def store(self) -> TrainingStore:
        return TrainingStore(self, self.workspace, self.kv)

    def trains(self, weight: Weight) -> bool:
        return weight.slabs[0] in self.layout.gradients

    def factors(self, weight: Weight) -> Factors | None:
        return self.layout.factors.get(weight)

    def gradients(self, slabs: Sequence[Slab], lookup: bool = False) -> Iterator[GradientSlab]:
        for slab in slabs:
            address = self.pager.hold(piece := self._gradient_piece(slab, lookup))
            yield GradientSlab(slab, address, self.pager.is_empty(piece))
            self._note_gradient(slab, piece, address if self.last_pass else None)
            self.pager.release(piece, Fate.CHANGED)

    def put_away(self, piece: Piece, address: int, size: int) -> None:
        """For a saved activation."""
        self.cpu.copy(self.pager.hold(piece), address, size)
        self.pager.release(piece, Fate.CHANGED)

    def bring_back(self, piece: Piece, address: int, size: int) -> None:
        self.cpu.copy(address, self.pager.hold(piece), size)
        self.pager.release(piece, Fate.SPENT)

    def abandon(self, pieces: Sequence[Piece]) -> None:
        self.pager.discard(pieces)

    def finish_update(self) -> None:
        stale = list(self._update.stale) if self._update else []
        for _ in self._lease_in_ram(self._experts_first(stale, self._leased_pieces)):
            pass

    def complete_gradients(self) -> None:
        """Once every pass is done."""
        layout, pager = self.layout, self.pager
        for slab in self._looked_up:
            total, part = layout.gradients[slab], layout.lookup_gradients[slab]
            address = pager.hold(total)
            self.cpu.add_scaled(address, pager.hold(part), 1, layout.counts[slab], address)
            self._squares[slab] = self._measure(slab, address)
            pager.release(total, Fate.CHANGED)
            pager.release(part, Fate.SPENT)

    def gradient_norm(self) -> float:
        pieces, pager, squares = self.layout.gradients, self.pager, self._squares
        unknown = [slab for slab, known in squares.items() if known is None]
        for slab in self._experts_first(unknown, lambda slab: [pieces[slab]]):
            squares[slab] = self._measure(slab, pager.hold(pieces[slab]))
            pager.release(pieces[slab], Fate.SAME)
        return math.sqrt(math.fsum(filter(None, squares.values())))

    def _experts_first(
        self, slabs: list[Slab], pieces: Callable[[Slab], Iterable[Piece]]
    ) -> list[Slab]:
        """Which experts are among the slabs depends on routing, so their pieces are a detour."""
        if not (self._skips_experts and (trained := self.layout.trained_experts)):
            return slabs
        experts = [] if isinstance(self.pager, DryRun) else [s for s in slabs if s in trained]
        self.pager.detour(piece for slab in experts for piece in pieces(slab))
        return experts + [slab for slab in slabs if slab not in trained]

    def _leased_pieces(self, slab: Slab) -> list[Piece]:
        """Those that a lease would hold."""
        stale = self._update and slab in self._update.stale
        return [self.layout.values[slab], *(self._update_pieces(slab) if stale else ())]

    def _update_pieces(self, slab: Slab) -> tuple[Piece, Piece, Piece]:
        layout = self.layout
        return layout.gradients[slab], layout.first_moments[slab], layout.second_moments[slab]

    def _measure(self, slab: Slab, address: int) -> float:
        return self.cpu.sum_squares(address, self.layout.counts[slab])

    def _lease_in_ram(self, slabs: Sequence[Slab]) -> Iterator[int]:
        for slab in slabs:
            piece = self.layout.values[slab]
            address = self.pager.hold(piece)
            changed = self._apply_update(slab, address)
            yield address
            self.pager.release(piece, Fate.CHANGED if changed else Fate.SAME)

    def _at_rest(self, slab: Slab) -> int | None:
        """Its address, if it needs no lease."""
        stale = self._update and slab in self._update.stale
        return None if stale else self.pager.resting(self.layout.values[slab])

    def _gradient_piece(self, slab: Slab, lookup: bool) -> Piece:
        assert not (self._update and slab in self._update.stale)
        apart = lookup and slab in self.layout.lookup_gradients
        return (self.layout.lookup_gradients if apart else self.layout.gradients)[slab]

    def _note_gradient(self, slab: Slab, piece: Piece, address: int | None) -> None:
        """With its `address`, it is measured now."""
        if piece != self.layout.gradients[slab]:
            self._looked_up[slab] = None
        else:
            self._squares[slab] = None if address is None else self._measure(slab, address)

    def _apply_update(self, slab: Slab, values: int) -> bool:
        if not self._update or slab not in self._update.stale:
            return False
        layout, pager, pieces = self.layout, self.pager, self._update_pieces(slab)
        gradient, first, second = addresses = [pager.hold(piece) for piece in pieces]
        for piece, address in zip(pieces, addresses, strict=True):
            if pager.is_empty(piece):
                self.cpu.copy(address, 0, piece.size)
        rule, centre = self._update.rule, layout.centres.get(slab.name, 0)
        self.cpu.adamw(rule, centre, values, gradient, first, second, layout.counts[slab])
        del self._update.stale[slab]
        for piece, fate in zip(pieces, (Fate.SPENT, Fate.CHANGED, Fate.CHANGED), strict=True):
            pager.release(piece, fate)
        return True
