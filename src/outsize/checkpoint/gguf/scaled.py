"""GGUF's NVFP4 and FP8 tensors, whose scale for each whole matrix is a tensor of its own."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from outsize.checkpoint.gguf.part import GgufPart
from outsize.checkpoint.safetensors_file import StoredTensor
from outsize.checkpoint.schemes import WHOLE
from outsize.checkpoint.stored_rows import StoredRows
from outsize.errors import ModelError
from outsize.formats.interleaving import RowField
from outsize.formats.layouts import F32, FP8, NVFP4, NVFP4_SCALED, Format
from outsize.formats.scaled import pack_nvfp4, pack_scaled
from outsize.memory.weight import Weight


def scale_name(name: str) -> str:
    return name.removesuffix(".weight") + ".scale"


def scaled_format(tensor: StoredTensor, scale: StoredTensor | None) -> Format | None:
    """None if the tensor's own blocks hold all of its scales."""
    if tensor.format is FP8:
        return FP8
    if scale and tensor.format is not NVFP4:
        raise ModelError(
            f"{tensor.path} has {scale.name} for a tensor in {tensor.dtype}, which is not "
            "supported. Only NVFP4 and F8_E4M3 may have one: use another quantisation of the model."
        )
    return NVFP4_SCALED if scale else None


class ScaledGgufPart(GgufPart):
    """A weight with a `scaled_format`. A `scale` has one value, or one for each expert."""

    def __init__(
        self,
        weight: Weight,
        tensor: StoredTensor,
        expert: int | None,
        config: Mapping[str, Any],
        scale: StoredTensor | None,
    ) -> None:
        super().__init__(weight, tensor, expert, config)
        if self.format is not tensor.format:
            raise ModelError(
                f"{tensor.name} in {tensor.path} is transposed and in {tensor.dtype}, which is not "
                "supported. Use another quantisation of the model."
            )
        count = math.prod(scale.shape) if scale else 1
        if scale and (scale.format is not F32 or count not in (1, math.prod(tensor.shape[:-2]))):
            raise ModelError(
                f"{scale.name} in {scale.path} is not one F32 for each matrix. Convert the model "
                "again."
            )
        self.format = scaled_format(tensor, scale) or self.format
        self._scale, self._place = scale, 4 * ((expert or 0) % count)

    @property
    def tensors(self) -> list[StoredTensor]:
        return [self.tensor, self._scale] if self._scale else [self.tensor]

    def stored_rows(self) -> StoredRows | None:
        if self.format is not FP8 or not self._scale:
            return None
        codes = RowField(self.tensor.start, self._row_bytes, FP8.code_bytes, FP8.code_bytes)
        scale = RowField(self._scale.start + self._place, 4, 4, 4, WHOLE, WHOLE, torch.float32)
        fields = [(self.tensor.path, codes), (self._scale.path, scale)]
        return StoredRows(fields, self.first, self.order, -FP8.nibble_run)

    def read(self, first: int, count: int) -> np.ndarray | None:
        data, factor = self._read(first, count), np.ones((1, 1), np.float32)
        if self._scale:
            factor = self._scale.read_lines(self._place, 1, 4).view(np.float32)
        if self.format is FP8:
            return pack_scaled(FP8, data, factor.repeat(count, 0), 0, data.shape[1])
        blocks = data.reshape(count, -1, NVFP4.scale_bytes + NVFP4.code_bytes)
        scales, codes = (x.reshape(count, -1) for x in np.split(blocks, [NVFP4.scale_bytes], 2))
        return pack_nvfp4(codes, scales, factor.item())
