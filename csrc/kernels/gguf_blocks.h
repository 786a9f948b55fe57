// GGUF's quantised blocks, bit for bit, with 16 rows interleaved: first their f16 fields, and then
// the rest, four bytes at a time. A weight is code * scale + offset.
#pragma once

#include "kernels/coded.h"

namespace outsize::OUTSIZE_ISA {

// The bits of `mask` in each row's byte, once that is moved down by `shift`.
OUTSIZE_INLINE I32 byte_field(const char* words, int byte, int shift, int mask) {
  return load_int(words + byte / 4 * 64) >> (byte % 4 * 8 + shift) & splat_int(mask);
}

// The same byte if it is signed, with 128 added.
OUTSIZE_INLINE I32 signed_byte(const char* words, int byte) {
  return (byte_field(words, byte, 0, 255) + splat_int(128)) & splat_int(255);
}

template <class Code>
OUTSIZE_INLINE void expand_codes(int first, F32 scale, F32 offset, char* out, const Code& code) {
  OUTSIZE_UNROLL for (int i = 0; i < 16; ++i) {
    store(reinterpret_cast<float*>(out) + (first + i) * kLanes,
          fma(to_float(code(first + i)), scale, offset));
  }
}

// Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0, two blocks of 32 at a time.
template <int kBits, bool kHasMinimum>
struct GgufLayout : ScaledLayout<2, 16 * (4 + 4 * kHasMinimum + 8 * kBits)> {
  static OUTSIZE_INLINE void expand(const char* panel, int64_t, int64_t pair, char* out) {
    constexpr int kHalves = 1 + kHasMinimum;
    const char* start = GgufLayout::block(panel, pair);
    for (int half = 0; half < 2; ++half, out += F32Layout::kGroupBytes) {
      const char* words = start + 64 * (kHalves + half * kBits);
      const F32 scale = load_f16(start + 32 * kHalves * half);
      const F32 offset =
          kHasMinimum ? load_f16(start + 64 * half + 32) : scale * splat(-(1 << (kBits - 1)));
      const auto code = [&](int i) __attribute__((always_inline)) {
        if constexpr (kBits == 8) return signed_byte(words, i);
        const I32 low = byte_field(words, 4 * (kBits - 4) + i % 16, i / 16 * 4, 15);
        return kBits == 4 ? low : low + (byte_field(words, 0, i, 1) << 4);
      };
      expand_codes(0, scale, offset, out, code);
      expand_codes(16, scale, offset, out, code);
    }
  }
};

// Q4_K and Q5_K: each 32 of 256 columns has six bits of scale and six of minimum.
template <int kBits>
struct GgufKLayout : ScaledLayout<8, 16 * (16 + 32 * kBits)> {
  static OUTSIZE_INLINE void expand(const char* panel, int64_t, int64_t pair, char* out) {
    const char *start = GgufKLayout::block(panel, pair), *small = start + 64, *high = start + 256;
    const char* low = high + 512 * (kBits - 4 + pair % 4);
    for (int half = 0; half < 2; ++half, out += F32Layout::kGroupBytes) {
      const int group = pair % 4 * 2 + half;
      const auto six_bits = [&](int kind) {
        if (group < 4) return to_float(byte_field(small, 4 * kind + group, 0, 63));
        return to_float(byte_field(small, 4 + group, 4 * kind, 15) +
                        byte_field(small, 4 * kind + group - 4, 2, 48));
      };
      const F32 scale = load_f16(start) * six_bits(0);
      const F32 offset = zero() - load_f16(start + 32) * six_bits(1);
      const auto code = [&](int i) __attribute__((always_inline)) {
        const I32 nibble = byte_field(low, i, 4 * half, 15);
        return kBits == 4 ? nibble : nibble + (byte_field(high, i, group, 1) << 4);
      };
      expand_codes(0, scale, offset, out, code);
      expand_codes(16, scale, offset, out, code);
    }
  }
};

// Each 16 of 256 columns has a signed byte of scale.
struct GgufQ6KLayout : ScaledLayout<8, 16 * 210> {
  static OUTSIZE_INLINE void expand(const char* panel, int64_t, int64_t pair, char* out) {
    const char *start = block(panel, pair), *words = start + 32;
    for (int half = 0; half < 2; ++half, out += F32Layout::kGroupBytes) {
      const int group = pair % 4 * 2 + half, quarter = group % 4;
      const char* low = words + 16 * (group / 4 * 64 + half * 32);
      const char* high = words + 16 * (128 + group / 4 * 32);
      const auto code = [&](int i) __attribute__((always_inline)) {
        return byte_field(low, i, quarter / 2 * 4, 15) + (byte_field(high, i, 2 * quarter, 3) << 4);
      };
      OUTSIZE_UNROLL for (int part = 0; part < 2; ++part) {
        const F32 own = to_float(signed_byte(words, 192 + 2 * group + part)) - splat(128);
        const F32 scale = load_f16(start) * own;
        expand_codes(16 * part, scale, scale * splat(-32), out, code);
      }
    }
  }
};

}  // namespace outsize::OUTSIZE_ISA
