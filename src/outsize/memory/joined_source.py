"""The slabs of two models, as one source."""

from collections.abc import Callable, Sequence

from outsize.errors import DamagedError, ModelError
from outsize.memory.drive import SlabSource
from outsize.memory.row_readers import RowReader
from outsize.memory.weight import Role, Slab, Weight


class JoinedSource(SlabSource):
    """Reads those `weights` from the `second` source, and all others from the `first`. Names may
    occur in both, so it goes by the handles. It closes neither.

    Callers take a DamagedError to be about the first. Damage to the second is therefore raised
    as a plain ModelError, with the mend that `damaged` adds.
    """

    def __init__(
        self,
        first: SlabSource,
        second: SlabSource,
        weights: Sequence[Weight],
        damaged: Callable[[DamagedError], DamagedError],
    ) -> None:
        super().__init__()
        self._first, self._second, self._damaged = first, second, damaged
        self._tables = {weight for weight in weights if weight.role is Role.TABLE}
        self._slabs = {slab for w in weights if w not in self._tables for slab in w.slabs}

    def read(self, slab: Slab, address: int) -> None:
        if slab not in self._slabs:
            return self._first.read(slab, address)
        try:
            return self._second.read(slab, address)
        except DamagedError as error:
            raise ModelError(str(self._damaged(error))) from error

    def row_reader(self, parts: Sequence[Weight]) -> RowReader:
        return (self._second if parts[0] in self._tables else self._first).row_reader(parts)
