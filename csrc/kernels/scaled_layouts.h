// Integers with a scale for each group, and perhaps a zero point, as AWQ, GPTQ and
// compressed-tensors store them.
#pragma once

#include "kernels/rotated_layouts.h"

namespace outsize::OUTSIZE_ISA {

// A group's codes. Symmetric bytes are signed, as checkpoints hold them.
template <int kBits, bool kSymmetric>
OUTSIZE_INLINE Codes plain_codes(const char* codes, size_t group) {
  const Words words = {codes + 64 * kBits * group};
  if constexpr (kBits == 4) return paired_nibbles(words);
  Codes out;
  OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) {
    out.quads[i] = kSymmetric ? words[i] ^ in_every_byte(128) : words[i];
  }
  return out;
}

// The offset is exact, since the scale has no more bits than an f16.
OUTSIZE_INLINE void set_scale(Codes& codes, I32 scale_bits, I32 zero_point) {
  codes.scales[0] = from_bits(scale_bits);
  codes.offsets[0] = (zero() - codes.scales[0]) * to_float(zero_point);
}

// A bf16 scale for each 32 columns.
template <int kBits>
struct SymmetricLayout : IntegerLayout<2, 4 + 8 * kBits, Coding{kBits, 1 << (kBits - 1)}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    Codes out = plain_codes<kBits, true>(block + 64, group);
    out.scales[0] = from_bits(load_uint16(block + 32 * group) << 16);
    return out;
  }
};

// An fp32 scale for each 128 columns.
struct Int8G128Layout : IntegerLayout<4, 132, Coding{8, 128}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    Codes out = plain_codes<8, true>(block + 64, group);
    out.scales[0] = from_bits(load_int(block));
    return out;
  }
};

// An fp32 scale for each kColumns, whose lowest byte is the zero point.
template <int kBits, int kColumns>
struct ZeroPointLayout : IntegerLayout<kColumns / kGroupColumns, 4 + kColumns * kBits / 8,
                                       Coding{.bits = kBits, .offsets = true}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    Codes out = plain_codes<kBits, false>(block + 64, group);
    const I32 word = load_int(block);
    set_scale(out, word & splat_int(~255), word & splat_int(255));
    return out;
  }
};

// Two runs of kColumns: the top 16 bits of each one's scale, and then a byte for each, with the
// scale's next four bits over the zero point.
template <int kColumns>
struct ShortZeroPointLayout : IntegerLayout<2 * kColumns / kGroupColumns, 6 + kColumns,
                                            Coding{.bits = 4, .offsets = true}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    Codes out = plain_codes<4, false>(block + 96, group);
    const size_t run = group * kGroupColumns / kColumns;
    const I32 top = load_uint16(block + 32 * run), rest = load_uint16(block + 64) >> 8 * run;
    set_scale(out, top << 16 | (rest & splat_int(0xf0)) << 8, rest & splat_int(15));
    return out;
  }
};

// GGUF's Q2_0: an f16 scale for each 64 columns, and four adjacent columns in each byte.
struct Q2Layout : IntegerLayout<2, 18, Coding{.bits = 2, .zero = 1}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words words = {block + 32 + 128 * group};
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) {
      const I32 byte = words.bits(8 * i, 8), twice = byte | byte << 12;
      out.quads[i] = (twice | twice << 6) & in_every_byte(3);
    }
    out.scales[0] = load_f16(block);
    return out;
  }
};

}  // namespace outsize::OUTSIZE_ISA
