// Float formats that take fewer bytes than they are computed in. Each expands a pair of groups
// into a `Plain` layout, in the L1 cache and just ahead of the arithmetic.
#pragma once

#include "kernels/layouts.h"

namespace outsize::OUTSIZE_ISA {

OUTSIZE_INLINE I32 in_both_halves(uint32_t bits) { return splat_int(bits * 0x10001u); }

// bf16 in 11 bits, with a patch for each value whose exponent is not among its row's usual eight.
struct CompressedLayout {
  using Plain = BF16Layout;
  static constexpr bool kQuantised = false;
  static constexpr int64_t kCodedGroupBytes = kCompressedGroupBytes;

  static const char* panel(const char* slab, int64_t index, int64_t) {
    return slab + read<uint32_t>(slab + 4 * index);
  }

  static OUTSIZE_INLINE void expand(const char* panel, int64_t groups, int64_t pair, char* out) {
    if (read<uint32_t>(panel) == kUncompressedPanel) {
      __builtin_memcpy(out, panel + 64 + pair * 2 * Plain::kGroupBytes, 2 * Plain::kGroupBytes);
      return;
    }
    const I32 bases = load_int(panel);
    for (int half = 0; half < 2; ++half) {
      const char* lines = panel + 64 + (2 * pair + half) * kCompressedGroupBytes;
      expand_group(lines, bases, out + half * Plain::kGroupBytes);
    }
    const int64_t pairs = ceil_div(groups, 2);
    const char* starts = panel + 64 + pairs * 2 * kCompressedGroupBytes;
    const char* patches = starts + 4 * (pairs + 1);
    const char* patch = patches + 2 * int64_t{read<uint32_t>(starts + 4 * pair)};
    const char* end = patches + 2 * int64_t{read<uint32_t>(starts + 4 * pair + 4)};
    __builtin_prefetch(end + 128);
    for (; patch < end; patch += 2) {
      const uint32_t entry = read<uint16_t>(patch), place = entry & 0x3ff;
      const uint16_t value = read<uint16_t>(out + 2 * place) + (entry - place);
      __builtin_memcpy(out + 2 * place, &value, 2);
    }
  }

 private:
  // Eleven lines keep their own sign and low bits, and carry those of the other five.
  static OUTSIZE_INLINE void expand_group(const char* lines, I32 bases, char* out) {
    const auto own = [&](int index) {
      const I32 line = load_int(lines + 64 * index);
      store_int(out + 64 * index, (line & in_both_halves(0x83ff)) + bases);
      return line;
    };
    const I32 signs = own(10);
    OUTSIZE_UNROLL for (int index = 0; index < 5; ++index) {
      const I32 low = own(2 * index) >> 10 & in_both_halves(0x001f);
      const I32 high = own(2 * index + 1) >> 5 & in_both_halves(0x03e0);
      const I32 sign = signs << (5 - index) & in_both_halves(0x8000);
      store_int(out + 64 * (11 + index), low + high + (sign + bases));
    }
  }
};

// One group of floats of kBits, whose magnitude lies kDrop bits too high for an f16. As an f16 it
// is the right number times a power of two, subnormals included, which `scales` makes up for.
template <int kBits, int kDrop>
OUTSIZE_INLINE void expand_small_floats(const char* lines, F32 scales, char* out) {
  constexpr int kPerWord = 16 / kBits;
  const I32 magnitude = in_both_halves(((1 << (kBits - 1)) - 1) << (16 - kBits - kDrop));
  float* columns = reinterpret_cast<float*>(out);
  for (int first = 0; first < kGroupColumns; first += 2 * kPerWord, lines += 64) {
    const I32 line = load_int(lines);
    OUTSIZE_UNROLL for (int field = 0; field < kPerWord; ++field) {
      const I32 top = line << (16 - kBits * (field + 1));
      alignas(64) char halves[64];
      store_int(halves, (top & in_both_halves(0x8000)) + (top >> kDrop & magnitude));
      store(columns + (first + field) * kLanes, load_f16(halves) * scales);
      store(columns + (first + kPerWord + field) * kLanes, load_f16(halves + 32) * scales);
    }
  }
}

template <int64_t kBlockGroups, int64_t kBytes>
struct ScaledLayout {
  using Plain = F32Layout;
  static constexpr bool kQuantised = false;
  static constexpr int64_t kCodedGroupBytes = kBytes / kBlockGroups;
  static const char* panel(const char* slab, int64_t index, int64_t groups) {
    return slab + index * ceil_div(groups, kBlockGroups) * kBytes;
  }
  static const char* block(const char* panel, int64_t pair) {
    return panel + 2 * pair / kBlockGroups * kBytes;
  }
};

struct FP8Layout : ScaledLayout<4, 2112> {
  static OUTSIZE_INLINE void expand(const char* panel, int64_t, int64_t pair, char* out) {
    const char* scales = block(panel, pair);
    for (int half = 0; half < 2; ++half) {
      expand_small_floats<8, 1>(scales + 64 + (pair % 2 * 2 + half) * 512,
                                from_bits(load_int(scales)) * splat(0x1p8f),
                                out + half * Plain::kGroupBytes);
    }
  }
};

struct MXFP4Layout : ScaledLayout<2, 544> {
  static OUTSIZE_INLINE void expand(const char* panel, int64_t, int64_t pair, char* out) {
    const char* scales = block(panel, pair);
    for (int half = 0; half < 2; ++half) {
      const I32 exponents = load_int8(scales + 16 * half) & splat_int(255);
      expand_small_floats<4, 3>(scales + 32 + half * 256,
                                from_bits((exponents + splat_int(14)) << 23),
                                out + half * Plain::kGroupBytes);
    }
  }
};

template <class Layout>
concept Coded = requires { typename Layout::Plain; };

}  // namespace outsize::OUTSIZE_ISA
