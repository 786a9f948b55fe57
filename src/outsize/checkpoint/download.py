"""Fetches a large file from the Hub in ranges, and carries on where an earlier try broke off.

`huggingface_hub` forgets a broken download, and above 50 GB insists on Xet, whose buffers are
outside any budget.
"""

import hashlib
import io
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import constants, errors, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

from outsize.errors import ModelError, brief
from outsize.reporting.progress import bar
from outsize.system.sizes import GIB, KIB, MIB, format_size

RANGE_BYTES = GIB
FIRST_READ_BYTES, LARGEST_READ_BYTES = 64 * KIB, 4 * MIB
PAUSES = 0, 1, 2, 4, 8  # Seconds before each new try, while tries bring nothing.
_SHA256 = re.compile("[0-9a-f]{64}")


class RemoteFile(io.RawIOBase):
    """A file on the Hub, read by ranged requests that grow while it is read straight on."""

    def __init__(
        self, url: str, size: int, explained: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._url, self._size, self._explained = url, size, explained
        self._position, self._start, self._held = 0, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not 0 <= (at := self._position - self._start) < len(self._held):
            count = 4 * len(self._held) if at == len(self._held) else 0
            end = self._position + min(max(count, FIRST_READ_BYTES), LARGEST_READ_BYTES)
            with self._explained():
                self._held = b"".join(_chunks(self._url, self._position, min(end, self._size)))
            self._start, at = self._position, 0
        data = self._held[at : at + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def bytes_held(path: Path) -> int:
    """How much of it has arrived."""
    return next((each.stat().st_size for each in (path, _partial(path)) if each.exists()), 0)


def download(url: str, path: Path, size: int, etag: str, lock: Path) -> None:
    """`path` appears only when it is whole. An `etag` that is a SHA-256 is checked."""
    partial, name = _partial(path), url.rpartition("/")[2]
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        if path.exists():
            return
        with partial.open("a+b") as file:
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256")
            with bar(f"Downloading {name}", size, done=file.tell()) as progress:
                for chunk in _chunks(url, file.tell(), size):
                    digest.update(chunk)
                    progress.update(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())
        if bytes_held(path) != size or (_SHA256.fullmatch(etag) and digest.hexdigest() != etag):
            partial.unlink()
            raise ModelError(f"{name} arrived damaged, and was dropped. Run the command again.")
        partial.replace(path)


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.incomplete")


def _chunks(url: str, start: int, size: int) -> Iterator[bytes]:
    pauses = iter(PAUSES)
    while start < size:
        try:
            for chunk in _range(url, start, min(size, start + RANGE_BYTES), size):
                start, pauses = start + len(chunk), iter(PAUSES)
                yield chunk
        except errors.HfHubHTTPError:
            raise
        except Exception as error:  # The client's transports raise many unrelated types.
            if (pause := next(pauses, None)) is None:
                raise ModelError(
                    f"The download of {url} broke off after {format_size(start)} of "
                    f"{format_size(size)}: {brief(error)}. The same command carries on from there."
                ) from error
            time.sleep(pause)


def _range(url: str, start: int, end: int, stop: int) -> Iterator[bytes]:
    """Each asks the Hub anew, since the addresses that it redirects to expire."""
    headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    with http_stream_backoff(
        "GET",
        url,
        headers=build_hf_headers() | headers,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        retry_on_exceptions=(),
    ) as response:
        hf_raise_for_status(response)
        # A server that knows no ranges sends the whole file, which is read as far as `stop`.
        stated = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        at = int(stated[1]) if stated else 0
        if at > start:
            raise ConnectionError("the server sent another range")
        for chunk in response.iter_bytes():
            if at + len(chunk) > start:
                yield chunk[max(0, start - at) : stop - at]
            if (at := at + len(chunk)) >= stop:
                break
        if at <= start:
            raise ConnectionError("the server sent nothing")
