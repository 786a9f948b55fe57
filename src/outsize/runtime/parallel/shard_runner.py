"""A Runner for one rank's share of a model, and the orders that keep the ranks in step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from outsize.checkpoint.adapters import AdapterFolder
from outsize.errors import ModelError
from outsize.gpu.routes import find_route
from outsize.memory.adapters import Adapter
from outsize.ops.batch import Batch, Segment, State
from outsize.ranks.group import Transfer
from outsize.runtime.backends import Draws, GpuBackend, Scores
from outsize.runtime.runner import Runner
from outsize.runtime.shard import Shard


class ShardRunner(Runner, ABC):
    def __init__(self, share: Shard, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._share, self.ranks = share, share.ranks

    def connect(self) -> None:
        """For ranks that meet in the middle of a block."""
        if isinstance(backend := self._backend, GpuBackend):
            self.ranks.route = find_route(self.ranks, backend.device, backend.space)

    def run(self, batch: Batch, scored: Sequence[int], draws: Draws = ()) -> Scores:
        return self._checked(super().run(batch, scored, draws))

    def close(self) -> None:
        if route := self.ranks.route:
            self.ranks.route = None
            route.close()
        super().close()

    def _checked(self, scores: Scores) -> Scores:
        """A GPU carries on after a transfer that was ended, with numbers that never came."""
        for row in scores:
            self.ranks.check()
            yield row

    @abstractmethod
    def obey(self, order: Any) -> None:
        """What a rank other than 0 does."""

    def _save_scores(self) -> None:
        super()._save_scores()
        self._share.save()


class LockstepRunner(ShardRunner):
    """Every rank runs every batch. Each has its own part of a KV page, under rank 0's number."""

    def __init__(self, share: Shard, *arguments: Any) -> None:
        super().__init__(share, *arguments)
        self._spare_pages = self.plan.kv_pages
        self._folders: Sequence[AdapterFolder] = ()
        self._known: dict[str, Adapter] = {}

    def fall_in(self, folders: Sequence[AdapterFolder]) -> None:
        """Once all have loaded."""
        spare = -self.store.shortfall(self.plan.workspace) // self.plan.kv_page
        limits = self.ranks.gather(
            [self.executor.head_rows, self.plan.kv_pages if self.plan.gpu else spare]
        )
        self.executor.head_rows, self._spare_pages = map(min, zip(*limits, strict=True))
        self._folders, self.store.kv.changes = folders, [] if self.ranks.leads else None

    def shortfall(self, tokens: int, scored: int) -> int:
        """Idle pages push out other ranks' weights too."""
        crowding = (self.store.kv.used - self._spare_pages) * self.plan.kv_page
        return max(crowding, super().shortfall(tokens, scored))

    def obey(self, order: Any) -> None:
        changes, described, scored = order
        self.store.kv.repeat(changes)
        batch = Batch(
            [
                Segment(ids, at, pages, self._adapter(own), state=state and State(*state))
                for ids, at, pages, own, state in described
            ]
        )
        with self._holding(batch):
            self.make_room(len(batch), len(scored))
            self._follow(batch, scored)

    @abstractmethod
    def _follow(self, batch: Batch, scored: Sequence[int]) -> None: ...

    def _order(self, batch: Batch, scored: Sequence[int]) -> list[Transfer]:
        described = [
            [
                list(s.token_ids),
                s.start,
                list(s.pages),
                s.adapter and s.adapter.digest.hex(),
                s.state,
            ]
            for s in batch.segments
        ]
        kv = self.store.kv
        order, kv.changes = [kv.changes, described, list(scored)], []
        return [sent for peer in self.ranks.peers for sent in self.ranks.tell(order, peer)]

    @contextmanager
    def _holding(self, batch: Batch) -> Iterator[None]:
        pool, adapters = self.store.adapters, set(filter(None, batch.adapters))
        if arrivals := [pool.hold(adapter) for adapter in adapters]:
            self.make_room(len(batch), 1)
        for arrival in arrivals:
            arrival.result()
        yield
        for adapter in adapters:
            pool.release(adapter)

    def _adapter(self, digest: str | None) -> Adapter | None:
        if digest and digest not in self._known:
            self._known |= {(each := f.current()).digest.hex(): each for f in self._folders}
            if digest not in self._known:
                raise ModelError("An adapter is not what rank 0 has. Give all the same files.")
        return self._known[digest] if digest else None
