// The formats of four-bit floats. Twice an E2M1 value is an integer.
#pragma once

#include "kernels/codes.h"

namespace outsize::OUTSIZE_ISA {

constexpr int kE2M1Zero = 16;

// From a nibble in each byte to twice its value, plus kE2M1Zero.
OUTSIZE_INLINE I32 doubled_e2m1(I32 nibbles) {
  static constexpr int8_t kCodes[] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
  return look_up_bytes(load_table(kCodes), nibbles);
}

// Rows take turns two bytes at a time, and a scale is a power of two.
struct MXFP4Layout : IntegerLayout<2, 34, Coding{.bits = 5, .zero = kE2M1Zero}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) {
      const I32 four = load_uint16(block + 32 + 256 * group + 32 * i);
      const I32 pairs = (four | four << 8) & in_both_halves(255);
      out.quads[i] = doubled_e2m1((pairs | pairs << 4) & in_every_byte(15));
    }
    const I32 exponents = load_int8(block + 16 * group) & splat_int(255);
    out.scales[0] = from_bits(exponents << 23) * splat(0.5f);
    return out;
  }
};

constexpr Coding kNVFP4Coding = {.bits = 5, .zero = kE2M1Zero, .scales = 2};

// Each 16 columns have an unsigned E4M3 scale, and 8 bytes whose low nibbles are the first half.
OUTSIZE_INLINE Codes nvfp4_group(Words scales, Words words, size_t group) {
  Codes out;
  OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) {
    out.quads[i] = doubled_e2m1(words.quad(4 * group + i / 4 * 2 + i % 2, i / 2 % 2 * 4, 15));
  }
  const I32 both = scales[group / 2] >> group % 2 * 16;
  OUTSIZE_UNROLL for (int half = 0; half < 2; ++half) {
    const I32 bits = both << (20 - 8 * half) & splat_int(127 << 20);
    const F32 halved = from_bits(bits + splat_int(119 << 23));
    // The second is the less just where the scale is subnormal, and is then its value.
    out.scales[half] = min(halved, fma(halved, splat(2), splat(-0x1p-7f)));
  }
  return out;
}

// GGUF's block of 64 columns, in which a scale that would be NaN counts as zero.
struct NVFP4Layout : IntegerLayout<2, 36, kNVFP4Coding> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    Codes out = nvfp4_group({block}, {block + 64}, group);
    OUTSIZE_UNROLL for (int half = 0; half < 2; ++half) {
      const I32 from_nan = Words{block}.bits(16 * group + 8 * half, 8) ^ splat_int(127);
      out.scales[half] = if_less(to_float(from_nan), splat(1), zero(), out.scales[half]);
    }
    return out;
  }
};

// 256 columns, whose scales are followed by the whole tensor's. ModelOpt multiplies by that and
// compressed-tensors divides, which rounds differently, so a divisor is kept with a minus sign.
struct ScaledNVFP4Layout : IntegerLayout<8, 148, kNVFP4Coding> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    Codes out = nvfp4_group({block}, {block + 320}, group);
    const F32 stored = from_bits(load_int(block + 256));
    const F32 factor = if_less(stored, zero(), splat(-1), stored);
    const F32 divisor = if_less(stored, zero(), stored, splat(1));
    for (F32& scale : out.scales) scale = scale * factor / divisor;
    return out;
  }
};

}  // namespace outsize::OUTSIZE_ISA
