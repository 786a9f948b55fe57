"""A served model's memory in one tier, and its dealings with the pool."""

from collections.abc import Sequence

from outsize.memory.adapters import AdapterPool
from outsize.memory.arena import footprint
from outsize.memory.drive import SlabSource
from outsize.memory.experts import ExpertCache
from outsize.memory.kv import KVPages
from outsize.memory.kv_spill import SpilledPages
from outsize.memory.kv_store import KVStore
from outsize.memory.pin_order import PinOrder
from outsize.memory.pool import OnRead, Pool
from outsize.memory.store import Store
from outsize.memory.transfers import Transfers
from outsize.memory.weight_cache import WeightCache
from outsize.memory.workspace import Workspace
from outsize.system.sizes import MIB


class InferenceStore(Store):
    """A Store that owns its parts. All but the weights are one client of the pool."""

    weights: WeightCache
    experts: ExpertCache
    workspace: Workspace
    adapters: AdapterPool

    def __init__(
        self,
        pool: Pool,
        order: PinOrder,
        source: SlabSource,
        ring_slots: int,
        workspace: Workspace,
        kv: KVPages,
        spilled: SpilledPages | None = None,
        adapter_bytes: int = 0,
        limit: int = 0,
    ) -> None:
        """`limit` is the most that all but the weights will hold."""
        pool.add_client(self, limit)
        self.pool, self._transfers = pool, Transfers()
        weights = WeightCache(order, source, pool, ring_slots)
        adapters = AdapterPool(adapter_bytes, self._transfers, pool.space)
        super().__init__(weights, workspace, kv, spilled, adapters)
        self.kv_store = KVStore(kv, spilled)
        self.in_use: Sequence[WeightCache] = (weights,)  # With a draft model's, if it is loaded.

    @property
    def size(self) -> int:
        return self.workspace.size + self.kv_store.size + self.adapters.size

    def shortfall(self, workspace_bytes: int) -> int:
        """The memory missing for every weight to stay pinned. Negative if there is some spare."""
        return self.pool.shortfall(self.in_use, footprint(workspace_bytes) - self.workspace.size)

    def spare(self, workspace_bytes: int, *others: WeightCache) -> int:
        """The memory that would be left beside `others`, if all weights that can be streamed."""
        growth = footprint(workspace_bytes) - self.workspace.size
        return self.pool.spare([*self.in_use, *others], growth)

    def settle(self, workspace_bytes: int, on_read: OnRead = None) -> None:
        """Makes room for all that the next step needs, and pins weights in the rest."""
        if (slack := self.workspace.size - footprint(workspace_bytes)) and not self._keeps(slack):
            self.workspace.resize(workspace_bytes)
        self.pool.settle(self.in_use, on_read)
        if self.pool.is_shared:  # Experts that are seldom chosen would be long in coming back.
            self.weights.experts.top_up(self.weights.experts.in_flight)
        self._transfers.start()
        self.kv_store.start_transfers()

    def forget_sequences(self, keep_memory: bool = False) -> None:
        """Frees every KV page and adapter, whoever holds it."""
        self._transfers.abandon_all()
        self.pool.space.finish()
        self.kv_store.free_all(keep_memory)
        self.adapters.free_all()

    def close(self) -> None:
        self.lookups.clear()
        self.forget_sequences()
        self.kv_store.close()
        self._transfers.close()
        self.weights.close()
        self.workspace.resize(0)
        self.pool.remove(self)

    def _keeps(self, slack: int) -> bool:
        """Unused workspace keeps its pages warm, and a little is not worth unpinning for."""
        if slack < 0:
            return False
        slight = slack <= min(self.pool.capacity // 64, 32 * MIB)
        return self.pool.shortfall(self.in_use) <= 0 or (
            slight and self.pool.spare(self.in_use) >= 0
        )
