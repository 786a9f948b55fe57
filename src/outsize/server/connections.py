"""The HTTP server, which drops idle or stalled connections when they are in the way."""

import asyncio
import resource
import socket
import time
from functools import partial
from types import FrameType
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from outsize.reporting.progress import log
from outsize.system.sizes import KIB

SPARE_FILES = 128  # Descriptors that are left for weights, adapters and the prompt cache.
SPARE_CONNECTIONS = 1024  # Beyond one for each place in the queue.
GREETING_SECONDS = 0.25  # A connection this new is not idle yet.
STALL_SECONDS = 60
STALL_SECONDS_AT_EXIT = 3
_WARNING_SECONDS = 60


class Connection(H11Protocol):
    """An HTTP/1.1 connection that knows whether it is idle or stalled."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.opened = self._last_read = time.monotonic()
        self._unsent = 0

    @property
    def is_idle(self) -> bool:
        answering = self.cycle is not None and not self.cycle.response_complete
        settled = time.monotonic() > self.opened + GREETING_SECONDS
        return settled and not answering and not self.transport.get_write_buffer_size()

    def resume_writing(self) -> None:
        self._last_read = time.monotonic()
        super().resume_writing()

    def stalled_seconds(self) -> float:
        """How long the client has left the reply unread, as far as calls of this have seen."""
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if not before or self._unsent < before:
            self._last_read = time.monotonic()
        return time.monotonic() - self._last_read


class HttpServer(uvicorn.Server):
    """A uvicorn server that accepts connections itself: asyncio goes on until no file can open."""

    def __init__(self, app: ASGIApp, listener: socket.socket, max_queue: int) -> None:
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "server_header": False}
        super().__init__(uvicorn.Config(app, log_config=None, **options))
        self._listener, self._max_queue = listener, max_queue
        self._connections = cast(set[Connection], self.server_state.connections)
        self._opening: set[asyncio.Task[Any]] = set()
        self._warned = -float("inf")
        listener.setblocking(False)
        # Otherwise the kernel would take megabytes, and hide for long that nobody reads them.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 16 * KIB)

    async def main_loop(self) -> None:
        self._watching = asyncio.create_task(self._drop_stalled())  # It goes on during shutdown.
        accepting = asyncio.create_task(self._accept())
        await super().main_loop()
        accepting.cancel()
        await asyncio.wait([accepting])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal lets open requests finish, and a second does not."""
        self.force_exit = self.should_exit
        self.should_exit = True

    async def _accept(self) -> None:
        """Accepts until it is cancelled. New clients are refused from then on."""
        with self._listener:
            while True:
                await self._accept_one()
                while len(self._connections) + len(self._opening) > (limit := self._limit()):
                    self._warn(f"Over {limit} connections are open. Idle ones are being closed.")
                    await asyncio.sleep(0 if self._drop_idlest() else 0.05)

    async def _drop_stalled(self) -> None:
        """Drops clients that stop reading, which would keep their memory and block shutdown."""
        while True:
            stopping = self.should_exit
            patience = STALL_SECONDS_AT_EXIT if stopping else STALL_SECONDS
            for connection in list(self._connections):
                if connection.stalled_seconds() > patience or (stopping and connection.is_idle):
                    connection.transport.abort()
            await asyncio.sleep(0.5)

    async def _accept_one(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            client, _ = await loop.sock_accept(self._listener)
        except OSError as error:
            self._warn(f"Cannot accept a connection: {error.strerror}.")
            self._drop_idlest()
            await asyncio.sleep(0.05)
            return
        # Not awaited, so that a burst of clients is accepted in one turn of a busy loop.
        make = partial(Connection, self.config, self.server_state, {})
        self._opening.add(task := loop.create_task(loop.connect_accepted_socket(make, client)))
        task.add_done_callback(self._opening.discard)

    def _limit(self) -> int:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return min(max(files - SPARE_FILES, files // 2), self._max_queue + SPARE_CONNECTIONS)

    def _drop_idlest(self) -> bool:
        idle = (connection for connection in self._connections if connection.is_idle)
        if oldest := min(idle, key=lambda connection: connection.opened, default=None):
            oldest.transport.abort()
        return oldest is not None

    def _warn(self, message: str) -> None:
        if time.monotonic() > self._warned + _WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning("%s", message)
