"""From E4M3 codes and their fp32 scales to tiles. Rows take turns two bytes at a time."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from outsize.gpu.triton.codes import as_tile, joined, low_half, numbers
from outsize.gpu.triton.lines import read_field, read_words_at, sides, slots

FP8, FP8_G32 = numbers("fp8 fp8_g32")


@triton.jit
def load_fp8_tile(panels, size, pair, format: tl.constexpr):
    if format == FP8:
        scale = read_field(panels, size, pair // 2 * 66, 0, 32)
        start = pair // 2 * 66 + 2 + pair % 2 * 32
    else:
        scale, start = read_field(panels, size, pair * 36, sides(panels), 32), pair * 36 + 4
    half, side = slots(16)
    codes = joined(read_words_at(panels, size, start + 16 * side + half, tl.int16), 4)
    scales = joined((scale.to(tl.float32, bitcast=True),), 4)
    if cuda_capability_geq(8, 9):
        low, high = tl.inline_asm_elementwise(
            """{
            .reg .b32 both;
            .reg .f16 a, b;
            cvt.rn.f16x2.e4m3x2 both, $2;
            mov.b32 {a, b}, both;
            cvt.f32.f16 $0, a;
            cvt.f32.f16 $1, b;
            }""",
            "=f,=f,h", [codes], (tl.float32, tl.float32), True, 1,
        )  # fmt: skip
    else:  # With its magnitude one bit lower, a code is an f16 of its value over 256.
        words = codes.to(tl.int32)
        low, high = low_half((words << 24 >> 17) & 0xBF80), low_half((words >> 1) & 0xBF80)
        scales *= 256
    return as_tile(tl.join(low * scales, high * scales))
