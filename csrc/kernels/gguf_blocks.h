// GGUF's blocks of evenly spaced codes, bit for bit, with 16 rows interleaved: first their f16
// fields, and then the rest, four bytes at a time.
#pragma once

#include "kernels/codes.h"

namespace outsize::OUTSIZE_ISA {

// Quad i of a group whose first half is in the low nibbles of 16 bytes.
OUTSIZE_INLINE I32 split_nibbles(Words words, size_t first_word, int i) {
  return words.quad(first_word + i % 4, i / 4 * 4, 15);
}

// Quad i of a group, where each 32 bytes hold four groups in two bits each.
OUTSIZE_INLINE I32 two_bits(Words words, size_t first_word, size_t group, int i, int place = 0) {
  return words.quad(first_word + group / 4 * 8 + i, group % 4 * 2 - place, 3 << place);
}

// Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0, two blocks of 32 at a time.
template <int kBits, bool kHasMinimum>
struct GgufLayout
    : IntegerLayout<2, 4 + 4 * kHasMinimum + 8 * kBits,
                    Coding{kBits, kHasMinimum ? 0 : 1 << (kBits - 1), 1, kHasMinimum}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    constexpr int kFields = 1 + kHasMinimum;
    const Words words = {block + 64 * (kFields + group * kBits)};
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) {
      if constexpr (kBits == 8) out.quads[i] = words[i] ^ in_every_byte(128);
      if constexpr (kBits == 5)
        out.quads[i] = split_nibbles(words, 1, i) | spread(words.bits(4 * i, 4), 4);
      if constexpr (kBits == 4) out.quads[i] = split_nibbles(words, 0, i);
    }
    out.scales[0] = load_f16(block + 32 * kFields * group);
    if constexpr (kHasMinimum) out.offsets[0] = load_f16(block + 64 * group + 32);
    return out;
  }
};

// Q4_K and Q5_K: each 32 of 256 columns has six bits of scale and six of minimum.
template <int kBits>
struct GgufKLayout : IntegerLayout<8, 16 + 32 * kBits, Coding{.bits = kBits, .offsets = true}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words words = {block + 64}, codes = {opaque(words.start)};
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) {
      out.quads[i] = codes.quad(3 + 8 * (kBits - 4 + group / 2) + i, group % 2 * 4, 15);
      if constexpr (kBits == 5) out.quads[i] = out.quads[i] | codes.quad(3 + i, group - 4, 16);
    }
    // Four groups at a time, which the compiler then shares among them.
    const auto six_bits = [&](int kind) __attribute__((always_inline)) {
      const I32 four =
          group < 4 ? words[kind] : words.quad(2, 4 * kind, 15) | words.quad(kind, 2, 48);
      return to_float(four >> group % 4 * 8 & splat_int(63));
    };
    out.scales[0] = load_f16(block) * six_bits(0);
    out.offsets[0] = (zero() - load_f16(block + 32)) * six_bits(1);
    return out;
  }
};

// Each 16 of 256 columns has a signed byte of scale.
struct Q6KLayout : IntegerLayout<8, 210, Coding{.bits = 6, .zero = 32, .scales = 2}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words words = {opaque(block + 32)};
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) {
      const I32 low = words.quad(group / 4 * 16 + group % 2 * 8 + i, group % 4 / 2 * 4, 15);
      out.quads[i] = low | two_bits(words, 32, group, i, 4);
    }
    // At the top of a lane, a byte keeps its sign.
    const F32 step = load_f16(block) * splat(0x1p-24f);
    OUTSIZE_UNROLL for (int half = 0; half < 2; ++half) {
      const I32 own = words[48 + group / 2] << (24 - 8 * (group % 2 * 2 + half));
      out.scales[half] = step * to_float(own & splat_int(-(1 << 24)));
    }
    return out;
  }
};

// Each 16 of 256 columns has four bits of scale and four of minimum.
struct Q2KLayout : IntegerLayout<8, 84, Coding{.bits = 2, .scales = 2, .offsets = true}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words words = {opaque(block + 64)};
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) out.quads[i] = two_bits(words, 4, group, i);
    const I32 nibbles = words[group / 2] >> group % 2 * 16;
    const auto nibble = [&](int i) { return to_float(nibbles >> 4 * i & splat_int(15)); };
    OUTSIZE_UNROLL for (int half = 0; half < 2; ++half) {
      out.scales[half] = load_f16(block) * nibble(2 * half);
      out.offsets[half] = (zero() - load_f16(block + 32)) * nibble(2 * half + 1);
    }
    return out;
  }
};

// The third bits come first, and each 16 of 256 columns has six bits of scale.
struct Q3KLayout : IntegerLayout<8, 110, Coding{.bits = 3, .zero = 4, .scales = 2}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words words = {block + 32}, codes = {opaque(words.start)};
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) {
      out.quads[i] = two_bits(codes, 8, group, i) | codes.quad(i, group - 2, 4);
    }
    const I32 four =
        words.quad(24 + group / 2 % 2, group / 4 * 4, 15) | words.quad(26, group / 2 * 2 - 4, 48);
    OUTSIZE_UNROLL for (int half = 0; half < 2; ++half) {
      out.scales[half] = load_f16(block) *
                         (to_float(four >> 8 * (group % 2 * 2 + half) & splat_int(63)) - splat(32));
    }
    return out;
  }
};

// A bit for each of 128 columns, which says whether it is 1 or -1.
struct Q1Layout : IntegerLayout<4, 18, Coding{.bits = 2, .zero = 1}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words word = {block + 32 + 64 * group};
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) out.quads[i] = spread(word.bits(4 * i, 4), 1);
    out.scales[0] = load_f16(block);
    return out;
  }
};

constexpr Coding kTernary = {.bits = 2, .zero = 1};

// A byte is a fraction of 256, whose first five digits in base 3 are codes.
struct TQ1Layout : IntegerLayout<8, 54, kTernary> {
  static constexpr bool kUnrolls = false;

  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    static constexpr int kPowers[] = {1, 3, 9, 27, 81};
    const Words words = {block + 32};
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) {
      // Runs of 8 words, 4 words and one word give all their first digits, and then their next.
      const size_t quad = kQuads * group + i;
      const size_t word = quad < 40 ? quad % 8 : quad < 60 ? 8 + quad % 4 : 12;
      const I32 power = splat_int(kPowers[quad < 40   ? group
                                          : quad < 60 ? quad / 4 - 10
                                                      : quad % 4]);
      const auto digits = [&](I32 bytes) __attribute__((always_inline)) {
        const I32 rest = (bytes & in_both_halves(255)) * power & in_both_halves(255);
        return (rest + rest + rest) & in_both_halves(0x300);
      };
      out.quads[i] = digits(words[word]) >> 8 | digits(words[word] >> 8);
    }
    out.scales[0] = load_f16(block);
    return out;
  }
};

struct TQ2Layout : IntegerLayout<8, 66, kTernary> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) out.quads[i] =
        two_bits({block + 32}, 0, group, i);
    out.scales[0] = load_f16(block);
    return out;
  }
};

}  // namespace outsize::OUTSIZE_ISA
