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

# Their files have the columns that rotate together side by side, even Nemotron's, where none do.
_PAIRED = (
    "llama",
    "mixtral",
    "granite",
    "granitemoe",
    "ministral3",
    "muse_glimmer_text",
    "nemotron_h",
)
TRANSPOSED = "kv_b_proj.keys", "relative_position_bias.proj"


def packed_format(name: str, tensor: StoredTensor) -> Format:
    """The blocks of a transposed tensor are widened, which loses nothing."""
    return F32 if name.endswith(TRANSPOSED) else tensor.format


class GgufPart:
    """A weight in a GGUF file. It is read as a `TensorSlice` is.

    Its row `r` is the tensor's row `first + order[r]`, or without an order, `first + r`.
    """

    def __init__(
        self, weight: Weight, tensor: StoredTensor, expert: int | None, config: Mapping[str, Any]
    ) -> None:
        self.weight, self.tensor, self.format = weight, tensor, packed_format(weight.name, tensor)
        shape, is_vector = tensor.shape, weight.role is Role.VECTOR
        self._transposed = weight.name.endswith(TRANSPOSED)
        columns = 1 if is_vector else shape[-2 if self._transposed and shape[1:] else -1]
        matrices = 1 if expert is None else shape[0]
        rows = math.prod(shape) // max(1, columns * matrices)
        self.order = _row_order(weight, rows, config)
        given = rows if self.order is None else len(self.order)
        fits = (given, columns) == (*weight.shape, 1)[:2] and (expert or 0) < matrices
        # A vector of ours may be a matrix to llama.cpp, which may then quantise it.
        self._in_blocks = is_vector and bool(self.format.scales)
        fits &= not self._in_blocks or (len(shape) == 2 and self.format is not FP8)
        if not fits or (self._transposed and len(shape) != 3):
            raise unsuited(tensor)
        self._row_bytes = 0 if self._in_blocks else row_bytes(self.format, columns)
        self.first = (expert or 0) * rows

    @property
    def tensors(self) -> list[StoredTensor]:
        return [self.tensor]

    def stored_rows(self) -> StoredRows | None:
        """None if it takes more than interleaving, and so has to come through `read`."""
        tensor, format = self.tensor, self.format
        if self._transposed or format is not tensor.format or format is FP8:
            return None
        fields = _fields(format, tensor.path, tensor.start, self._row_bytes)
        return StoredRows(fields, self.first, self.order, gguf_nibble_run(format))

    def read_vector(self) -> np.ndarray:
        name, count = self.weight.name, self.weight.shape[0]
        if self.tensor.dtype == "I32":
            return self.tensor.read().view(np.int32).astype(np.float32)
        if self._in_blocks:
            values = self._all_floats(self.tensor).ravel()[self.first :]
            values = values[:count] if self.order is None else values[self.order]
        else:
            values = widen(self._read(0, count), self.format.dtype)
        if name.endswith(".static_weight"):  # The file has each column's taps, the oldest first.
            return values.reshape(self.tensor.shape).T[::-1].ravel()
        if not name.endswith(".A_log"):
            return values
        with np.errstate(all="ignore"):
            return np.log(-values.astype(np.float64)).astype(np.float32)

    def _all_floats(self, tensor: StoredTensor) -> np.ndarray:
        if (values := floats_of(tensor, np.arange(math.prod(tensor.shape[:-1])))) is None:
            raise ModelError(f"{tensor.name} in {tensor.path} has scales that are not finite.")
        return values

    def _read(self, first: int, count: int) -> np.ndarray:
        """The bytes of each row."""
        rows = np.arange(first, first + count)
        wanted = self.first + (rows if self.order is None else self.order[rows])
        if (np.diff(wanted) == 1).all():
            return self.tensor.read_rows(wanted, self._row_bytes)
        rows, places = np.unique(wanted, return_inverse=True)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > count) + 1)
        return np.concatenate([self.tensor.read_rows(run, self._row_bytes) for run in runs])[places]

    def read(self, first: int, count: int) -> np.ndarray | None:
        """Rows of a transposed weight, as floats. None if its scales are not numbers."""
        assert self._transposed
        _, rank, size = self.tensor.shape
        rows = np.arange(first // size * rank, ((first + count - 1) // size + 1) * rank)
        if (values := floats_of(self.tensor, rows)) is None:
            return None
        turned = values.reshape(-1, rank, size).transpose(0, 2, 1).reshape(-1, rank)
        return np.ascontiguousarray(turned[first % size :][:count]).view(np.uint8)


def floats_of(tensor: StoredTensor, rows: np.ndarray) -> np.ndarray | None:
    """Those rows in fp32. None if their scales are not numbers."""
    format, columns = tensor.format, tensor.shape[-1]
    data = tensor.read_rows(rows, row_bytes(format, columns))
    if format.dtype:
        return widen(data, format.dtype)
    if (packed := pack_gguf(format, data)) is None:
        return None
    return unpack(torch.from_numpy(packed), format, len(rows), columns).numpy()


def unsuited(tensor: StoredTensor) -> ModelError:
    return ModelError(
        f"{tensor.name} in {tensor.path} is {tensor.dtype} of shape {list(tensor.shape)}, which "
        "does not suit the file's own keys. Convert the model again."
    )


@lru_cache(8)
def _fields(format: Format, path: Path, start: int, row: int) -> list[tuple[Path, RowField]]:
    """A layer's experts all ask for the same few."""
    return [(path, field) for field in gguf_fields(format, start, row)]


def is_paired(name: str, family: str) -> bool:
    return family in _PAIRED and name.rsplit(".", 2)[-2] in ("q_proj", "k_proj")


def paired_order(rows: int, head_dim: int) -> np.ndarray:
    """The file's row for each of a paired weight's."""
    return np.arange(rows).reshape(-1, head_dim // 2, 2).transpose(0, 2, 1).ravel()


def _row_order(weight: Weight, rows: int, config: Mapping[str, Any]) -> np.ndarray | None:
    """The file's row for each of the weight's, unless the same. Empty if they cannot match."""
    if rows > weight.shape[0]:
        return np.arange(0)
    if is_paired(weight.name, config["model_type"]):
        return np.arange(0) if rows % config["head_dim"] else paired_order(rows, config["head_dim"])
    module = weight.name.rsplit(".", 2)[-2]
    repeats = ".linear_attn." in weight.name and config["model_type"] != "qwen3_next"
    if module in ("in_proj_qkv", "conv1d") and repeats:
        taps = config["linear_conv_kernel_dim"] if module == "conv1d" else 1
        each = config["linear_num_value_heads"] * taps
        wanted = each * config["linear_key_head_dim"]
        if (keys := (rows - each * config["linear_value_head_dim"]) // 2) <= 0:
            return np.arange(0)
        repeated = np.arange(wanted) % keys
        return np.concatenate([repeated, keys + repeated, np.arange(2 * keys, rows)])
    return None
