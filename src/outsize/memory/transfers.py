"""Reads into memory that happen beside the arithmetic."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from outsize.memory.io_threads import IoExecutor, fulfil

_Result = TypeVar("_Result")


class Transfers:
    """Reads that wait for `start`, since they may touch memory only once the pool has settled."""

    def __init__(self) -> None:
        self._pool = IoExecutor(3)
        self._started: list[Future[Any]] = []
        self._deferred: list[tuple[Future[Any], Callable[[], Any]]] = []

    def defer(self, work: Callable[[], _Result]) -> Future[_Result]:
        self._deferred.append((future := Future[_Result](), work))
        return future

    def start(self) -> None:
        deferred, self._deferred = self._deferred, []
        for future, work in deferred:
            self._pool.submit(fulfil, future, work)
        if deferred:
            self._started = [future for future in self._started if not future.done()]
            self._started += [future for future, _ in deferred]

    def abandon_all(self) -> None:
        for future in (*(future for future, _ in self._deferred), *reversed(self._started)):
            abandon(future)
        self._deferred, self._started = [], []

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def abandon(transfer: Future[Any]) -> None:
    """Returns once the transfer can no longer touch its memory."""
    if not transfer.cancel():
        wait([transfer])
