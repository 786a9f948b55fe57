"""All that chance decides of a request, fixed as it arrives."""

import hashlib
import secrets
import time
from dataclasses import dataclass, field


@dataclass
class Stamp:
    """The source of a request's seeds and ids. A copy gives the same ones in the same order, so
    another replica can carry the request on."""

    nonce: bytes = field(default_factory=secrets.token_bytes)
    created: int = field(default_factory=lambda: int(time.time()))
    _drawn: int = 0

    def seed(self) -> int:
        return int.from_bytes(self._draw(8))

    def new_id(self, prefix: str) -> str:
        return prefix + self._draw(16).hex()

    def _draw(self, size: int) -> bytes:
        self._drawn += 1
        return hashlib.blake2b(self._drawn.to_bytes(8), key=self.nonce, digest_size=size).digest()
