"""Runs tools and environments off the engine's thread, so that a slow one holds up nobody else."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

_Work = tuple[Callable[[], Any], Future[Any]]


class EventLoop:
    """The one loop of all that is `async`, which may therefore share connections."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def submit(self, awaitable: Awaitable[Any]) -> Future[Any]:
        async def awaited() -> Any:
            try:
                return await awaitable
            except (SystemExit, KeyboardInterrupt) as error:  # They would end the loop.
                raise RuntimeError(repr(error)) from error

        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._run, args=[self._loop], daemon=True).start()
            return asyncio.run_coroutine_threadsafe(awaited(), self._loop)

    def close(self) -> None:
        with self._lock:
            if loop := self._loop:
                self._loop = None
                loop.call_soon_threadsafe(loop.stop)

    @staticmethod
    def _run(loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop):  # It cancels the tasks that are left.
            loop.run_forever()


class Worker:
    """A thread that calls functions one at a time, and awaits their results if need be.

    It is a daemon, unlike an executor's threads, so one that hangs cannot keep the process alive.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop, self._queue = loop, SimpleQueue[_Work | None]()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._latest: Future[Any] | None = None
        self._task: Future[Any] | None = None

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        if self._latest is None:
            self._thread.start()
        self._latest = future = Future[Any]()
        self._queue.put((function, future))
        return future

    def awaited(self, result: Any) -> Any:
        """For the functions that it runs: the result of a call that may have been `async`."""
        if not inspect.isawaitable(result):
            return result
        self._task = self._loop.submit(result)
        return self._task.result()

    def close(self) -> None:
        """Ends any call under way, as far as Python can: a task is cancelled, and a function gets
        SystemExit when it next runs Python code. Otherwise a loop would slow the run for ever."""
        self._queue.put(None)
        if self._task and self._task.cancel():
            return
        if self._latest and not self._latest.done() and self._thread.is_alive():
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))

    def _run(self) -> None:
        with suppress(SystemExit):
            while work := self._queue.get():
                function, future = work
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)
