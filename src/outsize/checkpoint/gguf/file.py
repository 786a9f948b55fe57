"""Reads a GGUF file's header. The `gguf` library maps the file, and mapped pages count as RSS."""

import math
import os
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from outsize.checkpoint.safetensors_file import StoredTensor, unreadable
from outsize.errors import ModelError
from outsize.formats.layouts import F32, FORMATS, FP8, Format
from outsize.system.sizes import MIB, round_up

MAX_HEADER_BYTES, MAX_ENTRIES, MAX_FILES = 128 * MIB, 1 << 22, 999
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
_FORMATS = {format.gguf.type: format for format in FORMATS.values() if format.gguf}
_FORMATS[43] = FP8  # With no blocks: its scale is a tensor of its own.
TYPE_NUMBERS = {format: number for number, format in _FORMATS.items()}
I32 = 26  # Only for tables of experts. Its rows are as long as those of F32.
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


@dataclass
class GgufHeader:
    """A file's keys, and where its tensors lie."""

    values: dict[str, Any]
    tensors: dict[str, StoredTensor]
    open_file: Callable[[Path], BinaryIO]
    spans: dict[str, range] = field(default_factory=dict)  # Where each key's type and value lie.


def files_of(path: Path) -> list[Path]:
    """All the parts of a model that was split, from any of them."""
    if not (split := _SPLIT.fullmatch(path.name)) or not 0 < int(split[2]) <= MAX_FILES:
        return [path]
    stem, count, suffix = split.groups()
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count}{suffix}") for n in range(int(count))]


def row_bytes(format: Format, columns: int) -> int:
    if format is FP8:
        return columns
    if format.scales and columns % format.group_columns:
        raise ValueError("a row is not a whole number of blocks")
    return columns * (format.scale_bytes + format.code_bytes) // format.group_columns


def open_local(path: Path) -> BinaryIO:
    return path.open("rb")


def read_small(tensor: StoredTensor, open_file: Callable[[Path], BinaryIO]) -> bytes:
    """A tensor's bytes, also from a file that has not been downloaded."""
    with open_file(tensor.path) as file:
        file.seek(tensor.start)
        return file.read(tensor.size)


def read_header(path: Path, open_file: Callable[[Path], BinaryIO] = open_local) -> GgufHeader:
    try:
        with open_file(path) as file:
            parser = _HeaderParser(path, file)
            return GgufHeader(*parser.parse(), open_file, parser.spans)
    except OSError as error:
        raise unreadable(path, error.strerror) from error
    except (ValueError, KeyError) as error:
        raise unreadable(path, "its header is damaged or cut short") from error


class _HeaderParser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._size = path, file, file.seek(0, os.SEEK_END)
        file.seek(0)
        self._left = min(self._size, MAX_HEADER_BYTES)
        self.spans: dict[str, range] = {}

    def parse(self) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
        if (magic := self._take(4)) != b"GGUF":
            mend = "Run `git lfs pull`" if magic == b"vers" else "Name one, or a model's folder"
            raise ModelError(f"{self._path} is not a GGUF file. {mend}.")
        if (version := self._number("I")) not in (2, 3):
            raise ModelError(f"{self._path} is GGUF version {version}, and only 2 and 3 are read.")
        tensors, keys = self._count(), self._count()
        values = dict(self._key() for _ in range(keys))
        entries = [self._entry() for _ in range(tensors)]
        if type(alignment := values.get("general.alignment", 32)) is not int or alignment < 1:
            raise ValueError("alignment")
        start = round_up(self._file.tell(), alignment)
        return values, {entry[0]: self._tensor(start, *entry) for entry in entries}

    def _take(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0 or len(data := self._file.read(size)) < size:
            raise ValueError("too long")
        return data

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _count(self) -> int:
        if (count := int.from_bytes(self._take(8), "little")) > MAX_ENTRIES:
            raise ValueError("too many")
        return count

    def _text(self) -> str:
        return self._texts(1)[0]

    def _texts(self, count: int) -> list[str]:
        """Without `_take`, which would double the time of a vocabulary."""
        read, texts = self._file.read, []
        for _ in range(count):
            self._left -= 8 + (size := int.from_bytes(read(8), "little"))
            if self._left < 0:
                raise ValueError("too long")
            texts.append(read(size).decode("utf-8", "replace"))
        return texts

    def _key(self) -> tuple[str, Any]:
        key, start = self._text(), self._file.tell()
        value = self._value(self._number("I"))
        self.spans[key] = range(start, self._file.tell())
        return key, value

    def _value(self, kind: int) -> Any:
        if kind != ARRAY:
            return self._text() if kind == STRING else self._number(SCALARS[kind])
        kind, count = self._number("I"), self._count()
        if kind == STRING:
            return self._texts(count)
        code = f"<{count}{SCALARS[kind]}"
        return list(struct.unpack(code, self._take(struct.calcsize(code))))

    def _entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, dimensions = self._text(), self._number("I")
        if not 1 <= dimensions <= 4:
            raise ValueError("dimensions")
        shape = tuple(self._number("Q") for _ in range(dimensions))[::-1]
        return name, shape, self._number("I"), self._number("Q")

    def _tensor(
        self, start: int, name: str, shape: tuple[int, ...], kind: int, offset: int
    ) -> StoredTensor:
        indices = kind == I32 and name.endswith("tid2eid.weight")
        if (format := F32 if indices else _FORMATS.get(kind)) is None:
            raise ModelError(
                f"{name} in {self._path} is of type {kind}, which is not one of llama.cpp's for "
                "weights. Use a file that llama.cpp itself quantised."
            )
        size = math.prod(shape[:-1]) * row_bytes(format, shape[-1])
        if start + offset + size > self._size:
            raise unreadable(self._path, f"it is cut short, before the end of {name}")
        dtype = "F8_E4M3" if format is FP8 else "I32" if indices else format.name.upper()
        return StoredTensor(self._path, name, dtype, shape, start + offset, size, format)
