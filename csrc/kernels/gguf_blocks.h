// GGUF's quantised blocks, bit for bit, with 16 rows interleaved: first their f16 fields, and then
// the rest, four bytes at a time. A weight is code * scale + offset.
#pragma once

#include "kernels/coded.h"

namespace outsize::OUTSIZE_ISA {

// The bits of `mask` in each row's byte, once that is moved down by `shift`. A shift that is not a
// constant is `early`, so that a word's four bytes share it.
OUTSIZE_INLINE I32 byte_field(const char* words, int byte, int shift, int mask, int early = 0) {
  return load_int(words + byte / 4 * 64) >> early >> (byte % 4 * 8 + shift) & splat_int(mask);
}

// The same byte if it is signed, with 128 added.
OUTSIZE_INLINE I32 signed_byte(const char* words, int byte) {
  const I32 bytes = load_int(words + byte / 4 * 64) >> byte % 4 * 8;
  return (bytes + splat_int(128)) & splat_int(255);
}

template <class Code, class Take>
OUTSIZE_INLINE void decode(int first, F32 scale, F32 offset, const Code& code, const Take& take) {
  OUTSIZE_UNROLL for (int i = first; i < first + 16; ++i)
      take(i, fma(to_float(code(i)), scale, offset));
}

// Each `Own` has visit<kHalf>(block, pair, take), which calls take(column, values) for one group.
template <class Own, int64_t kBlockGroups, int64_t kBytes>
struct BlockLayout : ScaledLayout<kBlockGroups, kBytes> {
  static constexpr bool kVisits = true;

  static OUTSIZE_INLINE void expand(const char* panel, int64_t, int64_t pair, char* out) {
    const auto into = [&](int first) {
      return [=](int column, F32 values) __attribute__((always_inline)) {
        store(reinterpret_cast<float*>(out) + (first + column) * kLanes, values);
      };
    };
    Own::template visit<0>(Own::block(panel, pair), pair % 4, into(0));
    Own::template visit<1>(Own::block(panel, pair), pair % 4, into(kGroupColumns));
  }
};

// Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0, two blocks of 32 at a time.
template <int kBits, bool kHasMinimum>
struct GgufLayout
    : BlockLayout<GgufLayout<kBits, kHasMinimum>, 2, 16 * (4 + 4 * kHasMinimum + 8 * kBits)> {
  template <int kHalf, class Take>
  static OUTSIZE_INLINE void visit(const char* start, int, const Take& take) {
    constexpr int kFields = 1 + kHasMinimum;
    const char* words = start + 64 * (kFields + kHalf * kBits);
    const F32 scale = load_f16(start + 32 * kFields * kHalf);
    const F32 offset =
        kHasMinimum ? load_f16(start + 64 * kHalf + 32) : scale * splat(-(1 << (kBits - 1)));
    const auto code = [&](int i) __attribute__((always_inline)) {
      if constexpr (kBits == 8) return signed_byte(words, i);
      const I32 low = byte_field(words, 4 * (kBits - 4) + i % 16, i / 16 * 4, 15);
      return kBits == 4 ? low : low + (byte_field(words, 0, i, 1) << 4);
    };
    decode(0, scale, offset, code, take);
    decode(16, scale, offset, code, take);
  }
};

// Q4_K and Q5_K: each 32 of 256 columns has six bits of scale and six of minimum.
template <int kBits>
struct GgufKLayout : BlockLayout<GgufKLayout<kBits>, 8, 16 * (16 + 32 * kBits)> {
  template <int kHalf, class Take>
  static OUTSIZE_INLINE void visit(const char* start, int pair, const Take& take) {
    const char *small = start + 64, *high = start + 256, *low = high + 512 * (kBits - 4 + pair);
    const int group = 2 * pair + kHalf;
    const auto six_bits = [&](int kind) __attribute__((always_inline)) {
      if (group < 4) return to_float(byte_field(small, 4 * kind + group, 0, 63));
      return to_float(byte_field(small, 4 + group, 4 * kind, 15) +
                      byte_field(small, 4 * kind + group - 4, 2, 48));
    };
    const F32 scale = load_f16(start) * six_bits(0);
    const F32 offset = zero() - load_f16(start + 32) * six_bits(1);
    const auto code = [&](int i) __attribute__((always_inline)) {
      const I32 nibble = byte_field(low, i, 4 * kHalf, 15);
      return kBits == 4 ? nibble : nibble + (byte_field(high, i, 0, 1, group) << 4);
    };
    decode(0, scale, offset, code, take);
    decode(16, scale, offset, code, take);
  }
};

// Each 16 of 256 columns has a signed byte of scale.
struct GgufQ6KLayout : BlockLayout<GgufQ6KLayout, 8, 16 * 210> {
  template <int kHalf, class Take>
  static OUTSIZE_INLINE void visit(const char* start, int pair, const Take& take) {
    const char *words = start + 32, *low = words + 16 * (pair / 2 * 64 + kHalf * 32);
    const char* high = words + 16 * (128 + pair / 2 * 32);
    const auto code = [&](int i) __attribute__((always_inline)) {
      return byte_field(low, i, 0, 15, pair % 2 * 4) +
             (byte_field(high, i, 2 * kHalf, 3, pair % 2 * 4) << 4);
    };
    OUTSIZE_UNROLL for (int part = 0; part < 2; ++part) {
      const I32 own = signed_byte(words + 64 * (48 + pair), 2 * kHalf + part);
      const F32 scale = load_f16(start) * (to_float(own) - splat(128));
      decode(16 * part, scale, scale * splat(-32), code, take);
    }
  }
};

}  // namespace outsize::OUTSIZE_ISA
