"""A quantised tensor of a safetensors checkpoint: its codes, scales and zero points."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from outsize.checkpoint.quantisation import ACT_ORDER, unsupported
from outsize.checkpoint.safetensors_file import FLOATS, TORCH_DTYPES, StoredTensor
from outsize.checkpoint.schemes import WHOLE, Scheme
from outsize.errors import ModelError
from outsize.formats.interleaving import RowField
from outsize.formats.pack import widen
from outsize.formats.scaled import SIGNED, pack_nvfp4, pack_scaled
from outsize.system.sizes import ceil_div, round_up

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Which of a word's nibbles each of eight rows has.
_TABLE_PART = re.compile(r"\.shard_\d+(?=\.weight$)")
_POWERS = "U8", "F8_E8M0"
_SCALE_TYPES = {
    "fp8": (*FLOATS, *_POWERS),
    "int": (*FLOATS,),
    "nvfp4": ("F8_E4M3",),
    "mxfp4": _POWERS,
}


class CompanionNames(NamedTuple):
    """The names that each of the tensors beside some codes may have."""

    scales: tuple[str, ...]
    zeros: tuple[str, ...] = ()
    factor: tuple[str, ...] = ()  # NVFP4's scale for the whole tensor.
    g_idx: tuple[str, ...] = ()
    divisor: tuple[str, ...] = ()  # Of the factor, in Inkling's checkpoints.

    @classmethod
    def of(cls, codes: StoredTensor) -> "CompanionNames":
        if (stem := codes.name.removesuffix("qweight")) != codes.name:
            return cls((stem + "scales",), (stem + "qzeros",), (), (stem + "g_idx",))
        if (stem := codes.name.removesuffix("_blocks")) != codes.name:
            return cls((stem + "_scales",))
        stem = codes.name.removesuffix("_packed")
        scales = stem + "_scale", stem.removesuffix("weight") + "scale"  # The last is DeepSeek's.
        if codes.dtype == "F8_E4M3":
            shared = [_TABLE_PART.sub("", stem) + "_scale"] if _TABLE_PART.search(stem) else []
            return cls((stem + "_scale_inv", *scales, *shared))
        if codes.dtype == "U8":
            factors = stem + "_scale_2", stem + "_global_scale", stem + "_amax"
            return cls(scales, (), factors, (), (stem + "_outer_scale_denominator",))
        return cls(scales, (stem + "_zero_point",), (), (stem + "_g_idx",))


def codes_types(scheme: Scheme) -> tuple[str, ...]:
    if scheme.kind == "int":
        return ("I8" if scheme.packing == "bytes" else "I32",)
    return {"fp8": ("F8_E4M3",), "nvfp4": ("U8",), "mxfp4": ("U8", "I8")}[scheme.kind]


class QuantisedTensor:
    """A matrix of that `shape`, or a stack of them. Making one checks that the `found` companions
    suit the scheme, and reads nothing."""

    def __init__(
        self,
        codes: StoredTensor,
        scheme: Scheme,
        shape: tuple[int, ...],
        found: Mapping[str, StoredTensor],
    ) -> None:
        self.codes, self.scheme, self.shape = codes, scheme, shape
        *stacked, self.height, self.columns = shape
        self.grid = ceil_div(self.height, scheme.block[0]), ceil_div(self.columns, scheme.block[1])
        names = CompanionNames.of(codes)

        def find(names: tuple[str, ...], dtypes: tuple[str, ...]) -> StoredTensor:
            if (tensor := next(filter(None, map(found.get, names)), None)) is None:
                lacking = " or ".join(names)
                raise ModelError(f"The checkpoint lacks {lacking}. Check that it is complete.")
            if tensor.dtype not in dtypes:
                raise ModelError(
                    f"{tensor.name} in {tensor.path} is {tensor.dtype}, not {' or '.join(dtypes)}."
                )
            return tensor

        check_shape(codes, (*stacked, *self._codes_shape()))
        self.scales = find(names.scales, _SCALE_TYPES[scheme.kind])
        self.zeros = self.factor = self.g_idx = self.divisor = None
        self._check_grid(self.scales, self.grid)
        if not scheme.symmetric:
            self.zeros = find(names.zeros, ("I32",) if scheme.transposed else ("I32", "I8"))
            per_item = 32 // scheme.bits if self.zeros.dtype == "I32" else 1
            self._check_grid(self.zeros, (ceil_div(self.grid[0], per_item), self.grid[1]))
        if scheme.kind == "nvfp4":
            self.factor = find(names.factor, (*FLOATS,))
            self._check_grid(self.factor, (1, 1))
            if self.factor.name.endswith("_amax"):
                self.factor = find(names.factor, ("F32",))
                self.divisor = find(names.divisor, ("F32",))
                check_shape(self.divisor, (1,))
        if any(name in found for name in names.g_idx):
            self.g_idx = find(names.g_idx, ("I32",))
            check_shape(self.g_idx, (self.columns,))
        if (format := scheme.format(TORCH_DTYPES[self.scales.dtype])) is None:
            raise unsupported(f"F32 scales for {_describe(scheme)}", codes.name)
        self.format = format

    @property
    def tensors(self) -> list[StoredTensor]:
        others = self.zeros, self.factor, self.g_idx, self.divisor
        return [self.codes, self.scales, *filter(None, others)]

    def fields(self, matrix: int) -> list[tuple[Path, RowField]] | None:
        """Where a matrix's codes and scales lie. None if interleaving them is not enough."""
        format, (rows, columns) = self.format, self.scheme.block
        if self.zeros or self.g_idx or format.scale_type is torch.int16:
            return None
        if self.factor and self.grid[1] % 4:  # The reader takes NVFP4's scales in whole words.
            return None

        def field(
            tensor: StoredTensor, height: int, size: int, **more: Any
        ) -> tuple[Path, RowField]:
            start, stride = self._extent(tensor, matrix, height)
            return tensor.path, RowField(tensor.start + start, stride, size, size, **more)

        codes = field(self.codes, self.height, format.code_bytes, xor=0x80808080 * self._flips)
        if self.factor:
            dtype, changed = TORCH_DTYPES[self.factor.dtype], self._divides << 31
            if self.divisor:  # The reader cannot divide, so it is told which bits that changes.
                stored = self._rows(self.factor, matrix, 1, np.zeros(1, int)).view(np.float32)
                divided = _divided(stored, self.divisor)
                changed = (stored.view(np.uint32) ^ divided.view(np.uint32)).item()
            factor = field(
                self.factor, 1, dtype.itemsize, rows=WHOLE, groups=WHOLE, widen=dtype, xor=changed
            )
            return [codes, field(self.scales, self.height, format.group_columns // columns), factor]
        dtype = _scale_type(self.scales)
        scales = field(
            self.scales, self.grid[0], dtype.itemsize, rows=rows,
            groups=columns // format.group_columns,
            widen=dtype if format.scale_type is torch.float32 else None,
            xor=format.has_zero_points << self.scheme.bits - 1,
        )  # fmt: skip
        return [codes, scales]

    def read(self, matrix: int, rows: np.ndarray) -> np.ndarray | None:
        """Those rows of a matrix, which ascend, packed. None if they hold what is not a number."""
        self._check_order()
        if self.scheme.transposed:
            codes, scales, zeros = self._read_transposed(rows)
        else:
            codes = self._rows(self.codes, matrix, self.height, rows)
            blocks = rows // self.scheme.block[0]
            scales = self._rows(self.scales, matrix, self.grid[0], blocks)
            if self.factor:
                factor = _floats(self._rows(self.factor, matrix, 1, rows[:1] * 0), self.factor)
                if self.divisor:
                    factor = _divided(factor, self.divisor)
                return pack_nvfp4(codes, scales, factor.item(), self._divides, adjacent=True)
            scales, zeros = _floats(scales, self.scales), self._zero_points(matrix, blocks)
        return pack_scaled(
            self.format, codes ^ 128 if self._flips else codes, scales, zeros, self.scheme.block[1]
        )

    @property
    def _divides(self) -> bool:
        """Whether the tensor's own scale is a divisor, as in compressed-tensors."""
        return self.factor is not None and self.factor.name.endswith("_global_scale")

    @property
    def _flips(self) -> bool:
        """Whether just one of the checkpoint and the format has signed bytes."""
        signed = self.codes.dtype == "I8" and self.scheme.kind == "int"
        return signed != (self.format in SIGNED)

    def _codes_shape(self) -> tuple[int, ...]:
        rows, columns, scheme = self.height, self.columns, self.scheme
        if self.codes.name.endswith("_blocks"):
            return rows, self.grid[1], 16
        if scheme.packing == "awq":
            return columns, ceil_div(rows, 8)
        items = ceil_div(columns * scheme.bits, 8 * TORCH_DTYPES[self.codes.dtype].itemsize)
        return (items, rows) if scheme.transposed else (rows, items)

    def _check_grid(self, tensor: StoredTensor, grid: tuple[int, int]) -> None:
        """Tools differ in their dimensions of 1, and one value may serve a whole stack."""
        shape = (*self.shape[:-2], *(grid[::-1] if self.scheme.transposed else grid))
        own = [side for side in tensor.shape if side != 1]
        if own != [side for side in shape if side != 1] and (own or grid != (1, 1)):
            check_shape(tensor, shape)

    def _check_order(self) -> None:
        """A config does not always say so."""
        if self.g_idx:
            groups = np.arange(self.columns) // self.scheme.block[1]
            if not np.array_equal(self.g_idx.read().view(np.int32), groups):
                raise unsupported(f"its columns in {ACT_ORDER}", self.codes.name)

    def _extent(self, tensor: StoredTensor, matrix: int, height: int) -> tuple[int, int]:
        """Where a matrix's `height` rows begin in one of the tensors, and the bytes in each."""
        if math.prod(tensor.shape) == 1:
            return 0, tensor.size
        size = tensor.size // math.prod(self.shape[:-2])
        return matrix * size, size // height

    def _rows(self, tensor: StoredTensor, matrix: int, height: int, rows: np.ndarray) -> np.ndarray:
        start, size = self._extent(tensor, matrix, height)
        return tensor.read_rows(start // size + rows, size)

    def _zero_points(self, matrix: int, rows: np.ndarray) -> np.ndarray | int:
        """As unsigned codes. Packed ones have several rows in a word."""
        bits = self.scheme.bits
        if self.zeros is None:
            return 1 << bits - 1
        if self.zeros.dtype == "I8":
            zeros = self._rows(self.zeros, matrix, self.grid[0], rows)
            return np.asarray(zeros + (1 << bits - 1) & (1 << bits) - 1)
        lines, places = np.divmod(rows, 32 // bits)
        words = self._rows(self.zeros, matrix, ceil_div(self.grid[0], 32 // bits), lines)
        return np.asarray(words.view(np.uint32) >> bits * places[:, None] & (1 << bits) - 1)

    def _read_transposed(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | int]:
        """AWQ and GPTQ store each tensor column by column, with several rows in a zeros' word."""
        assert self.zeros
        bits, packing = self.scheme.bits, self.scheme.packing
        first = int(rows[0]) // 8 * 8
        end, rows = round_up(int(rows[-1]) + 1, 8), rows - first

        def lines(tensor: StoredTensor, count: int, bits: int) -> np.ndarray:
            start, stride = first * bits // 8, tensor.size // count
            return tensor.read_lines(start, count, min(end * bits // 8, stride) - start, stride)

        scale_bits = 8 * TORCH_DTYPES[self.scales.dtype].itemsize
        scales = _floats(lines(self.scales, self.grid[1], scale_bits), self.scales)
        words = lines(self.zeros, self.grid[1], bits).view(np.uint32)
        if (
            packing == "gptq"
        ):  # Its first version takes 1 from each, which may borrow from the next.
            words += np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
        places = np.array(_AWQ_PLACES if packing == "awq" else range(32 // bits), np.uint32)
        zeros = (words[..., None] >> bits * places & (1 << bits) - 1).reshape(len(words), -1)
        if packing == "awq":
            codes = _along_rows(lines(self.codes, self.columns, bits).view(np.uint32))
        else:
            codes = lines(self.codes, self.codes.shape[0], 32).view(np.uint32)
        codes, scales, zeros = (np.ascontiguousarray(x.T[rows]) for x in (codes, scales, zeros))
        return codes.view(np.uint8), scales, zeros


def check_shape(tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ModelError(
            f"{tensor.name} in {tensor.path} has shape {list(tensor.shape)}, but config.json "
            f"implies {list(shape)}. Check that the two belong together."
        )


def _divided(factors: np.ndarray, divisor: StoredTensor) -> np.ndarray:
    with np.errstate(all="ignore"):  # What is not finite is refused with the other scales.
        return np.asarray(factors / divisor.read().view(np.float32))


def _scale_type(tensor: StoredTensor) -> torch.dtype:
    return torch.float8_e8m0fnu if tensor.dtype == "U8" else TORCH_DTYPES[tensor.dtype]


def _floats(data: np.ndarray, tensor: StoredTensor) -> np.ndarray:
    return widen(data, _scale_type(tensor))


def _along_rows(words: np.ndarray) -> np.ndarray:
    """From AWQ's words, each of eight rows, to GPTQ's, each of eight columns."""
    if short := -len(words) % 8:
        words = np.pad(words, ((0, short), (0, 0)))
    eights = words.reshape(-1, 8, words.shape[1]).transpose(1, 0, 2).copy()
    for step, mask in (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F):
        low, high = eights.reshape(-1, 2, step, eights[0].size).swapaxes(0, 1)
        moved = (low >> 4 * step ^ high) & mask
        high ^= moved
        low ^= moved << 4 * step
    return eights[_AWQ_PLACES].transpose(1, 2, 0).reshape(eights.shape[1], -1)


def _describe(scheme: Scheme) -> str:
    groups = "" if scheme.block[1] == WHOLE else f" in groups of {scheme.block[1]}"
    return f"{'' if scheme.symmetric else 'asymmetric '}int{scheme.bits}{groups}"
