"""The server's life: bind, load, serve, drain."""

import asyncio
import gc
import ipaddress
import logging
import socket
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from types import FrameType

import uvicorn

from outsize.engine.engine import Engine
from outsize.errors import InputError
from outsize.progress import log
from outsize.runtime.options import Options
from outsize.server.app import Routes, build_app
from outsize.server.asking import Desk
from outsize.server.metrics import Metrics
from outsize.server.worker import Worker
from outsize.sizes import MIB

RESERVE_BYTES = 96 * MIB  # For bodies, queued requests and their grammars.


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    name: str
    api_key: str | None
    origins: Sequence[str]
    target_tpot: float
    max_queue: int


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal lets open requests finish, and a second does not."""
        self.force_exit = self.should_exit
        self.should_exit = True


def serve(model: str, options: Options, settings: Settings) -> None:
    options = replace(options, reserve=RESERVE_BYTES)
    # A port that is taken should not wait for the model.
    with _bind(settings) as listener, closing(Engine.open(model, options, grammars=True)) as engine:
        desk, metrics = Desk(engine, settings.name), Metrics(engine)
        if (reachable := engine.aim_for(settings.target_tpot)) > settings.target_tpot:
            log.warning(
                "One pass over the weights takes %.0f ms, so --target-tpot is raised to %.0f ms.",
                *(1000 * engine.pace.pass_seconds, 1000 * reachable),
            )
        worker = Worker(engine, metrics, settings.max_queue)
        app = build_app(Routes(desk, worker, metrics), settings.api_key, settings.origins)
        logging.getLogger("uvicorn").setLevel(logging.ERROR)
        server = _Server(uvicorn.Config(app, lifespan="off", log_config=None, server_header=False))
        # The engine takes the GIL back after every kernel, so it cannot wait 5 ms for it.
        sys.setswitchinterval(0.0003)
        gc.freeze()  # A full collection over the libraries' objects would stall every stream.
        listener.listen(2048)
        host, port = listener.getsockname()[:2]
        if not (settings.api_key or ipaddress.ip_address(host).is_loopback):
            log.warning("Anyone who can reach this machine can use the model. See --api-key.")
        log.info(
            "Serving %s at http://%s:%d", desk.name, f"[{host}]" if ":" in host else host, port
        )
        asyncio.run(_run(server, listener, worker))
    if worker.fault:
        raise worker.fault


async def _run(server: _Server, listener: socket.socket, worker: Worker) -> None:
    worker.start(on_death=lambda: setattr(server, "should_exit", True))
    try:
        await server.serve([listener])
    finally:
        await worker.stop()


def _bind(settings: Settings) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {settings.host}, port {settings.port}: "
            f"{getattr(error, 'strerror', error)}. Choose another --host or --port."
        ) from error
    return listener
