"""Python's way to the process's one pool of I/O threads, which native reads use too."""

import atexit
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from outsize._native import IoQueue

_Result = TypeVar("_Result")
atexit.register(IoQueue.join_all)  # Or a read could outlive the buffer that it fills.


class IoExecutor(Executor):
    """A queue of jobs that start in order, at most `width` at a time."""

    def __init__(self, width: int) -> None:
        self._queue, self._cancels = IoQueue(width), False

    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        future = Future[_Result]()
        self._queue.submit(partial(self._run, future, partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._cancels = cancel_futures
        if wait:
            self._queue.join()

    def _run(self, future: Future[_Result], work: Callable[[], _Result]) -> None:
        if self._cancels:
            future.cancel()
        fulfil(future, work)


def fulfil(future: Future[_Result], work: Callable[[], _Result]) -> None:
    """Does the work that a future stands for, unless that was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
