"""One weight's rows in a GGUF file, whose converter reorders or transforms some of them."""

import math
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from outsize.checkpoint.gguf.file import row_bytes
from outsize.checkpoint.safetensors_file import StoredTensor
from outsize.checkpoint.stored_rows import StoredRows
from outsize.errors import ModelError
from outsize.formats.interleaving import RowField, gguf_fields, gguf_nibble_run
from outsize.formats.layouts import F32, FP8, Format
from outsize.formats.pack import pack_gguf, widen
from outsize.formats.unpack import unpack
from outsize.memory.weight import Role, Weight

_PAIRED = "llama", "mixtral", "granite", "granitemoe"  # Their files rotate adjacent columns.


def packed_format(name: str, tensor: StoredTensor) -> Format:
    """DeepSeek's `attn_k_b` is transposed, so its blocks are widened, which loses nothing."""
    return F32 if name.endswith("kv_b_proj.keys") else tensor.format


class GgufPart:
    """A weight in a GGUF file. It is read as a `TensorSlice` is."""

    def __init__(
        self, weight: Weight, tensor: StoredTensor, expert: int | None, config: Mapping[str, Any]
    ) -> None:
        self.weight, self.tensor, self.format = weight, tensor, packed_format(weight.name, tensor)
        shape, is_vector = tensor.shape, weight.role is Role.VECTOR
        self._transposed = weight.name.endswith("kv_b_proj.keys")
        columns = 1 if is_vector else shape[-2 if self._transposed and shape[1:] else -1]
        matrices = 1 if expert is None else shape[0]
        rows = math.prod(shape) // max(1, columns * matrices)
        self._order = _row_order(weight, rows, config)
        given = rows if self._order is None else len(self._order)
        fits = (given, columns) == (*weight.shape, 1)[:2] and (expert or 0) < matrices
        if not fits or (is_vector and self.format.scales) or (self._transposed and len(shape) != 3):
            raise ModelError(
                f"{self.tensor.name} in {self.tensor.path} is {self.tensor.dtype} of shape "
                f"{list(shape)}, which does not suit the file's own keys. Convert the model again."
            )
        self._row_bytes, self._first = row_bytes(self.format, columns), (expert or 0) * rows

    @property
    def tensors(self) -> list[StoredTensor]:
        return [self.tensor]

    def stored_rows(self) -> StoredRows | None:
        """None if it takes more than interleaving, and so has to come through `read`."""
        tensor, format = self.tensor, self.format
        if self._transposed or format is not tensor.format or format is FP8:
            return None
        fields = _fields(format, tensor.path, tensor.start, self._row_bytes)
        return StoredRows(fields, self._first, self._order, gguf_nibble_run(format))

    def read_vector(self) -> np.ndarray:
        values = widen(self._read(0, self.weight.shape[0]), self.format.dtype)
        if not self.weight.name.endswith(".A_log"):
            return values
        with np.errstate(all="ignore"):
            return np.log(-values.astype(np.float64)).astype(np.float32)

    def _read(self, first: int, count: int) -> np.ndarray:
        """The bytes of each row."""
        rows = np.arange(first, first + count)
        wanted = self._first + (rows if self._order is None else self._order[rows])
        if (np.diff(wanted) == 1).all():
            return self.tensor.read_rows(wanted, self._row_bytes)
        rows, places = np.unique(wanted, return_inverse=True)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > count) + 1)
        return np.concatenate([self.tensor.read_rows(run, self._row_bytes) for run in runs])[places]

    def read(self, first: int, count: int) -> np.ndarray | None:
        """Rows of a transposed weight, as floats. None if its scales are not numbers."""
        assert self._transposed
        (_, rank, size), format = self.tensor.shape, self.tensor.format
        rows = np.arange(first // size * rank, ((first + count - 1) // size + 1) * rank)
        data = self.tensor.read_rows(rows, row_bytes(format, size))
        if format.dtype:
            values = widen(data, format.dtype)
        elif (packed := pack_gguf(format, data)) is None:
            return None
        else:
            values = unpack(torch.from_numpy(packed), format, len(rows), size).numpy()
        turned = values.reshape(-1, rank, size).transpose(0, 2, 1).reshape(-1, rank)
        return np.ascontiguousarray(turned[first % size :][:count]).view(np.uint8)


@lru_cache(8)
def _fields(format: Format, path: Path, start: int, row: int) -> list[tuple[Path, RowField]]:
    """A layer's experts all ask for the same few."""
    return [(path, field) for field in gguf_fields(format, start, row)]


def _row_order(weight: Weight, rows: int, config: Mapping[str, Any]) -> np.ndarray | None:
    """The file's row for each of the weight's, unless the same. Empty if they cannot match."""
    if rows > weight.shape[0]:
        return np.arange(0)
    module = weight.name.rsplit(".", 2)[-2]
    if module in ("q_proj", "k_proj") and config["model_type"] in _PAIRED:
        half = config["head_dim"] // 2
        if rows % (2 * half):
            return np.arange(0)
        return np.arange(rows).reshape(-1, half, 2).transpose(0, 2, 1).ravel()
    if module in ("in_proj_qkv", "conv1d"):
        taps = config["linear_conv_kernel_dim"] if module == "conv1d" else 1
        each = config["linear_num_value_heads"] * taps
        wanted = each * config["linear_key_head_dim"]
        if (keys := (rows - each * config["linear_value_head_dim"]) // 2) <= 0:
            return np.arange(0)
        repeated = np.arange(wanted) % keys
        return np.concatenate([repeated, keys + repeated, np.arange(2 * keys, rows)])
    return None
