"""A Runner for one rank's share of a model, and the messages that keep the ranks in step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from outsize.checkpoint.adapters import AdapterFolder
from outsize.checkpoint.records import digest
from outsize.errors import ModelError
from outsize.gpu.routes import find_route
from outsize.memory.adapters import Adapter
from outsize.memory.kv_store import REPLICATED
from outsize.ops.batch import Batch, InputEmbeddings, Segment, State
from outsize.ranks.group import Ranks, Transfer
from outsize.runtime.backends import Draws, GpuBackend, Scores
from outsize.runtime.runner import Runner
from outsize.runtime.shard import Shard


class ShardRunner(Runner, ABC):
    """A Runner on one of several ranks. Rank 0 leads, and the others execute what it sends."""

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
    def execute(self, message: Any) -> None:
        """Does what rank 0 asks of this rank."""

    def _save_scores(self) -> None:
        super()._save_scores()
        self._share.save()


class _Followers:
    """The other ranks, as the replicas of rank 0's KVStore."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._calls: list[Any] = []

    def repeat(self, method: str, *arguments: Any) -> None:
        self._calls.append([method, arguments])

    def post(self, step: Any) -> list[Transfer]:
        """Starts to send the calls so far, and then a step."""
        message, self._calls = [self._calls, step], []
        return [sent for peer in self._ranks.peers for sent in self._ranks.tell(message, peer)]

    def send(self) -> None:
        self._ranks.wait(self.post(None))

    def finish_restore(self, keys: Sequence[int], pages: Sequence[int]) -> list[list[int]]:
        self.repeat("finish_restore", keys, pages)
        self.send()
        return list(map(self._ranks.hear, self._ranks.peers))


class LockstepRunner(ShardRunner):
    """Every rank runs every batch. Each has its own part of a KV page, under rank 0's number."""

    def __init__(self, share: Shard, *arguments: Any) -> None:
        super().__init__(share, *arguments)
        self._followers, self._spare_pages = _Followers(self.ranks), self.plan.kv_pages
        self._folders: Sequence[AdapterFolder] = ()
        self._known: dict[str, Adapter] = {}

    def synchronize(self, folders: Sequence[AdapterFolder], division: object) -> None:
        """Agrees on what the ranks must have alike, once all have loaded."""
        kv, plan = self.store.kv_store, self.plan
        spare = -self.store.shortfall(plan.workspace) // plan.kv_page
        own = self.executor.head_rows, plan.kv_pages if plan.gpu else spare, kv.groups.state_pages
        known = self.ranks.gather([*own, kv.disk is not None, self.identity.hex()])
        head_rows, spare_pages, state_pages, have_disks, identities = zip(*known, strict=True)
        self.executor.head_rows, self._spare_pages = min(head_rows), min(spare_pages)
        kv.groups = kv.groups._replace(state_pages=max(state_pages))
        if kv.disk and not all(have_disks):
            kv.disk.close()
            kv.disk = None
        # A rank's pages depend on the other ranks' arithmetic too.
        self.identity = digest([identities, division]).encode()
        self._folders, kv.replicas = folders, self._followers if self.ranks.leads else None

    def shortfall(self, tokens: int, scored: int) -> int:
        """Idle pages push out other ranks' weights too."""
        crowding = (self.store.kv.used - self._spare_pages) * self.plan.kv_page
        return max(crowding, super().shortfall(tokens, scored))

    def execute(self, message: Any) -> None:
        calls, step = message
        for method, arguments in calls:
            assert method in REPLICATED
            result = getattr(self.store.kv_store, method)(*arguments)
            if method == "finish_restore":
                self.ranks.wait(self.ranks.tell(result, 0))
        if step is None:
            self.make_room(1, 1)  # Which starts any reads.
            return
        described, scored = step
        batch = Batch([self._receive_segment(*each) for each in described])
        with self._holding(batch):
            self.make_room(len(batch), len(scored))
            self._follow(batch, scored)

    @abstractmethod
    def _follow(self, batch: Batch, scored: Sequence[int]) -> None: ...

    def _send_step(self, batch: Batch, scored: Sequence[int]) -> list[Transfer]:
        described = [
            [
                list(each.token_ids),
                each.start,
                list(each.pages),
                each.groups,
                each.adapter and each.adapter.digest.hex(),
                each.state,
                [(given.start, len(given.rows)) for given in each.own_embeddings],
            ]
            for each in batch.segments
        ]
        transfers = self._followers.post([described, list(scored)])
        for _, rows in batch.embeddings:
            transfers += [self.ranks.send(rows, peer) for peer in self.ranks.peers]
        return transfers

    def _receive_segment(self, *described: Any) -> Segment:
        token_ids, start, pages, groups, adapter, state, spans = described
        given = []
        for position, count in spans:
            rows = torch.empty(count, self.model.hidden_size, dtype=torch.float32)
            self.ranks.wait([self.ranks.receive(rows, 0)])
            given.append(InputEmbeddings(position, rows, b""))
        adapter, state = self._adapter(adapter), state and State(*state)
        return Segment(token_ids, start, pages, adapter, False, state, groups, given)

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

    def _adapter(self, name: str | None) -> Adapter | None:
        if name and name not in self._known:
            self._known |= {(each := f.current()).digest.hex(): each for f in self._folders}
            if name not in self._known:
                raise ModelError("An adapter is not what rank 0 has. Give all the same files.")
        return self._known[name] if name else None
