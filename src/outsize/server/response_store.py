"""The latest responses, in memory, for `previous_response_id`."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from outsize.server.errors import ApiError

_ENTRY_BYTES = 400  # Its id, and the objects that hold it.


class StoredTurn(NamedTuple):
    """What one response added to its conversation."""

    id: str
    previous: str | None
    items: Sequence[bytes]  # Lists in JSON: of its input, and of its output.

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + sum(map(len, self.items))


class ResponseStore:
    """The least recently used go first, and a turn outlasts those that follow it. It holds no more
    than `limit` bytes, nor than there is `room` for."""

    def __init__(self, limit: int, room: Callable[[], int]) -> None:
        self.limit, self.size, self._room = limit, 0, room
        self._turns: OrderedDict[str, StoredTurn] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def turns(self) -> list[StoredTurn]:
        """Least recently used first."""
        return list(self._turns.values())

    def conversation(self, last: str) -> list[StoredTurn]:
        """Its turns, from the first."""
        turns, wanted = [], last or None
        with self._lock:
            while wanted and (turn := self._turns.get(wanted)):
                self._turns.move_to_end(wanted)
                turns.append(turn)
                wanted = turn.previous
        if wanted:
            raise ApiError(
                400,
                f"Previous response with id {last[:80]!r} not found. Only the latest are kept, and "
                "not past a restart. Send the whole conversation as input.",
                *("previous_response_not_found", "previous_response_id"),
            )
        return turns[::-1]

    def add(self, conversation: Sequence[StoredTurn]) -> None:
        """Its earlier turns may have been dropped while the last was being written."""
        if sum(turn.size for turn in conversation) > self.limit:
            return
        with self._lock:
            for turn in reversed(conversation):
                self.size += turn.size * (turn.id not in self._turns)
                self._turns[turn.id] = turn
                self._turns.move_to_end(turn.id)
        self.make_room()

    def make_room(self) -> None:
        with self._lock:
            while self._turns and self.size > min(self.limit, self._room()):
                self.size -= self._turns.popitem(last=False)[1].size
