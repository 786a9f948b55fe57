// GGUF's IQ formats, whose codes are looked up, interleaved as in gguf_blocks.h.
//
// A nibble picks one of a codebook's 16 values. Below four bits, an index first picks a point of a
// grid, which gives the nibbles of four or eight columns, all but their top bits: those are signs.
#pragma once

#include "kernels/gguf_blocks.h"

namespace outsize::OUTSIZE_ISA {

// What a format's own layout builds on.
template <Format kFormat, int kGroups, int kRowBytes, Coding kCoding>
struct CodebookLayout : IntegerLayout<kGroups, kRowBytes, kCoding> {
  static constexpr bool kUnrolls = kFormat == Format::kIQ4_NL || kFormat == Format::kIQ4_XS;

  static OUTSIZE_INLINE I32 values() {
    const I32 signed_values = load_table(codebooks[static_cast<int>(kFormat)].values);
    constexpr int kMask = (1 << kCoding.bits) - 1;
    return (signed_values & in_every_byte(kMask)) ^ in_every_byte(kCoding.zero);
  }

  // Those for the two indices in each lane.
  template <int kPoints>
  static OUTSIZE_INLINE I32 points(I32 indices) {
    return look_up_halves<kPoints>(codebooks[static_cast<int>(kFormat)].grid, indices);
  }

  // Eight columns: first the low nibbles, and then the high ones.
  static OUTSIZE_INLINE void put(Codes& out, int eighth, I32 nibbles) {
    out.quads[2 * eighth] = look_up_bytes(values(), nibbles & in_every_byte(15));
    out.quads[2 * eighth + 1] = look_up_bytes(values(), nibbles >> 4 & in_every_byte(15));
  }
};

// From a point with two bits for each of eight columns, in the low or the high half of a lane.
OUTSIZE_INLINE I32 wide_point(I32 points, int half) {
  const I32 own = half ? points >> 16 : points & splat_int(0xffff);
  return (own | own << 14) & in_every_byte(0x33);
}

// From two points with a nibble for each of four columns.
OUTSIZE_INLINE I32 narrow_points(I32 points) {
  const I32 swapped = (points ^ points >> 12) & splat_int(0xf0f0);
  return points ^ swapped ^ swapped << 12;
}

// Seven signs, each to the top of its column's nibble. The eighth makes their number even.
OUTSIZE_INLINE I32 even_signs(I32 bits) {
  const I32 seven = (bits & splat_int(127)) * splat_int(kSpreader << 3) & in_every_byte(0x88);
  return seven | (seven * in_every_byte(0x11) & splat_int(INT32_MIN));
}

OUTSIZE_INLINE I32 eight_signs(I32 bits) {
  const I32 seven = (bits & splat_int(127)) * splat_int(kSpreader << 3) & in_every_byte(0x88);
  return seven | (bits << 24 & splat_int(INT32_MIN));
}

// The scale of the grid formats, from a few bits.
OUTSIZE_INLINE F32 odd_multiple(F32 step, I32 bits) {
  return step * to_float(bits + bits + splat_int(1));
}

// A word's even bytes or its odd ones, as indices. `high` has their further bits, at bit 0 for the
// first and at bit 2 * kDistance for the second.
template <int kWidth, int kDistance>
OUTSIZE_INLINE I32 byte_pair(I32 word, int odd, I32 high) {
  constexpr int kMask = (1 << kWidth) - 1;
  const I32 first = high << 8 & splat_int(kMask << 8);
  const I32 second = high << (24 - 2 * kDistance) & splat_int(kMask << 24);
  return (word >> 8 * odd & in_both_halves(255)) | first | second;
}

constexpr Coding kWide = {.bits = 8, .zero = 128};
constexpr Coding kSevenBitHalves = {.bits = 7, .zero = 64, .scales = 2};

struct IQ4NLLayout : CodebookLayout<Format::kIQ4_NL, 2, 36, kWide> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) {
      out.quads[i] = look_up_bytes(values(), split_nibbles({block + 64}, 4 * group, i));
    }
    out.scales[0] = load_f16(block + 32 * group);
    return out;
  }
};

// Its first word is the f16 and the top two bits of each group's scale.
struct IQ4XSLayout : CodebookLayout<Format::kIQ4_XS, 8, 136, kWide> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words words = {block};
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < kQuads; ++i) {
      out.quads[i] = look_up_bytes(values(), split_nibbles(words, 2 + 4 * group, i));
    }
    const I32 own = words.bits(32 + 4 * group, 4) | words.bits(16 + 2 * group, 2) << 4;
    out.scales[0] = from_f16_bits(words[0]) * (to_float(own) - splat(32));
    return out;
  }
};

// A group is a word of four indices, and a word of their signs and its scale.
struct IQ2XXSLayout : CodebookLayout<Format::kIQ2_XXS, 8, 66, Coding{.bits = 7, .zero = 64}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words words = {block + 32 + 128 * group};
    Codes out;
    OUTSIZE_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const I32 found = points<256>(words[0] >> 8 * odd & in_both_halves(255));
      OUTSIZE_UNROLL for (int i = odd; i < 4; i += 2) {
        put(out, i, wide_point(found, i / 2) | even_signs(words[1] >> 7 * i));
      }
    }
    out.scales[0] = odd_multiple(load_f16(block) * splat(0.125f), words[1] >> 28);
    return out;
  }
};

// Sixteen bits are an index and its signs.
struct IQ2XSLayout : CodebookLayout<Format::kIQ2_XS, 8, 74, kSevenBitHalves> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words words = {block + 32};
    Codes out;
    OUTSIZE_UNROLL for (int half = 0; half < 2; ++half) {
      const I32 word = words[2 * group + half], found = points<512>(word & in_both_halves(511));
      OUTSIZE_UNROLL for (int i = 0; i < 2; ++i) {
        put(out, 2 * half + i, wide_point(found, i) | even_signs(word >> (9 + 16 * i)));
      }
      const I32 own = words.bits(8 * (64 + group) + 4 * half, 4);
      out.scales[half] = odd_multiple(load_f16(block) * splat(0.125f), own);
    }
    return out;
  }
};

// The indices' low bytes, the signs, the indices' high bits, and the scales.
struct IQ2SLayout : CodebookLayout<Format::kIQ2_S, 8, 82, kSevenBitHalves> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words words = {block + 32};
    const I32 high = words.bits(8 * (64 + group), 8);
    Codes out;
    OUTSIZE_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const I32 found = points<1024>(byte_pair<2, 2>(words[group], odd, high >> 2 * odd));
      OUTSIZE_UNROLL for (int i = odd; i < 4; i += 2) {
        put(out, i, wide_point(found, i / 2) | eight_signs(words[8 + group] >> 8 * i));
      }
      const I32 own = words.bits(8 * (72 + group) + 4 * odd, 4);
      out.scales[odd] = odd_multiple(load_f16(block) * splat(0.125f), own);
    }
    return out;
  }
};

// Two adjacent bytes of a word, as indices.
OUTSIZE_INLINE I32 adjacent_bytes(I32 word, int half) {
  const I32 both = half ? word >> 16 : word & splat_int(0xffff);
  return (both | both << 8) & in_both_halves(255);
}

// The codebook's values are halved, which makes them fit six bits.
struct IQ3XXSLayout : CodebookLayout<Format::kIQ3_XXS, 8, 98, Coding{.bits = 6, .zero = 32}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words words = {block + 32};
    const I32 signs = words[16 + group];
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < 4; ++i) {
      const I32 found = points<256>(adjacent_bytes(words[2 * group + i / 2], i % 2));
      put(out, i, narrow_points(found) | even_signs(signs >> 7 * i));
    }
    out.scales[0] = odd_multiple(load_f16(block) * splat(0.5f), signs >> 28);
    return out;
  }
};

// The indices' low bytes, their ninth bits, the signs, and the scales.
struct IQ3SLayout : CodebookLayout<Format::kIQ3_S, 8, 110, Coding{.bits = 5, .zero = 16}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words words = {block + 32};
    const I32 high = words.bits(8 * (64 + group), 8), both = high << 8 | high << 23;
    Codes out;
    OUTSIZE_UNROLL for (int i = 0; i < 4; ++i) {
      const I32 low = adjacent_bytes(words[2 * group + i / 2], i % 2);
      const I32 found = points<512>(low | (both >> 2 * i & in_both_halves(256)));
      put(out, i, narrow_points(found) | eight_signs(words[18 + group] >> 8 * i));
    }
    out.scales[0] = odd_multiple(load_f16(block), words.bits(8 * 104 + 4 * group, 4));
    return out;
  }
};

// In the two IQ1 formats, a point's columns are -1, 0 or 1, and one sign moves them all by an
// eighth. The codebook's values are in eighths.
OUTSIZE_INLINE I32 shared_sign(I32 bit) { return bit * in_every_byte(0x88); }

// Each group has 16 more bits: three for each index, three of scale, and the sign.
struct IQ1SLayout : CodebookLayout<Format::kIQ1_S, 8, 50, Coding{.bits = 5, .zero = 16}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words words = {block + 32};
    const I32 high = words.bits(16 * (16 + group), 16);
    Codes out;
    OUTSIZE_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const I32 found = points<2048>(byte_pair<3, 3>(words[group], odd, high >> 3 * odd));
      OUTSIZE_UNROLL for (int i = odd; i < 4; i += 2) {
        put(out, i, wide_point(found, i / 2) | shared_sign(high >> 15));
      }
    }
    out.scales[0] = odd_multiple(load_f16(block) * splat(0.125f), high >> 12 & splat_int(7));
    return out;
  }
};

// Each index has a nibble for its high bits and its sign. Each 16 bits of the two words of scales
// hold four of those, and a quarter of the f16.
struct IQ1MLayout
    : CodebookLayout<Format::kIQ1_M, 8, 56, Coding{.bits = 5, .zero = 16, .scales = 2}> {
  static OUTSIZE_INLINE Codes unpack(const char* block, size_t group) {
    const Words scales = {block}, words = {block + 128};
    const I32 high = words.bits(16 * (16 + group), 16);
    const I32 quarters =
        (scales[0] >> 12 & in_both_halves(15)) | (scales[1] >> 4 & in_both_halves(0xf00));
    const F32 step = from_f16_bits(quarters | quarters >> 12) * splat(0.125f);
    Codes out;
    OUTSIZE_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const I32 found = points<2048>(byte_pair<3, 4>(words[group], odd, high >> 4 * odd));
      OUTSIZE_UNROLL for (int i = odd; i < 4; i += 2) {
        put(out, i, wide_point(found, i / 2) | shared_sign(high >> (4 * i + 3) & splat_int(1)));
      }
      out.scales[odd] =
          odd_multiple(step, scales.bits(group / 2 * 16 + group % 2 * 6 + 3 * odd, 3));
    }
    return out;
  }
};

}  // namespace outsize::OUTSIZE_ISA
