// Outsize's own quantised formats, which hold the Hadamard transform of each group.
#pragma once

#include "kernels/codes.h"

namespace outsize::OUTSIZE_ISA {

// Two groups share one cache line of scales, which keeps their codes aligned.
template <int kBits, Coding kCoding>
struct PairedLayout : IntegerLayout<2, 4 + 8 * kBits, kCoding> {
  static constexpr int64_t scales_at(int64_t group) {
    return (group >> 1) * PairedLayout::kBlockBytes + (group & 1) * 32;
  }
  static constexpr int64_t codes_at(int64_t group) {
    return (group >> 1) * PairedLayout::kBlockBytes + 64 + (group & 1) * 64 * kBits;
  }
};

struct Q8Layout : PairedLayout<8, Coding{.bits = 8, .zero = 128, .rotated = true}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) out.quads[i] =
        Words{block + codes_at(group)}[i];
    out.scales[0] = load_f16(block + scales_at(group));
    return out;
  }
};

constexpr Coding kRotatedNibbles = {.bits = 4, .offsets = true, .rotated = true};

// A word's low nibbles are four columns, and its high ones the next four.
OUTSIZE_INLINE Codes paired_nibbles(Words words) {
  Codes out;
  OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) out.quads[i] = words.quad(i / 2, i % 2 * 4, 15);
  return out;
}

struct Q4Layout : IntegerLayout<1, 20, kRotatedNibbles> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t) {
    Codes out = paired_nibbles({block + 64});
    out.scales[0] = load_f16(block);
    out.offsets[0] = load_f16(block + 32);
    return out;
  }
};

// The same codes in 4.5 bits: a scale's last six bits also give the code of zero, in eighths.
struct Q4ZLayout : PairedLayout<4, kRotatedNibbles> {
  static constexpr int kZeroShift = 13;  // Of those bits, in the scale as fp32.

  static OUTSIZE_INLINE F32 offsets(F32 scales) {
    const F32 zeros = to_float(bits_of(scales) & splat_int(63 << kZeroShift));
    return scales * (zeros * splat(-0.125f / (1 << kZeroShift)));
  }
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    Codes out = paired_nibbles({block + codes_at(group)});
    out.scales[0] = load_f16(block + scales_at(group));
    out.offsets[0] = offsets(out.scales[0]);
    return out;
  }
};

}  // namespace outsize::OUTSIZE_ISA
