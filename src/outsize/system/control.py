"""The socket by which a command reaches a server on this machine.

Its name is an abstract one, so nothing is left behind. Those have no permissions, so each end
checks who the other is.
"""

import json
import os
import socket
import struct
from typing import Any

from outsize.errors import InputError


def address(port: int) -> str:
    return f"\0outsize-{port}"


def is_own_user(connection: socket.socket) -> bool:
    """Root may also command another user's server."""
    return _user(connection) in (0, os.geteuid())


def send(port: int, command: dict[str, Any]) -> dict[str, Any]:
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(address(port))
        except OSError as error:
            raise InputError(
                f"No server on this machine has port {port}. Start one, or give its --port."
            ) from error
        if os.geteuid() not in (0, _user(connection)):
            raise InputError(f"The server on port {port} belongs to another user.")
        connection.sendall(json.dumps(command).encode() + b"\n")
        with connection.makefile("rb") as lines:
            line = lines.readline()
    answer: dict[str, Any] = json.loads(line) if line else {"error": "The server has stopped."}
    if "error" in answer:
        raise InputError(answer["error"])
    return answer


def _user(connection: socket.socket) -> int:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return int(struct.unpack("iII", peer)[1])
