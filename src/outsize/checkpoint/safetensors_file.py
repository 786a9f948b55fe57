"""Reads safetensors files piece by piece. The library maps them, and mapped pages count as RSS."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from outsize.errors import ModelError
from outsize.formats.layouts import BF16, F16, F32, Format

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_FORMATS = {"F32": F32, "F16": F16, "BF16": BF16}
_SIZES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "U8": 1}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int

    @property
    def format(self) -> Format:
        if self.dtype not in _FORMATS:
            raise ModelError(
                f"{self.name} in {self.path} is {self.dtype}. Use a checkpoint in BF16, F16 or F32."
            )
        return _FORMATS[self.dtype]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.read_lines(np.frombuffer(buffer, np.uint8)[None], offset, 0)

    def read_lines(self, lines: np.ndarray, offset: int, stride: int) -> None:
        """Fills each row from `stride` bytes after the one before."""
        try:
            with self.path.open("rb") as file:
                for number, line in enumerate(lines):
                    file.seek(self.start + offset + number * stride)
                    if file.readinto(line.data) != line.nbytes:
                        raise unreadable(self.path, f"it ends before the end of {self.name}")
        except OSError as error:
            raise unreadable(self.path, error.strerror) from error


def widen(data: np.ndarray, format: Format) -> np.ndarray:
    """From bytes to fp32."""
    if format is BF16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16).astype(np.float32) if format is F16 else data.view(np.float32)


def read_header(path: Path) -> dict[str, StoredTensor]:
    return _read(path)[0]


def read_metadata(path: Path) -> dict[str, str]:
    return _read(path)[1]


def _read(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    try:
        with path.open("rb") as file:
            file_bytes = os.fstat(file.fileno()).st_size
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            if prefix == b"version ":
                raise ModelError(
                    f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`."
                )
            if length > min(MAX_HEADER_BYTES, file_bytes - 8):
                raise unreadable(path, "it is cut short, or is not a safetensors file")
            entries = json.loads(file.read(length))
        metadata = dict(entries.pop("__metadata__", None) or {})
        tensors = {name: _tensor(path, name, entry, 8 + length) for name, entry in entries.items()}
    except OSError as error:
        raise unreadable(path, error.strerror) from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise unreadable(path, "its header is damaged") from error
    for tensor in tensors.values():
        if tensor.start + tensor.size > file_bytes:
            raise unreadable(path, f"it is cut short, before the end of {tensor.name}")
    return tensors, metadata


def _tensor(path: Path, name: str, entry: dict[str, Any], data_start: int) -> StoredTensor:
    begin, end = entry["data_offsets"]
    shape, dtype = tuple(entry["shape"]), str(entry["dtype"])
    if any(type(number) is not int or number < 0 for number in (begin, end, *shape)):
        raise ValueError(name)
    if dtype in _SIZES and end - begin != math.prod(shape) * _SIZES[dtype]:
        raise ValueError(name)
    return StoredTensor(path, name, dtype, shape, data_start + begin, end - begin)


def unreadable(path: Path, reason: str | None) -> ModelError:
    return ModelError(f"Cannot read {path}: {reason}. Copy or download it again.")
