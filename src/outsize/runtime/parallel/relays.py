"""How hidden states go round a pipeline: through RAM, or straight from GPU to GPU."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from itertools import cycle

import torch
from torch import Tensor

from outsize.memory.space import Space
from outsize.ranks.group import Ranks, Transfer
from outsize.runtime.backends import Backend


class Relay(ABC):
    """One rank's part in the round. States that it is given may be overwritten by later work."""

    on_device: bool  # Whether the states that arrive lie there.

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._previous, self._next = ((ranks.rank + step) % ranks.size for step in (-1, 1))

    @abstractmethod
    def circulate(self, states: Tensor, rows: int) -> Callable[[], Tensor]:
        """For rank 0: sends a step on its way, and gives what waits for the `rows` that return.
        It may have a step under way for each rank, and takes them back in order."""

    @abstractmethod
    def receive(self, rows: int) -> Tensor:
        """For the others, as is `send`."""

    @abstractmethod
    def send(self, states: Tensor) -> None: ...

    @abstractmethod
    def unblock(self) -> None:
        """Lets the others finish the steps that are under way, before rank 0 waits for them."""

    @abstractmethod
    def drain(self) -> None:
        """Waits for every transfer."""


class RamRelay(Relay):
    """Sends copies by gloo, whose transfers do not hold each other up."""

    on_device = False

    def __init__(self, ranks: Ranks, backend: Backend, width: int) -> None:
        super().__init__(ranks)
        self._backend, self._width = backend, width
        self._under_way: deque[list[Transfer]] = deque()

    def circulate(self, states: Tensor, rows: int) -> Callable[[], Tensor]:
        ranks, returning = self._ranks, torch.empty(rows, self._width, dtype=torch.float32)
        transfers = [ranks.send(self._backend.fetch(states), self._next)]
        transfers.append(ranks.receive(returning, self._previous))
        self._under_way.append(transfers)

        def arrive() -> Tensor:
            while any(each is transfers for each in self._under_way):
                ranks.wait(self._under_way.popleft())
            return returning

        return arrive

    def receive(self, rows: int) -> Tensor:
        states = torch.empty(rows, self._width, dtype=torch.float32)
        self._ranks.wait([self._ranks.receive(states, self._previous)])
        return states

    def send(self, states: Tensor) -> None:
        copy = self._backend.fetch(states)
        self.drain()
        self._under_way.append([self._ranks.send(copy, self._next)])

    def unblock(self) -> None:
        """Each step's receive was posted as it set out."""

    def drain(self) -> None:
        while self._under_way:
            self._ranks.wait(self._under_way.popleft())


class DirectRelay(Relay):
    """Sends from the workspace by the ranks' direct route, and receives into `inboxes` in turn.

    NCCL runs a rank's exchanges one after another, and each lasts until its peers take part. If
    rank 0 asked for a step's return as it set out, the next step could not leave until then. If it
    asked only when it wanted the rows, a full pipeline would stand still, with each rank sending to
    the next. So the step that fills the pipeline leaves in one exchange with the oldest's return.
    """

    on_device = True

    def __init__(self, ranks: Ranks, space: Space, inboxes: Tensor) -> None:
        super().__init__(ranks)
        self._space, self._inboxes = space, cycle(inboxes.unbind())
        self._awaited: deque[Tensor] = deque()  # Returns that are yet to be asked for.

    def circulate(self, states: Tensor, rows: int) -> Callable[[], Tensor]:
        is_full = len(self._awaited) == self._ranks.size - 1
        oldest = {self._previous: self._awaited.popleft()} if is_full else {}
        self._ranks.exchange({self._next: states}, oldest)()
        self._awaited.append(returning := next(self._inboxes)[:rows])

        def arrive() -> Tensor:
            while any(each is returning for each in self._awaited):
                self._take_oldest()
            return returning

        return arrive

    def receive(self, rows: int) -> Tensor:
        self._ranks.exchange({}, {self._previous: (states := next(self._inboxes)[:rows])})()
        return states

    def send(self, states: Tensor) -> None:
        self._ranks.exchange({self._next: states}, {})()

    def unblock(self) -> None:
        while self._awaited:
            self._take_oldest()

    def drain(self) -> None:
        self.unblock()
        self._space.finish()

    def _take_oldest(self) -> None:
        self._ranks.exchange({}, {self._previous: self._awaited.popleft()})()
