"""Runs a vision tower in short stages, in memory that it has only while it works."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from outsize._native import ItemSource
from outsize.checkpoint import in_place
from outsize.gpu.slabs import DeviceSlabs
from outsize.memory.drive import SlabSource
from outsize.memory.pool import Pool
from outsize.memory.space import Fixed, Suballocator
from outsize.memory.store import Store
from outsize.memory.weight import Slab
from outsize.memory.weight_cache import WeightCache
from outsize.memory.workspace import Workspace
from outsize.models.vision.tower import Tile
from outsize.ops.eager import EagerOps
from outsize.runtime.backends import Backend, GpuBackend
from outsize.runtime.vision import RING_SLOTS, Vision


class TowerRunner(ABC):
    """A tower on a device. Its bits depend on the device alone, since every tile is one pass."""

    def __init__(self, vision: Vision, backend: Backend) -> None:
        self.vision, self._backend = vision, backend

    def encode(
        self, tiles: Sequence[Tile], patches: Callable[[], np.ndarray | None], rows: Tensor
    ) -> Generator[None, None, None]:
        """Fills `rows`, in RAM. `patches` gives each tile's in turn, or None if they are not ready.

        Wherever it yields, other work may run, after a call of `pause`.
        """
        with self._working(tiles):
            for tile, out in zip(tiles, rows.split([each.tokens for each in tiles]), strict=True):
                while (values := patches()) is None:
                    yield
                stages = self._pass(tile, values, out)
                del values
                yield from self._paced(stages)

    def pause(self) -> None:  # noqa: B027 - only borrowed memory has to be handed back
        """Lets the language model take a step."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _working(self, tiles: Sequence[Tile]) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _paced(self, stages: Iterator[None]) -> Iterator[None]:
        """Runs a pass's stages, with the weights ready for each."""

    def _use(self, weights: WeightCache, workspace: Workspace) -> None:
        self._store = Store(weights, workspace, cast(Any, None))  # A tower caches nothing.

    def _pass(self, tile: Tile, patches: np.ndarray, out: Tensor) -> Iterator[None]:
        """It yields before each stage."""
        yield
        tower, backend, workspace = self.vision.tower, self._backend, self._store.workspace
        ops, batch = EagerOps(backend.compute, self._store), tower.batch(tile)
        workspace.top = 0
        hidden, top = ops.take(tile.patches, tower.residual_size), workspace.top
        backend.put(given := ops.take(*patches.shape), torch.from_numpy(patches))
        del patches
        backend.copy(hidden, tower.expand(ops, given, batch))
        for block in tower.blocks:
            yield
            workspace.top = top
            backend.copy(hidden, block(ops, hidden, batch))
        yield
        workspace.top = top
        self._keep(tower.head(ops, hidden), out)

    def _keep(self, result: Tensor, out: Tensor) -> None:
        self._backend.copy(out, result)


class CpuTower(TowerRunner):
    """A client of RAM's pool, whose weights have the last claim to it. Between images they are an
    idle cache. `settle` has the pool settle, for whatever else is in use."""

    def __init__(
        self, vision: Vision, backend: Backend, pool: Pool, settle: Callable[[], None]
    ) -> None:
        super().__init__(vision, backend)
        self._pool, self._settle, self.size = pool, settle, 0
        self._file = _FileOnDemand(vision.files.open_file)
        self._weights = WeightCache(vision.tower.pins, self._file, pool, RING_SLOTS)
        pool.add_client(self, 0)

    def close(self) -> None:
        self._weights.close()
        self._pool.remove(self)

    @contextmanager
    def _working(self, tiles: Sequence[Tile]) -> Iterator[None]:
        workspace = Workspace(size := max(map(self.vision.activation_bytes, set(tiles))))
        workspace.resize(size)
        self.size = size + in_place.BOUNCE_BYTES
        self._use(self._weights, workspace)
        self._pool.keep_in_use(self._weights)
        try:
            self._settle()
            yield
        finally:
            if not self._weights.is_resident:  # Its ring reads ahead.
                self._pool.invalidate(self._weights)
            self._pool.let_idle(self._weights)
            self._file.put_away()
            workspace.resize(0)
            self.size = 0

    def _paced(self, stages: Iterator[None]) -> Iterator[None]:
        for _ in stages:
            yield
            self._settle()


class GpuTower(TowerRunner):
    """A GPU's buffers cannot shrink, so it works in `memory` that is idle between steps, and loads
    its weights again after each. If it `keeps` them in pinned RAM, that takes only the bus."""

    _backend: GpuBackend

    def __init__(self, vision: Vision, backend: GpuBackend, memory: Tensor, keeps: bool) -> None:
        super().__init__(vision, backend)
        self._memory, weights = memory, vision.tower.weights
        kept = [slab for weight in weights for slab in weight.slabs] if keeps else []
        self._slabs = DeviceSlabs(vision.files.open_file(), weights, backend.space, kept)
        self._weights: WeightCache | None = None
        self._activation_bytes = 0

    def pause(self) -> None:
        if self._weights:
            self._weights.evict(0)
            self._backend.space.finish_uploads()
        self._weights = None

    def close(self) -> None:
        self.pause()
        self._slabs.close()

    @contextmanager
    def _working(self, tiles: Sequence[Tile]) -> Iterator[None]:
        if (size := max(map(self.vision.activation_bytes, set(tiles)))) != self._activation_bytes:
            self.pause()
            self._activation_bytes = size
        yield

    def _paced(self, stages: Iterator[None]) -> Iterator[None]:
        if not self._weights:
            size, space = self._activation_bytes, self._backend.space
            lent = Suballocator(Fixed(self._memory), space)
            workspace, pool = Workspace(size, lent), Pool(len(self._memory) - size, lent)
            workspace.resize(size)
            self._weights = WeightCache(self.vision.tower.pins, self._slabs, pool, RING_SLOTS)
            self._use(self._weights, workspace)
            pool.settle([self._weights])
        for _ in stages:
            pass
        yield

    def _keep(self, result: Tensor, out: Tensor) -> None:
        self._backend.space.fetch(result, out)


class _FileOnDemand(SlabSource):
    """A source that is open, and so holds its buffers, only from a read until `put_away`."""

    def __init__(self, open_file: Callable[[], SlabSource]) -> None:
        super().__init__()
        self._open_file = open_file
        self._file: SlabSource | None = None

    def read(self, slab: Slab, address: int) -> None:
        self._opened().read(slab, address)

    def fetch_all(self, slabs: Sequence[Slab], address: int) -> Any:
        return self._opened().fetch_all(slabs, address)

    def numbered(self, items: Sequence[Sequence[Slab]]) -> ItemSource:
        return self._opened().numbered(items) if items else super().numbered(items)

    def put_away(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def close(self) -> None:
        self.put_away()
        super().close()

    def _opened(self) -> SlabSource:
        self._file = self._file or self._open_file()
        return self._file
