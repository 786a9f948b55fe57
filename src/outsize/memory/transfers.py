"""Reads into memory that happen beside the arithmetic."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Transfers:
    """A transfer may touch its memory only once the Store has made room, so it waits for that."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(3, thread_name_prefix="outsize-transfer")
        self._started: list[Future[Any]] = []
        self._deferred: list[tuple[Future[Any], Callable[[], Any]]] = []

    def defer(self, work: Callable[[], _Result]) -> Future[_Result]:
        self._deferred.append((future := Future[_Result](), work))
        return future

    def start(self) -> None:
        deferred, self._deferred = self._deferred, []
        for future, work in deferred:
            self._pool.submit(_fulfil, future, work)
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


def _fulfil(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
