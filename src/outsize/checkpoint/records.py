"""JSON files that state their version, and carry a checksum of what they hold."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from outsize.errors import DamagedError, ModelError
from outsize.memory.drive import checksum
from outsize.system.files import read_json, write_atomically


class RecordFormat(NamedTuple):
    """One kind of such file."""

    key: str  # Of the body.
    version: int  # Every earlier one is read too.

    def read(self, path: Path) -> dict[str, Any]:
        try:
            stored = read_json(path)
        except ModelError as error:
            raise DamagedError(f"{path} is damaged or unreadable.") from error
        return self.body_of(stored, path)

    def write(self, path: Path, body: Mapping[str, Any]) -> None:
        write_atomically(path, self.encode(body))

    def body_of(self, stored: Mapping[str, Any], path: Path) -> dict[str, Any]:
        version, body = stored.get("version"), stored.get(self.key)
        if isinstance(version, int) and version > self.version:
            raise ModelError(f"{path} was written by a newer Outsize. Upgrade to open it.")
        known = version in range(1, self.version + 1)
        if not (known and isinstance(body, dict) and stored.get("checksum") == digest(body)):
            raise DamagedError(f"{path} is damaged.")
        return body

    def encode(self, body: Mapping[str, Any]) -> bytes:
        stored = {"version": self.version, "checksum": digest(body), self.key: body}
        return json.dumps(stored).encode()


def digest(content: Any) -> str:
    return f"{checksum(json.dumps(content, sort_keys=True).encode()):016x}"
