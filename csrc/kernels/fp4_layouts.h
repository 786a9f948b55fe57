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

}  // namespace outsize::OUTSIZE_ISA
