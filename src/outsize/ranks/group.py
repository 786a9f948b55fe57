"""Messages among ranks. They are raw numbers or JSON, so nothing that arrives is unpickled."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from outsize.errors import InputError, RankError
from outsize.ranks.rendezvous import dist
from outsize.ranks.watchdog import Watchdog
from outsize.reporting.timeline import Span

MAX_MESSAGE_BYTES = 1 << 30
_FOR_EVER = timedelta(days=36500)  # The watchdog ends any wait that is in vain.
_Result = TypeVar("_Result")


class Transfer(NamedTuple):
    """A send or a receive that is under way. Its tensor must be left alone until it is awaited."""

    work: Any
    peer: int


class Route(Protocol):
    """A way for tensors on devices to travel between ranks."""

    def exchange(
        self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> Callable[[], None]:
        """Starts the transfers with those peers, and gives what completes them.

        Until then the tensors must be left alone. Ranks must make their exchanges in an order that
        would work even if each call lasted until its peers had made theirs, as NCCL's may.
        """

    def close(self) -> None: ...


class Ranks:
    """A job's process group, or with no arguments a process alone. Messages with the same tag
    keep their order."""

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        group: Any = None,
        watchdog: Watchdog | None = None,
        store: Any = None,
    ) -> None:
        self.rank, self.size, self._group, self._watchdog = rank, size, group, watchdog
        self.leads = rank == 0
        self.peers = [peer for peer in range(size) if peer != rank]
        self.route: Route | None = None  # For tensors that lie on a GPU.
        self._store, self._groups = store, 0

    def keys(self, name: str) -> Any:
        """A fresh part of the launcher's store, for another group of all the ranks."""
        self._groups += 1
        return dist.PrefixStore(f"{name}/{self._groups}", self._store)

    def exchange(
        self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> Callable[[], None]:
        """As a Route does."""
        if self.route is None:
            return self.exchange_in_ram(sends, receives)
        self.check()
        peer = next(iter({**receives, **sends}), self.peers[0])
        complete = self._explaining(peer, self.route.exchange, sends, receives)
        return lambda: self._explaining(peer, complete)

    def disconnect(self) -> None:
        """Closes the route, which ends any transfer that is under way on it."""
        if route := self.route:
            self.route = None
            route.close()

    def exchange_in_ram(
        self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> Callable[[], None]:
        transfers = [self.receive(out, peer) for peer, out in receives.items()]
        transfers += [self.send(x, peer) for peer, x in sends.items()]
        return lambda: self.wait(transfers)

    def send(self, x: Tensor, peer: int, tag: int = 0) -> Transfer:
        return self._post(self._group.send, x, peer, tag)

    def receive(self, out: Tensor, peer: int, tag: int = 0) -> Transfer:
        return self._post(self._group.recv, out, peer, tag)

    def wait(self, transfers: Iterable[Transfer]) -> None:
        for work, peer in transfers:
            try:
                with Span("wait", "rank"):
                    _ = work and work.wait(_FOR_EVER)
            except RuntimeError as error:
                raise self._explain(peer) from error

    def send_object(self, value: Any, peer: int) -> list[Transfer]:
        data = np.frombuffer(bytearray(json.dumps(value, separators=(",", ":")).encode()), np.uint8)
        return [self.send(torch.from_numpy(x), peer) for x in (np.array([len(data)]), data)]

    def receive_object(self, peer: int) -> Any:
        self.wait([self.receive(torch.from_numpy(size := np.zeros(1, np.int64)), peer)])
        if not 0 < size[0] <= MAX_MESSAGE_BYTES:
            raise InputError(f"Rank {peer} sent a message of {size[0]:,} bytes, past the limit.")
        self.wait([self.receive(torch.from_numpy(data := np.empty(size[0], np.uint8)), peer)])
        return json.loads(data.tobytes())

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value. Every rank must call this, as it must those below."""
        if not self.leads:
            return self.receive_object(0)
        self.wait([sent for peer in self.peers for sent in self.send_object(value, peer)])
        return value

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value."""
        if not self.leads:
            self.wait(self.send_object(value, 0))
        return list(
            self.broadcast([value, *map(self.receive_object, self.peers)] if self.leads else None)
        )

    def total(self, value: float) -> float:
        return math.fsum(self.gather(value))

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Refuses to go on unless all have the same facts."""
        first, *others = self.gather(json.loads(json.dumps(facts)))
        for rank, own in enumerate(others, 1):
            for name in first:
                if own.get(name) != first[name]:
                    raise InputError(
                        f"The ranks disagree on {name}: rank 0 has {first[name]}, and rank {rank} "
                        f"has {own.get(name)}. Give all the same release, files and options."
                    )

    def check(self) -> None:
        """For long work between messages."""
        if self._watchdog and self._watchdog.fault:
            raise self._watchdog.fault

    def on_fault(self, listener: Callable[[RankError], None]) -> None:
        if self._watchdog:
            self._watchdog.on_fault(listener)

    def _post(self, post: Any, x: Tensor, peer: int, tag: int) -> Transfer:
        try:
            return Transfer(post([x], peer, tag) if x.numel() else None, peer)
        except RuntimeError as error:
            raise self._explain(peer) from error

    def _explaining(self, peer: int, call: Callable[..., _Result], *arguments: Any) -> _Result:
        try:
            return call(*arguments)
        except (RuntimeError, ValueError) as error:
            raise self._explain(peer) from error

    def _explain(self, peer: int) -> RankError:
        assert self._watchdog
        return self._watchdog.explain(peer)


ALONE = Ranks()
