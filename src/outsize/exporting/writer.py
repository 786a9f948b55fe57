"""Writes a GGUF file. The `gguf` library's writer needs each tensor whole, in memory."""

import glob
import os
import shutil
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from outsize.checkpoint.gguf.file import ARRAY, SCALARS, STRING, GgufHeader
from outsize.checkpoint.packing import DISK_MARGIN, SYNC_BYTES
from outsize.errors import BudgetError
from outsize.reporting.progress import bar
from outsize.system.files import atomic_file, nearest_existing
from outsize.system.sizes import format_size, round_up

VERSION, ALIGNMENT = 3, 32
_NUMBERS = {code: number for number, code in SCALARS.items()}
Chunks = Iterable[tuple[int, np.ndarray]]  # Each is a place in a tensor, and the bytes there.


class Entry(NamedTuple):
    """A tensor to write. Whatever its chunks leave out is zero."""

    name: str
    shape: tuple[int, ...]
    type: int
    size: int
    chunks: Callable[[], Chunks]


def encode(value: Any) -> bytes:
    """A key's type and value, in the types that llama.cpp expects. Bytes are encoded already.

    Numbers have 32 bits, and whole ones a sign only in a list. An array of NumPy's keeps its type.
    """
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _text(value)
    if isinstance(value, np.ndarray):
        kind = _NUMBERS[{"uint64": "Q"}[value.dtype.name]]
        return struct.pack("<IIQ", ARRAY, kind, len(value)) + value.tobytes()
    if not isinstance(value, list):
        code = {bool: "?", int: "I", float: "f"}[type(value)]
        return struct.pack(f"<I{code}", _NUMBERS[code], value)
    if not value or isinstance(value[0], str):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_text, value))
    code = {bool: "?", int: "i", float: "f"}[type(value[0])]
    return struct.pack(f"<IIQ{len(value)}{code}", ARRAY, _NUMBERS[code], len(value), *value)


def copied_keys(header: GgufHeader, path: Path) -> dict[str, bytes]:
    """Each key's very bytes, but for those that say how the file at `path` is laid out."""
    keys = {}
    with header.open_file(path) as file:
        for key, span in header.spans.items():
            if key != "general.alignment" and not key.startswith("split."):
                file.seek(span.start)
                keys[key] = file.read(len(span))
    return keys


def write_gguf(path: Path, keys: Mapping[str, Any], entries: Sequence[Entry]) -> None:
    """Checks the disk first. The file appears whole, or not at all."""
    *offsets, size = accumulate((round_up(x.size, ALIGNMENT) for x in entries), initial=0)
    header = _header(keys, entries, offsets)
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):  # Left by a kill.
        draft.unlink()
    _check_disk(path, len(header) + size)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file, bar(f"Writing {path.name}", size) as progress:
        file.write(header)
        file.truncate(len(header) + size)
        unsynced = 0
        for entry, offset in zip(entries, offsets, strict=True):
            for start, data in entry.chunks():
                assert start + data.nbytes <= entry.size
                file.seek(len(header) + offset + start)
                file.write(np.ascontiguousarray(data).data)
                progress.update(data.nbytes)
                if (unsynced := unsynced + data.nbytes) >= SYNC_BYTES:
                    _drop_from_cache(file)
                    unsynced = 0


def _header(keys: Mapping[str, Any], entries: Sequence[Entry], offsets: Sequence[int]) -> bytes:
    parts = [b"GGUF", struct.pack("<IQQ", VERSION, len(entries), len(keys))]
    for key, value in keys.items():
        parts += [_text(key), encode(value)]
    for (name, shape, kind, *_), offset in zip(entries, offsets, strict=True):
        parts += [_text(name), struct.pack(f"<I{len(shape)}Q", len(shape), *shape[::-1])]
        parts += [struct.pack("<IQ", kind, offset)]
    size = sum(map(len, parts))
    return b"".join([*parts, bytes(round_up(size, ALIGNMENT) - size)])


def _text(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def _check_disk(path: Path, size: int) -> None:
    need, free = size + DISK_MARGIN, shutil.disk_usage(nearest_existing(path)).free
    if need > free:
        raise BudgetError(
            f"{path} needs {format_size(need)} of disk, and {format_size(free)} is free. Free "
            "some, or choose another drive or a smaller --type."
        )


def _drop_from_cache(file: BinaryIO) -> None:
    """Or a file larger than RAM would push everything else out of it."""
    file.flush()
    os.fdatasync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
