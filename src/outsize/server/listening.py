"""The socket that a server listens at."""

import ipaddress
import logging
import socket

from starlette.types import ASGIApp

from outsize.errors import InputError
from outsize.options.serving import ServerOptions
from outsize.reporting.progress import log
from outsize.server.connections import HttpServer


def bind(settings: ServerOptions) -> socket.socket:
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


def listen(
    app: ASGIApp, listener: socket.socket, settings: ServerOptions, max_queue: int
) -> tuple[HttpServer, str]:
    """Gives a server that is yet to be run, and its URL."""
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    server = HttpServer(app, listener, max_queue)
    listener.listen(2048)
    host, port = listener.getsockname()[:2]
    if not (settings.api_key or ipaddress.ip_address(host).is_loopback):
        log.warning("Anyone who can reach this machine can use the model. See --api-key.")
    return server, f"http://{f'[{host}]' if ':' in host else host}:{port}"
