"""Reads safetensors files piece by piece. The library maps them, and mapped pages count as RSS."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from outsize.errors import ModelError
from outsize.formats.layouts import FORMATS, Format

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
FLOATS = {format.name.upper(): format for format in FORMATS.values() if format.dtype}
TORCH_DTYPES = {name: format.dtype for name, format in FLOATS.items() if format.dtype} | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a safetensors or GGUF file."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int
    own_format: Format | None  # If its dtype alone says.

    @property
    def format(self) -> Format:
        if self.own_format is None:
            raise ModelError(
                f"{self.name} in {self.path} is {self.dtype}. Use a checkpoint in BF16, F16 or F32."
            )
        return self.own_format

    def read(self) -> np.ndarray:
        return self.read_lines(0, 1, self.size).ravel()

    def read_rows(self, rows: np.ndarray, row_bytes: int) -> np.ndarray:
        """The bytes of each of `rows`, which never descend."""
        first, count = int(rows[0]), int(rows[-1] + 1 - rows[0])
        span = self.read_lines(first * row_bytes, 1, count * row_bytes).reshape(count, row_bytes)
        return span if (np.diff(rows) == 1).all() else span[rows - first]

    def read_lines(self, offset: int, count: int, size: int, stride: int = 0) -> np.ndarray:
        """Each of `size` bytes, and `stride` bytes after the one before."""
        lines = np.empty((count, size), np.uint8)
        try:
            with self.path.open("rb", buffering=0) as file:
                for number, line in enumerate(lines.reshape(1, -1) if stride == size else lines):
                    place = self.start + offset + number * stride
                    if os.preadv(file.fileno(), [line.data], place) != len(line):
                        raise unreadable(self.path, f"it ends before the end of {self.name}")
        except OSError as error:
            raise unreadable(self.path, error.strerror) from error
        return lines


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
    if dtype in TORCH_DTYPES and end - begin != math.prod(shape) * TORCH_DTYPES[dtype].itemsize:
        raise ValueError(name)
    return StoredTensor(
        path, name, dtype, shape, data_start + begin, end - begin, FLOATS.get(dtype)
    )


def unreadable(path: Path, reason: str | None) -> ModelError:
    return ModelError(f"Cannot read {path}: {reason}. Copy or download it again.")
