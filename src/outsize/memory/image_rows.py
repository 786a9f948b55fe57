"""The embeddings of images that nobody is reading now, kept in case they are asked about again."""

from torch import Tensor

from outsize.memory.pool import OnRead


class ImageRows:
    """A cache of the pool, of at most `limit` bytes, which drops the least recently used."""

    least_bytes = 0

    def __init__(self, limit: int) -> None:
        self.total_bytes, self._limit = 0, limit
        self._rows: dict[bytes, Tensor] = {}

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._rows

    def put(self, digest: bytes, rows: Tensor) -> None:
        if rows.nbytes <= self._limit:
            self._rows[digest] = rows
            self.total_bytes += rows.nbytes
            self.evict(self._limit)

    def take(self, digest: bytes) -> Tensor:
        self.total_bytes -= (rows := self._rows.pop(digest)).nbytes
        return rows

    def evict(self, room: int) -> None:
        while self.total_bytes > room:
            self.take(next(iter(self._rows)))

    def fill(self, room: int, on_read: OnRead) -> None:
        """Only a tower can make them again."""
