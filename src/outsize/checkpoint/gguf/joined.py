"""A weight that llama.cpp's converter cuts into several tensors."""

from collections.abc import Sequence

import numpy as np

from outsize.checkpoint.gguf.file import row_bytes
from outsize.checkpoint.gguf.part import GgufPart, floats_of, unsuited
from outsize.checkpoint.safetensors_file import StoredTensor
from outsize.formats.layouts import F32, FP8, Format
from outsize.memory.weight import Role, Weight


def joined_format(tensors: Sequence[StoredTensor]) -> Format:
    """They may differ in type. Unless all are floats of one, they are widened, and lose nothing."""
    first, *others = {tensor.format for tensor in tensors}
    return F32 if others or first.scales else first


class JoinedGgufPart(GgufPart):
    """The rows of each of the `tensors` in turn. Such weights are small, and Python reads them."""

    def __init__(self, weight: Weight, tensors: Sequence[StoredTensor]) -> None:
        self.weight, self.tensor, self.format = weight, tensors[0], joined_format(tensors)
        self._tensors = list(tensors)
        values = sum(int(np.prod(tensor.shape)) for tensor in tensors)
        for tensor in tensors:
            fits = weight.role is Role.VECTOR or tensor.shape[1:] == weight.shape[1:]
            if not fits or values != weight.parameters or tensor.format is FP8:
                raise unsuited(tensor)

    @property
    def tensors(self) -> list[StoredTensor]:
        return self._tensors

    def stored_rows(self) -> None:
        return None

    def read_vector(self) -> np.ndarray:
        return np.concatenate([self._all_floats(tensor).ravel() for tensor in self._tensors])

    def read(self, first: int, count: int) -> np.ndarray | None:
        pieces = []
        for tensor in self._tensors:
            rows = np.arange(max(first, 0), min(first + count, tensor.shape[0]))
            first -= tensor.shape[0]
            if len(rows) and self.format is tensor.format:
                pieces.append(tensor.read_rows(rows, row_bytes(self.format, tensor.shape[1])))
            elif len(rows):
                if (values := floats_of(tensor, rows)) is None:
                    return None
                pieces.append(np.ascontiguousarray(values).view(np.uint8))
        return np.concatenate(pieces)
