"""What ranks trade in training. Each slab has an owner, which alone has its sum of gradients, its
moments and its update, as in ZeRO (Rajbhandari et al., 2020). The others have a working copy."""

import math
from collections.abc import Sequence
from functools import partial

from outsize.memory.pager import Fate, Pager
from outsize.memory.pieces import Piece
from outsize.memory.weight import Slab
from outsize.ranks.group import Ranks
from outsize.training.courier import GradientReducer
from outsize.training.parameters import Parameters


class Exchange:
    """For one piece of work. `blocks` has each block's trained slabs."""

    def __init__(
        self,
        parameters: Parameters,
        ranks: Ranks,
        courier: GradientReducer,
        blocks: Sequence[Sequence[Slab]],
    ) -> None:
        self._parameters, self._ranks, self._courier = parameters, ranks, courier
        self._layout, self._pager, self._cpu = parameters.layout, parameters.pager, parameters.cpu
        self._blocks, self._unreduced = list(blocks), dict.fromkeys(self._layout.gradients)
        self._squares: list[float] = []

    def reduce_from(self, block: int) -> None:
        """The gradients of this block and the later ones are complete here."""
        while len(self._blocks) > max(0, block):
            for slab in self._blocks.pop():
                self._reduce(slab)

    def finish_reducing(self) -> float:
        """Gives the sum of the squares of the gradients that this rank owns."""
        self.reduce_from(0)
        for slab in list(self._unreduced):
            self._reduce(slab)
        self._courier.drain()
        return math.fsum(self._squares)

    def publish(self) -> None:
        """Owners update their slabs, and hand them to the others."""
        for slab, owner in self._layout.owners.items():
            if owner == self._ranks.rank:
                self._courier.send(slab.size, self._ranks.peers, partial(self._updated, slab))
            else:
                self._courier.receive(
                    slab.size, owner, partial(self._put, self._layout.values[slab])
                )
        self._courier.drain()

    def collect_moments(self) -> None:
        """Onto rank 0's drive, so that its checkpoint is that of a process alone."""
        for piece, owner in self._layout.foreign_moments():
            if not self._ranks.leads:
                self._courier.send(piece.size, [0], partial(self._get, piece, Fate.SAME))
            elif isinstance(self._pager, Pager):
                self._courier.receive(piece.size, owner, partial(self._pager.park, piece))
        self._courier.drain()

    def deal_checkpoint(self) -> None:
        """From rank 0, which has opened it."""
        ranks, courier = self._ranks, self._courier
        for piece in map(self._layout.values.__getitem__, self._layout.owners):
            if ranks.leads:
                courier.send(piece.size, ranks.peers, partial(self._get, piece, Fate.SAME))
            else:
                courier.receive(piece.size, 0, partial(self._put, piece))
        for piece, owner in self._layout.foreign_moments():
            if not ranks.leads:
                courier.receive(piece.size, 0, partial(self._put, piece))
            elif isinstance(self._pager, Pager):
                courier.send(piece.size, [owner], partial(self._pager.unpark, piece))
        courier.drain()

    def _reduce(self, slab: Slab) -> None:
        del self._unreduced[slab]
        if (owner := self._layout.owners[slab]) == self._ranks.rank:
            for peer in self._ranks.peers:
                self._courier.receive(slab.size, peer, partial(self._add, slab, peer))
        else:
            spend = partial(self._get, self._layout.gradients[slab], Fate.SPENT)
            self._courier.send(slab.size, [owner], spend)

    def _add(self, slab: Slab, peer: int, arrived: int) -> None:
        piece, count = self._layout.gradients[slab], self._layout.counts[slab]
        total = self._pager.hold(piece)
        self._cpu.add_scaled(0 if self._pager.is_empty(piece) else total, arrived, 1, count, total)
        if peer == self._ranks.peers[-1]:
            self._squares.append(self._cpu.sum_squares(total, count))
        self._pager.release(piece, Fate.CHANGED)

    def _updated(self, slab: Slab, out: int) -> None:
        for address in self._parameters.lease_out_of_turn([slab]):
            self._cpu.copy(out, address, slab.size)

    def _get(self, piece: Piece, fate: Fate, out: int) -> None:
        address = self._pager.hold(piece)
        self._cpu.copy(out, 0 if self._pager.is_empty(piece) else address, piece.size)
        self._pager.release(piece, fate)

    def _put(self, piece: Piece, arrived: int) -> None:
        self._cpu.copy(self._pager.hold(piece), arrived, piece.size)
        self._pager.release(piece, Fate.CHANGED)
