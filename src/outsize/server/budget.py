"""The part of `--ram` that is kept for requests. Each is charged before it is accepted."""

import ctypes
import threading
from contextlib import suppress

from outsize import _native
from outsize.memory import usage
from outsize.server.errors import ApiError
from outsize.system.sizes import MIB, format_size

RESERVE_BYTES = 96 * MIB  # The least that is kept by default.
# A character takes up to 4 bytes, and rendering a chat makes several copies of its text.
_BYTES_TO_RENDER_A_CHAR = 24
_TRIM_BYTES = 4 * MIB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # glibc's numbers.


def default_reserve(ram: int | None) -> int:
    available = usage.available_bytes()
    return max(RESERVE_BYTES, min(ram or available, available) // 64)


def share_one_heap() -> None:
    """Gives all threads one heap. In glibc each has its own, which keeps the most it ever held."""
    with suppress(AttributeError):  # Other C libraries have no such settings.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _TRIM_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _TRIM_BYTES)


class RequestBudget:
    """The memory that is kept for requests.

    Half is for those that are open. The rest is for the one that is being parsed and tokenized.
    """

    def __init__(self, reserve: int = RESERVE_BYTES) -> None:
        self.capacity = reserve // 2
        self.largest = self.capacity * 3 // 4  # So that no request shuts the others out.
        self.longest_text = (reserve - self.capacity) // _BYTES_TO_RENDER_A_CHAR
        self._used = self._freed = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> None:
        """Takes memory, or with a negative size gives it back."""
        with self._lock:
            if size > 0 and self._used + size > self.capacity:
                raise ApiError(429, "Too many large requests are open. Try again soon.")
            self._used += size
            self._freed -= min(size, 0)

    def trim(self) -> None:
        """Once much has been freed, hands it back to the system."""
        if self._freed >= _TRIM_BYTES:
            self._freed = 0
            _native.trim_heap()


class Account:
    """What one request holds of the budget."""

    def __init__(self, budget: RequestBudget) -> None:
        self.budget = budget
        self._held = 0

    @property
    def room(self) -> int:
        """What it might still take, if it were alone."""
        return self.budget.largest - self._held

    def check(self, size: int, what: str) -> None:
        if size > self.room:
            raise ApiError(
                400,
                f"With its {what}, the request would take {format_size(self._held + size)}, over "
                f"the limit of {format_size(self.budget.largest)}. Ask for less at a time, or "
                "raise --request-memory.",
                "request_too_large",
            )

    def charge(self, size: int, what: str) -> None:
        self.check(size, what)
        self.budget.take(size)
        self._held += size

    def clear(self) -> None:
        self.budget.take(-self._held)
        self._held = 0
