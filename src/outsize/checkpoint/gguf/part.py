"""One weight's rows in a GGUF file, whose converter reorders or transforms some of them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from outsize.checkpoint.gguf.file import row_bytes
from outsize.checkpoint.safetensors_file import StoredTensor
from outsize.errors import ModelError
from outsize.formats.layouts import F32, Format
from outsize.formats.pack import pack_gguf, widen
from outsize.formats.unpack import unpack
from outsize.memory.weight import Role, Weight

_PAIRED = "llama", "mixtral", "granite", "granitemoe"  # Their files rotate adjacent columns.


def packed_format(name: str, tensor: StoredTensor) -> Format:
    """DeepSeek's `attn_k_b` is transposed, so its blocks are widened, which loses nothing."""
    return F32 if name.endswith("kv_b_proj.keys") else tensor.format


class GgufPart:
    """A weight in a GGUF file. It is read as a `TensorSlice` is."""

    scales_name = None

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
        fits = (len(self._order), columns) == (*weight.shape, 1)[:2] and (expert or 0) < matrices
        if not fits or (is_vector and self.format.scales) or (self._transposed and len(shape) != 3):
            raise ModelError(
                f"{self.tensor.name} in {self.tensor.path} is {self.tensor.dtype} of shape "
                f"{list(shape)}, which does not suit the file's own keys. Convert the model again."
            )
        self._row_bytes, self._first = row_bytes(self.format, columns), (expert or 0) * rows

    def read_vector(self) -> np.ndarray:
        values = widen(self._read(0, self.weight.shape[0]), self.format.dtype)
        if not self.weight.name.endswith(".A_log"):
            return values
        with np.errstate(all="ignore"):
            return np.log(-values.astype(np.float64)).astype(np.float32)

    def read(self, first: int, count: int) -> np.ndarray | None:
        if self._transposed:
            return self._read_transposed(first, count)
        data = self._read(first, count)
        return pack_gguf(self.format, data) if self.format.scales else data

    def _read(self, first: int, count: int) -> np.ndarray:
        """The bytes of each row."""
        wanted = self._first + self._order[first : first + count]
        if (np.diff(wanted) == 1).all():
            return self.tensor.read_rows(wanted, self._row_bytes)
        rows, places = np.unique(wanted, return_inverse=True)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > count) + 1)
        return np.concatenate([self.tensor.read_rows(run, self._row_bytes) for run in runs])[places]

    def _read_transposed(self, first: int, count: int) -> np.ndarray | None:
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


def _row_order(weight: Weight, rows: int, config: Mapping[str, Any]) -> np.ndarray:
    """The file's row for each of the weight's. It is empty if they cannot match."""
    module = weight.name.split(".")[-2]
    if rows > weight.shape[0]:
        return np.arange(0)
    order = np.arange(rows)
    if module in ("q_proj", "k_proj") and config["model_type"] in _PAIRED:
        half = config["head_dim"] // 2
        if rows % (2 * half):
            return order[:0]
        return order.reshape(-1, half, 2).transpose(0, 2, 1).ravel()
    if module in ("in_proj_qkv", "conv1d"):
        taps = config["linear_conv_kernel_dim"] if module == "conv1d" else 1
        each = config["linear_num_value_heads"] * taps
        wanted = each * config["linear_key_head_dim"]
        if (keys := (rows - each * config["linear_value_head_dim"]) // 2) <= 0:
            return order[:0]
        repeated = np.arange(wanted) % keys
        return np.concatenate([repeated, keys + repeated, order[2 * keys :]])
    return order
