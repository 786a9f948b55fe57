"""Ranks that all run every batch."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from outsize.checkpoint.adapters import AdapterFolder
from outsize.checkpoint.records import digest
from outsize.ops.batch import Batch, Grid, InputEmbeddings, Segment, State
from outsize.ranks.group import Transfer
from outsize.runtime.parallel.shard_runner import ShardRunner


class LockstepRunner(ShardRunner):
    """Each rank has its own part of every KV page, in every tier, under rank 0's number."""

    def synchronize(self, folders: Sequence[AdapterFolder]) -> None:
        super().synchronize(folders)
        own, plan = self.store.kv_store, self.plan
        spare = plan.kv_pages if plan.gpu else -self.store.shortfall(plan.workspace) // plan.kv_page
        facts = self.executor.head_rows, spare, bool(own.disk), self.identity.hex()
        known = self.ranks.gather(facts)
        head_rows, spare_pages, have_disks, identities = zip(*known, strict=True)
        self.executor.head_rows, self._spare_pages = min(head_rows), min(spare_pages)
        # A rank's pages depend on the division, and on the other ranks' arithmetic.
        self.identity = digest([identities, self._shard.counts]).encode()
        if own.disk and not all(have_disks):
            own.disk.close()
            own.disk = None
        for number, store in enumerate(self.kv_stores if self.ranks.leads else ()):
            store.groups, store.replicas = plan.kv_groups, self._followers._replace(store=number)

    def shortfall(self, tokens: int, scored: int) -> int:
        """Idle pages push out other ranks' weights too."""
        crowding = (self.store.kv.used - self._spare_pages) * self.plan.kv_page
        return max(crowding, super().shortfall(tokens, scored))

    @abstractmethod
    def _follow_batch(self, batch: Batch, scored: Sequence[int]) -> None: ...

    def _send_step(self, batch: Batch, scored: Sequence[int]) -> list[Transfer]:
        described = [
            [
                list(each.token_ids),
                each.start,
                list(each.pages),
                each.adapter and each.adapter.digest.hex(),
                each.on_host,
                each.state,
                each.groups,
                [(x.start, x.bidirectional, *x.rows.shape) for x in each.own_embeddings],
                list(each.grids),
                list(each.previous),
            ]
            for each in batch.segments
        ]
        transfers = self._followers.post([described, list(scored)])
        for _, rows, _ in batch.embeddings:
            transfers += [self.ranks.send(rows, peer) for peer in self.ranks.peers]
        return transfers

    def _follow(self, *step: Any) -> None:
        described, scored = step
        batch = Batch([self._receive_segment(*each) for each in described])
        with self._holding(batch.adapters):
            self.make_room(len(batch), len(scored))
            self._follow_batch(batch, scored)

    def _receive_segment(self, *described: Any) -> Segment:
        token_ids, start, pages, adapter, on_host, state, groups, spans, grids, previous = described
        given = []
        for position, bidirectional, *shape in spans:
            rows = torch.empty(shape, dtype=torch.float32)
            self.ranks.wait([self.ranks.receive(rows, 0)])
            given.append(InputEmbeddings(position, rows, b"", False, bidirectional))
        adapter, state = adapter and self._find_adapter(adapter), state and State(*state)
        where, grids = (start, pages, adapter, on_host, state, groups), [Grid(*x) for x in grids]
        return Segment(token_ids, *where, given, grids, previous)
