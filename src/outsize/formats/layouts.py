"""The weight formats, each as one descriptor. docs/formats.md describes their bytes.

A matrix is cut into panels of 16 rows, and a row into groups of columns that share their scales.
A block is a panel's next few groups: all their scales and then all their codes, with the rows
interleaved. Packing, sizing, reading checkpoints and the reference unpacker all follow from that.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from enum import IntEnum
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from outsize._native import GROUP_COLUMNS, PANEL_ROWS, set_codebook
from outsize.formats import codebooks
from outsize.system.sizes import ceil_div

FLOAT, BYTES, NIBBLES = range(3)  # `Arithmetic` in csrc/kernels/kernels.h.
FORMATS: dict[str, "Format"] = {}


class Activations(IntEnum):
    """What a CPU's matmul makes of its input, as in csrc/kernels/kernels.h."""

    FLOAT = 0
    ROTATED_INT8 = 1  # After the Hadamard transform that the weights have had.
    INT8 = 2


_RECORD_BYTES = 128, 44, 68  # For a group of each.


@dataclass(frozen=True)
class GgufForm:
    """How a GGUF file holds a format: each group's scales and codes together, as a block."""

    type: int
    scales_last: bool = False
    reorder: bool = False  # Whether its low nibbles are a group's first half, and ours adjacent.


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A weight format. Making one enters it in `FORMATS`."""

    name: str
    number: int  # `Format` in csrc/kernels/kernels.h. Kernels are given it as `code`.
    group_columns: int
    code_bytes: int  # For one row's group, as `scales` is.
    _: KW_ONLY
    scales: int = 1
    scale_type: torch.dtype = torch.float16
    groups: int = 1  # In a block.
    lane_bytes: int = 4  # How much of a row's codes lies together.
    # Where safetensors' adjacent nibbles go: each run of bytes has its first half in the low ones.
    nibble_run: int = 0
    activations: Activations = Activations.FLOAT
    integer: bool = True  # Whether its codes stand for integers that fit a byte.
    has_codebook: bool = False
    has_zero_points: bool = False  # In the bits of an fp32 scale that a 16-bit one leaves free.
    # A value is one of these: a plain float, its scale times its code's entry in a table, what a
    # function makes of a group's scales and int32 bytes, or else what `gguf` makes of a block.
    dtype: torch.dtype | None = None
    table: np.ndarray | None = None
    decode: Callable[[Tensor, Tensor], Tensor] | None = None
    compresses: "Format | None" = None  # Without loss, so its true size depends on the values.
    gguf: GgufForm | None = None

    def __post_init__(self) -> None:
        FORMATS.setdefault(self.name, self)

    def __repr__(self) -> str:
        return self.name + " by int8" * (self.activations is Activations.INT8)

    @cached_property
    def code(self) -> int:
        """Its number for the kernels, which then have its codebook too."""
        if self.has_codebook:
            set_codebook(self.number, codebooks.tables(self.name))
        return self.number

    @cached_property
    def rotated(self) -> bool:
        """Whether it holds the Hadamard transform of each group."""
        return self.activations is Activations.ROTATED_INT8

    @cached_property
    def takes_int8(self) -> bool:
        """Whether a CPU multiplies it by int8 activations, rather than fp32."""
        return self.activations is not Activations.FLOAT

    @cached_property
    def input_form(self) -> tuple[Activations, bool]:
        """Formats that agree in this can share a prepared input on a GPU."""
        return self.activations, self.dtype is torch.float16

    @cached_property
    def with_int8(self) -> "Format":
        """The same bytes, multiplied by int8 activations if they can be."""
        if self.takes_int8 or not (self.integer and self.scales):
            return self
        return replace(self, activations=Activations.INT8)

    @property
    def arithmetic(self) -> int:
        return FLOAT if not self.takes_int8 else NIBBLES if self in (Q4, Q4Z) else BYTES

    @cached_property
    def scale_bytes(self) -> int:
        return self.scales * self.scale_type.itemsize

    @cached_property
    def block_columns(self) -> int:
        return self.groups * self.group_columns

    @cached_property
    def block_bytes(self) -> int:
        return PANEL_ROWS * self.groups * (self.scale_bytes + self.code_bytes)

    @property
    def value_bytes(self) -> int:
        """The size of one value of a float format."""
        return self.code_bytes // self.group_columns

    @property
    def bits(self) -> float:
        """For each value, with its share of the scales."""
        return 8 * (self.scale_bytes + self.code_bytes) / self.group_columns

    def matrix_bytes(self, rows: int, columns: int) -> int:
        return ceil_div(rows, PANEL_ROWS) * ceil_div(columns, self.block_columns) * self.block_bytes

    def prepared_bytes(self, tokens: int, columns: int) -> int:
        """The room that activations take once arranged for matmul with this format."""
        return tokens * ceil_div(columns, GROUP_COLUMNS) * _RECORD_BYTES[self.activations]


def bit_fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Cuts bytes into fields. Each run of bytes gives all its lowest, and then all its next."""
    shifts = torch.arange(0, 8, bits, dtype=data.dtype, device=data.device)[:, None]
    return torch.flatten(data.unflatten(-1, (-1, 1, run)) >> shifts & (1 << bits) - 1, -3)


def _q4(scales: Tensor, data: Tensor) -> Tensor:
    return bit_fields(data, 4, 4) * scales[..., :1] + scales[..., 1:]


def _q4z(scale: Tensor, data: Tensor) -> Tensor:
    zero = (scale.view(torch.int32) >> 13 & 63) / 8
    return (bit_fields(data, 4, 4) - zero) * scale


def _q4_or_q5(scales: Tensor, data: Tensor) -> Tensor:
    """GGUF's. The fifth bits come first, and without an offset the codes are centred."""
    codes, middle, scale = bit_fields(data[..., -16:], 4, 16), 8, scales[..., :1]
    if data.shape[-1] > 16:
        codes, middle = codes + 16 * bit_fields(data[..., :4], 1), 16
    return codes * scale + (scales[..., 1:] if scales.shape[-1] > 1 else scale * -middle)


def _q4_k_or_q5_k(scales: Tensor, data: Tensor) -> Tensor:
    """12 bytes hold a scale and a minimum of 6 bits for each 32 columns. Any fifth bits follow."""
    codes = bit_fields(data[..., -128:], 4, 32)
    if data.shape[-1] > 140:
        codes += 16 * bit_fields(data[..., 12:44], 1, 32)
    first, last = data[..., :8].unflatten(-1, (2, 4)), bit_fields(data[..., 8:12], 4, 4)
    small = torch.cat([first & 63, last.view_as(first) + (first >> 6 << 4)], -1)
    steps, minima = (scales[..., None] * small).repeat_interleave(32, -1).unbind(-2)
    return codes * steps - minima


def _q6_k(scale: Tensor, data: Tensor) -> Tensor:
    codes = bit_fields(data[..., :128], 4, 64) + 16 * bit_fields(data[..., 128:192], 2, 32) - 32
    return codes * (scale * ((data[..., 192:] ^ 128) - 128)).repeat_interleave(16, -1)


def _nvfp4(words: Tensor, data: Tensor) -> Tensor:
    """An E4M3 scale for each 16 columns, and then an fp32 factor, or minus a divisor."""
    scales = words[..., :4].contiguous().view(torch.uint8) & 127
    scales, last = scales.view(torch.float8_e4m3fn).float(), words[..., 4:].view(torch.float32)
    scales = torch.where(last < 0, scales / -last, scales * last).repeat_interleave(16, -1)
    return scales.new_tensor(_E2M1)[bit_fields(data, 4, 8)] * scales


def _int4(scale: Tensor, data: Tensor) -> Tensor:
    return (bit_fields(data, 4, 4) - 8) * scale


def _uint8(scale: Tensor, codes: Tensor) -> Tensor:
    """The scale's lowest byte is the zero point."""
    word = scale.view(torch.int32)
    return (codes - (word & 255)) * (word & ~255).view(torch.float32)


def _uint4(scale: Tensor, data: Tensor) -> Tensor:
    return _uint8(scale, bit_fields(data, 4, 4))


def _short_zero_points(halves: Tensor, data: Tensor) -> Tensor:
    """Two runs' scales, cut to bf16. Then a byte for each: 4 more bits, over the zero point."""
    rests = halves[..., 2:].contiguous().view(torch.uint8).int()
    words = halves[..., :2].int() << 16 | (rests & 240) << 8 | rests & 15
    return _uint4(words.view(torch.float32)[..., None], data.unflatten(-1, (2, -1))).flatten(-2)


_BYTES = np.arange(256, dtype=np.uint8)
_INT8 = _BYTES.view(np.int8)
_E4M3 = torch.from_numpy(_BYTES).view(torch.float8_e4m3fn).float().numpy()
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
_ROTATED = Activations.ROTATED_INT8

F32 = Format("f32", 0, 32, 128, scales=0, dtype=torch.float32, gguf=GgufForm(0))
F16 = Format("f16", 1, 32, 64, scales=0, lane_bytes=2, dtype=torch.float16, gguf=GgufForm(1))
BF16 = Format("bf16", 2, 32, 64, scales=0, dtype=torch.bfloat16, gguf=GgufForm(30))
Q8 = Format("q8", 3, 32, 32, groups=2, activations=_ROTATED, table=np.arange(-128, 128))
# Only read, in packed models of versions 1 and 2.
Q4 = Format("q4", 4, 32, 16, scales=2, activations=_ROTATED, decode=_q4)
COMPRESSED = Format("compressed", 5, 64, 91, scales=0, compresses=BF16)
_fp8 = partial(Format, scale_type=torch.float32, lane_bytes=2, integer=False, table=_E4M3)
FP8 = _fp8("fp8", 6, 128, 128)
MXFP4 = Format(
    "mxfp4",
    7,
    32,
    16,
    scale_type=torch.float8_e8m0fnu,
    groups=2,
    lane_bytes=2,
    table=_E2M1,
    gguf=GgufForm(39, reorder=True),
)
Q4Z = Format("q4z", 8, 32, 16, groups=2, activations=_ROTATED, decode=_q4z)
Q4_0 = Format("q4_0", 9, 32, 16, groups=2, nibble_run=16, decode=_q4_or_q5, gguf=GgufForm(2))
Q4_1 = Format("q4_1", 10, 32, 16, scales=2, groups=2, decode=_q4_or_q5, gguf=GgufForm(3))
Q5_0 = Format("q5_0", 11, 32, 20, groups=2, decode=_q4_or_q5, gguf=GgufForm(6))
Q5_1 = Format("q5_1", 12, 32, 20, scales=2, groups=2, decode=_q4_or_q5, gguf=GgufForm(7))
Q8_0 = Format("q8_0", 13, 32, 32, groups=2, table=_INT8, gguf=GgufForm(8))
Q4_K = Format("q4_k", 14, 256, 140, scales=2, decode=_q4_k_or_q5_k, gguf=GgufForm(12))
Q5_K = Format("q5_k", 15, 256, 172, scales=2, decode=_q4_k_or_q5_k, gguf=GgufForm(13))
Q6_K = Format("q6_k", 16, 256, 208, decode=_q6_k, gguf=GgufForm(14, scales_last=True))
Q2_K = Format("q2_k", 17, 256, 80, scales=2, gguf=GgufForm(10, scales_last=True))
Q3_K = Format("q3_k", 18, 256, 108, gguf=GgufForm(11, scales_last=True))
Q1_0 = Format("q1_0", 19, 128, 16, table=np.array([-1, 1]), gguf=GgufForm(41))
TQ1_0 = Format("tq1_0", 20, 256, 52, gguf=GgufForm(34, scales_last=True))
TQ2_0 = Format("tq2_0", 21, 256, 64, gguf=GgufForm(35, scales_last=True))
_iq = partial(Format, has_codebook=True)
IQ1_S = _iq("iq1_s", 22, 256, 48, gguf=GgufForm(19))
# In this one and in IQ4_XS, the f16 shares its words with other fields.
IQ1_M = _iq("iq1_m", 23, 256, 48, scales=2, scale_type=torch.int32, gguf=GgufForm(29, True))
IQ2_XXS = _iq("iq2_xxs", 24, 256, 64, gguf=GgufForm(16))
IQ2_XS = _iq("iq2_xs", 25, 256, 72, gguf=GgufForm(17))
IQ2_S = _iq("iq2_s", 26, 256, 80, gguf=GgufForm(22))
IQ3_XXS = _iq("iq3_xxs", 27, 256, 96, gguf=GgufForm(18))
IQ3_S = _iq("iq3_s", 28, 256, 108, gguf=GgufForm(21))
IQ4_NL = _iq("iq4_nl", 29, 32, 16, groups=2, gguf=GgufForm(20))
IQ4_XS = _iq("iq4_xs", 30, 256, 132, scale_type=torch.int32, gguf=GgufForm(23))
NVFP4 = Format("nvfp4", 31, 64, 32, scale_type=torch.int32, gguf=GgufForm(40))
NVFP4_SCALED = Format(
    "nvfp4_scaled", 32, 256, 128, scales=5, scale_type=torch.int32, nibble_run=8, decode=_nvfp4
)
# formats/scaled.py says which of these holds a checkpoint's integers, and writes their scales.
_bf16 = partial(Format, scale_type=torch.bfloat16, groups=2)
INT4_G32 = _bf16("int4_g32", 33, 32, 16, nibble_run=4, decode=_int4)
INT8_G32 = _bf16("int8_g32", 34, 32, 32, table=_INT8)
INT8_G128 = Format("int8_g128", 35, 128, 128, scale_type=torch.float32, table=_INT8)
_asymmetric = partial(Format, has_zero_points=True)
_short = partial(
    _asymmetric, scales=3, scale_type=torch.int16, nibble_run=4, decode=_short_zero_points
)
UINT4_G32 = _short("uint4_g32", 36, 64, 32)
UINT4_G64 = _short("uint4_g64", 37, 128, 64)
_word = partial(_asymmetric, scale_type=torch.float32)
UINT4_G128 = _word("uint4_g128", 38, 128, 64, nibble_run=4, decode=_uint4)
UINT8_G32 = _word("uint8_g32", 39, 32, 32, decode=_uint8)
UINT8_G128 = _word("uint8_g128", 40, 128, 128, decode=_uint8)
Q2_0 = Format("q2_0", 41, 64, 16, table=np.arange(-1, 3), gguf=GgufForm(42))
FP8_G32 = _fp8("fp8_g32", 42, 32, 32, groups=2)
